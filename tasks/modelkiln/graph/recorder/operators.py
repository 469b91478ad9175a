"""Gives the ONNX nodes for each torch function that reshapes, indexes or works element by element.

A translation takes the recording, the result (whose type and shape are already known), and the call's
own arguments. An argument that it does not name makes the call unrecordable, so none is ever ignored.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.graph.recorder.recording import TRANSLATIONS, NotRecordable, Recording, Size, Traced

_END = 2**63 - 1
Translation = Callable[..., Any]


def translates(*names: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(names, translation))
        return translation

    return register


def require(condition: Any, what: str) -> None:
    if not condition:
        raise NotRecordable(f"{what} has no translation")


def _unary(op_type: str) -> Translation:
    return lambda r, result, x: r.op(op_type, r.tensor(x, result.dtype))


def _binary(op_type: str, swap: bool = False) -> Translation:
    def translate(r: Recording, result: Traced, left: Any, right: Any) -> ir.Value:
        pair = (right, left) if swap else (left, right)
        return r.op(op_type, *(r.tensor(side, result.dtype) for side in pair))

    return translate


def _comparison(op_type: str) -> Translation:
    def translate(r: Recording, result: Traced, *pair: Any) -> ir.Value:
        dtype = torch.result_type(*(s.examples[0] if isinstance(s, Size | Traced) else s for s in pair))
        return r.op(op_type, *(r.tensor(side, dtype) for side in pair))

    return translate


TRANSLATIONS |= {
    name.lower(): _unary(name) for name in ("Abs", "Cos", "Exp", "Log", "Neg", "Sigmoid", "Sin", "Sqrt", "Tanh")
}
TRANSLATIONS |= {name.lower(): _binary(name) for name in ("Add", "Sub", "Mul", "Div", "MatMul")}
TRANSLATIONS |= {"radd": _binary("Add"), "rmul": _binary("Mul"), "rsub": _binary("Sub", swap=True)}
TRANSLATIONS |= {"truediv": _binary("Div"), "mm": _binary("MatMul"), "bmm": _binary("MatMul")}
TRANSLATIONS |= {"eq": _comparison("Equal"), "gt": _comparison("Greater"), "lt": _comparison("Less")}
TRANSLATIONS |= {"ge": _comparison("GreaterOrEqual"), "le": _comparison("LessOrEqual")}


def narrow(r: Recording, value: ir.Value, dtype: torch.dtype) -> ir.Value:
    """Brings back a value that was computed in fp32, as PyTorch's own kernel computes it."""
    return value if dtype == torch.float32 else r.cast(value, dtype)


@translates("and")
def _and(r: Recording, result: Traced, left: Any, right: Any) -> ir.Value:
    require(result.dtype == torch.bool, "`&` of numbers")
    return r.op("And", left, right)


@translates("floordiv")
def _floor_divide(r: Recording, result: Traced, left: Any, right: Any) -> ir.Value:
    require(not result.is_floating_point(), "`//` of fractions")
    dividend, divisor = (r.tensor(side, result.dtype) for side in (left, right))
    # ONNX rounds towards zero, and Python down.
    quotient = r.op("Div", dividend, divisor)
    rest = r.op("Sub", dividend, r.op("Mul", quotient, divisor))
    is_above = r.op("Less", r.op("Mul", rest, divisor), r.tensor(0, result.dtype))
    return r.op("Sub", quotient, r.cast(is_above, result.dtype))


@translates("pow")
def _pow(r: Recording, result: Traced, x: Traced, exponent: Any) -> ir.Value:
    # MIGraphX has no Pow for bf16.
    return narrow(r, r.op("Pow", r.tensor(x, torch.float32), r.tensor(exponent, torch.float32)), result.dtype)


@translates("rsqrt")
def _rsqrt(r: Recording, result: Traced, x: Traced) -> ir.Value:
    return r.op("Reciprocal", r.op("Sqrt", r.tensor(x, result.dtype)))


@translates("to", "type", "type_as", "float", "half", "bfloat16", "int", "long", "bool", "contiguous", "clone")
def _convert(r: Recording, result: Traced, x: Traced, *_: Any, **__: Any) -> ir.Value:
    return r.tensor(x, result.dtype)


@translates("clamp", "clip")
def _clamp(r: Recording, result: Traced, x: Traced, min: Any = None, max: Any = None) -> ir.Value:
    value = r.tensor(x, result.dtype)
    for op_type, bound in (("Max", min), ("Min", max)):
        if bound is not None:
            value = r.op(op_type, value, r.tensor(bound, result.dtype))
    return value


@translates("where")
def _where(r: Recording, result: Traced, condition: Traced, yes: Any, no: Any) -> ir.Value:
    return r.op("Where", condition, r.tensor(yes, result.dtype), r.tensor(no, result.dtype))


@translates("isinf")
def _isinf(r: Recording, result: Traced, x: Traced) -> ir.Value:
    # IsInf takes fp16 only from opset 20.
    return r.op("Greater", r.op("Abs", x), r.tensor(torch.finfo(x.dtype).max, x.dtype))


def _reduce(r: Recording, op_type: str, value: ir.Value, dim: Any, keepdim: bool) -> ir.Value:
    axes = [] if dim is None else [r.ints([dim] if isinstance(dim, int) else dim)]
    return r.op(op_type, value, *axes, keepdims=int(keepdim))


@translates("mean")
def _mean(r: Recording, result: Traced, x: Traced, dim: Any = None, keepdim: bool = False) -> ir.Value:
    return narrow(r, _reduce(r, "ReduceMean", r.tensor(x, torch.float32), dim, keepdim), result.dtype)


@translates("sum")
def _sum(r: Recording, result: Traced, x: Traced, dim: int, keepdim: bool = False) -> ir.Value:
    require(not x.is_floating_point(), "sum() of fractions")
    return r.cast(_reduce(r, "ReduceSum", r.tensor(x, torch.int32), dim, keepdim), result.dtype)


@translates("amax")
def _amax(r: Recording, result: Traced, x: Traced, dim: Any, keepdim: bool = False) -> ir.Value:
    return _reduce(r, "ReduceMax", x.value, dim, keepdim)


@translates("index_select")
def _select(r: Recording, result: Traced, x: Traced, dim: int, index: Any) -> ir.Value:
    return r.op("Gather", x, index, axis=dim)


@translates("einsum")
def _einsum(r: Recording, result: Traced, equation: str, x: Traced) -> ir.Value:
    before, _, after = equation.partition("->")
    require(before.isalpha() and sorted(set(before)) == sorted(before) == sorted(after), "an einsum() that sums")
    return r.op("Transpose", x, perm=[before.index(axis) for axis in after])


@translates("any")
def _any(r: Recording, result: Traced, x: Traced, dim: Any = None, keepdim: bool = False) -> ir.Value:
    require(x.dtype == torch.bool, "any() of numbers")
    dim = list(range(x.ndim)) if dim is None else dim
    return r.op("Greater", _reduce(r, "ReduceMax", r.tensor(x, torch.float32), dim, keepdim), 0.0)


@translates("argmax")
def _argmax(r: Recording, result: Traced, x: Traced, dim: int) -> ir.Value:
    # TensorRT's ArgMax takes floats, and which of several equal values it names is not defined. PyTorch
    # names the first, which is how CLIP finds the end token among padding made of end tokens.
    require(x.dtype == torch.int32, "argmax() of anything but token ids")
    values, length = r.tensor(x, torch.float32), x.shape[dim]
    is_largest = r.op("Equal", values, _reduce(r, "ReduceMax", values, dim, True))
    indices = r.cast(r.op("Range", 0, length, 1), torch.float32)
    require(dim % x.ndim == x.ndim - 1, "argmax() along an inner axis")
    candidates = r.op("Where", is_largest, indices, r.tensor(length, torch.float32))
    return r.cast(_reduce(r, "ReduceMin", candidates, dim, False), torch.int64)


@translates("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
def _reshape(r: Recording, result: Traced, x: Traced, *_: Any, **__: Any) -> ir.Value:
    """Spells the new shape with ONNX's 0 (keep) and -1 (the rest) where it can, so that it is a constant."""
    require(result.dtype == x.dtype, "a view as another type")
    old = x.shape
    target = [
        0 if isinstance(size, Size) and axis < len(old) and old[axis] is size else size
        for axis, size in enumerate(result.shape)
    ]
    dynamic = [size for size in target if isinstance(size, Size)]
    if len(dynamic) > 1:
        dynamic = [size for size in dynamic if any(size is new for new in result.new_sizes)]
    if len(dynamic) == 1:
        target = [-1 if size is dynamic[0] else size for size in target]
    return r.op("Reshape", x, r.ints(target))


@translates("expand")
def _expand(r: Recording, result: Traced, x: Traced, *_: Any) -> ir.Value:
    old = (1,) * (result.ndim - x.ndim) + x.shape
    target = [
        size if r.examples_of(size) != r.examples_of(before) else 1
        for size, before in zip(result.shape, old, strict=True)
    ]
    same = result.ndim == x.ndim and not any(isinstance(size, Size) or size != 1 for size in target)
    return x.value if same else r.op("Expand", x, r.ints(target))


@translates("repeat")
def _repeat(r: Recording, result: Traced, x: Traced, *_: Any) -> ir.Value:
    pairs = zip(map(r.examples_of, x.shape), map(r.examples_of, result.shape[-x.ndim :]), strict=True)
    require(all(old == new or set(old) == {1} for old, new in pairs), "a repeat() of an axis longer than 1")
    expanded: ir.Value = _expand(r, result, x)
    return expanded


@translates("permute")
def _permute(r: Recording, result: Traced, x: Traced, *dims: Any) -> ir.Value:
    order = dims if isinstance(dims[0], int) else dims[0]
    return r.op("Transpose", x, perm=[axis % x.ndim for axis in order])


@translates("transpose", "t")
def _transpose(r: Recording, result: Traced, x: Traced, dim0: int = 0, dim1: int = -1) -> ir.Value:
    order = list(range(x.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return r.op("Transpose", x, perm=order)


@translates("cat", "concat")
def _cat(r: Recording, result: Traced, tensors: Sequence[Any], dim: int = 0) -> ir.Value:
    return r.op("Concat", *(r.tensor(tensor, result.dtype) for tensor in tensors), axis=dim)


@translates("stack")
def _stack(r: Recording, result: Traced, tensors: Sequence[Any], dim: int = 0) -> ir.Value:
    axis = dim % result.ndim
    pieces = [r.op("Unsqueeze", r.tensor(tensor, result.dtype), r.ints([axis])) for tensor in tensors]
    return r.op("Concat", *pieces, axis=axis)


def _slice(r: Recording, value: ir.Value, axis: int, start: Any, stop: Any, step: int = 1) -> ir.Value:
    steps = [r.ints([step])] if step != 1 else []
    return r.op("Slice", value, r.ints([start]), r.ints([stop]), r.ints([axis]), *steps)


@translates("chunk", "split", "split_with_sizes")
def _split(r: Recording, pieces: list[Traced], x: Traced, _: Any, dim: int = 0) -> list[ir.Value]:
    values, start = [], 0
    for piece in pieces:
        stop = start + piece.shape[dim]
        values.append(_slice(r, x.value, dim % x.ndim, start, stop))
        start = stop
    return values


@translates("unbind")
def _unbind(r: Recording, pieces: list[Traced], x: Traced, dim: int = 0) -> list[ir.Value]:
    return [r.op("Gather", x, index, axis=dim % x.ndim) for index in range(len(pieces))]


@translates("flip")
def _flip(r: Recording, result: Traced, x: Traced, dims: Sequence[int]) -> ir.Value:
    value = x.value
    for axis in dims:
        require(isinstance(x.shape[axis], int), "flip() along a dynamic axis")
        value = r.op("Gather", value, list(reversed(range(x.shape[axis]))), axis=axis)
    return value


@translates("repeat_interleave")
def _repeat_interleave(
    r: Recording, result: Traced, x: Traced, repeats: int, dim: int, output_size: Any = None
) -> ir.Value:
    require(isinstance(repeats, int) and isinstance(x.shape[dim], int), "a dynamic repeat_interleave()")
    return r.op("Gather", x, torch.arange(x.shape[dim]).repeat_interleave(repeats), axis=dim)


@translates("outer")
def _outer(r: Recording, result: Traced, left: Any, right: Any) -> ir.Value:
    column = r.op("Unsqueeze", r.tensor(left, result.dtype), r.ints([1]))
    return r.op("Mul", column, r.tensor(right, result.dtype))


@translates("arange")
def _arange(r: Recording, result: Traced, end: Size, *, dtype: Any = None, device: Any = None) -> ir.Value:
    steps = r.op("Range", 0, end, 1)
    return steps if result.dtype == torch.int64 else r.cast(steps, result.dtype)


@translates("ones")
def _ones(r: Recording, result: Traced, *_: Any, dtype: Any = None, device: Any = None) -> ir.Value:
    return r.op("Expand", r.tensor(1, result.dtype), r.ints(result.shape))


@translates("zeros_like")
def _zeros(r: Recording, result: Traced, x: Traced) -> ir.Value:
    return r.op("Expand", r.tensor(0, result.dtype), r.ints(result.shape))


@translates("getitem")
def _index(r: Recording, result: Traced, x: Traced, index: Any) -> ir.Value:
    items = list(index) if isinstance(index, tuple) else [index]
    if len(items) == 2 and x.ndim == 3 and all(isinstance(i, Traced) and i.ndim == 1 for i in items):
        require(all(item.dtype == torch.int64 for item in items), "a mask as an index")
        rows = r.op("Add", r.op("Mul", items[0], x.shape[1]), items[1])
        return r.op("Gather", r.op("Reshape", x, r.ints([-1, x.shape[2]])), rows, axis=0)

    skipped = x.ndim - sum(item is not None and item is not Ellipsis for item in items)
    value, axis = r.tensor(x), 0
    for item in items:
        if item is Ellipsis:
            axis += skipped
        elif item is None:
            value = r.op("Unsqueeze", value, r.ints([axis]))
            axis += 1
        elif isinstance(item, slice):
            if any(part is not None for part in (item.start, item.stop, item.step)):
                start = 0 if item.start is None else item.start
                stop = _END if item.stop is None else item.stop
                value = _slice(r, value, axis, start, stop, item.step or 1)
            axis += 1
        else:
            require(type(item) is int, "indexing by a tensor")
            value = r.op("Gather", value, item, axis=axis)
    return value
