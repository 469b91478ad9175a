"""Our streams, buffers, calibration and pipelines on a real GPU, with torch and none of the vendors' compilers."""

import math
from types import SimpleNamespace
from unittest.mock import MagicMock

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import modelkiln
from modelkiln import KilnError
from modelkiln.backends import all_backends, buffers, copying
from modelkiln.backends.tensorrt.runner import PlanRunner
from modelkiln.runtime.low_vram import LowVramRunner
from modelkiln.store.layout import lay_out
from modelkiln.util.arrays import numpy_dtype
from support import any_pipelines, drawing, miniatures, observed_families, reference, torch_plugin
from support.chains import DEEP_FLUX, flux_inputs
from support.quantizing import few_prompts
from support.workspace import manifest, new_cache

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")]
WIDTH, DELAY = 256, 100_000_000
SLOTS = lay_out([("w", "F32", [WIDTH])], True)


def at_address(address, shape):
    described = {"data": (address, False), "shape": shape, "typestr": "<f4", "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=described), device="cuda")


class Context:
    """Stands in for TensorRT's. After a delay, it computes `y = x * w + x` at the addresses that it was given."""

    def __init__(self):
        self._addresses = {}

    def set_input_shape(self, name, shape):
        self._shape = shape
        return True

    def get_tensor_shape(self, name):
        return self._shape

    def update_device_memory_size_for_shapes(self):
        return 4 * math.prod(self._shape)

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def set_device_memory(self, address, size):
        self._addresses["scratch"] = address

    def execute_async_v3(self, stream):
        x, y, scratch = (at_address(self._addresses[name], self._shape) for name in ("x", "y", "scratch"))
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            torch.mul(x, at_address(self._addresses["w"], (WIDTH,)), out=scratch)
            torch.cuda._sleep(DELAY)
            torch.add(scratch, x, out=y)
        return True


@pytest.fixture
def start(tmp_path):
    trt = MagicMock(ILogger=object, IStreamReaderV2=object)
    engine = trt.Runtime().deserialize_cuda_engine()
    engine.create_execution_context = lambda _: Context()
    engine.num_io_tensors, engine.get_tensor_name, engine.get_tensor_dtype().name = 3, "xyw".__getitem__, "FLOAT"
    (unread := tmp_path / "unread").touch()

    def load(low_vram=False, **built):
        if low_vram:
            return LowVramRunner(unread, lambda path: PlanRunner(trt, path, built, ["y"], "cuda"))
        return PlanRunner(trt, unread, built, ["y"], "cuda")

    return load


@pytest.mark.parametrize("settings", [{}, {"cuda_graphs": True}, {"low_vram": True}], ids=str)
@pytest.mark.parametrize("has_own_stream", [False, True])
def test_a_call_runs_between_the_callers_work_though_its_inputs_and_weights_are_reused(start, settings, has_own_stream):
    runner, random, pairs = start(**settings), np.random.default_rng(0), []
    with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None):
        bound = runner.bind(SLOTS)
        for rows in (3, 3, 5, 5, 3):
            x, w = random.standard_normal((rows, WIDTH), np.float32), random.standard_normal(WIDTH, np.float32)
            if settings.get("low_vram"):
                runner.unload()
            buffers.fill(bound["w"], w)
            ready, late = torch.tensor(x, device="cuda"), torch.zeros(x.shape, device="cuda")
            torch.cuda._sleep(DELAY)
            (y,) = runner({"x": late.copy_(ready)})
            pairs.append((y.clone(), x * w + x))
            del late, y
            for _ in range(4):
                torch.full(x.shape, math.nan, device="cuda")
        for actual, expected in pairs:
            np.testing.assert_allclose(actual.cpu(), expected, atol=1e-6)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_calls_and_changes_of_weights_wait_for_the_calls_of_other_streams(start, cuda_graphs):
    runner, results = start(cuda_graphs=cuda_graphs), []
    weight = runner.bind(SLOTS)["w"]
    for number in range(6):
        with torch.cuda.stream(torch.cuda.Stream()):
            if number % 3 == 0:
                buffers.fill(weight, np.full(WIDTH, number + 1, np.float32))
            results += runner({"x": torch.full((2, WIDTH), float(number), device="cuda")})
    torch.cuda.synchronize()
    assert [result.unique().tolist() for result in results] == [[0], [2], [4], [15], [20], [25]]


def test_a_call_leaves_only_its_results_in_the_gpus_memory(start):
    runner, x = start(), torch.ones(1024, WIDTH, device="cuda")
    runner.bind(SLOTS)
    before = torch.cuda.memory_allocated()
    (y,) = runner({"x": x})
    assert torch.cuda.memory_allocated() == before + y.nbytes


def test_weights_of_every_type_keep_their_bytes_on_the_gpu():
    slots = lay_out([(dtype, dtype, [3, 8]) for dtype in ("F32", "F16", "BF16", "I8", "U8", "F8_E4M3", "I64")], True)
    with torch.inference_mode():
        tensors = buffers.on_device(slots, "cuda")
    data = {slot.name: np.random.default_rng(0).integers(0, 100, slot.length, np.uint8) for slot in slots}
    for slot in slots:
        buffers.fill(tensors[slot.name], data[slot.name].view(numpy_dtype(slot.dtype)).reshape(slot.shape))
    for name, tensor in tensors.items():
        assert tensor.data_ptr() % 256 == 0
        assert tensor.view(torch.uint8).flatten().tolist() == data[name].tolist()


def test_weights_that_do_not_fit_the_gpu_are_refused():
    with pytest.raises(KilnError, match=r"no room for 4\.0 TB"):
        buffers.on_device(lay_out([("w", "F32", [10**6, 10**6])], True), "cuda")


@pytest.mark.parametrize("share", [0.6, 0], ids=["on the GPU", "layers on the host"])
@pytest.mark.parametrize(("name", "component"), [("sd2", "unet"), ("z_image", "transformer"), ("wan", "transformer")])
def test_a_calibration_on_the_gpu_is_nearly_that_of_the_cpu(
    build, pipeline, tmp_path, monkeypatch, name, component, share
):
    settings = few_prompts(tmp_path, name) | ({"prediction_type": "v"} if name == "sd2" else {})
    monkeypatch.setattr("modelkiln.quantize.eager._SHARE_FOR_WEIGHTS", share)
    ranges = {}
    for device in ("cuda:0", "cpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda device=device: device != "cpu")
        monkeypatch.setenv("MODELKILN_CACHE_DIR", str(new_cache(tmp_path / device[:3])))
        (file,) = build(f"calibrate:{component}", source=pipeline(name), **settings).outputs
        assert manifest(file)["stats"]["device"] == device
        ranges[device] = load_file(file)
        file.unlink()
    assert ranges["cpu"].keys() == ranges["cuda:0"].keys()
    ratios = torch.cat([ranges["cuda:0"][key] / ranges["cpu"][key] for key in ranges["cpu"] if "input_range" in key])
    assert 0 < (ratios - 1).abs().median() < 0.02


def on_the_gpu():
    return {"generator": torch.Generator("cuda").manual_seed(7)}


@pytest.mark.parametrize("name", ["sd2", "sdxl", "sd3", "flux_xlabs", "flux2_klein", "z_image", "qwen_image", "wan"])
def test_a_pipeline_that_is_moved_to_the_gpu_draws_what_diffusers_draws_there(in_the_project, pipeline, name):
    own = miniatures.settings(name)
    ours = modelkiln.pipeline(source=pipeline(name), **drawing.ORT | own).to("cuda")
    theirs = drawing.theirs(pipeline(name)).to("cuda")
    spelt = {"frames": "num_frames", "sequence_length": "max_sequence_length"}
    given = {spelt.get(key, key): value for key, value in own.items()}
    assert ours.device.type == "cuda"
    drawing.assert_same_picture(*(drawing.drawn(pipe, "fox", **given, **on_the_gpu()) for pipe in (ours, theirs)))
    if name == "sdxl":
        editors = map(diffusers.AutoPipelineForImage2Image.from_pipe, (ours, theirs))
        given = {"image": any_pipelines.picture(64, 96), "strength": 0.7, "height": None, "width": None}
        drawing.assert_same_picture(*(drawing.drawn(pipe, "fox", **given, **on_the_gpu()) for pipe in editors))


@pytest.mark.parametrize("name", ["krea2", "qwen_image21", "ltx2", "minimax_h3", "flux3"])
def test_an_observed_pipeline_that_is_moved_to_the_gpu_does_too(in_the_project, observed_family, name):
    given = {"prompt": "red fox", "height": 32, "width": 64, "num_inference_steps": 3}
    settings = observed_families.settings(name, source=str(observed_family(name)), height=32, width=64)
    ours, theirs = modelkiln.pipeline(**settings), observed_families.theirs(observed_family(name))
    with torch.backends.cudnn.flags(True, allow_tf32=False):
        actual = observed_families.made(ours.to("cuda"), **given, **on_the_gpu())
        given |= observed_families.call_for_diffusers(name)
        observed_families.assert_alike(actual, observed_families.made(theirs.to("cuda"), **given, **on_the_gpu()))


@pytest.mark.parametrize("pinnable", [0, 10**9])
@pytest.mark.parametrize("share", [1, 2, 100])
def test_a_split_engines_copies_wait_for_a_slow_gpu(build, compiled_here, tmp_path, monkeypatch, pinnable, share):
    monkeypatch.chdir(tmp_path)
    settings = {"transformer": str(miniatures.write_part(tmp_path / "flux", DEEP_FLUX)), "backend": "onnxruntime"}
    on_cpu = modelkiln.load("transformer_fp32", split="blocks", **settings)
    expected = [on_cpu(**flux_inputs(seed)) for seed in range(3)]

    class Slow(torch_plugin.TorchRunner):
        def __call__(self, inputs):
            torch.cuda._sleep(DELAY // 10)
            return super().__call__(inputs)

    monkeypatch.setitem(all_backends(), "onnxruntime", torch_plugin.BACKEND)
    monkeypatch.setattr(torch_plugin, "TorchRunner", Slow)
    monkeypatch.setattr(copying, "_pinnable_bytes", lambda: pinnable)
    monkeypatch.setenv("MODELKILN_CACHE_DIR", str(new_cache(tmp_path / "cache")))
    budget = share * manifest(on_cpu.path)["stats"]["least_weight_bytes"] / 1e9
    engine = modelkiln.load("transformer_fp32", split="blocks", artifacts="gpu", weights_memory_gb=budget, **settings)
    assert engine.device == "cuda"
    for seed in (0, 1, 0, 2, 1):
        with torch.cuda.stream(torch.cuda.Stream()):
            assert reference.worst_error(engine(**flux_inputs(seed)), expected[seed]) < 1e-4
