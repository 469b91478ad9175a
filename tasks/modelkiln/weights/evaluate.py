"""Evaluates a weight's expression. Arithmetic is in fp32 and a few rows at a time, so a result is rounded once."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard, assert_never

import numpy as np

from modelkiln.store import digests
from modelkiln.util.arrays import numpy_dtype
from modelkiln.weights import rotation
from modelkiln.weights.casts import cast
from modelkiln.weights.expression import Computed, Held, Reshaped, Rows, Stored, Tensor, Transposed, columns, inputs
from modelkiln.weights.operations import Grid
from modelkiln.weights.stored import Window, read, read_whole

RowReader = Callable[[int, int], Any]
"""Gives a tensor's rows from a start to a stop, as an fp32 matrix that the caller may overwrite."""
# As in LyCORIS, so that a channel of zeros stays zeros.
_EPSILON = np.finfo(np.float32).eps
_LARGE = 2**26
"""A stored tensor of more bytes than this is never held whole for the sake of its rows."""


def _is_large(tensor: Tensor) -> TypeGuard[Stored]:
    return isinstance(tensor, Stored) and not tensor.strides and tensor.length > _LARGE


def _row_count(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:1])


def _spans(tensor: Tensor) -> list[tuple[int, int]]:
    step, count = max(1, digests.PIECE // (4 * columns(tensor) or 1)), _row_count(tensor)
    return [(start, min(start + step, count)) for start in range(0, count, step)]


def _is_computed(tensor: Tensor) -> bool:
    return isinstance(tensor, Computed) or any(map(_is_computed, inputs(tensor)))


def _end_to_end(spans: Sequence[tuple[Callable[[], RowReader], int, int]]) -> RowReader:
    """Reads ranges of rows as one matrix. A range is opened only if some of its rows are asked for."""

    def rows(start: int, stop: int) -> Any:
        blocks = []
        for opened, first, last in spans:
            begin, end = max(start, 0), min(stop, last - first)
            if begin < end:
                blocks.append(opened()(first + begin, first + end))
            start, stop = start - (last - first), stop - (last - first)
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    return rows


def _shared_nodes(expression: Tensor) -> set[int]:
    """Returns the id of each computed node that an expression uses more than once."""
    uses, unvisited = Counter[int](), [expression]
    while unvisited:
        for node in filter(_is_computed, inputs(unvisited.pop())):
            uses[id(node)] += 1
            if uses[id(node)] == 1:
                unvisited.append(node)
    return {node_id for node_id, count in uses.items() if count > 1}


def _keeping_last_rows(reader: RowReader) -> RowReader:
    """Computes some rows once for all the nodes that read them in turn."""
    cached = functools.lru_cache(maxsize=1)(reader)
    return lambda start, stop: np.copy(cached(start, stop))


class _Evaluation:
    """Opens each node of one expression once. It has a method for each function of `operations`."""

    def __init__(self, expression: Tensor) -> None:
        self._expression, self._shared = expression, _shared_nodes(expression)
        self._readers: dict[int, RowReader] = {}
        self._windows: list[Window] = []

    def open(self, tensor: Tensor) -> RowReader:
        if id(tensor) not in self._readers:
            reader = self._open(tensor)
            self._readers[id(tensor)] = _keeping_last_rows(reader) if id(tensor) in self._shared else reader
        return self._readers[id(tensor)]

    def _open(self, tensor: Tensor) -> RowReader:
        if isinstance(tensor, Computed):
            reader: RowReader = getattr(self, tensor.operation)(*tensor.operands)
            return reader
        if isinstance(tensor, Rows):
            return _end_to_end([(lambda: self.open(tensor.source), start, stop) for start, stop in tensor.ranges])
        if isinstance(tensor, Reshaped) and _row_count(tensor) == _row_count(tensor.source):
            return self.open(tensor.source)
        flat, width = self._values(tensor), columns(tensor)

        def rows(start: int, stop: int) -> Any:
            block = cast(flat(start * width, stop * width), tensor.dtype, "F32").reshape(stop - start, -1)
            return block.copy() if tensor.dtype == "F32" else block

        return rows

    def _values(self, tensor: Tensor) -> Callable[[int, int], Any]:
        if _is_large(tensor):
            self._windows.append(window := Window(tensor))
            return window.values
        values = (read_whole(tensor) if isinstance(tensor, Stored) else whole(tensor)).ravel()
        return lambda start, stop: values[start:stop]

    def matrix(self, tensor: Tensor) -> Any:
        return self.open(tensor)(0, _row_count(tensor))

    def _blocks(self, tensor: Tensor) -> Iterator[Any]:
        return (self.open(tensor)(*span) for span in _spans(tensor))

    def pieces(self) -> Iterator[Any]:
        try:
            yield from (block.ravel() for block in self._blocks(self._expression))
            for window in self._windows:
                window.finish()
        finally:
            # The readers refer to this object, and would hold their tensors until the garbage collector came by.
            self._readers.clear()
            self._windows.clear()

    def unpacked(self, blocks: Stored) -> RowReader:
        import gguf

        kind, data, width = gguf.GGMLQuantizationType[blocks.dtype], self._values(blocks), columns(blocks)
        values_each, bytes_each = gguf.GGML_QUANT_SIZES[kind]

        def rows(start: int, stop: int) -> Any:
            # A block may reach over the end of a row.
            (first, skipped), last = divmod(start * width, values_each), -(-stop * width // values_each)
            values = gguf.dequantize(data(first * bytes_each, last * bytes_each), kind)
            return values[skipped : skipped + (stop - start) * width].reshape(-1, width)

        return rows

    def bit_fields(self, source: Tensor, bits: int) -> RowReader:
        table = (np.arange(256)[:, None] >> np.arange(0, 8, bits) & 2**bits - 1).astype(np.float32)
        return self.looked_up(source, table)

    def looked_up(self, source: Tensor, table: Any) -> RowReader:
        values = self.matrix(table) if isinstance(table, Tensor) else np.asarray(table, np.float32)
        return lambda start, stop: values.take(self.open(source)(start, stop).astype(np.intp), 0).reshape(
            stop - start, -1
        )

    def untiled(self, source: Tensor, rows: int, width: int) -> RowReader:
        tiles = whole(source).reshape(-(-rows // 128), -(-width // 4), 32, 4, 4)
        values = tiles.transpose(0, 3, 2, 1, 4).reshape(128 * len(tiles), -1)[:, :width]
        return lambda start, stop: cast(values[start:stop], source.dtype, "F32")

    def stretched(self, source: Tensor, rows: int, width: int) -> RowReader:
        def some(start: int, stop: int) -> Any:
            block = self.open(source)(start, stop) if source.shape[0] == rows else self.matrix(source)
            return np.broadcast_to(block, (stop - start, block.shape[1])).repeat(width // block.shape[1], 1)

        return some

    def sliced(self, source: Tensor, rows: int, first: int, last: int) -> RowReader:
        return lambda start, stop: self.open(source)(start, stop)[:, first:last].copy()

    def rounded(self, source: Tensor, limit: int) -> RowReader:
        return lambda start, stop: self.open(source)(start, stop).round().clip(-limit, limit)

    def jittered(self, source: Stored) -> RowReader:
        import ml_dtypes

        from modelkiln.quantize.codes import dither, spacing

        kind = ml_dtypes.finfo(numpy_dtype(source.dtype))

        def rows(start: int, stop: int) -> Any:
            block = self.open(source)(start, stop)
            return block + (dither(start, stop, columns(source)) - 0.5) * spacing(block, kind.nmant, kind.minexp)

        return rows

    def rotated(self, source: Tensor, group: int) -> RowReader:
        return lambda start, stop: rotation.rotated(self.open(source)(start, stop), group)

    def dequantized(self, source: Tensor, *_: Any) -> RowReader:
        return self.open(source)

    def scaled(self, source: Tensor, number: float, by: Tensor | None) -> RowReader:
        factors = number * (self.matrix(by).astype(np.float64) if by else np.ones((1, 1)))
        factors = np.broadcast_to(factors.astype(np.float32), (_row_count(source), 1))
        return lambda start, stop: np.multiply(block := self.open(source)(start, stop), factors[start:stop], out=block)

    def shifted(self, source: Tensor, number: float) -> RowReader:
        return lambda start, stop: self.open(source)(start, stop) + np.float32(number)

    def finite(self, source: Tensor) -> RowReader:
        return lambda start, stop: np.nan_to_num(self.open(source)(start, stop), copy=False, posinf=0, neginf=0)

    def regrouped(self, source: Tensor, outer: int, inner: int) -> RowReader:
        def rows(start: int, stop: int) -> Any:
            first, last = start - start % (outer * inner), stop + -stop % (outer * inner)
            groups = self.open(source)(first, last).reshape(-1, outer, inner, columns(source))
            return groups.swapaxes(1, 2).reshape(last - first, -1)[start - first : stop - first]

        return rows

    def added(self, source: Tensor, other: Tensor) -> RowReader:
        def rows(start: int, stop: int) -> Any:
            block = self.open(source)(start, stop)
            block[:, : columns(other)] += self.open(other)(start, stop)
            return block

        return rows

    def joined(self, *parts: Tensor) -> RowReader:
        return _end_to_end([(functools.partial(self.open, part), 0, part.shape[0]) for part in parts])

    def product(self, left: Tensor, right: Tensor) -> RowReader:
        matrix = self.matrix(right)
        return lambda start, stop: self.open(left)(start, stop) @ matrix

    def tucker(self, core: Tensor, right: Tensor) -> RowReader:
        values = np.einsum("mnk,nj->mjk", self.matrix(core).reshape(*core.shape[:2], -1), self.matrix(right))
        return lambda start, stop: values[start:stop].reshape(stop - start, -1).copy()

    def hadamard(self, left: Tensor, right: Tensor) -> RowReader:
        return lambda start, stop: self.open(left)(start, stop) * self.open(right)(start, stop)

    def kronecker(self, left: Tensor, right: Tensor) -> RowReader:
        outer, inner = self.matrix(left), self.matrix(right)

        def rows(start: int, stop: int) -> Any:
            major, minor = np.divmod(np.arange(start, stop), len(inner))
            return (outer[major, :, None] * inner[minor, None, :]).reshape(stop - start, -1)

        return rows

    def projected(self, source: Tensor, rank: int, onto: str) -> RowReader:
        matrix = self.matrix(source)
        is_tall = onto == "singular vectors" and len(matrix) > matrix.shape[1]
        if is_tall:
            matrix = matrix.T
        if not np.isfinite(matrix).all():
            return self.open(source)  # `export` then names the tensor.
        if onto == "first columns":
            basis = np.linalg.qr(matrix[:, :rank].astype(np.float64)).Q
        else:
            # The smaller Gram matrix has the same vectors, at a fraction of an SVD's time and memory.
            slabs = (slab.astype(np.float64) for slab in np.array_split(matrix, 8, axis=1))
            basis = np.linalg.eigh(sum(slab @ slab.T for slab in slabs)).eigenvectors[:, -rank:]
        left = basis.astype(np.float32)
        right = left.T @ matrix
        left, right = (right.T, left.T) if is_tall else (left, right)
        return lambda start, stop: left[start:stop] @ right

    def normalized(self, source: Tensor, magnitude: Tensor, axis: int, measured: Tensor | None) -> RowReader:
        wanted, channels = self.matrix(magnitude).ravel(), source.shape[1]

        def by_output(start: int, stop: int) -> Any:
            block = self.open(source)(start, stop)
            norms = np.linalg.norm(self.open(measured)(start, stop) if measured else block, axis=1)
            return np.multiply(block, (wanted[start:stop] / (norms + _EPSILON))[:, None], out=block)

        if axis == 0:
            return by_output
        squares = sum(np.square(block).sum(0, np.float64) for block in self._blocks(measured or source))
        norms = np.sqrt(np.reshape(squares, (channels, -1)).sum(1)).astype(np.float32)
        factors = np.repeat(wanted / (norms + _EPSILON), columns(source) // channels)
        return lambda start, stop: np.multiply(block := self.open(source)(start, stop), factors, out=block)

    def reciprocal(self, source: Tensor, number: float, dtype: str, power_of_two: bool) -> RowReader:
        from modelkiln.quantize.codes import reciprocal

        return lambda start, stop: reciprocal(self.open(source)(start, stop), number, dtype, power_of_two)

    def versioned(self, source: Tensor, version: str) -> RowReader:
        return self.open(source)

    def _quantized(
        self,
        method: str,
        source: Tensor,
        grid: Grid,
        gain: Tensor | None,
        stored: Tensor | None,
        more: Callable[[int, int], Sequence[Any]] = lambda start, stop: (),
    ) -> RowReader:
        """Calls a method of the scheme for some rows at a time. `more` gives its further arguments for those."""
        from modelkiln.quantize.schemes import find_scheme  # An export in float is spared this import.

        make = getattr(find_scheme(grid.quantization), method)
        gains = self.matrix(gain).ravel() if gain else np.ones(1, np.float32)
        divisors = np.repeat(gains, columns(source) // len(gains))
        steps = np.broadcast_to(self.matrix(stored) / gains, (_row_count(source), 1)) if stored else None

        def some(start: int, stop: int) -> Any:
            block, step = self.open(source)(start, stop), None if steps is None else steps[start:stop]
            return make(np.divide(block, divisors, out=block) if gain else block, grid, step, *more(start, stop))

        # A piece of the scales stands for far more rows than a piece of the weight may hold.
        return lambda start, stop: np.concatenate(
            [some(max(a, start), min(b, stop)) for a, b in _spans(source) if a < stop and b > start]
        )

    def scales(self, *operands: Any) -> RowReader:
        return self._quantized("scales", *operands)

    def row_scales(self, *operands: Any) -> RowReader:
        return self._quantized("row_scales", *operands)

    def codes(self, source: Tensor, grid: Grid, gain: Tensor | None, stored: Tensor | None) -> RowReader:
        return self._quantized("codes", source, grid, gain, stored, lambda start, stop: [tuple(source.shape[2:])])

    def dithered_codes(self, source: Tensor, grid: Grid, gain: Tensor | None, stored: Tensor | None) -> RowReader:
        from modelkiln.quantize.codes import dither

        width = columns(source)
        return self._quantized(
            "codes", source, grid, gain, stored, lambda start, stop: [(), dither(start, stop, width)]
        )


def _rows_of(source: Stored, ranges: Sequence[Sequence[int]]) -> Iterator[Any]:
    window, width = Window(source), columns(source)
    for first, last in ranges:
        for start in range(first * width, last * width, digests.PIECE):
            yield window.values(start, min(start + digests.PIECE, last * width))
    window.finish()


def pieces(tensor: Tensor) -> Iterator[Any]:
    """Yields a tensor's values in order, in flat pieces. Each may be overwritten by the next."""
    if isinstance(tensor, Stored) and not tensor.strides:
        return read(tensor, digests.PIECE)
    if isinstance(tensor, Reshaped):
        return pieces(tensor.source)
    if isinstance(tensor, Rows) and _is_large(tensor.source):
        return _rows_of(tensor.source, tensor.ranges)
    return _Evaluation(tensor).pieces() if _is_computed(tensor) else iter([whole(tensor).ravel()])


def whole(tensor: Tensor) -> Any:
    match tensor:
        case Stored():
            values = read_whole(tensor)
        case Held():
            values = tensor.read()
        case Reshaped():
            values = whole(tensor.source)
        case Rows():
            source = whole(tensor.source)
            values = np.concatenate([source[start:stop] for start, stop in tensor.ranges])
        case Transposed():
            values = whole(tensor.source).T
        case Computed():
            values = np.concatenate(list(_Evaluation(tensor).pieces()))
        case _:
            assert_never(tensor)
    return np.ascontiguousarray(values).reshape(tensor.shape)
