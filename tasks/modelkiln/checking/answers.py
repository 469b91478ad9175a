"""Records a comparison in a few kilobytes, so that a server can repeat it with NumPy alone.

An input that is noise is recorded by its seed. A result is recorded as sketches: sums of its values, each taken with a
sign that is fixed but random. The sketches of two results lie as far apart as those results do, to within 3% with 509
sums and 9% with 61, and every value counts in them.
"""

import base64
import functools
import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

FORMAT = 1
Arrays = Mapping[str, Any]
Record = dict[str, Any]
# Primes, so that no axis of a result falls into one sum. A text encoder has an output for each of its layers.
_SUMS, _SUMS_OF_MANY, _MANY = 509, 61, 5
_MOST_VALUES, _SAMPLE = 4099, 2**16
_PATCH = 16


def _packed(values: Any) -> Record:
    data = base64.b64encode(zlib.compress(values.tobytes())).decode()
    return {"dtype": values.dtype.name, "shape": list(values.shape), "values": data}


def _unpacked(record: Record) -> Any:
    data = bytearray(zlib.decompress(base64.b64decode(record["values"])))
    return np.frombuffer(data, record["dtype"]).reshape(record["shape"])


def _is_noise(values: Any) -> bool:
    """Tells noise from masks and tables of positions, which repeat their values."""
    sample = values.ravel()[:_SAMPLE]
    return bool(values.dtype.kind == "f" and values.size > _MOST_VALUES and 2 * len(np.unique(sample)) > len(sample))


def _like(values: Any, seed: int) -> Record:
    """Describes noise that is like an input. A picture keeps its patches of colour."""
    patches, deviation = np.array([values.mean()]), values.std()
    if values.ndim > 3 and values.shape[-1] > 1 and (grain := np.median(np.abs(np.diff(values)))) < deviation / 2:
        patches, deviation = values[..., ::_PATCH, ::_PATCH].ravel()[:_MOST_VALUES], grain
    figures = {"deviation": float(deviation), "range": [float(values.min()), float(values.max())]}
    return {
        "dtype": values.dtype.name,
        "shape": list(values.shape),
        "seed": seed,
        "patches": _packed(patches),
        **figures,
    }


def _noise(record: Record) -> Any:
    shape, patches = record["shape"], _unpacked(record["patches"])
    if patches.size > 1:
        *others, height, width = shape
        patches = np.resize(patches, [*others, -(-height // _PATCH), -(-width // _PATCH)])
        patches = patches.repeat(_PATCH, -2).repeat(_PATCH, -1)[..., :height, :width]
    # NumPy promises the same numbers in every version for this generator alone.
    noise = np.random.RandomState(record["seed"]).standard_normal(shape)
    return np.clip(patches + record["deviation"] * noise, *record["range"]).astype(record["dtype"])


def of_inputs(inputs: Arrays) -> Record:
    """Describes a call's inputs, or for those that are noise, others like them. `inputs_in` gives what it describes."""
    return {
        name: _like(values, seed) if _is_noise(values) else _packed(values)
        for seed, (name, values) in enumerate(inputs.items())
    }


def inputs_in(record: Record) -> dict[str, Any]:
    return {name: _noise(own) if "seed" in own else _unpacked(own) for name, own in record.items()}


def channel_axes(result: Any) -> tuple[int, ...]:
    """Returns the axes along which a token's or a pixel's values may lie."""
    return (-1, 1) if result.ndim > 3 else (-1,)


def median_size(sizes: Any) -> float:
    """Returns the size against which the errors of smaller tokens are measured, as those may be 0."""
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 1


def _sketch(values: Any, sums: int) -> Any:
    rows = np.pad(values.ravel(), (0, -values.size % sums)).reshape(-1, sums)
    bits = np.frombuffer(hashlib.shake_128(b"modelkiln").digest(rows.size // 8 + 1), np.uint8)
    return np.where(np.unpackbits(bits, count=rows.size).reshape(rows.shape), rows, -rows).sum(0)


def _token_sketch(values: Any, axis: int, median: float, sums: int) -> Any:
    """Sketches each token's direction and the logarithm of its size, in which a change is its relative error."""
    sizes = np.maximum(np.linalg.norm(values, axis=axis, keepdims=True), median)
    return _sketch(np.concatenate([values / sizes, np.log(sizes / median)], axis), sums) / np.sqrt(sizes.size or 1)


def _wide(result: Any) -> Any:
    return np.atleast_1d(result).astype(np.float64)


def _of_result(result: Any, sums: int) -> Record:
    values, by_token = _wide(result), []
    for axis in channel_axes(values):
        median = median_size(np.linalg.norm(values, axis=axis))
        sketch = _token_sketch(values, axis, median, sums).astype(np.float32)
        by_token.append({"axis": axis, "median": median, "sketch": _packed(sketch)})
    size = float(np.linalg.norm(values)) or 1
    sketch = (_sketch(values, sums) / size).astype(np.float32)
    return {"shape": list(result.shape), "size": size, "sketch": _packed(sketch), "by_token": by_token}


def recorded(inputs: Sequence[Record], results: Sequence[Arrays], tolerance: float) -> Record:
    """Returns the two documents that a bundle carries: some calls' inputs, and the results that they should give."""
    sums = _SUMS if len(results[0]) < _MANY else _SUMS_OF_MANY
    calls = [{name: _of_result(result, sums) for name, result in call.items()} for call in results]
    return {
        "inputs": {"format": FORMAT, "calls": inputs},
        "results": {"format": FORMAT, "tolerance": tolerance, "calls": calls},
    }


class Result:
    """Holds one output of an engine, and estimates its errors beside records."""

    def __init__(self, result: Any) -> None:
        self.shape, self._values = list(result.shape), _wide(result)
        self.is_finite = bool(np.isfinite(self._values).all())
        # It is set beside every model's record.
        self._sketch = functools.cache(functools.partial(_sketch, self._values))

    def relative_l2(self, record: Record) -> float:
        wanted = _unpacked(record["sketch"])
        return float(np.linalg.norm(self._sketch(len(wanted)) / record["size"] - wanted))

    def by_token(self, record: Record) -> float:
        errors = []
        for own in record["by_token"]:
            wanted = _unpacked(own["sketch"])
            errors.append(np.linalg.norm(_token_sketch(self._values, own["axis"], own["median"], len(wanted)) - wanted))
        return float(max(errors))
