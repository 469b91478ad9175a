"""Gives the ONNX nodes for the torch functions that make tensors, and that reshape, join or split them."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.nn import functional

from modelkiln.graph.recorder.builtin import extreme
from modelkiln.graph.recorder.recording import DECOMPOSITIONS, Function, Recording
from modelkiln.graph.recorder.sizes import Size, formula_of
from modelkiln.graph.recorder.traced import Traced
from modelkiln.graph.recorder.translating import (
    END,
    decomposes,
    is_always,
    listed,
    per_axis,
    recording_of,
    require,
    sliced,
    translates,
)


def _filled(r: Recording, result: Traced, value: Any) -> ir.Value:
    return r.op("Expand", r.tensor(value, result.dtype), r.ints(result.shape))


def _filling(value: int) -> Function:
    """Makes a function such as `zeros`, whose arguments say no more than its result's shape and type do."""
    return lambda r, result, *_, **__: _filled(r, result, value)


translates("zeros", "zeros_like", "new_zeros", "empty", "new_empty", "zero")(_filling(0))
translates("ones", "ones_like", "new_ones")(_filling(1))
translates("full", "full_like")(lambda r, result, size, fill_value, **_: _filled(r, result, fill_value))
translates("new_full")(lambda r, result, x, size, fill_value, **_: _filled(r, result, fill_value))
translates("fill", "copy")(lambda r, result, x, value, non_blocking=False: _filled(r, result, value))


@translates("empty_like")
def _empty(r: Recording, result: Traced, x: Traced, **_: Any) -> None:
    result.lanes = [None, None]


@translates("arange")
def _arange(r: Recording, result: Traced, *bounds: Any, dtype: Any = None, device: Any = None, **named: Any) -> Any:
    names = ("end",) if len(bounds) == 1 and "end" not in named else ("start", "end", "step")
    given = {"start": 0, "step": 1, **dict(zip(names, bounds, strict=False)), **named}
    start, end, step = (given.pop(name) for name in ("start", "end", "step"))
    require(not given, f"arange with {', '.join(given)}")
    examples = [r.examples_of(bound) for bound in (start, end, step)]
    if not any(isinstance(values[0], float) for values in examples):
        steps = r.op("Range", start, end, step)
        return steps if result.dtype == torch.int64 else r.cast(steps, result.dtype)
    # A runtime would count fractional steps with its own rounding.
    counted = r.cast(r.op("Range", 0, result.shape[0], 1), torch.float32)
    scaled = r.op("Mul", counted, r.tensor(step, torch.float32))
    return r.cast(r.op("Add", scaled, r.tensor(start, torch.float32)), result.dtype)


@decomposes("linspace")
def _linspace(start: Any, end: Any, steps: Any, dtype: Any = None, device: Any = None) -> Any:
    shares = torch.arange(steps) / torch.as_tensor(steps - 1).clamp(min=1)
    return (start + shares * (end - start)).to(dtype or torch.float32)


@decomposes("tensor", "as_tensor")
def _tensor(data: Any, dtype: Any = None, device: Any = None) -> Any:
    r = recording_of(data)

    def stacked(item: Any) -> Any:
        return torch.stack(list(map(stacked, item))) if isinstance(item, list | tuple) else r.traced(item)

    return stacked(data).to(dtype) if dtype else stacked(data)


@decomposes("squeeze")
def _squeeze(x: Any, dim: Any = None) -> Any:
    # The graph keeps a dynamic axis, which PyTorch would drop at a size of 1.
    axes = range(x.ndim) if dim is None else [axis % x.ndim for axis in per_axis(dim, 1) if x.ndim]
    for size in (x.shape[axis] for axis in axes):
        if isinstance(size, Size):
            size.recording.assume(formula_of("ne", size, 1))
    return NotImplemented


@translates("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as", "ravel")
def _reshape(r: Recording, result: Traced, x: Traced, *_: Any, **__: Any) -> ir.Value:
    """Spells the new shape with ONNX's 0 (keep) and -1 (the rest) where it can, so that it is a constant."""
    require(result.dtype == x.dtype, "a view as another type")
    if any(is_always(size, 0) for size in result.shape):
        return r.op("Reshape", x, r.ints(result.shape), allowzero=1)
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


@translates("expand", "expand_as", "broadcast_to", "repeat", "tile")
def _expand(r: Recording, result: Traced, x: Any, *_: Any, size: Any = None) -> ir.Value:
    old = (1,) * (result.ndim - x.ndim) + tuple(x.shape)
    target = [
        size if r.examples_of(size) != r.examples_of(before) else 1
        for size, before in zip(result.shape, old, strict=True)
    ]
    same = result.ndim == x.ndim and all(is_always(size, 1) for size in target)
    return r.tensor(x) if same else r.op("Expand", x, r.ints(target))


def _copies_along(x: Any, axis: int, count: Any) -> Any:
    """Returns copies of a tensor along a new axis."""
    return x.unsqueeze(axis).expand([count if at == axis else -1 for at in range(x.ndim + 1)])


@decomposes("repeat", "tile")
def _repeat(x: Any, *repeats: Any) -> Any:
    rank = max(x.ndim, len(listed(repeats)))
    counts, sizes = (([1] * rank + list(given))[-rank:] for given in (listed(repeats), x.shape))
    if all(is_always(count, 1) or is_always(size, 1) for count, size in zip(counts, sizes, strict=True)):
        return NotImplemented
    # Tile is slow or missing for some types, so each axis in turn gets one before it that is expanded.
    x = x.reshape(sizes)
    for axis, count in enumerate(counts):
        if not is_always(count, 1):
            x = _copies_along(x, axis, count).flatten(axis, axis + 1)
    return x


@decomposes("repeat_interleave")
def _repeat_each(x: Any, repeats: Any, dim: int | None = None, output_size: Any = None) -> Any:
    if dim is None:
        x, dim = x.flatten(), 0
    if isinstance(repeats, torch.Tensor):
        counts = repeats.recording.reader.read(repeats) if isinstance(repeats, Traced) else repeats
        return x.index_select(dim, torch.arange(x.shape[dim]).repeat_interleave(counts))
    if isinstance(repeats, int) and isinstance(x.shape[dim], int):
        return x.index_select(dim, torch.arange(x.shape[dim]).repeat_interleave(repeats))
    axis = dim % x.ndim
    return _copies_along(x, axis + 1, repeats).flatten(axis, axis + 1)


@translates("permute")
def _permute(r: Recording, result: Traced, x: Traced, *order: Any, dims: Sequence[int] = ()) -> ir.Value:
    return r.op("Transpose", x, perm=[axis % x.ndim for axis in dims or listed(order)])


@translates("transpose", "swapaxes", "t")
def _transpose(r: Recording, result: Traced, x: Traced, dim0: int = 0, dim1: int = -1) -> ir.Value:
    order = list(range(x.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return r.op("Transpose", x, perm=order)


@decomposes("movedim", "moveaxis")
def _move(x: Any, source: Any, destination: Any) -> Any:
    # Each axis of this probe is as long as its number.
    return x.permute(*torch.empty(tuple(range(x.ndim))).movedim(source, destination).shape)


@translates("cat", "concat", "concatenate")
def _cat(r: Recording, result: Traced, tensors: Sequence[Any], dim: int = 0) -> ir.Value:
    # Some compilers have no empty tensors.
    kept = [tensor for tensor in tensors if tensor.ndim == result.ndim and not is_always(tensor.shape[dim], 0)]
    return r.op("Concat", *(r.tensor(tensor, result.dtype) for tensor in kept or tensors), axis=dim)


@translates("stack")
def _stack(r: Recording, result: Traced, tensors: Sequence[Any], dim: int = 0) -> ir.Value:
    axis = dim % result.ndim
    pieces = [r.op("Unsqueeze", r.tensor(tensor, result.dtype), r.ints([axis])) for tensor in tensors]
    return r.op("Concat", *pieces, axis=axis)


@translates("chunk", "split", "split_with_sizes", "tensor_split")
def _split(r: Recording, pieces: list[Traced], x: Traced, how: Any = None, dim: int = 0, **named: Any) -> list[Any]:
    (how,) = named.values() or [how]
    whole: Any = x.shape[dim]
    lengths: list[Any] = [piece.shape[dim] for piece in pieces]
    if any(piece.new_sizes for piece in pieces):
        # Equal chunks of a dynamic axis, or whatever the last of several pieces has left.
        is_even = isinstance(how, int) and how == len(pieces) and all(length is lengths[0] for length in lengths)
        require(is_even or not any(piece.new_sizes for piece in pieces[:-1]), "uneven pieces of a dynamic axis")
        step = r.op("Div", whole.value, r.ints([how])) if is_even else None
        for index, length in enumerate(lengths):
            if any(length is new for new in pieces[index].new_sizes):
                length.value = step or r.op("Sub", whole.value, r.ints([sum(lengths[:-1])]))
                r.measured[length.value] = length
    values, start = [], 0
    for length in lengths:
        values.append(sliced(r, x.value, dim % x.ndim, start, start + length))
        start = start + length
    return values


@translates("unbind")
def _unbind(r: Recording, pieces: list[Traced], x: Traced, dim: int = 0) -> list[ir.Value]:
    return [r.op("Gather", x, index, axis=dim % x.ndim) for index in range(len(pieces))]


@translates("flip")
def _flip(r: Recording, result: Traced, x: Traced, *axes: Any, dims: Sequence[int] = ()) -> ir.Value:
    value = x.value
    for axis in dims or listed(axes):
        if isinstance(size := x.shape[axis], Size):
            # ONNX Runtime would turn a range that counts down into a wrong slice.
            value = r.op("Gather", value, r.op("Sub", size - 1, r.op("Range", 0, size, 1)), axis=axis)
        else:
            value = r.op("Gather", value, list(reversed(range(size))), axis=axis)
    return value


@decomposes("roll")
def _roll(x: Any, shifts: Any, dims: Any) -> Any:
    for shift, axis in zip(per_axis(shifts, 1), per_axis(dims, 1), strict=True):
        x = x.index_select(axis, (torch.arange(x.shape[axis]) - shift) % x.shape[axis])
    return x


@decomposes("meshgrid")
def _meshgrid(*tensors: Any, indexing: str | None = None) -> Any:
    lines = listed(tensors)
    axes = [1, 0, *range(2, len(lines))] if indexing == "xy" and len(lines) > 1 else list(range(len(lines)))
    shape = [lines[axis].numel() for axis in axes]
    upright = ([-1 if at == axis else 1 for at in range(len(lines))] for axis in axes)
    return tuple(line.reshape(sizes).expand(shape) for line, sizes in zip(lines, upright, strict=True))


def _triangle(keeps: Function) -> Function:
    def decompose(x: Any, diagonal: Any = 0) -> Any:
        is_kept = keeps(torch.arange(x.shape[-1]), torch.arange(x.shape[-2])[:, None] + diagonal)
        return torch.where(is_kept, x, torch.zeros((), dtype=x.dtype))

    return decompose


@decomposes("unfold")
def _unfold(x: Any, *arguments: Any, **named: Any) -> Any:
    """Takes the windows along one axis, as the method does, or a picture's patches, as the function does."""
    return _patches(x, *arguments, **named) if "stride" in named else _windows(x, *arguments, **named)


def _windows(x: Any, dimension: int, size: int, step: int, dilation: int = 1) -> Any:
    axis = dimension % x.ndim
    starts = torch.arange(0, x.shape[axis] - dilation * (size - 1), step)
    gathered = x.index_select(axis, (starts[:, None] + dilation * torch.arange(size)).flatten())
    return gathered.unflatten(axis, (-1, size)).movedim(axis + 1, -1)


def _patches(x: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    rows, columns = per_axis(padding, 2)
    x = functional.pad(x, (columns, columns, rows, rows))
    for axis, *geometry in zip((2, 3), *(per_axis(value, 2) for value in (kernel_size, stride, dilation)), strict=True):
        x = _windows(x, axis, *geometry)
    return x.permute(0, 1, 4, 5, 2, 3).flatten(4).flatten(1, 3)


@decomposes("pixel_shuffle")
def _pixel_shuffle(x: Any, upscale_factor: int) -> Any:
    blocks = x.unflatten(-3, (-1, upscale_factor, upscale_factor)).movedim((-4, -3), (-3, -1))
    return blocks.flatten(-4, -3).flatten(-2)


@decomposes("pixel_unshuffle")
def _pixel_unshuffle(x: Any, downscale_factor: int) -> Any:
    blocks = x.unflatten(-1, (-1, downscale_factor)).unflatten(-3, (-1, downscale_factor))
    return blocks.movedim((-3, -1), (-4, -3)).flatten(-5, -3)


@decomposes("narrow")
def _narrow(x: Any, dim: int, start: Any, length: Any) -> Any:
    stop = END if isinstance(start, int) and is_always(start + length, 0) and length else start + length
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, stop),)]


@decomposes("diff")
def _diff(x: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    require(n == 1, "a difference of differences")
    whole = torch.cat([piece for piece in (prepend, x, append) if piece is not None], dim).movedim(dim, -1)
    return (whole[..., 1:] - whole[..., :-1]).movedim(-1, dim)


@decomposes("pad_sequence")
def _pad_sequence(
    sequences: Sequence[Any], batch_first: bool = False, padding_value: float = 0, padding_side: str = "right"
) -> Any:
    longest, rows = extreme(max, "Max")(sequence.shape[0] for sequence in sequences), []
    for sequence in sequences:
        filling = sequence.new_full((longest - sequence.shape[0], *sequence.shape[1:]), padding_value)
        rows.append(torch.cat([sequence, filling] if padding_side == "right" else [filling, sequence]))
    return torch.stack(rows, 0 if batch_first else 1)


@decomposes("eye")
def _eye(n: Any, m: Any = None, *, dtype: Any = None, device: Any = None) -> Any:
    return (torch.arange(n)[:, None] == torch.arange(n if m is None else m)).to(dtype or torch.float32)


@decomposes("broadcast_tensors")
def _broadcast(*tensors: Any) -> Any:
    shape = functools.reduce(torch.logical_or, map(torch.ones_like, tensors)).shape
    return tuple(tensor.expand(shape) for tensor in tensors)


DECOMPOSITIONS |= {
    "tril": _triangle(torch.le),
    "triu": _triangle(torch.ge),
    "select": lambda x, dim, index: x[(slice(None),) * (dim % x.ndim) + (index,)],
    "diag_embed": lambda x: x[..., None] * torch.eye(x.shape[-1], dtype=x.dtype),
    "new_tensor": lambda x, data, dtype=None, device=None: torch.tensor(data, dtype=dtype or x.dtype),
    "one_hot": lambda x, num_classes: (x[..., None] == torch.arange(num_classes)).long(),
}
