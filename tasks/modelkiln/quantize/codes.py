"""Quantizes some rows of a weight. Each scale is rounded to its type first, so the codes make up for that rounding."""

import functools
import math
from typing import Any

import numpy as np

from modelkiln.quantize.schemes import schemes
from modelkiln.util.arrays import numpy_dtype
from modelkiln.weights.casts import cast
from modelkiln.weights.operations import Grid

# Each type's least value above zero, and a value of which a few times are still finite.
_LIMITS = {"F16": (2.0**-24, 2.0**14), "BF16": (2.0**-100, 2.0**100), "F32": (2.0**-100, 2.0**100)}
# This is the correlation of neighbouring pixels. From 0.7 to 0.95, a trained denoiser gains about the same.
_LIKENESS = 0.7


def _rounded(values: Any, dtype: str) -> Any:
    return cast(cast(values.astype(np.float32), "F32", dtype), dtype, "F32")


def _rounded_up(values: Any, dtype: str) -> Any:
    near = np.maximum(values, _LIMITS[dtype][0]).astype(numpy_dtype(dtype))
    bits = near.view(f"u{near.itemsize}")
    bits += near.astype(np.float32) < values
    return near.astype(np.float32)


def reciprocal(values: Any, number: float, dtype: str, power_of_two: bool) -> Any:
    # A range that is not above zero becomes NaN, for `export` to refuse.
    exact = np.clip(number / np.where((values > 0) & np.isfinite(values), values, np.nan), *_LIMITS[dtype])
    return _rounded(np.ldexp(0.5, np.frexp(exact)[1]) + 0 * exact if power_of_two else exact, dtype)


def scales(rows: Any, grid: Grid, step: Any) -> Any:
    """Returns the least scales that clip nothing, unless the `step` of an earlier quantization is given."""
    quantization = schemes()[grid.quantization]
    if step is not None:
        return _rounded(np.broadcast_to(step / grid.unit, (len(rows), 1)), grid.dtype)
    blocks, (lowest, highest) = rows.reshape(len(rows), -1, quantization.block or rows.shape[1]), quantization.limits
    return _rounded_up(np.maximum(blocks.max(2) / highest, blocks.min(2) / lowest) / grid.unit, grid.dtype)


@functools.cache
def _carries(kernel: tuple[int, ...]) -> Any:
    """Returns how much of each tap's rounding error each later tap takes on, if near pixels are alike."""
    places = np.indices(kernel).reshape(len(kernel), -1).T
    likeness = _LIKENESS ** np.linalg.norm(places[:, None] - places, axis=2)
    factor = np.linalg.cholesky(np.linalg.inv(likeness)).T
    # Rounded, they are the same on every machine.
    return (np.round(factor / factor.diagonal()[:, None] * 1024) / 1024).astype(np.float32)


def _nearest(values: Any, grid: Grid) -> Any:
    np.clip(values, *schemes()[grid.quantization].limits, out=values)
    return cast(cast(values, "F32", "F8_E4M3"), "F8_E4M3", "F32") if grid.quantization == "fp8" else np.rint(values)


def _round_kernels(values: Any, grid: Grid, kernel: tuple[int, ...]) -> Any:
    """Rounds each kernel's taps in turn, so that their errors cancel over a smooth picture."""
    taps = values.reshape(-1, len(carries := _carries(kernel))).T.copy()
    for index, shares in enumerate(carries):
        rounded = _nearest(taps[index].copy(), grid)
        taps[index + 1 :] -= shares[index + 1 :, None] * (taps[index] - rounded)
        taps[index] = rounded
    return taps.T.reshape(values.shape)


def codes(rows: Any, grid: Grid, step: Any, kernel: tuple[int, ...]) -> Any:
    """Returns the rows' codes as floats, with two codes of four bits in one value. It overwrites the rows."""
    steps = scales(rows, grid, step) * grid.unit
    blocks = rows.reshape(*steps.shape, -1)
    exact = np.divide(blocks, steps[..., None], out=blocks).reshape(rows.shape)
    found = _round_kernels(exact, grid, kernel) if math.prod(kernel) > 1 and step is None else _nearest(exact, grid)
    if not schemes()[grid.quantization].block:
        return found
    found += np.float32(16) * (found < 0)
    return found[:, 0::2] + 16 * found[:, 1::2]
