"""Evaluates a weight's expression, checking what it reads against the digests that the step was keyed on."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, assert_never

import numpy as np

from modelkiln.arrays import numpy_dtype
from modelkiln.checkpoints.tensors import Adapted, Reshaped, Rows, Stored, Tensor, Transposed, origin
from modelkiln.errors import KilnError
from modelkiln.store import digests, memo
from modelkiln.workers.weights.casts import cast


def _read(tensor: Stored, size: int) -> Iterator[Any]:
    """Yields the values in the file's order, and fails after the last if the file has changed."""
    digest, left = digests.new(), tensor.length
    buffer = np.empty(min(left, size), np.uint8)
    with Path(tensor.file).open("rb") as file:
        file.seek(tensor.offset)
        while left and file.readinto((piece := buffer[:left]).data) == piece.size:
            digest.update(piece.data)
            left -= piece.size
            values = piece.view(numpy_dtype(tensor.dtype))
            yield -values if tensor.negated else values
    if digest.hexdigest() != tensor.checksum:
        memo.forget(Path(tensor.file))
        raise memo.ChangedWhileRead(tensor.file)


def _factor(tensor: Tensor) -> Any:
    values = whole(tensor).astype(np.float32)
    if not np.isfinite(values).all():
        raise KilnError(f"{origin(tensor).file} holds NaN or infinity. The LoRA's training diverged: use another.")
    return values


def _adapted(tensor: Adapted) -> Iterator[Any]:
    """Adds the updates to a few rows at a time, in fp32, so that the sum is rounded to its precision once."""
    base: Tensor = tensor
    factors: list[tuple[Any, Any]] = []
    while isinstance(base, Adapted):
        scale, alpha, up, down = base.update
        strength = np.float32(scale * (_factor(alpha).item() if alpha else 1))
        factors.insert(0, (_factor(up).reshape(up.shape[0], -1) * strength, _factor(down).reshape(down.shape[0], -1)))
        base = base.source
    rows = whole(base).reshape(base.shape[0], -1)
    step = max(1, digests.PIECE // (4 * rows.shape[1]))
    for start in range(0, len(rows), step):
        block = cast(rows[start : start + step].ravel(), base.dtype, "F32")
        for left, right in factors:
            block += (left[start : start + step] @ right).ravel()
        yield block


def pieces(tensor: Tensor) -> Iterator[Any]:
    """Yields a tensor's values in order, in flat pieces. Each may be overwritten by the next."""
    if isinstance(tensor, Stored) and not tensor.strides:
        return _read(tensor, digests.PIECE)
    if isinstance(tensor, Reshaped):
        return pieces(tensor.source)
    return _adapted(tensor) if isinstance(tensor, Adapted) else iter([whole(tensor).ravel()])


def whole(tensor: Tensor) -> Any:
    match tensor:
        case Stored(strides=strides):
            (values,) = _read(tensor, tensor.length)
            if strides:
                values = np.ndarray(tensor.shape, values.dtype, values, strides=[n * values.itemsize for n in strides])
        case Reshaped():
            values = whole(tensor.source)
        case Rows():
            source = whole(tensor.source)
            values = np.concatenate([source[start:stop] for start, stop in tensor.ranges])
        case Transposed():
            values = whole(tensor.source).T
        case Adapted():
            values = np.concatenate(list(_adapted(tensor)))
        case _:
            assert_never(tensor)
    return np.ascontiguousarray(values).reshape(tensor.shape)
