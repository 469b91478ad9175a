"""ComfyUI's integer and block formats give the values that comfy-kitchen gives, and keep their codes where they can."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from modelkiln import installed
from modelkiln.builder.scan import Scan
from modelkiln.checking.files import read_tensors
from modelkiln.errors import KilnError
from modelkiln.store import digests
from modelkiln.weights.evaluate import whole
from modelkiln.weights.formats.index import stored_tensors
from modelkiln.weights.formats.packed import dequantized
from support import comfy_files, miniatures, observed_families, observed_originals, reference
from support.comfy_files import KINDS, stored_as
from support.matching import SMALL, exported
from support.originals import as_bytes
from support.quantized_layers import random
from support.quantizing import layers
from support.single_files import lora_for, original, passes, saved, spelt
from support.workspace import manifest

pytestmark = [pytest.mark.comfy, pytest.mark.usefixtures("in_the_project")]


@pytest.mark.parametrize("kind", [*KINDS, "awq"])
@pytest.mark.parametrize(("shape", "in_header"), [((160, 768), False), ((32, 192), True)])
def test_each_format_gives_comfy_kitchens_values(tmp_path, monkeypatch, kind, shape, in_header):
    monkeypatch.setattr(digests, "PIECE", 2**14)
    weight = random(*shape, seed=0) * random(shape[0], 1, seed=1)
    weight[3] = weight[5, :64] = 0
    stored, metadata, meant = stored_as({"a.weight": weight}, kind, in_header=in_header)
    file = tmp_path / saved(stored, "a.safetensors", metadata)
    found = dequantized(stored_tensors(file))
    assert list(found) == ["a.weight"]
    for values in (whole(found["a.weight"]), read_tensors([file])["a.weight"]):
        np.testing.assert_allclose(values, meant["a.weight"], atol=2e-6 * float(meant["a.weight"].abs().max()))


def test_what_writers_spell_in_other_ways_is_the_same(tmp_path):
    stored, _, meant = stored_as({"a.weight": random(32, 64, seed=0)}, "mxfp8")
    stored["a.weight_scale"] = stored["a.weight_scale"].view(torch.uint8)
    stored["a.comfy_quant"] = as_bytes({"format": "mxfp8", "group_size": 32, "orig_shape": [32, 64]})
    other, _, also = stored_as({"b.weight": random(32, 64, seed=1)}, "convrot")
    other["b.comfy_quant"] = as_bytes(
        {"format": "int8_tensorwise", "params": {"convrot": True, "convrot_groupsize": 64}}
    )
    other |= {"b.weight_scale": other["b.weight_scale"].flatten(), "b.input_scale": torch.tensor(2.0)}
    found = dequantized(stored_tensors(tmp_path / saved(stored | other, "a.safetensors")))
    assert found.keys() == {"a.weight", "b.weight"}
    for name, expected in (meant | also).items():
        np.testing.assert_allclose(whole(found[name]), expected, atol=1e-5)


def declaring(**options):
    return {"a.comfy_quant": as_bytes({"format": "int8_tensorwise", "convrot": True} | options)}


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("convrot", declaring(convrot_groupsize=32), "32 is no power of 4"),
        ("convrot", declaring(), "its 64 inputs are not in whole groups"),
        ("convrot", declaring(convrot="yes"), "convrot = 'yes'"),
        ("convrot", declaring(convrot_groupsize=64, sparse=True), "quantized with int8_tensorwise and sparse"),
        ("convrot", {"a.weight_scale": None}, "it has no weight_scale"),
        ("convrot", {"a.weight_scale": torch.ones(32, 2)}, r"its weight_scale has shape \[32, 2\]"),
        ("convrot", {"a.weight": torch.ones(32, 64)}, "its weight is F32"),
        ("convrot", {"a.pre_quant_scale": torch.ones(3)}, "its pre_quant_scale has shape"),
        ("convrot", {"a.comfy_quant": None}, "scaled integers"),
        ("nvfp4", {"a.comfy_quant": None}, "NVFP4 that is not marked"),
        ("nvfp4", {"a.weight_scale": torch.ones(32, 4).to(torch.float8_e4m3fn)}, "do not fit"),
        ("mxfp8", {"a.weight_scale": torch.ones(128, 4)}, "its weight_scale is F32"),
        ("w4a4", {"a.comfy_quant": as_bytes({"format": "svdquant_w4a4"})}, "quantized with svdquant_w4a4"),
    ],
)
def test_a_layer_that_is_not_as_it_says_is_refused(tmp_path, kind, changes, words):
    stored = stored_as({"a.weight": random(32, 64, seed=0)}, kind)[0] | changes
    file = tmp_path / saved({name: tensor for name, tensor in stored.items() if tensor is not None}, "a.safetensors")
    with pytest.raises(KilnError, match=words):
        dequantized(stored_tensors(file))


@pytest.fixture
def flux(pipeline, tmp_path):
    """Returns a FLUX.2 transformer's tensors under their original names, and the settings that go with its file."""
    folder = pipeline("flux2_klein")
    return original(folder / "transformer"), {
        "source": folder,
        "base": folder,
        **SMALL,
        **miniatures.settings("flux2_klein"),
    }


def in_blocks(name):
    return "_blocks." in name


@pytest.mark.parametrize(("kind", "quantization"), [("convrot", "w8a8"), ("nvfp4", "nvfp4"), ("mxfp8", "mxfp8")])
def test_a_single_file_builds_in_float_and_keeps_its_codes_in_its_own_form(build, flux, kind, quantization):
    tensors, settings = flux
    stored, _, meant = stored_as(tensors, kind, in_blocks)
    expected = exported(build("export:transformer_fp32", transformer=saved(meant, "meant.safetensors"), **settings))
    step = build("verify:transformer_fp32", transformer=saved(stored, "quantized.safetensors"), **settings)
    assert passes(step)
    assert "not checked" not in str(manifest(step.outputs[0])["stats"]["summary"])
    for name, values in exported(step).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-6)

    step = build(f"export:transformer_{quantization}", transformer="quantized.safetensors", **settings)
    slots = exported(step)
    assert {layer["quantization"] for layer in layers(step.folder).values()} == {quantization}
    # The file has a block's query, key and value in one weight.
    codes = np.concatenate([slots[f"transformer_blocks.0.attn.to_{name}.weight"] for name in "qkv"])
    theirs = stored["double_blocks.0.img_attn.qkv.weight"].view(torch.uint8).numpy()
    if kind == "nvfp4":
        theirs = np.stack([theirs >> 4, theirs & 15], -1).reshape(len(theirs), -1)
    np.testing.assert_array_equal(codes.view(np.uint8), theirs)
    for name, values in comfy_files.weights_in(step, quantization).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["krea2", "qwen_image21", "flux3_distilled", "minimax_h3"])
def test_an_observed_familys_convrot_file_loses_nothing_in_w8a8(build, observed_family, name):
    tensors = observed_originals.DENOISERS[name](observed_families.seeded_part(name, "transformer").state_dict())
    stored = stored_as(tensors, "convrot", lambda key: tensors[key].shape[1] % 4 == 0)[0]
    family = name.removesuffix("_distilled")
    settings = observed_families.settings(family, source=str(observed_family(family)), height=32, width=64)
    settings |= {"transformer": saved(stored, "convrot.safetensors")} | (
        {"distilled": False} if name == "krea2" else {}
    )
    step = build("export:transformer_w8a8", **settings)
    slots = step.step.action(Scan()).request.tensors.by_name
    assert {slots[f"{layer}.weight"].dtype for layer in layers(step.folder)} == {"I8"}
    floats = build("export:transformer_fp32", **settings).step.action(Scan()).request.tensors.by_name
    for name in layers(step.folder):
        codes, scales = (torch.tensor(whole(slots[f"{name}.{role}"])) for role in ("weight", "weight_scale"))
        np.testing.assert_allclose(comfy_files.unrotated(codes, scales), whole(floats[f"{name}.weight"]), atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "quantization"), [("convrot", "w8a8"), ("int8 by row", "w8"), ("nvfp4", "nvfp4"), ("mxfp8", "mxfp8")]
)
def test_a_lora_that_is_smaller_than_a_step_is_not_rounded_away(build, flux, kind, quantization):
    tensors, settings = flux
    saved(stored_as(tensors, kind, in_blocks)[0], "quantized.safetensors")
    saved(spelt(lora_for(tensors, in_blocks)[0], "kohya"), "ink.safetensors")
    settings |= {"transformer": "quantized.safetensors"}
    loras = [{"source": "ink.safetensors", "scale": 0.005 if "w8" in quantization else 0.05}]
    floats = [exported(build("export:transformer_fp32", loras=given, **settings)) for given in ([], loras)]
    before, after = (
        comfy_files.weights_in(build(f"export:transformer_{quantization}", loras=given, **settings), quantization)
        for given in ([], loras)
    )
    wanted = np.concatenate([floats[1][name] - floats[0][name] for name in before], None)
    change = np.concatenate([after[name] - before[name] for name in before], None)
    assert change @ wanted / (wanted @ wanted) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("has_kitchen", [True, False])
def test_a_text_encoder_that_is_padded_and_smoothed(build, pipeline, monkeypatch, has_kitchen):
    folder = pipeline("flux_schnell") / "text_encoder_2"
    stored, _, meant = stored_as(load_file(miniatures.weights_file(folder)), "nvfp4", lambda name: "Dense" in name)
    assert any(stored[name].shape[1] * 2 != meant[name].shape[1] for name in meant if "Dense" in name)
    smoothed = "encoder.block.0.layer.0.SelfAttention.o"
    own, declared, values = comfy_files.quantized(meant[f"{smoothed}.weight"], "int8 by row")
    own |= {"pre_quant_scale": 1 + random(values.shape[1], seed=0).abs(), "comfy_quant": as_bytes(declared)}
    stored |= {f"{smoothed}.{role}": tensor for role, tensor in own.items()}
    meant[f"{smoothed}.weight"] = values * own["pre_quant_scale"]
    if not has_kitchen:
        version = installed.version
        monkeypatch.setattr(installed, "version", lambda *names: None if "comfy-kitchen" in names else version(*names))
    settings = {"source": pipeline("flux_schnell"), "sequence_length": 8, **SMALL}
    step = build("verify:text_encoder_2_fp32", text_encoder_2=saved(stored, "t5.safetensors"), **settings)
    assert passes(step)
    assert ("pip install comfy-kitchen" in str(manifest(step.outputs[0])["stats"]["summary"])) != has_kitchen
    for name, values in exported(step).items():
        assert reference.relative_error(values, meant.get(name, meant["shared.weight"]).numpy()) < 1e-6


@pytest.mark.parametrize(
    ("kind", "quantization", "role", "value"),
    [
        ("convrot", "w8a8", "weight_scale", 0x7F800000),
        ("nvfp4", "nvfp4", "weight_scale", 0x7F),
        ("mxfp8", "mxfp8", "weight_scale", 0xFF),
        ("mxfp8", "mxfp8", "weight", 0x7F),
    ],
)
def test_codes_that_are_kept_must_be_finite(build, flux, kind, quantization, role, value):
    stored = stored_as(flux[0], kind, in_blocks)[0]
    damaged = stored[f"single_blocks.0.linear2.{role}"]
    damaged.view(torch.int32 if value > 255 else torch.uint8)[0, 0] = value
    for suffix in (quantization, "fp32"):
        with pytest.raises(KilnError, match=r"in .*damaged\.safetensors holds (NaN|infinity)"):
            build(f"export:transformer_{suffix}", transformer=saved(stored, "damaged.safetensors"), **flux[1])
