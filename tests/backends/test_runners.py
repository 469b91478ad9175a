"""What the runners ask of the vendors' libraries and of torch's GPU API.

Both are stand-ins, and host memory serves as the GPU's. So these check our own logic alone: see test_gpu.py.
"""

import contextlib
import gc
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from modelkiln.backends import buffers, torch_gpu
from modelkiln.backends.tensorrt import files as tensorrt_files
from modelkiln.backends.tensorrt.log import Log
from modelkiln.backends.tensorrt.runner import PlanRunner, RtxRunner
from modelkiln.errors import KilnError
from modelkiln.store.layout import lay_out

BUILT = {"graph": "digest", "shapes": {}}


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Records, in one list, the calls to TensorRT and to torch's streams and graphs."""
    monkeypatch.setenv("MODELKILN_CACHE_DIR", str(tmp_path / "cache"))
    calls = MagicMock()
    for name in ("Stream", "current_stream", "CUDAGraph", "graph", "empty_cache", "mem_get_info"):
        monkeypatch.setattr(torch.cuda, name, getattr(calls, name))
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "L4")
    trt = calls.trt
    trt.ILogger, trt.IStreamReaderV2, trt.__version__ = object, object, "1"
    engine = trt.Runtime().deserialize_cuda_engine()
    engine.device_memory_size_v2, engine.get_tensor_dtype().name = 512, "HALF"
    context, cache = engine.create_execution_context(), engine.create_runtime_config().create_runtime_cache()
    context.update_device_memory_size_for_shapes.return_value = 512
    context.get_tensor_shape.return_value, cache.serialize.return_value = (2, 3), b"kernels"
    (unread := tmp_path / "unread").write_bytes(b"0123456789")

    def start(kind=PlanRunner, **built):
        return kind(trt, unread, BUILT | built, ["y"], "cpu")

    def addresses(name):
        return [call.args[1] for call in context.set_tensor_address.call_args_list if call.args[0] == name]

    return SimpleNamespace(
        calls=calls, trt=trt, engine=engine, context=context, cache=cache, start=start, addresses=addresses, file=unread
    )


def test_weights_are_bound_once(gpu):
    slots = lay_out([("a", "F16", [3]), ("b", "BF16", [2, 2]), ("unread", "F32", [])], True)
    gpu.engine.num_io_tensors, gpu.engine.get_tensor_name = 3, ["x", "a", "b"].__getitem__
    bound = (plan := gpu.start()).bind(slots)
    for _ in range(2):
        plan({"x": torch.ones(1)})
    assert [len(gpu.addresses(name)) for name in ("a", "b", "unread", "x")] == [1, 1, 0, 2]
    assert gpu.addresses("a") + gpu.addresses("b") == [bound["a"].data_ptr(), bound["a"].data_ptr() + 256]
    assert bound["b"].dtype == torch.bfloat16
    gpu.context.set_tensor_address.return_value = False
    with pytest.raises(KilnError, match="could not bind a"):
        plan.bind(slots)


def test_weights_that_were_bound_in_inference_mode_can_be_changed_outside_it(gpu):
    with torch.inference_mode():
        bound = gpu.start().bind(lay_out([("a", "F16", [3])], True))
    buffers.fill(bound["a"], np.ones(3, np.float16))
    assert bound["a"].tolist() == [1, 1, 1]


def test_a_misaligned_view_is_copied(gpu):
    steps = torch.arange(200.0)
    aligned = steps[-steps.data_ptr() % 256 // 4 :]
    for view in (aligned[:1], aligned[1:2]):
        gpu.start()({"x": view})
    as_it_was, copied = gpu.addresses("x")
    assert as_it_was == aligned.data_ptr()
    assert not steps.data_ptr() <= copied < steps.data_ptr() + steps.nbytes


@pytest.mark.parametrize(
    ("call", "words"),
    [("set_tensor_address", "bind x"), ("set_input_shape", "take the shape of x"), ("execute_async_v3", "run")],
)
def test_a_call_that_fails_is_not_passed_over(gpu, call, words):
    getattr(gpu.context, call).return_value = False
    with pytest.raises(KilnError, match=f"could not {words}"):
        gpu.start()({"x": torch.ones(1)})


def test_an_engine_runs_on_its_own_stream_between_the_callers_work(gpu):
    plan, own, callers = gpu.start(), gpu.calls.Stream(), gpu.calls.current_stream()
    gpu.calls.reset_mock()
    (result,) = plan({"x": torch.ones(1)})
    order = [(name, *args) for name, args, _ in gpu.calls.mock_calls if name.endswith(("wait_stream", "async_v3"))]
    assert [each[1] for each in order] == [callers, own.cuda_stream, own]
    assert (order[0][0], order[2][0]) == ("Stream().wait_stream", "current_stream().wait_stream")
    assert (result.shape, result.dtype, [result.data_ptr()]) == ((2, 3), torch.float16, gpu.addresses("y"))


def test_activation_memory_is_held_only_during_a_call(gpu):
    plan = gpu.start()
    gpu.engine.create_execution_context.assert_called_with(gpu.trt.ExecutionContextAllocationStrategy.USER_MANAGED)
    assert not gpu.context.set_device_memory.called
    plan({"x": torch.ones(1)})
    address, size = gpu.context.set_device_memory.call_args.args
    assert size == 512
    assert not [
        each
        for each in gc.get_objects()
        if type(each) is torch.Tensor and each.shape == (512,) and each.data_ptr() == address
    ]


@pytest.mark.parametrize("kind", [PlanRunner, RtxRunner])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [40, 500, 40]), ({"cuda_graphs": True}, [40, 500, 40]), ({"weight_streaming": True}, [70, 512, 70])],
)
def test_a_call_gets_the_memory_that_its_own_shapes_need(gpu, kind, settings, expected):
    gpu.calls.mem_get_info.return_value, gpu.engine.streamable_weights_size = (1000, 1000), 1000
    gpu.engine.weight_streaming_scratch_memory_size = 30
    given = gpu.context.set_input_shape
    gpu.context.update_device_memory_size_for_shapes = lambda: 10 * given.call_args.args[1][0]
    plan = gpu.start(kind, **settings)
    for length in (4, 50, 4):
        plan({"x": torch.ones(length)})
    assert [call.args[1] for call in gpu.context.set_device_memory.call_args_list] == expected


def test_a_call_whose_need_tensorrt_cannot_tell_gets_the_most(gpu):
    gpu.context.update_device_memory_size_for_shapes.return_value = 0
    gpu.start()({"x": torch.ones(1)})
    assert gpu.context.set_device_memory.call_args.args[1] == 512


def test_a_plan_that_cannot_be_captured_still_runs_and_says_so(gpu, capsys):
    gpu.context.is_stream_capturable.return_value = False
    plan = gpu.start(RtxRunner, cuda_graphs=True)
    for _ in range(2):
        plan({"x": torch.ones(1)})
    assert (capsys.readouterr().err.count("cannot capture"), gpu.context.execute_async_v3.call_count) == (1, 2)


def test_doubles_reach_a_plan_as_the_floats_that_it_reads(gpu):
    plan = gpu.start(cuda_graphs=True)
    plan({"x": torch.full((3,), 0.5, dtype=torch.float64)})
    bound = plan._captured[0].inputs["x"]
    assert (bound.dtype, bound.tolist(), gpu.addresses("x")) == (torch.float32, [0.5] * 3, [bound.data_ptr()])


@pytest.mark.parametrize(("kind", "enqueued", "replayed"), [(PlanRunner, 4, 3), (RtxRunner, 3, 0)])
def test_a_cuda_graph_keeps_its_addresses_until_a_shape_changes(gpu, kind, enqueued, replayed):
    plan = gpu.start(kind, cuda_graphs=True)
    with torch.inference_mode():
        (first,) = plan({"x": torch.zeros(4)})
    (second,) = plan({"x": torch.ones(4, requires_grad=True)})
    assert plan._captured[0].inputs["x"].tolist() == [1] * 4
    assert gpu.addresses("x") == [plan._captured[0].inputs["x"].data_ptr()]
    assert len({first.data_ptr(), second.data_ptr(), *gpu.addresses("y")}) == 3
    plan({"x": torch.ones(8)})
    assert len(gpu.addresses("x")) == 2
    assert (gpu.context.execute_async_v3.call_count, gpu.calls.CUDAGraph().replay.call_count) == (enqueued, replayed)
    strategy = gpu.engine.create_runtime_config().cuda_graph_strategy
    assert (strategy is gpu.trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE) == (kind is RtxRunner)


@pytest.mark.parametrize(("free", "budget"), [(100, 0), (10e9, 9_000_000_000 - 512), (80e9, 24_000_000_000)])
def test_as_many_weights_stay_on_the_gpu_as_fit(gpu, free, budget):
    gpu.calls.mem_get_info.return_value, gpu.engine.streamable_weights_size = (free, 80e9), 24_000_000_000
    gpu.start(weight_streaming=True)
    assert gpu.engine.weight_streaming_budget_v2 == budget


def test_the_runtime_cache_passes_to_the_next_load_with_what_was_added_in_use(gpu):
    plan = gpu.start(RtxRunner, weights="first")
    gpu.cache.serialize.return_value = b"more kernels"
    del plan
    gpu.start(RtxRunner, graph="another")
    assert not gpu.cache.deserialize.called
    gpu.start(RtxRunner, weights="second")
    gpu.cache.deserialize.assert_called_once_with(b"more kernels")


def test_a_plan_is_read_as_a_stream_where_tensorrt_can(gpu):
    def read(source):
        return source.seek(-4, gpu.trt.SeekPosition.END) and source.read(3, 0)

    gpu.trt.Runtime().deserialize_cuda_engine = read
    assert tensorrt_files.load(gpu.trt, Log(gpu.trt), gpu.file, False)[1] == b"678"
    del gpu.trt.IStreamReaderV2
    gpu.trt.Runtime().deserialize_cuda_engine = bytes
    assert tensorrt_files.load(gpu.trt, Log(gpu.trt), gpu.file, False)[1] == b"0123456789"


def test_an_engine_goes_to_a_gpu_that_it_fits(monkeypatch):
    models = [("H100", 9, 0), ("L4", 8, 9), ("L40S", 8, 9), ("L4", 8, 9)]
    gpus = [SimpleNamespace(name=name, major=major, minor=minor) for name, major, minor in models]
    monkeypatch.setattr(torch, "version", SimpleNamespace(cuda="13.0", hip=None))
    answers = {"is_available": lambda: True, "device_count": gpus.__len__, "current_device": lambda: 3}
    for name, answer in (answers | {"get_device_properties": gpus.__getitem__}).items():
        monkeypatch.setattr(torch.cuda, name, answer)
    asked = [("sm90", None), ("sm89", None), ("sm89", "L40S"), ("sm89", "L4")]
    chosen = [torch_gpu.choose("NVIDIA", target.__eq__, model) for target, model in asked]
    assert chosen == ["cuda:0", "cuda:3", "cuda:2", "cuda:3"]
    with pytest.raises(KilnError, match=r"fits none of the GPUs that torch sees \(sm90, sm89"):
        torch_gpu.choose("NVIDIA", "sm86".__eq__)
    with pytest.raises(KilnError, match="Install its build for ROCm"):
        torch_gpu.choose("AMD", "gfx942".__eq__)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(KilnError, match="driver is new enough for CUDA 13"):
        torch_gpu.choose("NVIDIA", "sm89".__eq__)
