"""Turns a tensor into the bytes of its region of weights.pb, and refuses values that are not finite there."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from modelkiln.errors import KilnError
from modelkiln.store.layout import Region
from modelkiln.util.arrays import numpy_dtype
from modelkiln.util.dtypes import DTYPES, FLOATS
from modelkiln.weights.casts import all_finite, cast
from modelkiln.weights.evaluate import pieces
from modelkiln.weights.expression import Stored, Tensor, inputs, origin
from modelkiln.weights.stored import read_whole


def is_finite(tensor: Tensor) -> bool:
    return tensor.dtype not in FLOATS or all(all_finite(values, tensor.dtype) for values in pieces(tensor))


def _first_not_finite(tensor: Tensor, seen: set[int]) -> Stored | None:
    if isinstance(tensor, Stored):
        return None if np.isfinite(read_whole(tensor).astype(np.float32)).all() else tensor
    others = [operand for operand in inputs(tensor) if id(operand) not in seen]
    seen.update(map(id, others))
    return next(filter(None, (_first_not_finite(operand, seen) for operand in others)), None)


def _not_finite(region: Region, tensor: Tensor, values: Any) -> KilnError:
    wide, where = values.astype(np.float64), f"{region.name} in {origin(tensor).file}"
    if not np.isfinite(wide).all():
        if inputs(tensor) and (culprit := _first_not_finite(tensor, set())):
            wide, where = read_whole(culprit).astype(np.float32), f"{culprit.name} in {culprit.file}"
        what = "NaN" if np.isnan(wide).any() else "infinity"
        return KilnError(f"{where} holds {what}. The file is damaged or its training diverged: use another.")
    return KilnError(
        f"{where} holds {np.abs(wide).max():g}, which overflows {DTYPES[region.dtype].precision}. "
        f'Build in bf16 or fp32, or set keep_fp32 = ["{region.name.rpartition(".")[0]}"].'
    )


def _converted(region: Region, tensor: Tensor) -> Iterator[Any]:
    fault = None
    for values in pieces(tensor):
        converted = cast(values, tensor.dtype, region.dtype)
        # Codes are in range, and an integer would not show a NaN.
        checked = (converted, region.dtype) if DTYPES[region.dtype].precision else (values, tensor.dtype)
        # Reading on to the end tells a bad value from a file that is being rewritten.
        if fault is None and checked[1] in FLOATS and not all_finite(*checked):
            fault = _not_finite(region, tensor, values)
        yield converted
    if fault:
        raise fault


def _transposed(flat: Iterable[Any], shape: Sequence[int], axes: Sequence[int]) -> Iterator[Any]:
    """Reorders the axes after the first. A piece may end within a row."""
    width, rest = math.prod(shape[1:]), np.empty(0)
    for piece in flat:
        values = np.concatenate([rest, piece]) if rest.size else piece
        rows, rest = np.split(values, [values.size // width * width])
        rest = rest.copy()
        yield rows.reshape(-1, *shape[1:]).transpose(axes).ravel()


def arranged(region: Region, tensor: Tensor) -> Iterator[Any]:
    """Yields the bytes in pieces. Each may be overwritten by the next."""
    values = _converted(region, tensor)
    with np.errstate(all="ignore"):
        for piece in _transposed(values, region.shape, region.axes) if region.axes else values:
            yield piece.view(np.uint8)


def values_in(region: Region, data: Any) -> Any:
    """Returns the values that `arranged` has made a region's bytes of, in the module's order."""
    values = data.view(numpy_dtype(region.dtype))
    if not region.axes:
        return values
    return values.reshape([region.shape[axis] for axis in region.axes]).transpose(np.argsort(region.axes))
