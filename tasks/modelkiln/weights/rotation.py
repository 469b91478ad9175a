"""Rotates groups of channels by a regular Hadamard matrix, which spreads each large value over its whole group.

The matrix is symmetric and orthogonal, so the same rotation also undoes itself.
"""

import functools
from typing import Any

import numpy as np

_FACTOR = 16


@functools.cache
def hadamard(size: int) -> Any:
    """Returns ConvRot's matrix for a power of four."""
    if size == 1:
        return np.ones((1, 1), np.float32)
    return np.kron(hadamard(size // 4), np.float32(0.5) - np.eye(4, dtype=np.float32)[::-1])


def rotated(rows: Any, group: int) -> Any:
    """Rotates the rows of an fp32 matrix. It multiplies by the matrix's small factors, which is far less work."""
    values, done = rows, 1
    while done < group:
        matrix = hadamard(min(_FACTOR, group // done))
        size = len(matrix)
        values = values.reshape(-1, size) @ matrix if done == 1 else matrix @ values.reshape(-1, size, done)
        done *= size
    return values.reshape(rows.shape)
