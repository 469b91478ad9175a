"""Choosing a backend and passing options to it.

Stand-ins for the vendors' libraries test our own logic here. They show nothing about the libraries, and
write no engine: what a real compiler does is in test_engines.py and test_gpu.py.
"""

import contextlib
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnx.parser
import onnx_ir as ir
import pytest

import modelkiln
from modelkiln.backends import all_backends, devices
from modelkiln.backends.base import Job
from modelkiln.backends.placement import place
from modelkiln.builder.scan import Scan
from modelkiln.errors import KilnError
from modelkiln.graph.optimize import hide_weights
from modelkiln.quantize.schemes import schemes
from modelkiln.stages.compile import with_old_weights
from support import quantized_layers
from support.processes import Driver
from support.workspace import manifest

RTX = {"backend": "tensorrt-rtx", "target": "sm89"}


H100 = "GPU-aaa, 9.0, NVIDIA H100\\n"
TWO_NVIDIA = H100 + "GPU-bbb, 8.9, NVIDIA L4\\n"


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
    ("variables", "given", "largest"),
    [
        ({}, "123", {"gfx1100": 48, "gfx1103": 8}),
        ({"HIP_VISIBLE_DEVICES": "1"}, "123", {"gfx1100": 24, "gfx1103": None}),
        ({"HSA_OVERRIDE_GFX_VERSION_1": "11.0.0"}, "3", {"gfx1100": 8, "gfx1103": None}),
    ],
)
def test_only_the_amd_gpus_that_rocm_would_use_count_for_memory(machine, tmp_path, variables, given, largest):
    machine(amd=[110000, 110000, 110003], **variables)
    for node, size in zip("123", (48, 24, 8), strict=True):
        (bank := tmp_path / "kfd" / node / "mem_banks" / "0").mkdir(parents=True)
        (bank / "properties").write_text(f"size_in_bytes {size}\n")
        if node not in given:  # A container cannot read it.
            (tmp_path / "kfd" / node / "properties").unlink()
    assert {target: devices.largest_memory(target) for target in largest} == largest


def pretend_installed(monkeypatch, names):
    for backend in all_backends().values():
        monkeypatch.setattr(type(backend), "version", lambda self: "1" if self.name in names.split() else None)


@pytest.mark.parametrize("word", ["MIG-1f2e", "MIG-GPU-bbb/1/0"])
def test_a_mig_id_names_a_slice_of_its_gpu(machine, word):
    listed = "GPU 0: NVIDIA H100 (UUID: GPU-aaa)\\n  MIG 1g.10gb Device 0: (UUID: MIG-9c)\\n"
    listed += "GPU 1: NVIDIA L4 (UUID: GPU-bbb)\\n  MIG 1g.10gb Device 0: (UUID: MIG-1f2e)\\n"
    machine(TWO_NVIDIA, listed=listed, CUDA_VISIBLE_DEVICES=word)
    (gpu,) = devices.nvidia_gpus()
    assert (gpu.architecture, gpu.selector) == ("sm89", (("CUDA_VISIBLE_DEVICES", word),))
    assert "/" not in gpu.identity


@pytest.mark.parametrize(
    ("hardware", "installed", "named", "words"),
    [
        ({"nvidia": H100}, "tensorrt-rtx", "auto", "H100 (sm90). For that GPU, use backend=tensorrt. In the"),
        ({"nvidia": H100}, "tensorrt tensorrt-rtx", "tensorrt-rtx", "For that GPU, use backend=tensorrt"),
        ({"nvidia": H100}, "onnxruntime", "auto", "tensorrt is not installed"),
        ({"amd": [90402]}, "tensorrt-rtx", "auto", "gfx942 GPU, and migraphx is not installed"),
        ({"nvidia": H100}, "tensorrt tensorrt-rtx", "auto", None),
        ({"nvidia": H100}, "onnxruntime", "onnxruntime", None),
        ({"nvidia": TWO_NVIDIA}, "tensorrt-rtx", "auto", None),
        ({}, "tensorrt-rtx", "auto", None),
    ],
)
def test_an_engine_that_will_not_run_on_this_machines_gpu_is_pointed_out(
    machine, monkeypatch, hardware, installed, named, words
):
    machine(**hardware)
    pretend_installed(monkeypatch, installed)
    misfit = place(named, "auto").misfit
    assert words in misfit if words else misfit is None
    assert place("tensorrt-rtx", "sm89").misfit is None


@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.skipif(all_backends()["tensorrt"].is_installed(), reason="TensorRT would serve that GPU")
@pytest.mark.slow
def test_a_build_a_load_and_doctor_name_the_cure_on_an_h100(kiln, machine, monkeypatch):
    machine(H100)
    kiln.settings('source = "model"\nheight = 64\nwidth = 64\n')
    built, doctor = kiln.run("compile:text_encoder_fp32"), kiln.attempt("doctor")
    for text in (built.out + built.err, doctor.out):
        assert " ".join(text.split()).count("For that GPU, use backend=tensorrt") == 1
    assert doctor.code == 1
    monkeypatch.chdir(kiln.folder)
    with pytest.raises(KilnError, match="sm90, which only backend=tensorrt builds for"):
        modelkiln.load("text_encoder_fp32")


@pytest.mark.parametrize(
    ("gpus", "variables", "is_uncertain"),
    [
        (TWO_NVIDIA, {"CUDA_VISIBLE_DEVICES": "1"}, True),
        (TWO_NVIDIA, {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, False),
        (TWO_NVIDIA, {"CUDA_VISIBLE_DEVICES": "GPU-bbb"}, False),
        (H100 * 2, {"CUDA_VISIBLE_DEVICES": "1"}, False),
    ],
)
def test_cuda_may_number_unlike_gpus_in_another_order(machine, gpus, variables, is_uncertain):
    machine(gpus, **variables)
    assert devices.has_uncertain_order() == is_uncertain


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
    pretend_installed(monkeypatch, installed)
    assert place("auto", "auto").backend.name == chosen


def test_auto_goes_by_a_target_that_is_named(machine, monkeypatch):
    machine(TWO_NVIDIA, amd=[90402])
    pretend_installed(monkeypatch, " ".join(all_backends()))
    chosen = {"sm90": "tensorrt", "sm86": "tensorrt-rtx", "gfx942": "migraphx", "ref": "migraphx", "cpu": "onnxruntime"}
    assert {target: place("auto", target).backend.name for target in chosen} == chosen
    assert "none here fits target=gfx90a" in str(place("auto", "gfx90a").refusal)


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
def test_each_option_gives_an_engine_of_its_own(build, pipeline):
    variants = [{}, {"optimization_level": 0}, {"workspace_gb": 2}, {"exhaustive_tune": True}]
    variants += [{"tf32": True}, {"weight_streaming": True}]
    steps = [build("compile:text_encoder_fp16", source=pipeline("sd1"), **RTX, **each) for each in variants]
    assert len({step.outputs[0] for step in steps}) == len({manifest(step.outputs[0])["key"] for step in steps}) == 6
    assert [len(step.outputs[0].stem.removeprefix("model_b1_l77_fp16")) for step in steps] == [0, 9, 9, 4, 9, 9]


@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (RTX | {"fast_math": False}, "tensorrt-rtx has no fast_math. Remove it: it is a setting of migraphx"),
        (RTX | {"hardware_compatibility": "ampere_plus"}, "has no hardware_compatibility"),
        (RTX | {"quantize": True}, "has no quantize"),
        (RTX | {"refit": True}, "only where there is a GPU"),
        (RTX | {"exhaustive_tune": True, "optimization_level": 1}, "Set only one"),
        (RTX | {"target": "sm90"}, r"no target 'sm90'.* need backend=tensorrt\.$"),
        (RTX | {"target": "sm_89"}, "Did you mean 'sm89'"),
        (RTX | {"target": "sm75+sm86", "tf32": True}, "tf32 needs a GPU from sm80 on"),
        (RTX | {"weight_streaming": True, "cuda_graphs": True}, "Remove cuda_graphs"),
        (RTX | {"weight_streaming": True, "runtime_weights": True}, "no weights to stream"),
        ({"backend": "onnxruntime", "cuda_graphs": True}, "has no cuda_graphs"),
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
    text = '<ir_version: 10, opset_import: ["": 18]> relu (float[n,4] x) => (float[n,4] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), folder / "graph")
    return Job(folder / "graph", folder / "written", "sm90", {"x": [[2, 4]] * 3}, options, "H100", old)


def test_classic_tensorrt_has_no_w8_and_says_so_before_any_work(build, pipeline, machine, monkeypatch, tmp_path):
    machine(H100)
    pretend_installed(monkeypatch, "tensorrt")
    assert all_backends()["tensorrt"].quantizations("sm90", {}) == ["w4", "int8", "fp8", "w8a8"]
    with pytest.raises(KilnError, match=r"tensorrt has no w8 for sm90\. Build unet_w4, or use backend=tensorrt-rtx"):
        build("compile:unet_w8", source=pipeline("sd1"), backend="tensorrt")
    assert not list(tmp_path.rglob("*.onnx"))


def test_w4_at_run_time_is_refused_before_any_work_on_an_old_tensorrt(build, pipeline, machine, monkeypatch, tmp_path):
    machine(H100)
    monkeypatch.setattr(backend := all_backends()["tensorrt"], "version", lambda: "10.12.0.36")
    with pytest.raises(KilnError, match=r"Remove runtime_weights, or upgrade to TensorRT 10\.13"):
        build("compile:unet_w4", source=pipeline("sd1"), backend="tensorrt", runtime_weights=True)
    assert not list(tmp_path.rglob("*.onnx"))
    backend.check_scheme(schemes()["w4"], "10.13.0.35", has_runtime_weights=True)


@pytest.mark.parametrize(
    ("backend", "quantization", "at_run_time", "is_refused"),
    [
        ("tensorrt", "w4", True, True),
        ("tensorrt", "w4", False, False),
        ("tensorrt", "int8", True, False),
        ("tensorrt", "fp8", True, False),
        ("tensorrt-rtx", "w4", True, False),
    ],
)
def test_classic_tensorrt_takes_no_scale_for_each_channel_at_run_time(
    tmp_path, backend, quantization, at_run_time, is_refused
):
    quantized_layers.write_artifact(tmp_path, quantization)
    model = ir.load(tmp_path / "model.onnx")
    weights = {weight.name for weight in hide_weights(model.graph)} if at_run_time else set()
    ir.save(model, graph := tmp_path / "compiled.onnx")
    refusal = pytest.raises(KilnError, match=r"has 8-bit weights.* Remove runtime_weights, or name such layers")
    with refusal if is_refused else contextlib.nullcontext():
        assert all_backends()[backend].graph_for(job(backend, tmp_path)._replace(graph=graph, weights=weights))[0]


@pytest.mark.backend("tensorrt-rtx")
def test_a_stream_that_cannot_be_written_is_reported(tmp_path):
    with pytest.raises(OSError, match="No space left"):
        all_backends()["tensorrt-rtx"].compile(
            job("tensorrt-rtx", tmp_path)._replace(engine=Path("/dev/full"), target="sm89")
        )


def test_only_an_engine_that_differs_in_its_weights_alone_is_offered_for_refitting(build, pipeline):
    step = build("compile:text_encoder_fp32", source=pipeline("sd1"), backend="onnxruntime")
    inputs = Scan().action(step.step).inputs

    def offered(**changes):
        return with_old_weights(step.outputs[0], SimpleNamespace(inputs=inputs | changes))

    assert offered(weights="new") == step.outputs[0]
    assert offered(weights="new", graph="new") is None
    step.outputs[0].write_bytes(b"")
    assert offered(weights="new") is None
