"""A stored tensor's values, checked against the digest that the step was keyed on."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.arrays import numpy_type
from modelkiln.checkpoints.tensors import Stored
from modelkiln.store import digests, memo


def pieces(tensor: Stored, size: int = digests.PIECE) -> Iterator[Any]:
    """In the file's order. Each is overwritten by the next. Fails after the last if the file has changed."""
    digest, left = digests.new(), tensor.length
    buffer = np.empty(min(left, size), np.uint8)
    with Path(tensor.file).open("rb") as file:
        file.seek(tensor.offset)
        while left and file.readinto((piece := buffer[:left]).data) == piece.size:
            digest.update(piece.data)
            left -= piece.size
            yield piece.view(numpy_type(tensor.dtype))
    if digest.hexdigest() != tensor.digest:
        memo.forget(Path(tensor.file))
        raise memo.ChangedWhileRead(tensor.file)


def whole(tensor: Stored) -> Any:
    (values,) = pieces(tensor, tensor.length)
    for kind, *how in tensor.moves:
        if kind == "strides":
            values = np.ndarray(how[0], values.dtype, values, strides=[stride * values.itemsize for stride in how[1]])
        elif kind == "shape":
            values = values.reshape(how[0])
        elif kind == "rows":
            values = np.concatenate([values[start:stop] for start, stop in how[0]])
        else:
            values = values.T
    return np.ascontiguousarray(values).reshape(tensor.shape)
