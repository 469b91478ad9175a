"""Gives the ONNX nodes for torch.nn.functional and for RoPE. See `operators` for the conventions."""

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.graph.recorder.operators import narrow, require, translates
from modelkiln.graph.recorder.recording import COMPLEX_TRANSLATIONS, Recording, Traced


def _per_axis(value: Any, count: int = 2) -> list[int]:
    return [value] * count if isinstance(value, int) else list(value)


@translates("linear")
def _linear(r: Recording, result: Traced, x: Traced, weight: Traced, bias: Any = None) -> ir.Value:
    product = r.op("MatMul", x, r.op("Transpose", weight, perm=[1, 0]))
    return product if bias is None else r.op("Add", product, bias)


@translates("conv2d", "conv3d")
def _conv(
    r: Recording,
    result: Traced,
    x: Traced,
    weight: Traced,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> ir.Value:
    require(not isinstance(padding, str), "padding given by name")
    operands = (x, weight) if bias is None else (x, weight, bias)
    strides, pads, dilations = (_per_axis(value, x.ndim - 2) for value in (stride, padding, dilation))
    geometry = {"kernel_shape": list(weight.shape[2:]), "strides": strides, "pads": pads * 2, "dilations": dilations}
    return r.op("Conv", *operands, **geometry, group=groups)


@translates("embedding")
def _embedding(
    r: Recording, result: Traced, ids: Any, table: Any, max_norm: Any = None, **for_training: Any
) -> ir.Value:
    require(max_norm is None, "an embedding with max_norm")
    return r.op("Gather", table, ids, axis=0)


@translates("layer_norm")
def _layer_norm(
    r: Recording, result: Traced, x: Traced, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> ir.Value:
    scale = r.tensor(torch.ones(shape) if weight is None else weight, x.dtype)
    shift = r.tensor(torch.zeros(shape) if bias is None else bias, x.dtype)
    return r.op("LayerNormalization", x, scale, shift, axis=-len(shape), epsilon=float(eps))


@translates("group_norm")
def _group_norm(
    r: Recording, result: Traced, x: Traced, groups: int, weight: Traced, bias: Traced, eps: float
) -> ir.Value:
    require(weight is not None and bias is not None, "a group norm with no weights")
    wide = r.tensor(x, torch.float32)
    grouped = r.op("Reshape", wide, r.ints([0, groups, -1]))
    normal = r.op("InstanceNormalization", grouped, torch.ones(groups), torch.zeros(groups), epsilon=eps)
    per_channel = r.ints([-1] + [1] * (x.ndim - 2))
    scale, shift = (r.op("Reshape", r.tensor(operand, torch.float32), per_channel) for operand in (weight, bias))
    restored = r.op("Reshape", normal, r.ints([0, *x.shape[1:]]))
    return narrow(r, r.op("Add", r.op("Mul", restored, scale), shift), result.dtype)


@translates("rms_norm")
def _rms_norm(r: Recording, result: Traced, x: Traced, shape: Sequence[int], weight: Any, eps: Any) -> ir.Value:
    require(eps is not None, "an RMS norm with no epsilon")
    wide = r.tensor(x, torch.float32)
    mean = r.op("ReduceMean", r.op("Mul", wide, wide), r.ints(range(-len(shape), 0)), keepdims=1)
    normal = r.op("Div", wide, r.op("Sqrt", r.op("Add", mean, float(eps))))
    scaled = normal if weight is None else r.op("Mul", normal, r.tensor(weight, torch.float32))
    return narrow(r, scaled, result.dtype)


@translates("normalize")
def _normalize(r: Recording, result: Traced, x: Traced, p: float, dim: int, eps: float, out: Any) -> ir.Value:
    require(p == 2 and out is None, "a norm other than Euclid's")
    wide = r.tensor(x, torch.float32)
    length = r.op("Sqrt", r.op("ReduceSum", r.op("Mul", wide, wide), r.ints([dim]), keepdims=1))
    return narrow(r, r.op("Div", wide, r.op("Max", length, eps)), result.dtype)


@translates("silu")
def _silu(r: Recording, result: Traced, x: Traced, inplace: bool = False) -> ir.Value:
    return r.op("Mul", x, r.op("Sigmoid", x))


@translates("mish")
def _mish(r: Recording, result: Traced, x: Traced, inplace: bool = False) -> ir.Value:
    wide = r.tensor(x, torch.float32)
    return narrow(r, r.op("Mul", wide, r.op("Tanh", r.op("Softplus", wide))), result.dtype)


@translates("avg_pool2d")
def _average_pool(
    r: Recording, result: Traced, x: Traced, kernel_size: Any, stride: Any = None, *more: Any
) -> ir.Value:
    require(more in ((), (0, False, True, None)), "pooling with padding, or that rounds up")
    return r.op("AveragePool", x, kernel_shape=_per_axis(kernel_size), strides=_per_axis(stride or kernel_size))


@translates("relu")
def _relu(r: Recording, result: Traced, x: Traced, inplace: bool = False) -> ir.Value:
    return r.op("Relu", x)


@translates("gelu")
def _gelu(r: Recording, result: Traced, x: Traced, approximate: str = "none") -> ir.Value:
    def times(value: Any, factor: float, dtype: torch.dtype = x.dtype) -> ir.Value:
        return r.op("Mul", value, r.tensor(factor, dtype))

    if approximate == "none":
        gate = r.op("Erf", r.op("Div", x, r.tensor(math.sqrt(2), x.dtype)))
        return r.op("Mul", times(x, 0.5), r.op("Add", gate, r.tensor(1.0, x.dtype)))
    # The cube leaves fp16's range from 41 on.
    wide = r.tensor(x, torch.float32)
    cubic = r.op("Add", wide, times(r.op("Pow", wide, 3.0), 0.044715, torch.float32))
    gate = r.op("Tanh", times(cubic, math.sqrt(2 / math.pi), torch.float32))
    return narrow(r, r.op("Mul", times(wide, 0.5, torch.float32), r.op("Add", gate, 1.0)), x.dtype)


@translates("pad")
def _pad(r: Recording, result: Traced, x: Traced, pad: Sequence[int], mode: str, value: Any) -> ir.Value:
    require(mode == "constant" and not value, "padding with anything but zeros")
    untouched = [0] * (x.ndim - len(pad) // 2)
    return r.op("Pad", x, r.ints([*untouched, *pad[-2::-2], *untouched, *pad[::-2]]), mode="constant")


@translates("interpolate")
def _interpolate(
    r: Recording, result: Traced, x: Traced, size: Any, scale_factor: Any, mode: str, **for_other_modes: Any
) -> ir.Value:
    # At twice the size, both ways of finding the nearest pixel agree.
    doubles = scale_factor in (2, (2, 2)) and mode in ("nearest", "nearest-exact")
    require(doubles or (mode == "nearest" and scale_factor is None), "resizing other than to the nearest pixel")
    if size is None:
        target = [None, torch.tensor([1.0, 1.0] + [2.0] * (x.ndim - 2))]
    else:
        target = [None, None, r.ints(result.shape)]
    return r.op("Resize", x, *target, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _mask_values(r: Recording, dtype: torch.dtype) -> tuple[ir.Value, ir.Value]:
    """Returns what a mask adds to the score of a hidden key, and to that of any other."""
    return r.tensor(torch.finfo(dtype).min, dtype), r.tensor(0.0, dtype)


@translates("scaled_dot_product_attention")
def _attention(
    r: Recording,
    result: Traced,
    query: Traced,
    key: Traced,
    value: Traced,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> ir.Value:
    require(not dropout_p, "attention with dropout")
    if enable_gqa:
        key, value = (operand.repeat_interleave(query.size(-3) // operand.size(-3), -3) for operand in (key, value))
    queries = query.value
    keys = r.op("Transpose", key, perm=[*range(key.ndim - 2), key.ndim - 1, key.ndim - 2])
    if scale != 1:
        # Scaling both sides first keeps the product within fp16's range for longer.
        root = r.tensor(math.sqrt(scale or 1 / math.sqrt(query.shape[-1])), query.dtype)
        queries, keys = r.op("Mul", queries, root), r.op("Mul", keys, root)
    scores = r.op("MatMul", queries, keys)
    is_boolean = attn_mask is not None and attn_mask.dtype == torch.bool
    if is_boolean:
        hidden, shown = _mask_values(r, query.dtype)
        scores = r.op("Add", scores, r.op("Where", attn_mask, shown, hidden))
    elif attn_mask is not None:
        scores = r.op("Add", scores, r.tensor(attn_mask, query.dtype))
    if is_causal:
        rows, columns = (r.op("Range", 0, operand.shape[-2], 1) for operand in (query, key))
        is_later = r.op("Less", r.op("Unsqueeze", rows, r.ints([1])), columns)
        hidden, shown = _mask_values(r, query.dtype)
        scores = r.op("Add", scores, r.op("Where", is_later, hidden, shown))
    attended = r.op("MatMul", r.op("Softmax", scores, axis=-1), value)
    # PyTorch gives zeros for a query that may see no key, as padding before a causal prompt is. A mask that all
    # queries share leaves them some key in every network here.
    if is_boolean and attn_mask.shape[-2] != 1:
        return r.op("Where", attn_mask.any(-1, keepdim=True), attended, r.tensor(0.0, query.dtype))
    return attended


def _paired(r: Recording, *halves: Any) -> ir.Value:
    return r.op("Concat", *(r.op("Unsqueeze", half, r.ints([-1])) for half in halves), axis=-1)


def _polar(r: Recording, result: Traced, length: Any, angle: Traced) -> ir.Value:
    require(result.dtype == torch.complex64, "a complex number of doubles")
    return _paired(r, *(r.op("Mul", length, r.op(part, angle)) for part in ("Cos", "Sin")))


def _product(r: Recording, result: Traced, left: Any, right: Any) -> ir.Value:
    is_plain = all(isinstance(side, Traced) and side.dtype == torch.complex64 for side in (left, right))
    require(is_plain, "a product of a complex number and another kind")
    (a, b), (c, d) = ([r.op("Gather", side, index, axis=-1) for index in (0, 1)] for side in (left, right))
    real = r.op("Sub", r.op("Mul", a, c), r.op("Mul", b, d))
    return _paired(r, real, r.op("Add", r.op("Mul", a, d), r.op("Mul", b, c)))


COMPLEX_TRANSLATIONS |= {
    "polar": _polar,
    "mul": _product,
    "unsqueeze": lambda r, result, x, dim: r.op("Unsqueeze", x, r.ints([dim % result.ndim])),
    "view_as_complex": lambda r, result, x: r.op("Identity", x),
    "view_as_real": lambda r, result, x: r.op("Identity", x),
}


@translates("empty_like")
def _empty(r: Recording, result: Traced, x: Traced) -> None:
    result.lanes = [None, None]


@translates("setitem")
def _fill_lane(r: Recording, _: None, x: Traced, index: Any, value: Any) -> None:
    lanes = [(Ellipsis, slice(start, None, 2)) for start in (0, 1)]
    is_lane = isinstance(index, tuple) and not any(isinstance(item, torch.Tensor) for item in index) and index in lanes
    require(x.lanes and is_lane and isinstance(value, Traced), "an assignment to part of a tensor")
    require(value.shape == (*x.shape[:-1], x.shape[-1] / 2), "an assignment that broadcasts")
    assert x.lanes
    x.lanes[lanes.index(index)] = r.tensor(value, x.dtype)
    if None not in x.lanes:
        x.bind(r.op("Reshape", _paired(r, *x.lanes), r.ints([0] * (x.ndim - 1) + [x.shape[-1]])))
        x.lanes = None
