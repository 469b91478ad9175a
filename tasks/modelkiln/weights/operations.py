"""Makes the expressions that need arithmetic: dequantizing, merging and quantizing. `evaluate` computes them.

Each takes its operands as matrices, with all axes but the first as one. A ValueError says that they do not fit.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from modelkiln.store import digests
from modelkiln.weights.expression import Computed, Stored, Tensor, columns


def computed(operation: str, shape: Sequence[int], *operands: Any, fits: bool = True) -> Computed:
    if not fits:
        raise ValueError(f"the operands of {operation} do not fit")
    identities = [[item.digest, item.shape] if isinstance(item, Tensor) else item for item in operands]
    return Computed(operation, operands, list(shape), f"F32:{digests.of_json([operation, *identities])}")


def with_operands(tensor: Computed, *operands: Any) -> Computed:
    """Gives the same operation on other operands of the same shapes."""
    return computed(tensor.operation, tensor.shape, *operands)


def unpacked(blocks: Stored) -> Computed:
    """Dequantizes a tensor of one of GGUF's types."""
    return computed("unpacked", blocks.shape, blocks)


def bit_fields(source: Tensor, bits: int) -> Computed:
    """Splits each byte into whole numbers of so many bits, the lowest first."""
    return computed("bit_fields", [source.shape[0], columns(source) * 8 // bits], source, bits)


def looked_up(source: Tensor, table: Sequence[float] | Tensor) -> Computed:
    """Takes each value for a place in a table. A stored table must have all 16 places of four bits."""
    fits = not isinstance(table, Tensor) or list(table.shape) == [16]
    return computed("looked_up", source.shape, source, table, fits=fits)


def untiled(source: Tensor, rows: int, width: int) -> Computed:
    """Gives the matrix that cuBLAS's layout of block scales holds, in padded tiles of 128 rows and 4 columns."""
    fits = math.prod(source.shape) == (rows + -rows % 128) * (width + -width % 4)
    return computed("untiled", [rows, width], source, rows, width, fits=fits)


def stretched(source: Tensor, shape: Sequence[int]) -> Computed:
    """Repeats each value of a matrix along its row, and a single row for all rows, to fill a shape."""
    rows, width = shape[0], math.prod(shape[1:])
    has_rows = list(source.shape[:1]) in ([1], [rows])
    fits = has_rows and columns(source) > 0 and width % columns(source) == 0
    return computed("stretched", shape, source, rows, width, fits=fits)


def sliced(source: Tensor, rows: int, start: int, stop: int) -> Computed:
    """Gives a range of the columns of the first rows."""
    return computed("sliced", [rows, stop - start], source, rows, start, stop)


def rounded(source: Tensor, limit: int) -> Computed:
    """Rounds to whole numbers that are no larger than a limit."""
    return computed("rounded", source.shape, source, limit)


def jittered(source: Stored) -> Computed:
    """Moves each fp8 value by seeded noise of up to half the distance to the next."""
    return computed("jittered", source.shape, source)


def rotated(source: Tensor, group: int) -> Tensor:
    """Multiplies each group of a row's values by a Hadamard matrix, which is its own inverse."""
    if group == 1:
        return source
    return computed("rotated", source.shape, source, group, fits=columns(source) % group == 0)


def dequantized(source: Tensor, form: str, *parts: Tensor) -> Computed:
    """Gives the same values, and records the codes and scales that they stand for."""
    return computed("dequantized", source.shape, source, form, *parts)


def scaled(source: Tensor, number: float, by: Tensor | None = None) -> Computed:
    """Multiplies by a number, and by a tensor that has one value, or one for each row."""
    fits = by is None or math.prod(by.shape) == 1 or (columns(by) == 1 and by.shape[0] in source.shape[:1])
    return computed("scaled", source.shape, source, float(number), by, fits=fits)


def shifted(source: Tensor, number: float) -> Computed:
    return computed("shifted", source.shape, source, float(number))


def finite(source: Tensor) -> Computed:
    """Puts zeros in the place of NaN and infinity."""
    return computed("finite", source.shape, source)


def regrouped(source: Tensor, outer: int, inner: int) -> Computed:
    """Takes each `outer` runs of `inner` rows, and gives first the first row of every run, then the second."""
    fits = outer > 0 and source.shape[0] % (outer * inner) == 0
    return computed("regrouped", source.shape, source, outer, inner, fits=fits)


def added(source: Tensor, other: Tensor) -> Computed:
    """Adds a tensor. One that has fewer columns is added to the first ones."""
    fits = source.shape[0] == other.shape[0] and columns(other) <= columns(source)
    return computed("added", source.shape, source, other, fits=fits)


def joined(parts: Sequence[Tensor]) -> Computed:
    """Puts the rows of some tensors one after another."""
    shape = [sum(part.shape[0] for part in parts), *parts[0].shape[1:]]
    return computed("joined", shape, *parts, fits=len(set(map(columns, parts))) == 1)


def product(left: Tensor, right: Tensor) -> Computed:
    fits = columns(left) == right.shape[0] > 0
    return computed("product", [left.shape[0], *right.shape[1:]], left, right, fits=fits)


def tucker(core: Tensor, right: Tensor) -> Computed:
    """Gives a small convolution the input channels of a matrix: (m, n, kernel) and (n, j) make (m, j, kernel)."""
    fits = len(core.shape) > 1 and core.shape[1] == right.shape[0] > 0
    return computed("tucker", [core.shape[0], columns(right), *core.shape[2:]], core, right, fits=fits)


def hadamard(left: Tensor, right: Tensor) -> Computed:
    fits = (left.shape[0], columns(left)) == (right.shape[0], columns(right))
    return computed("hadamard", left.shape, left, right, fits=fits)


def kronecker(left: Tensor, right: Tensor) -> Computed:
    return computed("kronecker", [left.shape[0] * right.shape[0], columns(left) * columns(right)], left, right)


def projected(source: Tensor, rank: int, onto: Literal["singular vectors", "first columns"]) -> Computed:
    """Gives the part of a matrix that lies along its largest singular vectors, or along its first columns."""
    fits = len(source.shape) == 2 and 0 < rank <= min(source.shape)
    return computed("projected", source.shape, source, rank, onto, fits=fits)


def normalized(source: Tensor, magnitude: Tensor, axis: int, measured: Tensor | None = None) -> Computed:
    """Multiplies each output (axis 0) or input channel by its magnitude, over its norm in `measured` or the source."""
    fits = len(source.shape) > 1 and math.prod(magnitude.shape) == source.shape[axis]
    return computed("normalized", source.shape, source, magnitude, axis, measured, fits=fits)


def reciprocal(source: Tensor, number: float, dtype: str, power_of_two: bool = False) -> Computed:
    """Divides a number by each value, and rounds to a type, or down to a power of two."""
    return computed("reciprocal", source.shape, source, float(number), dtype, power_of_two)


def versioned(source: Tensor, version: str) -> Computed:
    """Gives the same values under another digest, for an expression that a plugin's code evaluates."""
    return computed("versioned", source.shape, source, version)


class Grid(NamedTuple):
    """Says how a weight is quantized."""

    quantization: str
    dtype: str
    """Its scales have this type."""
    unit: float


def scales(source: Tensor, grid: Grid, input_gain: Tensor | None, stored: Tensor | None, block: int | None) -> Computed:
    """Gives the scale of each row or block of a weight, after its input channels are divided by their gains.

    A weight that was quantized before keeps its codes, given the scale that was `stored` with it.
    """
    blocks = columns(source) // (block or columns(source))
    return computed("scales", [source.shape[0], blocks], source, grid, input_gain, stored)


def row_scales(source: Tensor, grid: Grid, input_gain: Tensor | None, stored: Tensor | None) -> Computed:
    """Gives the scale of each row's `scales`, for a quantization that has both."""
    return computed("row_scales", [source.shape[0], 1], source, grid, input_gain, stored)


def codes(
    source: Tensor,
    grid: Grid,
    input_gain: Tensor | None,
    stored: Tensor | None,
    is_packed: bool,
    is_dithered: bool = False,
) -> Computed:
    """Gives the codes that go with those `scales`. If they are packed, each two make one value.

    Dithered ones are rounded up or down by seeded chance, so that on average each is its exact value.
    """
    shape = [source.shape[0], columns(source) // (2 if is_packed else 1)]
    return computed("dithered_codes" if is_dithered else "codes", shape, source, grid, input_gain, stored)
