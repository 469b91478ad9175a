"""A quantization from outside the package is one file."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from modelkiln import KilnError
from modelkiln.quantize.schemes import Scheme, schemes
from support import reference
from support.quantizing import layers, slots
from support.workspace import CHECKOUT, manifest

LOAD = """
import modelkiln, numpy
numpy.savez("results", **modelkiln.load("text_encoder_mx8", build=False)(numpy.load("ids.npy")))
"""
CHAIN = [f"{stage}:text_encoder_mx8" for stage in ("trace", "export", "optimize", "compile")]


@pytest.fixture
def plugin(kiln, tmp_path):
    """Gives the project a copy of the plugin, and returns its file."""
    (site := tmp_path / "site").mkdir()
    path = os.pathsep.join([str(site), str(CHECKOUT / "tasks")])
    kiln.env |= {"MODELKILN_PLUGINS": "block_plugin", "PYTHONPATH": path}
    return site / shutil.copy(CHECKOUT / "tests" / "support" / "block_plugin.py", site)


def in_blocks(weight):
    blocks = weight.reshape(len(weight), -1, 32)
    scales = 2 ** (blocks.abs().amax(2, keepdim=True) / 127).log2().ceil()
    return ((blocks / scales).round() * scales).reshape(weight.shape)


@pytest.mark.slow
def test_a_plugins_quantization_builds_verifies_loads_and_follows_its_code(kiln, plugin):
    assert set(CHAIN) < set(kiln.run("verify:text_encoder_mx8", "height=64", "width=64").ran)
    folder, model = kiln.artifact("text_encoder_mx8"), reference.load(kiln.folder / "model" / "text_encoder")
    (findings,) = folder.glob("*/*verify.json")
    assert [json.loads(findings.read_text())[check]["result"] for check in ("onnx", "engine")] == ["passed"] * 2

    ids = np.random.default_rng(0).integers(0, model.config.vocab_size, (2, 9))
    before = model(torch.tensor(ids)).last_hidden_state.detach()
    stored, quantized = slots(folder), layers(folder)
    assert "mx8" in {layer["quantization"] for layer in quantized.values()}
    for name, layer in quantized.items():
        (weight,) = (tensor for key, tensor in model.named_parameters() if key.endswith(f"{name}.weight"))
        scales = stored[f"{name}.weight_scale"].reshape(-1, 1)
        restored = (stored[f"{name}.weight"].reshape(len(scales), -1) * scales).reshape(weight.shape)
        # A layer whose rows hold no whole number of blocks is in w8.
        assert torch.equal(restored, in_blocks(weight.data)) == (layer["quantization"] == "mx8"), name
        weight.data = restored
    dtype, _ = manifest(folder / "model.opt.onnx")["stats"]["interface"]["inputs"]["input_ids"]
    np.save(kiln.folder / "ids.npy", ids.astype(dtype))
    subprocess.run([sys.executable, "-c", LOAD], cwd=kiln.folder, env=os.environ | kiln.env, check=True)
    actual, expected = np.load(kiln.folder / "results.npz")["last_hidden_state"], model(torch.tensor(ids))[0].detach()
    assert reference.relative_error(actual, expected.numpy()) < 1e-5 < reference.relative_error(actual, before.numpy())

    plugin.write_text(plugin.read_text() + "# Another comment.\n")
    assert kiln.run(CHAIN[-1]).ran == []
    # Only the weights come out otherwise.
    plugin.write_text(plugin.read_text().replace("np.exp2(", "2 * np.exp2("))
    assert kiln.run(CHAIN[-1]).ran == [CHAIN[0], CHAIN[1], CHAIN[3]]
    name = next(name for name, layer in quantized.items() if layer["quantization"] == "mx8")
    assert torch.equal(slots(folder)[f"{name}.weight_scale"], 2 * stored[f"{name}.weight_scale"])


@pytest.mark.backend("migraphx")
def test_a_plugins_quantization_is_refused_where_it_has_no_target(kiln, plugin):
    refusal = kiln.refusal("compile:unet_mx8", "backend=migraphx", "target=ref")
    assert "migraphx has no mx8 for ref. Build unet_w8" in refusal
    assert not kiln.artifact("unet_mx8").joinpath("model.onnx").exists()


@pytest.mark.parametrize("name", ["w8", "fp16", "in_blocks", None])
def test_a_plugins_quantization_needs_a_name_of_its_own(monkeypatch, name):
    scheme = type("Other", (Scheme,), {"name": name or "other", "tolerance": 0.1})
    monkeypatch.setitem(sys.modules, "other_plugin", SimpleNamespace(SCHEME=scheme() if name else scheme))
    monkeypatch.setenv("MODELKILN_PLUGINS", "other_plugin")
    with pytest.raises(KilnError, match="must be an instance of Scheme, with a tolerance, and with a name"):
        schemes.__wrapped__()
