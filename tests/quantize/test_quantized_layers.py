"""Each kind of quantized layer computes what PyTorch does, in the graph and in every engine that can run here.

The layers stand side by side. In a row, one value on the other side of a code would change many in the next layer.
"""

import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import pytest
import torch
from safetensors.torch import save_file

from modelkiln.backends import all_backends
from modelkiln.backends.base import Job
from modelkiln.backends.onnxruntime import vnni
from modelkiln.backends.onnxruntime.backend import SessionRunner
from modelkiln.errors import KilnError
from modelkiln.quantize.calibrate import channel_ranges
from modelkiln.quantize.schemes import schemes
from modelkiln.runtime.rounding import RoundingRunner
from modelkiln.stages.compile import _without_weights
from modelkiln.store import digests
from modelkiln.weights import operations
from modelkiln.weights.evaluate import whole
from modelkiln.weights.formats.index import stored_tensors
from support.gpu_passes import fill
from support.quantized_layers import (
    INPUTS,
    LAYERS,
    WEIGHTS,
    assert_simulated,
    lowered_for_tensorrt,
    random,
    write_artifact,
)
from support.quantizing import DYNAMIC, LIMITS, on_grid, rounded_weight, slots

LIKE_COMFY = [pytest.param(name, marks=pytest.mark.comfy) for name in DYNAMIC]


@pytest.mark.parametrize("quantization", [*LIMITS, *LIKE_COMFY])
def test_the_graph_is_standard_and_computes_what_pytorch_does(tmp_path, monkeypatch, quantization):
    monkeypatch.setattr(digests, "PIECE", 2**10)
    write_artifact(tmp_path, quantization)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert_simulated(RoundingRunner(tmp_path / "model.onnx"), quantization)


@pytest.mark.parametrize("at_run_time", [False, True])
@pytest.mark.parametrize("quantization", [*LIMITS, *LIKE_COMFY])
def test_the_graph_that_tensorrt_gets_computes_the_same(tmp_path, quantization, at_run_time):
    write_artifact(tmp_path, quantization)
    assert_simulated(RoundingRunner(lowered_for_tensorrt(tmp_path / "model.onnx", at_run_time)), quantization)


def compiled(folder, name, quantization, at_run_time):
    found, backend = write_artifact(folder, quantization, at_run_time), all_backends()[name]
    (folder / "engine").mkdir()
    options, target = backend.resolve_options({}, "fp32"), backend.cpu_target or "cpu"
    shapes = {key: [list(each.shape)] * 3 for key, each in INPUTS.items()}
    job = Job(folder / "model.onnx", folder / "engine" / "model.onnx", target, shapes, options, is_traced=True)
    job = job._replace(scheme=schemes()[quantization])
    figures = backend.compile(_without_weights(job, folder / "engine", backend) if at_run_time else job)
    built = figures | options | {"target": target, "runtime_weights": at_run_time}
    runner = backend.open(job.engine, built, list(LAYERS))
    if at_run_time:
        fill(runner, found, (folder / "weights.pb").read_bytes())
    return runner


@pytest.mark.parametrize("at_run_time", [False, True])
@pytest.mark.parametrize(
    ("backend", "quantization"),
    [
        *(("onnxruntime", each) for each in LIMITS),
        *(pytest.param("migraphx", each, marks=pytest.mark.backend("migraphx")) for each in ("w8", "w4", "int8")),
        pytest.param("onnxruntime", "w8a8", marks=pytest.mark.comfy),
        pytest.param("migraphx", "w8a8", marks=[pytest.mark.comfy, pytest.mark.backend("migraphx")]),
    ],
)
def test_an_engine_computes_what_pytorch_does(tmp_path, backend, quantization, at_run_time):
    assert_simulated(compiled(tmp_path, backend, quantization, at_run_time), quantization)


def test_onnxruntimes_file_has_products_that_are_exact_on_any_cpu(tmp_path):
    compiled(tmp_path, "onnxruntime", "int8", False)
    graph = ir.load(tmp_path / "engine" / "model.onnx").graph
    products = [node for node in graph if any(word in node.op_type for word in ("MatMul", "Conv", "Gemm"))]
    assert [(each.op_type, each.inputs[1].dtype) for each in products] == [
        ("MatMulIntegerToFloat", ir.DataType.UINT8)
    ] * len(LAYERS)
    assert_simulated(SessionRunner(tmp_path / "engine" / "model.onnx"), "int8")


@pytest.mark.parametrize(
    ("quantization", "recorded", "is_signed"),
    [("int8", None, True), ("int8", {"calibration": "calibrated"}, True), ("fp8", None, False), ("w8", None, False)],
    ids=["int8", "int8 of an earlier release", "fp8", "w8"],
)
def test_onnxruntime_takes_the_quicker_product_by_the_manifest(
    tmp_path, monkeypatch, quantization, recorded, is_signed
):
    changed, with_signed_weights = [], vnni.with_signed_weights
    monkeypatch.setattr(vnni, "has_exact_signed_products", lambda: True)
    monkeypatch.setattr(vnni, "with_signed_weights", lambda path: changed.append(path) or with_signed_weights(path))
    compiled(tmp_path, "onnxruntime", quantization, False)
    if recorded:
        changed.clear()
        all_backends()["onnxruntime"].open(tmp_path / "engine" / "model.onnx", recorded, list(LAYERS))
    assert bool(changed) == is_signed


WITHOUT_VNNI = """
import numpy, pathlib
from modelkiln.backends.onnxruntime import backend, vnni
assert not vnni.has_exact_signed_products()
runner = backend.OnnxRuntime().open(pathlib.Path("engine/model.onnx"), {"integer_products": 6}, [])
numpy.savez("results", *runner(dict(numpy.load("inputs.npz"))))
"""


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.valgrind
def test_int8_is_right_on_a_cpu_without_vnni(tmp_path):
    def run(inputs):
        np.savez(tmp_path / "inputs.npz", **inputs)
        command = ["valgrind", "--tool=none", sys.executable, "-c", WITHOUT_VNNI]
        subprocess.run(command, cwd=tmp_path, check=True)
        return list(np.load(tmp_path / "results.npz").values())

    compiled(tmp_path, "onnxruntime", "int8", False)
    assert_simulated(run, "int8")


@pytest.mark.parametrize("dtype", ["F16", "BF16", "F32"])
@pytest.mark.parametrize("quantization", LIMITS)
def test_a_row_of_any_size_keeps_within_half_a_step(tmp_path, quantization, dtype):
    sizes = torch.tensor([0, 1e-9, 1e-6, 1e-3, 1, 1e3])[:, None]
    save_file({"weight": (weight := random(6, 128, seed=0) * sizes)}, tmp_path / "weight")
    operands = stored_tensors(tmp_path / "weight")["weight"], operations.Grid(quantization, dtype, 1), None, None
    codes = torch.tensor(whole(operations.codes(*operands, is_packed=quantization == "w4")))
    scales = torch.tensor(whole(operations.scales(*operands, block=64 if quantization == "w4" else None)))
    if quantization == "w4":
        codes = (torch.stack([codes % 16, codes // 16], -1) + 8) % 16 - 8
    narrow = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}[dtype]
    assert torch.equal(scales.to(narrow).float(), scales)
    codes, scales = codes.reshape(*scales.shape, -1), scales[..., None]
    assert LIMITS[quantization][0] <= codes.min() <= codes.max() <= LIMITS[quantization][1]
    step = (codes.abs() / 8).clamp(min=2**-9) if quantization == "fp8" else 1
    assert ((codes * scales - weight.reshape(codes.shape)).abs() <= 0.5001 * step * scales).all()


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("quantization", LIMITS)
def test_a_weight_that_is_not_finite_is_named(tmp_path, monkeypatch, quantization, value):
    monkeypatch.setitem(WEIGHTS, "linear.weight", WEIGHTS["linear.weight"].index_fill(1, torch.tensor(5), value))
    with pytest.raises(KilnError, match=r"linear\.weight in .* holds (NaN|infinity)"):
        write_artifact(tmp_path, quantization)


def test_layers_that_read_one_value_quantize_it_once(tmp_path):
    write_artifact(tmp_path, "int8")
    gains = [name for name in slots(tmp_path) if name.endswith("input_gain")]
    assert gains == ["plain.input_gain", "linear.input_gain", "gemm.input_gain"]


@pytest.mark.parametrize("outlier", [1, 100])
def test_smoothing_helps_or_is_left_out(outlier):
    x, weight = random(512, 64, seed=0) * (1 + (outlier - 1) * (torch.arange(64) == 3)), random(32, 64, seed=1)

    def error(ranges):
        assert (ranges >= x.abs().amax(0) * 0.999).all()
        result = on_grid(x * 127 / ranges, "int8") @ rounded_weight(weight * ranges / 127, "int8").T
        return (result - x @ weight.T).norm()

    chosen = channel_ranges(x.abs().view(2, -1, 64).amax(1), x.square().mean(0), [weight])
    assert error(chosen) <= error(x.abs().max().expand(64)) / (1 if outlier == 1 else 4)


def test_a_channel_that_varies_between_pictures_is_given_room():
    halves, weight = torch.tensor([[100, 1, 1, 0], [100, 1, 0.1, 1]]), random(32, 4, seed=1)
    first, steady, varying, once = channel_ranges(halves, halves.amax(0) ** 2 / 9, [weight])
    assert steady < 10 <= varying < 100 <= min(first, once) * 1.001
