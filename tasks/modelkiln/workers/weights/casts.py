"""Converting pieces of tensors between floating-point types, and finding values that are not finite."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

DTYPES: dict[str, Any] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    # Only a LoRA's alpha may be one of these.
    **{f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits // 8}") for kind in "IU" for bits in (8, 16, 32, 64)},
    "BOOL": np.dtype(bool),
}
# The bits of infinity. With the sign cleared, NaN is above them and every finite value below.
_INFINITY = {"F32": 0x7F800000, "F16": 0x7C00, "BF16": 0x7F80}
_WORTH_A_SESSION = 2**16


@functools.cache
def _session(source: str, target: str) -> Any:
    # NumPy converts fp16 one value at a time, three times slower than ONNX Runtime.
    import onnx.parser
    import onnxruntime

    names, codes = {"F32": "float", "F16": "float16"}, {"F32": 1, "F16": 10}
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18]> cast ({names[source]}[n] x) => ({names[target]}[n] y) '
        f"{{ y = Cast<to = {codes[target]}>(x) }}"
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def cast(values: Any, source: str, target: str) -> Any:
    """Rounds to nearest, ties to even, as PyTorch does."""
    if source == target:
        return values
    if {source, target} == {"F32", "F16"} and values.size >= _WORTH_A_SESSION:
        return _session(source, target).run(None, {"x": values})[0]
    if "F32" not in (source, target):
        return cast(cast(values, source, "F32"), "F32", target)
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(DTYPES[target])


def all_finite(values: Any, dtype: str) -> bool:
    # Two integer maxima are several times quicker than np.isfinite on 16-bit floats.
    bits, infinity = 8 * values.itemsize, _INFINITY[dtype]
    positive, negative = values.view(f"i{values.itemsize}").max(), values.view(f"u{values.itemsize}").max()
    return bool(positive < infinity and negative < infinity | 1 << (bits - 1))
