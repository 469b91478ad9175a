"""Computes an ONNX graph with torch, one node after another, on any device and in the graph's own types.

It lets our graphs and our runtime meet a real GPU where no vendor's compiler is installed. It shows nothing of those.
"""

import functools
import math

import numpy as np
import onnx_ir as ir
import torch
from torch.nn import functional

from modelkiln.util.arrays import to_numpy, to_torch

_HELD_AS = {ir.DataType.INT4: "int8", ir.DataType.FLOAT4E2M1: "float32", ir.DataType.FLOAT8E8M0: "float32"}
_OPERATORS = {}


def torch_type(dtype):
    dtype = ir.DataType(dtype)
    return getattr(torch, _HELD_AS.get(dtype) or dtype.numpy().name)


def _tensor(constant):
    values = constant.numpy()
    return to_torch(values.astype(_HELD_AS[constant.dtype]) if constant.dtype in _HELD_AS else values, "cpu")


def _operator(function):
    _OPERATORS[function.__name__.strip("_").replace("_", "")] = function
    return function


def _reduction(reduce):
    def apply(x, axes=None, keepdims=1, noop_with_empty_axes=0):
        axes = axes.tolist() if torch.is_tensor(axes) else axes
        if noop_with_empty_axes and not axes:
            return x
        return reduce(x, list(axes or range(x.ndim)), bool(keepdims)).to(x.dtype)

    return apply


_ALIKE = "abs add atan cos erf exp floor log matmul mul neg reciprocal relu round sigmoid sin sqrt sub tanh where"
_OPERATORS |= {name: getattr(torch, name) for name in _ALIKE.split()}
_OPERATORS |= {"less": torch.lt, "lessorequal": torch.le, "greater": torch.gt, "greaterorequal": torch.ge}
_OPERATORS |= {"equal": torch.eq, "and": torch.logical_and, "or": torch.logical_or, "not": torch.logical_not}
_OPERATORS |= {"identity": lambda x: x, "clip": torch.clamp, "pow": lambda x, power: x.pow(power).to(x.dtype)}
_OPERATORS |= {"max": lambda *terms: functools.reduce(torch.maximum, terms)}
_OPERATORS |= {"min": lambda *terms: functools.reduce(torch.minimum, terms)}
_OPERATORS |= {"reducemax": _reduction(torch.amax), "reducemin": _reduction(torch.amin)}
_OPERATORS |= {"reducemean": _reduction(torch.mean), "reducesum": _reduction(torch.sum)}


@_operator
def _constant(value):
    return _tensor(value)


@_operator
def _cast(x, to, saturate=1):
    return x.to(torch_type(to))


@_operator
def _div(x, y):
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


@_operator
def _mod(x, y, fmod=0):
    return torch.fmod(x, y) if fmod else torch.remainder(x, y)


@_operator
def _leaky_relu(x, alpha=0.01):
    return functional.leaky_relu(x, alpha)


@_operator
def _softmax(x, axis=-1):
    return x.softmax(axis)


@_operator
def _shape(x, start=0, end=None):
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


@_operator
def _range(start, limit, step):
    return torch.arange(start.item(), limit.item(), step.item(), dtype=start.dtype)


@_operator
def _reshape(x, shape, allowzero=0):
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape.tolist())])


@_operator
def _expand(x, shape):
    return x.expand(torch.broadcast_shapes(x.shape, shape.tolist()))


@_operator
def _transpose(x, perm):
    return x.permute(list(perm))


@_operator
def _squeeze(x, axes=None):
    return x.squeeze() if axes is None else x.squeeze(axes.tolist())


@_operator
def _unsqueeze(x, axes):
    rank = x.ndim + axes.numel()
    for axis in sorted(axis % rank for axis in axes.reshape(-1).tolist()):
        x = x.unsqueeze(axis)
    return x


@_operator
def _concat(*pieces, axis):
    return torch.cat(pieces, axis)


@_operator
def _split(x, sizes=None, axis=0, num_outputs=None):
    return x.split(math.ceil(x.shape[axis] / num_outputs) if sizes is None else sizes.tolist(), axis)


@_operator
def _slice(x, starts, ends, axes=None, steps=None):
    axes = range(len(starts)) if axes is None else axes.tolist()
    steps = [1] * len(starts) if steps is None else steps.tolist()
    for axis, start, end, step in zip(axes, starts.tolist(), ends.tolist(), steps, strict=True):
        taken = range(x.shape[axis])[start:end:step]
        if step == 1:
            x = x.narrow(axis, taken.start, len(taken))
        else:
            x = x.index_select(axis, torch.tensor(taken, dtype=torch.int64, device=x.device))
    return x


@_operator
def _gather(x, indices, axis=0):
    return x[(*[slice(None)] * (axis % x.ndim), indices.long())]


@_operator
def _gather_elements(x, indices, axis=0):
    return x.gather(axis, indices.long() % x.shape[axis])


@_operator
def _gather_nd(x, indices, batch_dims=0):
    assert not batch_dims
    return x[indices.unbind(-1)]


@_operator
def _scatter_nd(x, indices, updates, reduction="none"):
    assert reduction in ("none", "add")
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


@_operator
def _top_k(x, count, axis=-1, largest=1, sorted=1):
    ranked = x.sort(dim=axis, descending=bool(largest), stable=True)
    return [part.narrow(axis, 0, int(count)) for part in ranked]


@_operator
def _pad(x, pads, value=None, mode="constant"):
    for axis, (before, after) in enumerate(pads.reshape(2, -1).T.tolist()):
        if mode == "constant":
            x = functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [before, after], value=0 if value is None else value)
        elif before or after:
            x = x.index_select(axis, to_torch(np.pad(np.arange(x.shape[axis]), (before, after), mode), x.device))
    return x


def _padded(x, pads):
    return _pad(x, torch.tensor([0, 0, *pads[: x.ndim - 2], 0, 0, *pads[x.ndim - 2 :]])) if any(pads) else x


@_operator
def _conv(x, weight, bias=None, strides=1, pads=(), dilations=1, group=1, kernel_shape=None, auto_pad="NOTSET"):
    return getattr(functional, f"conv{x.ndim - 2}d")(_padded(x, pads), weight, bias, strides, 0, dilations, group)


@_operator
def _conv_transpose(x, weight, bias=None, strides=1, pads=(), dilations=1, group=1, output_padding=0, **_):
    convolve = getattr(functional, f"conv_transpose{x.ndim - 2}d")
    return _padded(convolve(x, weight, bias, strides, 0, output_padding, group, dilations), [-pad for pad in pads])


@_operator
def _layer_normalization(x, scale, bias=None, axis=-1, epsilon=1e-5, stash_type=1):
    return functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


@_operator
def _instance_normalization(x, scale, bias, epsilon=1e-5):
    return functional.group_norm(x, x.shape[1], scale, bias, epsilon)


@_operator
def _resize(x, roi=None, scales=None, sizes=None, mode="nearest", coordinate_transformation_mode="half_pixel", **_):
    target = {"scale_factor": scales.tolist()[2:]} if sizes is None else {"size": sizes.tolist()[2:]}
    if mode == "nearest":
        is_exact = coordinate_transformation_mode != "asymmetric"
        return functional.interpolate(x, **target, mode="nearest-exact" if is_exact else "nearest")
    kind = {3: "", 4: "bi", 5: "tri"}[x.ndim] + mode
    return functional.interpolate(
        x, **target, mode=kind, align_corners=coordinate_transformation_mode == "align_corners"
    )


def _along(scale, x, axis, block_size):
    if block_size:
        return scale.repeat_interleave(block_size, axis)
    return scale.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if scale.ndim else scale


@_operator
def _quantize_linear(x, scale, zero, axis=1, block_size=0, saturate=1):
    assert not zero.float().any()
    steps = x.float() / _along(scale, x, axis, block_size).float()
    return (steps.clamp(-448, 448) if zero.is_floating_point() else steps.round().clamp(-128, 127)).to(zero.dtype)


@_operator
def _dequantize_linear(codes, scale, zero=None, axis=1, block_size=0):
    return (codes.float() * _along(scale, codes, axis, block_size).float()).to(scale.dtype)


class TorchGraph:
    """Whole numbers stay on the host until they meet a tensor, since most are sizes."""

    def __init__(self, path, device, weights=None):
        """`weights` takes the place of the graph's own file of weights. Each is cast when a node reads it."""
        self.graph, self.device, self.weights, self._constants = ir.load(path).graph, device, dict(weights or {}), {}
        for name, value in self.graph.initializers.items():
            if name not in self.weights:
                tensor, is_weight = _tensor(value.const_value), isinstance(value.const_value, ir.ExternalTensor)
                kept = self.weights if is_weight else self._constants
                kept[name] = tensor if tensor.dtype == torch.int64 else tensor.to(device)
        self._last_reader = {value: node for node in self.graph for value in node.inputs if value is not None}

    def _operands(self, node, values):
        operands = []
        for value in node.inputs:
            if value is None or not value.name:
                operands.append(None)
            elif value.name in values:
                operands.append(values[value.name])
            else:
                operands.append(self.weights[value.name].to(torch_type(value.dtype)))
        if node.op_type in ("Reshape", "Expand", "Slice", "Squeeze", "Unsqueeze", "Split") or all(
            operand is None or operand.device.type == "cpu" for operand in operands
        ):
            return operands
        return [None if operand is None else operand.to(self.device) for operand in operands]

    @torch.no_grad()
    def __call__(self, inputs):
        values = self._constants | {name: to_torch(value, self.device) for name, value in inputs.items()}
        for node in self.graph:
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            results = _OPERATORS[node.op_type.lower()](*self._operands(node, values), **attributes)
            for output, result in zip(node.outputs, [results] if torch.is_tensor(results) else results, strict=True):
                values[output.name] = result.to(self.device) if result.is_floating_point() else result
            for value in node.inputs:
                if value is not None and self._last_reader[value] is node and not value.is_graph_output():
                    values.pop(value.name, None)
        known = self.weights | values
        results = [known[output.name].to(self.device, copy=True).contiguous() for output in self.graph.outputs]
        return list(map(to_numpy, results)) if self.device == "cpu" else results
