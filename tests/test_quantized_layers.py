"""Each kind of quantized layer computes what PyTorch does, in the graph and in every engine that can run here.

The layers stand side by side. In a row, one value on the other side of a code would change many in the next layer.
"""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from modelkiln.arrays import numpy_dtype
from modelkiln.backends import all_backends
from modelkiln.backends.base import Job
from modelkiln.backends.onnxruntime import SessionRunner
from modelkiln.checkpoints import operations, quantizing
from modelkiln.checkpoints.index import stored_tensors
from modelkiln.checkpoints.summary import Tensors
from modelkiln.errors import KilnError
from modelkiln.requests import ExportRequest, QuantizeRequest
from modelkiln.runtime.rounding import RoundingRunner
from modelkiln.store import digests, layout
from modelkiln.store.keys import File
from modelkiln.workers import trace, weights
from modelkiln.workers.calibrate import channel_ranges
from modelkiln.workers.compile import _without_weights
from modelkiln.workers.trace.quantizing import quantize
from modelkiln.workers.weights.evaluate import whole
from quantizing import LIMITS, on_grid, rounded_weight, slots
from reference import relative_error

GRAPH = """
<ir_version: 10, opset_import: ["": 21]>
layers (float[2,8,7,6] picture, float[2,5,128] tokens, float[3,128] rows)
=> (float[2,6,7,6] plain, float[2,6,3,3] strided, float[2,6,7,6] point, float[2,6,5,2] dilated, float[2,5,6] linear,
    float[3,6] gemm) {
    plain = Conv<pads = [1, 1, 1, 1]>(picture, plain_w, plain_b)
    strided = Conv<strides = [2, 2], pads = [0, 0, 1, 1]>(picture, strided_w)
    point = Conv(picture, point_w)
    dilated = Conv<dilations = [2, 2]>(picture, dilated_w)
    turned = Transpose<perm = [1, 0]>(linear_w)
    linear = MatMul(tokens, turned)
    gemm = Gemm<transB = 1>(rows, gemm_w, gemm_b)
}
"""
SHAPES = {"plain": (6, 8, 3, 3), "strided": (6, 8, 3, 3), "point": (6, 8, 1, 1), "dilated": (6, 8, 2, 3)}
SHAPES |= {"linear": (6, 128), "gemm": (6, 128)}
LAYERS = {
    "plain": ("picture", lambda x, w: functional.conv2d(x, w, padding=1)),
    "strided": ("picture", lambda x, w: functional.conv2d(functional.pad(x, (0, 1, 0, 1)), w, stride=2)),
    "point": ("picture", functional.conv2d),
    "dilated": ("picture", lambda x, w: functional.conv2d(x, w, dilation=2)),
    "linear": ("tokens", functional.linear),
    "gemm": ("rows", functional.linear),
}


def random(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


# Most values are near the largest, so that neighbouring products add up to more than 16 bits hold.
INPUTS = {"picture": random(2, 8, 7, 6, seed=0), "tokens": random(2, 5, 128, seed=1), "rows": random(3, 128, seed=2)}
INPUTS = {name: (3 * each).tanh() * (1 + 3 * (torch.arange(each.shape[-1]) == 1)) for name, each in INPUTS.items()}
WEIGHTS = {f"{name}.weight": (2 * random(*shape, seed=len(name))).tanh() for name, shape in SHAPES.items()}
WEIGHTS |= {f"{name}.bias": random(6, seed=9) for name in ("plain", "gemm")}


def ranges_of(x):
    """They are a little too small, so that some values are clipped."""
    return 0.9 * (x.abs().amax((0, 2, 3)) if x.ndim == 4 else x.abs().flatten(0, -2).amax(0))


def write_artifact(folder, quantization, at_run_time=False):
    model = ir.from_proto(onnx.parser.parse_model(GRAPH))
    known = {each.name: each for node in model.graph for each in node.inputs}
    stored = []
    for name, tensor in WEIGHTS.items():
        stored.append(value := known[name.replace(".weight", "_w").replace(".bias", "_b")])
        value.name, value.type, value.shape = name, ir.TensorType(ir.DataType.FLOAT), ir.Shape(tensor.shape)
    for index, node in enumerate(model.graph):
        node.name = f"node{index}"
    stored, quantized = quantize(model, stored, QuantizeRequest(quantization, (), (), None))
    found = trace._attach(model, stored, at_run_time)
    ir.save(model, folder / "model.onnx")
    (folder / "layout.json").write_text(json.dumps(layout.layout_json(found)))
    measured = {f"{name} channels": ranges_of(INPUTS[x]) for name, (x, _) in LAYERS.items()}
    measured |= {f"{name} input": ranges_of(INPUTS[x]).max().reshape(1) for name, (x, _) in LAYERS.items()}
    save_file(WEIGHTS | measured, folder / "float.safetensors")
    tensors = stored_tensors(folder / "float.safetensors")
    tensors |= quantizing.gains(quantized, lambda layer, of, _: tensors[f"{layer} {of}"])
    for layer in quantized.layers:
        tensors |= quantizing.slots_of(layer, tensors)
    weights.run(ExportRequest(File(folder / "layout.json", ""), Tensors.of(tensors)), folder)
    return found


def simulated(quantization):
    for name, (source, apply) in LAYERS.items():
        x, weight = INPUTS[source], WEIGHTS[f"{name}.weight"]
        if quantization in ("int8", "fp8"):
            step = ranges_of(x) / 127
            if quantization == "fp8":
                step = 2 ** (ranges_of(x).max() / 448).log2().ceil().reshape(1)
            step = step.reshape(-1, *[1] * (weight.ndim - 2))
            x, weight = on_grid(x / step, quantization, is_input=True), weight * step
        result = apply(x, rounded_weight(weight, "w8" if (quantization, weight.ndim) == ("w4", 4) else quantization))
        yield (result + WEIGHTS.get(f"{name}.bias", torch.zeros(1)).reshape(-1, *[1] * (weight.ndim - 2))).numpy()


def assert_simulated(runner, quantization):
    results = runner({name: each.numpy() for name, each in INPUTS.items()})
    for name, actual, expected in zip(LAYERS, results, simulated(quantization), strict=True):
        assert relative_error(actual, expected) < 1e-5, name


@pytest.mark.parametrize("quantization", LIMITS)
def test_the_graph_is_standard_and_computes_what_pytorch_does(tmp_path, monkeypatch, quantization):
    monkeypatch.setattr(digests, "PIECE", 2**10)
    write_artifact(tmp_path, quantization)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert_simulated(RoundingRunner(tmp_path / "model.onnx"), quantization)


def compiled(folder, name, quantization, at_run_time):
    found, backend = write_artifact(folder, quantization, at_run_time), all_backends()[name]
    (folder / "engine").mkdir()
    options, target = backend.resolve_options({}, "fp32"), backend.cpu_target or "cpu"
    shapes = {key: [list(each.shape)] * 3 for key, each in INPUTS.items()}
    job = Job(
        folder / "model.onnx", folder / "engine" / f"model_{quantization}.onnx", target, shapes, options, is_traced=True
    )
    backend.compile(_without_weights(job, folder / "engine", backend) if at_run_time else job)
    runner = backend.open(job.engine, options | {"target": target, "runtime_weights": at_run_time}, list(LAYERS))
    data = (folder / "weights.pb").read_bytes()
    arrays = runner.bind(found) if at_run_time else {}
    for slot, array in ((slot, arrays[slot.name]) for slot in found if at_run_time):
        array[...] = np.frombuffer(data[slot.offset :][: slot.length], numpy_dtype(slot.dtype)).reshape(array.shape)
    return runner


@pytest.mark.parametrize("at_run_time", [False, True])
@pytest.mark.parametrize(
    ("backend", "quantization"),
    [
        *(("onnxruntime", each) for each in LIMITS),
        *(pytest.param("migraphx", each, marks=pytest.mark.backend("migraphx")) for each in ("w8", "w4", "int8")),
    ],
)
def test_an_engine_computes_what_pytorch_does(tmp_path, backend, quantization, at_run_time):
    assert_simulated(compiled(tmp_path, backend, quantization, at_run_time), quantization)


def test_onnxruntimes_file_has_products_that_are_exact_on_any_cpu(tmp_path):
    compiled(tmp_path, "onnxruntime", "int8", False)
    graph = ir.load(tmp_path / "engine" / "model_int8.onnx").graph
    products = [node for node in graph if any(word in node.op_type for word in ("MatMul", "Conv", "Gemm"))]
    assert [(each.op_type, each.inputs[1].dtype) for each in products] == [
        ("MatMulIntegerToFloat", ir.DataType.UINT8)
    ] * len(LAYERS)
    assert_simulated(SessionRunner(tmp_path / "engine" / "model_int8.onnx"), "int8")


WITHOUT_VNNI = """
import numpy, pathlib
from modelkiln.backends import onnxruntime, onnxruntime_vnni
assert not onnxruntime_vnni.has_exact_signed_products()
runner = onnxruntime.OnnxRuntime().open(pathlib.Path("engine/model_int8.onnx"), {}, [])
numpy.savez("results", *runner(dict(numpy.load("inputs.npz"))))
"""


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind, whose CPU has only AVX2, is not installed")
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
    codes, scales = (torch.tensor(whole(make(*operands))) for make in (operations.codes, operations.scales))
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
