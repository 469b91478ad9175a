"""Engines built and run on a real GPU."""

import json

import pytest
import torch

import modelkiln
from modelkiln.backends import all_backends, devices
from modelkiln.runtime.engine import open_engine
from modelkiln.runtime.examples import cast_for
from modelkiln.util.arrays import to_numpy, to_torch
from support import reference
from support.matching import TOLERANCE
from support.workspace import manifest

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["tensorrt", "tensorrt-rtx", "migraphx"])
def backend(request):
    name = request.param
    gpus = devices.amd_gpus() if name == "migraphx" else devices.nvidia_gpus()
    if name == "tensorrt-rtx":
        gpus = [gpu for gpu in gpus if gpu.architecture in all_backends()[name].architectures]
    if not gpus or not torch.cuda.is_available():
        pytest.skip(f"there is no GPU that {name} and torch can use")
    if not all_backends()[name].is_installed():
        pytest.skip(f"{name} is not installed")
    return name


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_engines_pass_verify(build, pipeline, backend, precision):
    for name, component in [
        ("sd1", "text_encoder"),
        ("sd1", "unet"),
        ("sd1", "vae_decoder"),
        ("flux_dev", "transformer"),
    ]:
        step = build(f"verify:{component}_{precision}", source=pipeline(name), backend=backend, height=128, width=192)
        assert json.loads(step.outputs[0].read_text())["engine"]["result"] == "passed"


def test_tensors_stay_on_the_gpu(build, pipeline, backend):
    options = {"offload_copy": False} if backend == "migraphx" else {"batch": [1, 2, 4]}
    step = build("compile:controlnet_fp16", source=pipeline("sd1"), backend=backend, height=128, width=192, **options)
    engine = open_engine(step.outputs[0])
    inputs = reference.random_inputs(
        step.spec.module.signature, {axis: size.max for axis, size in step.spec.sizes.items()}
    )
    results = engine(**{name: to_torch(value, "cuda") for name, value in cast_for(engine, inputs).items()})
    assert all(result.is_cuda for result in results.values())
    expected = reference.outputs("controlnet", reference.load(pipeline("sd1") / "controlnet"), inputs)
    assert reference.worst_error({name: to_numpy(each) for name, each in results.items()}, expected) < TOLERANCE["fp16"]


@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx"], indirect=True)
def test_new_weights_are_refitted(build, pipeline, backend):
    notes = []
    for seed in (0, 1, 0):
        step = build("verify:unet_fp16", source=pipeline("sd1", seed), backend=backend, refit=True, height=64, width=64)
        notes.append(manifest(str(step.outputs[0]).removesuffix(".verify.json"))["stats"]["note"])
    assert notes == [None, *["refitted the engine with the new weights"] * 2]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_runtime_weights_are_bound_and_changed(build, pipeline, backend, precision, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"source": pipeline("sd1"), "backend": backend, "runtime_weights": True, "height": 64, "width": 64}
    spec = build(f"compile:unet_{precision}", **settings).spec
    inputs = reference.random_inputs(spec.module.signature, spec.opt_sizes)
    engine = modelkiln.load(f"unet_{precision}", **settings)
    for seed in (0, 1, 0):
        engine.set_weights(source=pipeline("sd1", seed))
        expected = reference.outputs("unet", reference.load(pipeline("sd1", seed) / "unet"), inputs)
        assert reference.worst_error(engine(**cast_for(engine, inputs)), expected) < TOLERANCE[precision]


def test_the_self_test_passes(empty, backend):
    """It covers tf32, CUDA graphs, weight streaming, low_vram, the runtime cache and misaligned views."""
    process = empty.start("doctor", "--self-test", f"backend={backend}")
    out, _ = process.communicate()
    assert (process.returncode, "checks passed" in out) == (0, True), out


def test_an_engine_waits_for_the_callers_stream(build, pipeline, backend):
    options = {"offload_copy": False} if backend == "migraphx" else {}
    step = build("compile:unet_fp16", source=pipeline("sd1"), backend=backend, height=64, width=64, **options)
    engine, inputs = (
        open_engine(step.outputs[0]),
        reference.random_inputs(step.spec.module.signature, step.spec.opt_sizes),
    )
    given = {name: to_torch(value, engine.device) for name, value in cast_for(engine, inputs).items()}
    expected = reference.outputs("unet", reference.load(pipeline("sd1") / "unet"), inputs)
    for stream in (torch.cuda.default_stream(engine.device), torch.cuda.Stream(engine.device)):
        with torch.cuda.stream(stream):
            late = torch.zeros_like(given["sample"])
            torch.cuda._sleep(200_000_000)
            result = engine(**given | {"sample": late.copy_(given["sample"])})["out_sample"]
            assert reference.worst_error({"out_sample": to_numpy(result)}, expected) < TOLERANCE["fp16"]


@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx"], indirect=True)
def test_no_activation_memory_is_held_between_calls(build, pipeline, backend):
    step = build("compile:vae_decoder_fp16", source=pipeline("sd1"), backend=backend, height=512, width=512)
    engine, inputs = (
        open_engine(step.outputs[0]),
        reference.random_inputs(step.spec.module.signature, step.spec.opt_sizes),
    )
    torch.cuda.reset_peak_memory_stats(engine.device)
    before = torch.cuda.memory_allocated(engine.device)
    engine(**cast_for(engine, inputs))
    assert torch.cuda.memory_allocated(engine.device) == before
    assert (
        torch.cuda.max_memory_allocated(engine.device) - before
        >= manifest(step.outputs[0])["stats"]["activation_bytes"] / 2
    )


@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx"], indirect=True)
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_small_call_takes_less_memory_than_the_profiles_largest(build, pipeline, backend, cuda_graphs):
    settings = {"source": pipeline("sd1"), "backend": backend, "batch": [1, 1, 8], "height": 512, "width": 512}
    step = build("compile:vae_decoder_fp16", **settings)
    built = manifest(step.outputs[0])["inputs"]
    if not all_backends()[backend].sizes_activations(built["shapes"], built, built["compiler version"]):
        pytest.skip("this version of TensorRT cannot resize the activations of fused layers")
    engine, peaks = open_engine(step.outputs[0], {"cuda_graphs": cuda_graphs}), []
    module = reference.load(pipeline("sd1") / "vae")
    for batch in (1, 8):
        inputs = reference.random_inputs(step.spec.module.signature, step.spec.opt_sizes | {"batch": batch})
        torch.cuda.reset_peak_memory_stats(engine.device)
        before, results = torch.cuda.memory_allocated(engine.device), engine(**cast_for(engine, inputs))
        peaks.append(torch.cuda.max_memory_allocated(engine.device) - before)
        assert reference.worst_error(results, reference.outputs("vae_decoder", module, inputs)) < TOLERANCE["fp16"]
    assert peaks[0] < peaks[1] / 2
