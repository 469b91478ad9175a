"""Gives the ONNX nodes for the layers of torch.nn.functional."""

import math
from collections.abc import Sequence
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from torch.nn import functional

from modelkiln.graph.recorder.recording import DECOMPOSITIONS, Recording
from modelkiln.graph.recorder.traced import Traced
from modelkiln.graph.recorder.translating import (
    decomposes,
    is_always,
    narrow,
    per_axis,
    require,
    translates,
    with_trailing_axes,
)


@translates("linear")
def _linear(r: Recording, result: Traced, x: Traced, weight: Traced, bias: Any = None) -> ir.Value:
    product = r.op("MatMul", x, r.op("Transpose", weight, perm=[1, 0]))
    return product if bias is None else r.op("Add", product, bias)


@translates("conv1d", "conv2d", "conv3d")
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
    operands = (x, weight) if bias is None else (x, weight, bias)
    require(x.ndim == weight.ndim, "a convolution with no batch")
    strides, dilations = (per_axis(value, x.ndim - 2) for value in (stride, dilation))
    if isinstance(padding, str):
        reach = [
            step * (size - 1) * (padding == "same") for step, size in zip(dilations, weight.shape[2:], strict=True)
        ]
        pads = [total // 2 for total in reach] + [total - total // 2 for total in reach]
    else:
        pads = per_axis(padding, x.ndim - 2) * 2
    geometry = {"kernel_shape": list(weight.shape[2:]), "strides": strides, "pads": pads, "dilations": dilations}
    return r.op("Conv", *operands, **geometry, group=groups)


@translates("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _transposed_conv(
    r: Recording,
    result: Traced,
    x: Traced,
    weight: Traced,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> ir.Value:
    given = {"strides": stride, "pads": padding, "output_padding": output_padding, "dilations": dilation}
    geometry = {name: per_axis(value, x.ndim - 2) for name, value in given.items()}
    geometry |= {"pads": geometry["pads"] * 2, "kernel_shape": list(weight.shape[2:])}
    return r.op("ConvTranspose", x, weight, *([] if bias is None else [bias]), **geometry, group=groups)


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
    weight = torch.ones(x.shape[1]) if weight is None else weight
    bias = torch.zeros(x.shape[1]) if bias is None else bias
    wide = r.tensor(x, torch.float32)
    grouped = r.op("Reshape", wide, r.ints([0, groups, -1]))
    normal = r.op("InstanceNormalization", grouped, torch.ones(groups), torch.zeros(groups), epsilon=eps)
    per_channel = r.ints([-1] + [1] * (x.ndim - 2))
    scale, shift = (r.op("Reshape", r.tensor(operand, torch.float32), per_channel) for operand in (weight, bias))
    restored = r.op("Reshape", normal, r.ints([0, *x.shape[1:]]))
    return narrow(r, r.op("Add", r.op("Mul", restored, scale), shift), result.dtype)


@translates("rms_norm")
def _rms_norm(r: Recording, result: Traced, x: Traced, shape: Sequence[int], weight: Any, eps: Any) -> ir.Value:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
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


@decomposes("batch_norm")
def _batch_norm(
    x: Any, mean: Any, variance: Any, weight: Any, bias: Any, training: bool, momentum: Any, eps: float
) -> Any:
    require(not training, "a batch norm that is training")
    scale = torch.rsqrt(variance.float() + eps) * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    return (x * with_trailing_axes(scale, x.ndim - 2) + with_trailing_axes(shift, x.ndim - 2)).to(x.dtype)


@decomposes("instance_norm")
def _instance_norm(x: Any, weight: Any, bias: Any, use_input_stats: bool, eps: float, **for_training: Any) -> Any:
    require(use_input_stats, "an instance norm with stored statistics")
    return functional.group_norm(x, x.shape[1], weight, bias, eps)


@decomposes("weight_norm")
def _weight_norm(direction: Any, length: Any, dim: int = 0) -> Any:
    axes = [axis for axis in range(direction.ndim) if axis != dim]
    return direction * (length / direction.float().norm(2, axes, keepdim=True)).to(direction.dtype)


@decomposes("dropout", "dropout1d", "dropout2d", "dropout3d")
def _dropout(x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    require(not (training and p), "dropout that is training")
    return x


def _gated(x: Any, dim: int = -1) -> Any:
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()


DECOMPOSITIONS |= {
    "glu": _gated,
    "relu6": lambda x, inplace=False: x.clamp(0, 6),
    "hardtanh": lambda x, min_val=-1, max_val=1, inplace=False: x.clamp(min_val, max_val),
    "hardsigmoid": lambda x, inplace=False: (x / 6 + 0.5).clamp(0, 1),
    "hardswish": lambda x, inplace=False: x * functional.hardsigmoid(x),
    "prelu": lambda x, weight: torch.where(x < 0, x * with_trailing_axes(weight, x.ndim - 2), x),
    "log_sigmoid": lambda x: -functional.softplus(-x),
}


@translates("leaky_relu")
def _leaky_relu(r: Recording, result: Traced, x: Traced, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    return r.op("LeakyRelu", x, alpha=float(negative_slope))


@translates("elu")
def _elu(r: Recording, result: Traced, x: Traced, alpha: float = 1, inplace: bool = False) -> ir.Value:
    return narrow(r, r.op("Elu", r.tensor(x, torch.float32), alpha=float(alpha)), result.dtype)


@translates("softplus")
def _softplus(r: Recording, result: Traced, x: Traced, beta: float = 1, threshold: float = 20) -> ir.Value:
    wide = r.tensor(x, torch.float32)
    scaled = r.op("Mul", wide, float(beta))
    smooth = r.op("Div", r.op("Softplus", scaled), float(beta))
    return narrow(r, r.op("Where", r.op("Greater", scaled, float(threshold)), wide, smooth), result.dtype)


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
    # queries share leaves them some key in every family's network.
    if is_boolean and not (r.is_studied and is_always(attn_mask.shape[-2], 1)):
        return r.op("Where", attn_mask.any(-1, keepdim=True), attended, r.tensor(0.0, query.dtype))
    return attended


@decomposes("multi_head_attention_forward")
def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """Runs PyTorch's own code, in which each call is then recorded."""
    with mock.patch.object(functional, "has_torch_function", return_value=False):
        return functional.multi_head_attention_forward(*args, **kwargs)
