"""Quantizes some rows of a weight. Each scale is rounded to its type first, so the codes make up for that rounding."""

from typing import Any

import numpy as np

from modelkiln.arrays import numpy_dtype
from modelkiln.checkpoints.operations import Grid
from modelkiln.dtypes import QUANTIZATIONS
from modelkiln.workers.weights.casts import cast

# Each type's least value above zero, and a value of which a few times are still finite.
_LIMITS = {"F16": (2.0**-24, 2.0**14), "BF16": (2.0**-100, 2.0**100), "F32": (2.0**-100, 2.0**100)}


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


def scales(rows: Any, grid: Grid, step: Any = None) -> Any:
    """Returns the least scales that clip nothing, unless the `step` of an earlier quantization is given."""
    quantization = QUANTIZATIONS[grid.quantization]
    if step is not None:
        return _rounded(np.broadcast_to(step / grid.unit, (len(rows), 1)), grid.dtype)
    blocks, (lowest, highest) = rows.reshape(len(rows), -1, quantization.block or rows.shape[1]), quantization.limits
    return _rounded_up(np.maximum(blocks.max(2) / highest, blocks.min(2) / lowest) / grid.unit, grid.dtype)


def codes(rows: Any, grid: Grid, step: Any = None) -> Any:
    """Overwrites the rows. The codes of fp8 are left for the cast to round."""
    quantization, steps = QUANTIZATIONS[grid.quantization], scales(rows, grid, step) * grid.unit
    blocks = rows.reshape(*steps.shape, -1)
    np.divide(blocks, steps[..., None], out=blocks)
    if step is not None:
        np.clip(blocks, *quantization.limits, out=blocks)
    found = (blocks if grid.quantization == "fp8" else np.rint(blocks, out=blocks)).reshape(rows.shape)
    if not quantization.block:
        return found
    found += np.float32(16) * (found < 0)
    return found[:, 0::2] + 16 * found[:, 1::2]
