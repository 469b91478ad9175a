"""Gives the ONNX nodes for reading and writing parts of a tensor."""

import contextlib
import math
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.graph.recorder.recording import DECOMPOSITIONS, Recording
from modelkiln.graph.recorder.sizes import NotRecordable, Size
from modelkiln.graph.recorder.traced import Traced, mapped
from modelkiln.graph.recorder.translating import (
    END,
    decomposes,
    is_always,
    recording_of,
    require,
    sliced,
    translates,
    with_trailing_axes,
)

_ALL = slice(None)


def _is_mask(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.dtype == torch.bool


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and all(part is None for part in (item.start, item.stop, item.step))


def _items(index: Any) -> list[Any]:
    """Returns an index as a list, in which lists have become tensors."""
    is_several = isinstance(index, tuple) or (isinstance(index, list) and any(isinstance(i, slice) for i in index))
    return [
        torch.tensor(item) if isinstance(item, list | tuple) else item for item in (index if is_several else [index])
    ]


def _spelt_out(x: Any, index: Any) -> list[Any]:
    """Returns an index with no ellipsis, which covers every axis."""
    items = _items(index)
    covered = sum(item.ndim if _is_mask(item) else item is not None and item is not Ellipsis for item in items)
    at = next((at for at, item in enumerate(items) if item is Ellipsis), len(items))
    return [*items[:at], *[_ALL] * (x.ndim - covered), *items[at + 1 :]]


def _without_masks(r: Recording, items: list[Any]) -> tuple[Any, ...]:
    """Replaces each mask with the positions that it selects. They decide a shape, so its values have to be known."""
    found = []
    for item in items:
        if _is_mask(item):
            found += (r.reader.read(item) if isinstance(item, Traced) else item).nonzero(as_tuple=True)
        else:
            found.append(item)
    return tuple(found)


def _with_known_bounds(items: list[Any]) -> list[Any]:
    """Returns an index in whose slices each tensor has become a number or a size."""

    def known(bound: Any) -> Any:
        return bound.item() if isinstance(bound, torch.Tensor) else bound

    return [mapped(known, item) if isinstance(item, slice) else item for item in items]


def _spread_along(line: Any, dim: int, like: Any) -> Any:
    """Returns a vector that lies along one axis, repeated to the shape of another tensor."""
    return with_trailing_axes(line, like.ndim - 1 - dim % like.ndim).expand(like.shape)


@decomposes("getitem")
def _read(x: Any, index: Any) -> Any:
    items = _items(index)
    if any(map(_is_mask, items)):
        return x[_without_masks(recording_of(x, index), items)]
    slices = [item for item in items if isinstance(item, slice)]
    if any(isinstance(bound, torch.Tensor) for item in slices for bound in (item.start, item.stop, item.step)):
        return x[tuple(_with_known_bounds(items))]
    if not any(isinstance(item, torch.Tensor) for item in items):
        return NotImplemented
    r = recording_of(x, index)
    is_pair = len(items) == 2 and x.ndim == 3 and all(isinstance(item, Traced) and item.ndim == 1 for item in items)
    # The translation of such a pair takes no negative index, which no family has.
    return NotImplemented if is_pair and r.is_studied else _gathered(r.traced(x), _spelt_out(x, tuple(items)))


def _gathered(x: Any, items: list[Any]) -> Any:
    """Indexes with tensors. Their axes take the place of those that they index if those adjoin, and else come first."""
    x = x[tuple(_ALL if isinstance(item, torch.Tensor) else item for item in items)]
    remaining = [item for item in items if not isinstance(item, int | Size)]
    axes = [axis for axis, item in enumerate(remaining) if isinstance(item, torch.Tensor)]
    flat: Any = None
    for axis in axes:
        positions = remaining[axis].long()
        if len(axes) > 1:
            positions = torch.where(positions < 0, positions + x.shape[axis], positions)
        flat = positions if flat is None else flat * x.shape[axis] + positions
    first = axes[0]
    if axes[-1] - first >= len(axes):
        x, first = x.movedim(axes, list(range(len(axes)))), 0
    x = x.flatten(first, first + len(axes) - 1)
    return x.index_select(first, flat.flatten()).reshape(*x.shape[:first], *flat.shape, *x.shape[first + 1 :])


@translates("getitem")
def _index(r: Recording, result: Traced, x: Any, index: Any) -> ir.Value:
    items = list(index) if isinstance(index, tuple | list) else [index]
    if any(isinstance(item, Traced) for item in items):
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
            if not _is_whole(item):
                start = 0 if item.start is None else item.start
                stop = END if item.stop is None else item.stop
                value = sliced(r, value, axis, start, stop, item.step or 1)
            axis += 1
        else:
            require(type(item) in (int, Size), f"an index of the type {type(item).__name__}")
            value = r.op("Gather", value, item, axis=axis)
    return value


@translates("index_select")
def _select(r: Recording, result: Traced, x: Traced, dim: int, index: Any) -> ir.Value:
    return r.op("Gather", x, index, axis=dim)


@translates("gather")
def _gather(r: Recording, result: Traced, x: Any, dim: int, index: Any) -> ir.Value:
    return r.op("GatherElements", x, index, axis=dim % x.ndim)


def _lane_of(x: Traced, index: Any) -> int | None:
    """Returns 0 or 1 for an index that takes the even or the odd places of the last axis."""
    items = _spelt_out(x, index)
    last = items[-1] if all(map(_is_whole, items[:-1])) else None
    if isinstance(last, slice) and last.stop is None and is_always(last.step, 2):
        return next((lane for lane in (0, 1) if is_always(last.start or 0, lane)), None)
    return None


def paired(r: Recording, *halves: Any) -> ir.Value:
    return r.op("Concat", *(r.op("Unsqueeze", half, r.ints([-1])) for half in halves), axis=-1)


def _fill_lane(x: Traced, lane: int, value: Traced) -> None:
    r = x.recording
    assert x.lanes
    x.lanes[lane] = r.tensor(value, x.dtype)
    if None not in x.lanes:
        x.bind(r.op("Reshape", paired(r, *x.lanes), r.ints([0] * (x.ndim - 1) + [x.shape[-1]])))
        x.lanes = None


def _spliced(x: Any, items: list[Any], value: Any, axis: int = 0) -> Any:
    """Returns a tensor with a block replaced, by joining the rest to the block one axis at a time."""
    if axis == len(items):
        return value.expand(x.shape)
    if _is_whole(item := items[axis]):
        return _spliced(x, items, value, axis + 1)
    before = (_ALL,) * axis
    pieces = [_spliced(x[(*before, item)], items, value, axis + 1)]
    if item.start is not None and not is_always(item.start, 0):
        pieces.insert(0, x[(*before, slice(item.start))])
    if item.stop is not None:
        pieces.append(x[(*before, slice(item.stop, None))])
    return torch.cat(pieces, axis)


def _replaced(x: Any, items: list[Any], value: Any) -> Any:
    """Returns a tensor as it is once a value has been assigned to a part of it."""
    masks = [at for at, item in enumerate(items) if _is_mask(item)]
    if len(masks) == 1 and sum(map(_is_whole, items)) == len(items) - 1:
        later = len(items) - masks[0] - 1
        if all(is_always(size, 1) for size in value.shape[: max(value.ndim - later, 0)]):
            return torch.where(with_trailing_axes(items[masks[0]], later), value, x).reshape(x.shape)
    if masks:
        items = list(_without_masks(x.recording, items))
    shape = x[tuple(items)].shape
    if any(is_always(size, 0) for size in shape):
        return x
    value = value.reshape(value.shape[max(value.ndim - len(shape), 0) :]).expand(shape)
    if all(isinstance(item, int | Size) or (isinstance(item, slice) and item.step in (None, 1)) for item in items):
        block = [i if isinstance(i, slice) else slice(i, None if is_always(i, -1) else i + 1) for i in items]
        return _spliced(x, block, value.reshape(x[tuple(block)].shape))
    # Only the axes up to the last one that is indexed need their positions counted.
    used = max(at for at, item in enumerate(items) if not _is_whole(item)) + 1
    rank = sum(item is not None for item in items[:used])
    rows = torch.arange(math.prod(x.shape[:rank])).reshape(x.shape[:rank])[tuple(items[:used])]
    changed = x.flatten(0, rank - 1).index_copy(0, rows.flatten(), value.reshape(-1, *x.shape[rank:]))
    return changed.reshape(x.shape)


@decomposes("setitem")
def _write(x: Traced, index: Any, value: Any) -> None:
    if x.lanes and (lane := _lane_of(x, index)) is not None and isinstance(value, Traced):
        halved = (*map(x.recording.examples_of, x.shape[:-1]), x.recording.examples_of(x.shape[-1] // 2))
        if tuple(map(x.recording.examples_of, value.shape)) == halved:
            return _fill_lane(x, lane, value)
    if x.lanes == [None, None]:
        x.lanes = None
        x.bind(x.new_zeros(x.shape).value)
    items = _with_known_bounds(_spelt_out(x, index))
    value = value.to(x.dtype) if isinstance(value, torch.Tensor) else x.recording.traced(value, x.dtype)
    x.copy_(_replaced(x, items, value))
    return None


@translates("index_copy")
def _index_copy(r: Recording, result: Traced, x: Any, dim: int, index: Any, source: Any) -> ir.Value:
    # Few runtimes scatter booleans.
    dtype, order = torch.int32 if result.dtype == torch.bool else result.dtype, list(range(x.ndim))
    order[0], order[dim] = order[dim], order[0]

    def turned(value: ir.Value) -> ir.Value:
        return r.op("Transpose", value, perm=order) if dim % x.ndim else value

    rows = r.op("Reshape", r.tensor(index, torch.int64), r.ints([-1, 1]))
    value = turned(r.op("ScatterND", turned(r.tensor(x, dtype)), rows, turned(r.tensor(source, dtype))))
    return value if dtype == result.dtype else r.cast(value, result.dtype)


@decomposes("index_add")
def _index_add(x: Any, dim: int, index: Any, source: Any, alpha: float = 1) -> Any:
    return x.scatter_add(dim, _spread_along(index, dim, source), source * alpha)


@decomposes("scatter")
def _scatter_tensor(x: Any, dim: int, index: Any, src: Any = None, value: Any = None) -> Any:
    if isinstance(src, torch.Tensor):
        return NotImplemented
    return x.scatter(dim, index, torch.full_like(index, value if src is None else src, dtype=x.dtype))


@decomposes("scatter_add")
def _scatter_add(x: Any, dim: int, index: Any, src: Any) -> Any:
    """Adds by reading and writing, if no place is named twice. TensorRT has no scatter that sums."""
    turns = _spread_along(torch.arange(index.shape[dim]), dim, index)
    last_turns = torch.zeros(x.shape, dtype=torch.int64).scatter(dim, index, turns).gather(dim, index)
    with contextlib.suppress(NotRecordable):
        if (last_turns == turns).all():
            return x.scatter(dim, index, x.gather(dim, index) + src[tuple(map(slice, index.shape))])
    return NotImplemented


def _scattering(**attributes: Any) -> Any:
    def translate(r: Recording, result: Traced, x: Any, dim: int, index: Any, src: Any) -> ir.Value:
        dtype = torch.int32 if result.dtype == torch.bool else result.dtype
        with r.mode:
            src = src[tuple(map(slice, index.shape))]
        value = r.op("ScatterElements", r.tensor(x, dtype), index, r.tensor(src, dtype), axis=dim, **attributes)
        return r.cast(value, result.dtype)

    return translate


translates("scatter")(_scattering())
translates("scatter_add")(_scattering(reduction="add"))


@decomposes("index_put")
def _index_put(x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    require(not accumulate, "an index_put that accumulates")
    result = x.clone()
    result[tuple(indices)] = values
    return result


@decomposes("masked_scatter")
def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    is_set = mask.expand(x.shape).flatten()
    taken = source.flatten().index_select(0, (is_set.cumsum(0) - 1).clamp(min=0))
    return torch.where(is_set, taken, x.flatten()).reshape(x.shape)


DECOMPOSITIONS["masked_select"] = lambda x, mask: x[mask.expand(x.shape)]
