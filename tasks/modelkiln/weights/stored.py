"""Reads stored tensors, checking their bytes against the digests that the step was keyed on."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.store import digests, memo, open_files
from modelkiln.util.arrays import numpy_dtype
from modelkiln.util.dtypes import DTYPES
from modelkiln.weights.expression import Stored


def read(tensor: Stored, size: int) -> Iterator[Any]:
    """Yields the values in the file's order, and fails after the last if the file has changed. Blocks stay bytes."""
    digest, left = digests.new(), tensor.length
    buffer = np.empty(min(left, size), np.uint8)
    with open_files.open_shared(Path(tensor.file)) as file:
        file.seek(tensor.offset)
        while left and file.readinto((piece := buffer[:left]).data) == piece.size:
            digest.update(piece.data)
            left -= piece.size
            values = piece.view(numpy_dtype(tensor.dtype)) if tensor.dtype in DTYPES else piece
            yield -values if tensor.negated else values
    if digest.hexdigest() != tensor.checksum:
        memo.forget(Path(tensor.file))
        raise memo.ChangedWhileRead(tensor.file)


def read_whole(tensor: Stored) -> Any:
    (values,) = read(tensor, tensor.length)
    if tensor.strides:
        return np.ndarray(tensor.shape, values.dtype, values, strides=[n * values.itemsize for n in tensor.strides])
    return values


class Window:
    """Reads ranges of a tensor's values, and holds little more than the latest. Going back reads the file again."""

    def __init__(self, tensor: Stored) -> None:
        self._tensor = tensor
        self._rewind()

    def _rewind(self) -> None:
        self._pieces, self._first = read(self._tensor, digests.PIECE), 0
        self._held = np.empty(0, numpy_dtype(self._tensor.dtype) if self._tensor.dtype in DTYPES else np.uint8)

    def values(self, start: int, stop: int) -> Any:
        if start < self._first:
            self.finish()
            self._rewind()
        kept, end = [self._held[start - self._first :]], self._first + self._held.size
        while end < stop:
            piece = next(self._pieces)
            kept.append(piece[max(0, start - end) :].copy())
            end += piece.size
        self._first, self._held = start, np.concatenate(kept)
        return self._held[: stop - start]

    def finish(self) -> None:
        """Reads on to the end, since only then are the values that it has given known to be right."""
        for _ in self._pieces:
            pass
