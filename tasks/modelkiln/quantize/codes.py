"""Rounds scales and codes for the schemes. A scale is rounded to its type first, and the codes make up for that."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from modelkiln.util.arrays import numpy_dtype
from modelkiln.weights.casts import cast

# Each type's least value above zero, and a value of which a few times are still finite.
_LIMITS = {"F16": (2.0**-24, 2.0**14), "BF16": (2.0**-100, 2.0**100), "F32": (2.0**-100, 2.0**100)}
# This is the correlation of neighbouring pixels. From 0.7 to 0.95, a trained denoiser gains about the same.
_LIKENESS = 0.7
_EXPONENT_BITS = np.uint32(0x7F800000)


def rounded(values: Any, dtype: str) -> Any:
    return cast(cast(values.astype(np.float32, copy=False), "F32", dtype), dtype, "F32")


def rounded_up(values: Any, dtype: str) -> Any:
    near = np.maximum(values, _LIMITS[dtype][0]).astype(numpy_dtype(dtype))
    bits = near.view(f"u{near.itemsize}")
    bits += near.astype(np.float32) < values
    return near.astype(np.float32)


def reciprocal(values: Any, number: float, dtype: str, power_of_two: bool) -> Any:
    # A range that is not above zero becomes NaN, for `export` to refuse.
    exact = np.clip(number / np.where((values > 0) & np.isfinite(values), values, np.nan), *_LIMITS[dtype])
    return rounded(np.ldexp(0.5, np.frexp(exact)[1]) + 0 * exact if power_of_two else exact, dtype)


@functools.cache
def _carries(kernel: tuple[int, ...]) -> Any:
    """Returns how much of each tap's rounding error each later tap takes on, if near pixels are alike."""
    taps = np.indices(kernel).reshape(len(kernel), -1).T
    likeness = _LIKENESS ** np.linalg.norm(taps[:, None] - taps, axis=2)
    factor = np.linalg.cholesky(np.linalg.inv(likeness)).T
    # Rounded, they are the same on every machine.
    return (np.round(factor / factor.diagonal()[:, None] * 1024) / 1024).astype(np.float32)


def round_kernels(values: Any, nearest: Callable[[Any], Any], kernel: tuple[int, ...]) -> Any:
    """Rounds each kernel's taps in turn, so that their errors cancel over a smooth picture."""
    carries = _carries(kernel)
    taps = values.reshape(-1, len(carries)).T.copy()
    for index, shares in enumerate(carries):
        codes = nearest(taps[index].copy())
        taps[index + 1 :] -= shares[index + 1 :, None] * (taps[index] - codes)
        taps[index] = codes
    return taps.T.reshape(values.shape)


def spacing(values: Any, mantissa_bits: int, least_exponent: int) -> Any:
    """Returns how far apart the numbers of a small floating type are, at each of some fp32 values."""
    powers = (values.view(np.uint32) & _EXPONENT_BITS).view(np.float32)
    return np.maximum(powers, np.float32(2.0**least_exponent)) * np.float32(2.0**-mantissa_bits)


def dither(start: int, stop: int, width: int) -> Any:
    """Returns for some rows of a matrix uniform noise from 0 to 1, which depends only on each value's place."""
    words = -(-width // 4)
    raw = np.random.PCG64(0).advance(start * words).random_raw((stop - start, words))
    return (raw.view("<u2")[:, :width] + np.float32(0.5)) * np.float32(2**-16)


def block_peaks(rows: Any, block: int) -> Any:
    """Returns the largest magnitude in each block, whose size is a power of two."""
    peaks = np.abs(rows)
    # NumPy's own maximum is slow along so short an axis.
    for _ in range(block.bit_length() - 1):
        peaks = np.maximum(peaks[:, 0::2], peaks[:, 1::2])
    return peaks


def packed(codes: Any, code_type: str) -> Any:
    """Joins each two codes of four bits into the value of one byte, with the first in its low bits."""
    if code_type == "FLOAT4E2M1":
        sizes = np.abs(codes)
        # The sizes 0, 0.5, 1, 1.5, 2, 3, 4 and 6 have the bits 0 to 7, and the sign comes above those.
        codes = np.minimum(np.minimum(2 * sizes, sizes + 2), sizes / 2 + 4) + np.float32(8) * (codes < 0)
    codes += np.float32(16) * (codes < 0)
    return codes[:, 0::2] + 16 * codes[:, 1::2]
