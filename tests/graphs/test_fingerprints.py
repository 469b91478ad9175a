"""Each miniature's optimized graph, weights.pb and engine keys are what they were when they were recorded.

A failure means that every user of that network would compile again. If that is intended, record the new values:

    MODELKILN_RECORD_FINGERPRINTS=1 pytest -m "" THIS_FILE

Another library version or CPU may give other values too. So before a test fails, the commit that recorded the values
builds the same artifacts on this machine, and the test passes if today's code agrees with that.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from safetensors.numpy import save_file

from modelkiln.backends.devices import HERE, Gpu
from modelkiln.builder.scan import Scan
from modelkiln.config.load import load_project
from modelkiln.models import find_network
from modelkiln.plan import Plan
from modelkiln.store import digests
from modelkiln.util.seeding import seeded_values
from support import cases, miniatures, reference
from support.adapters import in_blocks, kohya, pairs
from support.drawing import write_ip_adapter
from support.history import checked_out, last_commit_of
from support.workspace import CHECKOUT, edit_tensors

RECORDED = Path(__file__).with_name("fingerprints.json")
RECORDING = "MODELKILN_RECORD_FINGERPRINTS"
COMPILERS = {"tensorrt": "10.13.0", "tensorrt-rtx": "1.7.1", "migraphx": "2.14.0", "onnxruntime": "1.32.0"}
PRECISIONS = ("fp32", "fp16", "bf16")
QUICK = ("sd2", "flux_dev")
MINIATURES = list(dict.fromkeys(name for name, _ in cases.CASES))


@pytest.fixture(autouse=True)
def one_machine(monkeypatch):
    """Has planning see the same GPUs and compilers everywhere. Nothing is compiled."""
    monkeypatch.setitem(vars(HERE), "platform", "linux-x86_64")
    monkeypatch.setitem(vars(HERE), "nvidia_gpus", lambda: [Gpu("sm89", "NVIDIA L40S", "GPU-0", ())])
    monkeypatch.setitem(vars(HERE), "amd_gpus", lambda: [Gpu("gfx942", "AMD Instinct MI300X", "0", ())])
    monkeypatch.setitem(vars(HERE), "version_of", lambda backend: COMPILERS[backend.name])


def short(digest):
    return digest[-12:]


@pytest.fixture
def fingerprint(build, tmp_path):
    """Returns the digests of an artifact's graph and weights, and of each backend's engine key and file name."""

    def engines(task, settings):
        found = {}
        for backend in COMPILERS:
            given = {name: str(value) if isinstance(value, Path) else value for name, value in settings.items()}
            steps = Plan(load_project(tmp_path, given | {"backend": backend}), words=[task]).tasks[task].steps
            found[backend] = [[step.outputs[0].name, Scan().action(step).key] for step in steps if not step.refusal]
        assert any(found.values())
        return short(digests.of_json(found))

    def take(artifact, **settings):
        folder = build(f"optimize:{artifact}", **settings).folder
        files = [short(digests.read_whole(folder / name)) for name in ("model.opt.onnx", "weights.pb")]
        return "graph {} weights {} engines {}".format(*files, engines(f"compile:{artifact}", settings))

    return take


def seeded_calibration(build, file, artifact, settings):
    """Writes ranges that are the same on every CPU, which measured ones are not."""
    traced = build(f"trace:{artifact}", **settings)
    quantized, sizes = json.loads((traced.folder / "layout.json").read_text())["quantized"], {}
    for layer in quantized["layers"]:
        sizes |= {f"{layer['name']}.input_range": 1, f"{layer['name']}.channels_range": layer["shape"][1]}
    for attention in quantized["attention"]:
        sizes |= {f"{attention['name']}.{operand}_range": 1 for operand in ("query", "key", "value")}
    ranges = {name: np.abs(seeded_values(name, (size,), 0)) + 1 for name, size in sizes.items()}
    class_name = find_network(traced.spec.module.network).architecture.name
    save_file(ranges, file, {"modelkiln_calibration": "1", "class": class_name})
    return file


def replayed(request, made_once):
    """Returns the values that the commit which recorded them gives on this machine."""
    commit = last_commit_of(RECORDED)
    assert commit, "The values differ from the recorded ones, and there is no history to replay."
    checkout = checked_out(made_once, commit)
    environment = os.environ | {RECORDING: "1", "PYTHONPATH": str(checkout / "tasks")}
    environment["MODELKILN_TEST_FOLDER"] = str(checkout)
    command = [sys.executable, "-m", "pytest", "-m", "", request.node.nodeid]
    subprocess.run(command, cwd=checkout, env=environment, check=True)
    return json.loads((checkout / RECORDED.relative_to(CHECKOUT)).read_text())


@pytest.fixture
def assert_unchanged(request, made_once, shared_folder):
    def compare(found):
        assert found
        if os.environ.get(RECORDING):
            with FileLock(shared_folder / "fingerprints.lock"):
                recorded = json.loads(RECORDED.read_text()) | found
                RECORDED.write_text(json.dumps(recorded, indent=0, sort_keys=True) + "\n")
            return
        expected = json.loads(RECORDED.read_text())
        if not found.items() <= expected.items() and found.keys() <= expected.keys():
            expected = replayed(request, made_once)
        assert found == {label: expected.get(label) for label in found}

    return compare


def components_of(name):
    return [component for miniature, component in cases.CASES if miniature == name]


def each_miniature():
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in MINIATURES]


@pytest.mark.parametrize("name", each_miniature())
def test_fp32_and_the_default_precision(fingerprint, assert_unchanged, pipeline, name):
    found = {}
    for component in components_of(name):
        for precision in {"fp32", cases.usual_precision(name)}:
            artifact = f"{component.name}_{precision}"
            found[f"{name} {artifact}"] = fingerprint(artifact, source=pipeline(name), **miniatures.settings(name))
    assert_unchanged(found)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MINIATURES)
def test_the_other_precisions(fingerprint, assert_unchanged, pipeline, name):
    found = {}
    for component in components_of(name):
        for precision in set(PRECISIONS) - {"fp32", cases.usual_precision(name)}:
            artifact = f"{component.name}_{precision}"
            found[f"{name} {artifact}"] = fingerprint(artifact, source=pipeline(name), **miniatures.settings(name))
    assert_unchanged(found)


@pytest.mark.slow
@pytest.mark.parametrize("name", MINIATURES)
def test_runtime_weights(fingerprint, assert_unchanged, pipeline, name):
    settings, found = miniatures.settings(name) | {"source": pipeline(name), "runtime_weights": True}, {}
    for component in components_of(name):
        artifact = f"{component.name}_{cases.usual_precision(name)}"
        found[f"{name} {artifact} runtime_weights"] = fingerprint(artifact, **settings)
    assert_unchanged(found)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "component"),
    [("sd2", "unet"), ("ddpm", "unet"), ("flux_dev", "transformer"), ("flux_schnell", "text_encoder_2")],
)
def test_quantizations(build, fingerprint, assert_unchanged, pipeline, tmp_path, name, component):
    found, calibration = {}, tmp_path / "ranges.safetensors"
    for quantization in ("w8", "w4") if component.startswith("text") else ("w8", "w4", "int8", "fp8"):
        artifact = f"{component}_{quantization}"
        settings = {"source": pipeline(name), "precision": cases.usual_precision(name)}
        if quantization in ("int8", "fp8"):
            settings["calibration"] = seeded_calibration(build, calibration, artifact, settings)
        found[f"{name} {artifact}"] = fingerprint(artifact, **settings)
        found[f"{name} {artifact} runtime_weights"] = fingerprint(artifact, **settings, runtime_weights=True)
        found[f"{name} {artifact} in fp32"] = fingerprint(artifact, **settings | {"precision": "fp32"})
    assert_unchanged(found)


@pytest.mark.slow
def test_adapters_and_settings(fingerprint, assert_unchanged, pipeline, tmp_path):
    source = pipeline("sd1")
    unet = reference.load(source / "unet")

    def reseed(tensors):
        # Products of these values are exact, in whatever order a CPU adds them.
        for name, tensor in tensors.items():
            if tensor.ndim:
                tensors[name] = np.round(seeded_values(name, tensor.shape, 0) * 64) / np.float32(64)

    lora, lora_file = kohya("lora_unet_", pairs(unet, in_blocks)), tmp_path / "ink.safetensors"
    save_file({name: tensor.numpy() for name, tensor in lora.items()}, lora_file)
    edit_tensors(lora_file, reseed)
    adapter = write_ip_adapter(tmp_path / "ip.safetensors", unet, is_plus=False)
    edit_tensors(adapter, reseed)
    refiner = miniatures.write_part(tmp_path / "refiner", miniatures.REFINER_UNET)
    ranges = {"batch": [1, 2, 4], "height": [64, 128, 256]}
    found = {
        "a LoRA": fingerprint("unet_fp16", source=source, loras=lora_file),
        "a LoRA in w8": fingerprint("unet_w8", source=source, loras=lora_file, precision="fp16"),
        "an IP-Adapter": fingerprint("unet_fp16", source=source, ip_adapter=adapter),
        "an IP-Adapter with a ControlNet": fingerprint("unet_controlled_fp16", source=source, ip_adapter=adapter),
        "a refiner": fingerprint("refiner_fp16", source=pipeline("sdxl"), refiner=refiner),
        "clip_skip": fingerprint("text_encoder_fp16", source=source, clip_skip=1),
        "keep_fp32": fingerprint("vae_encoder_fp16", source=source, keep_fp32="encoder.mid_block"),
        "ranges of sizes": fingerprint("unet_fp16", source=source, **ranges),
    }
    assert_unchanged(found)


@pytest.mark.slow
def test_a_tokenizers_graph(build, assert_unchanged, pipeline):
    step = build("export:tokenizer", source=pipeline("sd1"))
    assert_unchanged({"a tokenizer": f"graph {short(digests.read_whole(step.outputs[0]))}"})
