"""Choosing a backend and passing options to it.

Stand-ins for the vendors' libraries test our own logic here. They show nothing about the libraries, and
write no engine: what a real compiler does is in test_engines.py and test_gpu.py.
"""

import os
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from modelkiln.backends import all_backends, devices, migraphx
from modelkiln.backends.base import Job
from modelkiln.backends.placement import place
from modelkiln.builder.scan import Scan
from modelkiln.errors import KilnError
from modelkiln.stages.compile import with_old_weights
from test_faults import Driver
from workspace import manifest, write_script

RTX = {"backend": "tensorrt-rtx", "target": "sm89"}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def equip(nvidia="", amd=(), **environment):
        write_script(tmp_path / "bin" / "nvidia-smi", f"printf '{nvidia}'")
        monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
        for index, version in enumerate([0, *amd]):  # The first node is the CPU.
            (tmp_path / "kfd" / str(index)).mkdir(parents=True, exist_ok=True)
            (tmp_path / "kfd" / str(index) / "properties").write_text(f"gfx_target_version {version}\n")
        monkeypatch.setattr(devices, "KFD_NODES", tmp_path / "kfd")
        for name in ("CUDA", "HIP", "ROCR"):
            monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        forget()

    def forget():
        devices.nvidia_gpus.cache_clear()
        devices.amd_gpus.cache_clear()

    yield equip
    forget()


TWO_NVIDIA = "GPU-aaa, 9.0, NVIDIA H100\\nGPU-bbb, 8.9, NVIDIA L4\\n"


def test_gpus_are_found_as_their_runtimes_would_find_them(machine):
    machine(TWO_NVIDIA, amd=[90402, 90010, 110000])
    assert devices.describe(devices.nvidia_gpus() + devices.amd_gpus()) == "sm90, sm89, gfx942, gfx90a, gfx1100"
    assert all_backends()["tensorrt"].target("sm89").gpu.selector == (("CUDA_VISIBLE_DEVICES", "GPU-bbb"),)
    assert all_backends()["tensorrt-rtx"].target("auto").name == "sm89"
    machine(TWO_NVIDIA, amd=[90402, 90010, 110000], CUDA_VISIBLE_DEVICES="1", HIP_VISIBLE_DEVICES="2,0")
    assert devices.describe(devices.nvidia_gpus() + devices.amd_gpus()) == "sm89, gfx1100, gfx942"
    with pytest.raises(KilnError, match="none here fits target=sm90"):
        all_backends()["tensorrt"].target("sm90")


@pytest.mark.parametrize(
    ("hardware", "installed", "chosen"),
    [
        ({"amd": [90402]}, "migraphx tensorrt tensorrt-rtx", "migraphx"),
        ({"nvidia": TWO_NVIDIA}, "migraphx tensorrt tensorrt-rtx", "tensorrt"),
        ({"nvidia": TWO_NVIDIA}, "tensorrt-rtx", "tensorrt-rtx"),
        ({}, "migraphx tensorrt tensorrt-rtx", "tensorrt-rtx"),
        ({}, "migraphx tensorrt", "onnxruntime"),
    ],
)
def test_auto(machine, monkeypatch, hardware, installed, chosen):
    machine(**hardware)
    for backend in all_backends().values():
        monkeypatch.setattr(type(backend), "version", lambda self: "1" if self.name in installed.split() else None)
    assert place("auto", "auto").backend.name == chosen


def test_auto_goes_by_a_target_that_is_named(machine, monkeypatch):
    machine(TWO_NVIDIA, amd=[90402])
    for backend in all_backends().values():
        monkeypatch.setattr(type(backend), "version", lambda self: "1")
    chosen = {"sm90": "tensorrt", "sm86": "tensorrt-rtx", "gfx942": "migraphx", "ref": "migraphx", "cpu": "onnxruntime"}
    assert {target: place("auto", target).backend.name for target in chosen} == chosen
    assert "none here fits target=gfx90a" in str(place("auto", "gfx90a").refusal)


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
def test_each_option_gives_an_engine_of_its_own(build, pipeline):
    variants = [{}, {"optimization_level": 0}, {"workspace_gb": 2}, {"exhaustive_tune": True}]
    steps = [build("compile:text_encoder_fp16", source=pipeline("sd1"), **RTX, **each) for each in variants]
    assert len({step.outputs[0] for step in steps}) == len({manifest(step.outputs[0])["key"] for step in steps}) == 4
    assert [len(step.outputs[0].stem.removeprefix("model_b1_l77_fp16")) for step in steps] == [0, 9, 9, 4]


@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (RTX | {"fast_math": False}, "tensorrt-rtx has no fast_math. Remove it: it is a setting of migraphx"),
        (RTX | {"hardware_compatibility": "ampere_plus"}, "has no hardware_compatibility"),
        (RTX | {"quantize": True}, "has no quantize"),
        (RTX | {"refit": True}, "only where there is a GPU"),
        (RTX | {"exhaustive_tune": True, "optimization_level": 1}, "Set only one"),
        (RTX | {"target": "sm90"}, "no target 'sm90'"),
        ({"backend": "onnxruntime", "workspace_gb": 1}, "has no workspace_gb"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(build, pipeline, machine, settings, words):
    machine()
    with pytest.raises(KilnError, match=words):
        build("compile:text_encoder_fp16", source=pipeline("sd1"), **settings)


@pytest.mark.backend("migraphx")
def test_options_reach_the_driver(kiln, tmp_path):
    kiln.env["MODELKILN_MIGRAPHX_DRIVER"] = (driver := Driver(tmp_path / "driver")).path
    driver.behave(f'echo "$@" >{tmp_path}/arguments')
    flags = {"--enable-offload-copy", "--disable-fast-math", "--exhaustive-tune"}
    for options, expected in [
        ("", {"--enable-offload-copy"}),
        ("offload_copy=no fast_math=no exhaustive_tune=yes", {"--disable-fast-math", "--exhaustive-tune"}),
    ]:
        kiln.run("compile:unet_fp16", *f"backend=migraphx target=ref height=64 width=64 {options}".split())
        assert flags & set((tmp_path / "arguments").read_text().split()) == expected


def job(backend, folder, old=None, **options):
    options = all_backends()[backend].resolve_options({}, "fp16") | options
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
    monkeypatch.setitem(sys.modules, "tensorrt", module := MagicMock(ILogger=object))
    builder = module.Builder()
    builder.create_network().num_inputs = 0
    builder.build_serialized_network.return_value = b""
    module.config = builder.create_builder_config()
    module.config.create_timing_cache().serialize.return_value = b"timings"
    module.Runtime().deserialize_cuda_engine().serialize.return_value = b""
    module.Refitter().get_missing_weights.return_value = []
    return module


def test_options_reach_tensorrt(trt, tmp_path):
    options = {"exhaustive_tune": True, "workspace_gb": 1.5, "version_compatible": True, "refit": True}
    all_backends()["tensorrt"].compile(job("tensorrt", tmp_path, hardware_compatibility="ampere-plus", **options))
    assert trt.config.builder_optimization_level == 5
    assert trt.config.hardware_compatibility_level is trt.HardwareCompatibilityLevel.AMPERE_PLUS
    assert trt.config.set_memory_pool_limit.call_args.args == (trt.MemoryPoolType.WORKSPACE, 1_500_000_000)
    flags = [call.args[0] for call in trt.config.set_flag.mock_calls]
    assert flags == [trt.BuilderFlag.REFIT, trt.BuilderFlag.VERSION_COMPATIBLE]


def test_timings_pass_from_one_build_to_the_next(trt, tmp_path):
    for expected in (b"", b"timings"):
        trt.config.create_timing_cache.reset_mock()
        all_backends()["tensorrt"].compile(job("tensorrt", tmp_path))
        assert trt.config.create_timing_cache.mock_calls[0].args == (expected,)


@pytest.mark.parametrize(("refits", "note"), [(True, "refitted"), (False, "built afresh")])
def test_a_refit_that_fails_falls_back_to_a_build_and_says_so(trt, tmp_path, refits, note):
    (old := tmp_path / "old").touch()
    trt.OnnxParserRefitter().refit_from_file.return_value = refits
    assert all_backends()["tensorrt"].compile(job("tensorrt", tmp_path, old, refit=True)).startswith(note)
    assert trt.Builder().build_serialized_network.called != refits


def test_only_an_engine_that_differs_in_its_weights_alone_is_offered_for_refitting(build, pipeline):
    step = build("compile:text_encoder_fp32", source=pipeline("sd1"), backend="onnxruntime")
    inputs = Scan().action(step.step).inputs

    def offered(**changes):
        return with_old_weights(step.outputs[0], SimpleNamespace(inputs=inputs | changes))

    assert offered(weights="new") == step.outputs[0]
    assert offered(weights="new", graph="new") is None
    step.outputs[0].write_bytes(b"")
    assert offered(weights="new") is None
