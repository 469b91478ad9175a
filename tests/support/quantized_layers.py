"""A graph with one quantized layer of each kind, side by side, and what PyTorch makes of the same."""

import json

import onnx
import onnx.parser
import onnx_ir as ir
import torch
from safetensors.torch import save_file
from torch.nn import functional

from modelkiln.backends.tensorrt import lowering
from modelkiln.graph import export, optimize
from modelkiln.quantize.layout import QuantizeRequest
from modelkiln.quantize.rewrite import quantize
from modelkiln.quantize.schemes import schemes
from modelkiln.store import layout
from modelkiln.weights.export import write_weights
from modelkiln.weights.formats.index import stored_tensors
from support import comfy_files
from support.quantizing import DYNAMIC, on_grid, rounded_weight
from support.reference import relative_error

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


def write_artifact(folder, quantization, at_run_time=False, dtype=ir.DataType.FLOAT):
    model = ir.from_proto(onnx.parser.parse_model(GRAPH.replace("float[", f"{dtype.name.lower()}[")))
    known = {each.name: each for node in model.graph for each in node.inputs}
    stored = []
    for name, tensor in WEIGHTS.items():
        stored.append(value := known[name.replace(".weight", "_w").replace(".bias", "_b")])
        value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(tensor.shape)
    for index, node in enumerate(model.graph):
        node.name = f"node{index}"
    stored, quantized = quantize(model, stored, schemes()[quantization], QuantizeRequest(quantization, (), (), None))
    found = export._attach([(model, stored)], (), at_run_time)
    ir.save(model, folder / "model.onnx")
    (folder / "layout.json").write_text(json.dumps(layout.layout_json(found)))
    measured = {f"{name} channels": ranges_of(INPUTS[x]) for name, (x, _) in LAYERS.items()}
    measured |= {f"{name} input": ranges_of(INPUTS[x]).max().reshape(1) for name, (x, _) in LAYERS.items()}
    save_file(WEIGHTS | measured, folder / "float.safetensors")
    tensors = stored_tensors(folder / "float.safetensors")
    tensors |= schemes()[quantization].gains(quantized, lambda layer, of, _: tensors[f"{layer} {of}"])
    for layer in quantized.layers:
        tensors |= schemes()[layer.quantization].slots(layer, tensors)
    write_weights(folder / "layout.json", tensors, folder)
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
        own = "w8" if weight.ndim == 4 and quantization in ("w4", *DYNAMIC) else quantization
        result = comfy_files.linear(x, weight, own) if own in DYNAMIC else apply(x, rounded_weight(weight, own))
        yield (result + WEIGHTS.get(f"{name}.bias", torch.zeros(1)).reshape(-1, *[1] * (weight.ndim - 2))).numpy()


def assert_simulated(runner, quantization):
    results = runner({name: each.numpy() for name, each in INPUTS.items()})
    for name, actual, expected in zip(LAYERS, results, simulated(quantization), strict=True):
        assert relative_error(actual, expected) < 1e-5, name


def lowered_for_tensorrt(path, at_run_time):
    """Returns a graph as TensorRT is given it, but with its weights put back."""
    model = ir.load(path)
    hidden = optimize.hide_weights(model.graph) if at_run_time else {}
    lowering.lower(model, narrow_norms=True, has_bf16=True)
    optimize._restore_weights(model.graph, hidden)
    ir.save(model, lowered := path.with_name("lowered.onnx"))
    return lowered
