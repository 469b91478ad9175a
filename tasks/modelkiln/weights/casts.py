"""Converts pieces of tensors between floating-point types, and finds values that are not finite."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.util.arrays import numpy_dtype

# The bits of infinity, or of NaN in fp8. With the sign cleared, every finite value is below them and no other is.
_INFINITY = {"F32": 0x7F800000, "F16": 0x7C00, "BF16": 0x7F80, "F8_E4M3": 0x7F}
_WORTH_A_SESSION = 2**16


@functools.cache
def _session(source: str, target: str) -> Any:
    # NumPy converts fp16 one value at a time, three times slower than ONNX Runtime.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # The file holds one Cast. Making it here would take the import of onnx, a seventh of a small export's time.
    model = Path(__file__).with_name(f"cast_{source}_to_{target}.onnx")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def cast(values: Any, source: str, target: str) -> Any:
    """Rounds to nearest, ties to even, as PyTorch does."""
    if source == target:
        return values
    if {source, target} == {"F32", "F16"} and values.size >= _WORTH_A_SESSION:
        return _session(source, target).run(None, {"x": values})[0]
    if target == "F32" and source.startswith("F8"):
        # A table of all 256 values is several times quicker than converting each.
        return np.arange(256, dtype=np.uint8).view(values.dtype).astype(np.float32).take(values.view(np.uint8))
    if "F32" not in (source, target):
        return cast(cast(values, source, "F32"), "F32", target)
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(numpy_dtype(target))


def all_finite(values: Any, dtype: str) -> bool:
    # Two integer maxima are several times quicker than np.isfinite on 16-bit floats.
    bits, infinity = 8 * values.itemsize, _INFINITY[dtype]
    positive, negative = values.view(f"i{values.itemsize}").max(), values.view(f"u{values.itemsize}").max()
    return bool(positive < infinity and negative < infinity | 1 << (bits - 1))
