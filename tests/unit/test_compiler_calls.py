"""Stand-ins for the compilers show what each would be asked. They build nothing."""

import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import onnx
import onnx.parser
import pytest

from modelkiln.backends import all_backends
from modelkiln.backends.base import Job
from modelkiln.backends.migraphx import backend as migraphx
from modelkiln.errors import KilnError


def job(backend, folder, old=None, **options):
    options = all_backends()[backend].resolve_options({}, "fp16") | options
    text = '<ir_version: 10, opset_import: ["": 18]> relu (float[n,4] x) => (float[n,4] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), folder / "graph")
    return Job(folder / "graph", folder / "written", "sm90", {"x": [[2, 4]] * 3}, options, "H100", old)


def test_options_reach_migraphxs_module_by_keyword(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "migraphx", module := MagicMock())
    migraphx._compile_with_module(job("migraphx", tmp_path, quantize="bf16", fast_math=False))
    assert [call[0] for call in module.mock_calls] == [
        "parse_onnx", "quantize_bf16", "get_target", "parse_onnx().compile", "save", "load",
    ]  # fmt: skip
    assert module.parse_onnx.call_args.kwargs == {"map_input_dims": {"x": [2, 4]}}
    assert module.parse_onnx().compile.call_args.kwargs == {
        "offload_copy": True,
        "fast_math": False,
        "exhaustive_tune": False,
    }


@pytest.fixture
def trt(monkeypatch, tmp_path):
    monkeypatch.setenv("MODELKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "tensorrt", module := MagicMock(ILogger=object, IStreamWriter=object))
    module.IProgressMonitor = module.IStreamReaderV2 = object
    builder = module.Builder()
    builder.create_network().num_inputs = 0
    module.config = builder.create_builder_config()
    module.config.create_timing_cache().serialize.return_value = b"timings"
    module.Runtime().deserialize_cuda_engine().serialize.return_value = b""
    module.Refitter().get_missing_weights.return_value = []
    return module


def test_options_reach_tensorrt(trt, tmp_path):
    options = {"exhaustive_tune": True, "workspace_gb": 1.5, "version_compatible": True, "refit": True}
    options |= {"tf32": True, "weight_streaming": True}
    all_backends()["tensorrt"].compile(job("tensorrt", tmp_path, hardware_compatibility="ampere-plus", **options))
    assert trt.config.builder_optimization_level == 5
    assert trt.config.hardware_compatibility_level is trt.HardwareCompatibilityLevel.AMPERE_PLUS
    assert trt.config.set_memory_pool_limit.call_args.args == (trt.MemoryPoolType.WORKSPACE, 1_500_000_000)
    flags = [call.args[0] for call in trt.config.set_flag.mock_calls]
    assert flags == [
        getattr(trt.BuilderFlag, each) for each in ("REFIT", "VERSION_COMPATIBLE", "TF32", "WEIGHT_STREAMING")
    ]


@pytest.mark.parametrize(
    ("version", "largest", "is_asked"), [("10.9.0.34", 3, False), ("10.10.0.31", 3, True), ("11.1.0", 2, False)]
)
def test_tensorrt_is_asked_to_resize_activations_for_a_range(trt, tmp_path, monkeypatch, version, largest, is_asked):
    monkeypatch.setattr(backend := all_backends()["tensorrt"], "version", lambda: version)
    backend.compile(job("tensorrt", tmp_path)._replace(shapes={"x": [[2, 4], [2, 4], [largest, 4]]}))
    asked = [call.args for call in trt.config.set_preview_feature.call_args_list]
    assert asked == ([(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)] if is_asked else [])


@pytest.mark.parametrize("fails", ["parse", "build"])
def test_an_old_tensorrts_limit_on_a_tensor_gets_its_cure(trt, tmp_path, fails):
    def complain(*_):
        logger = trt.Builder.call_args.args[0]
        logger.log(MagicMock(), "conv: tensor volume exceeds 2147483647, dimensions are [1,32,512,512,512]")
        logger.log(MagicMock(), "Invalid Node")
        return False

    trt.ILogger = type("ILogger", (), {"Severity": SimpleNamespace(ERROR=1, INFO=3)})
    network_builder = trt.Builder.return_value.build_serialized_network_to_stream
    (trt.OnnxParser().parse if fails == "parse" else network_builder).side_effect = complain
    with pytest.raises(KilnError, match=r"conv: tensor volume .* Lower the batch .* upgrade TensorRT: from 10\.11"):
        all_backends()["tensorrt"].compile(job("tensorrt", tmp_path))


def test_a_plan_is_written_whole_where_there_are_no_streams(trt, tmp_path):
    del trt.Builder().build_serialized_network_to_stream
    trt.Builder().build_serialized_network.return_value = None
    with pytest.raises(KilnError, match="could not build the engine"):
        all_backends()["tensorrt"].compile(job("tensorrt", tmp_path))
    assert not (tmp_path / "written").exists()


def test_timings_pass_from_one_build_to_the_next(trt, tmp_path):
    for expected in (b"", b"timings"):
        trt.config.create_timing_cache.reset_mock()
        all_backends()["tensorrt"].compile(job("tensorrt", tmp_path))
        assert trt.config.create_timing_cache.mock_calls[0].args == (expected,)


@pytest.mark.parametrize(("refits", "note"), [(True, "refitted"), (False, "built afresh")])
def test_a_refit_that_fails_falls_back_to_a_build_and_says_so(trt, tmp_path, refits, note):
    (old := tmp_path / "old").touch()
    trt.OnnxParserRefitter().refit_from_bytes.return_value = refits
    assert all_backends()["tensorrt"].compile(job("tensorrt", tmp_path, old, refit=True))["note"].startswith(note)
    assert trt.Builder().build_serialized_network_to_stream.called != refits
