"""Lists the types that tensors are stored in, under the names that safetensors gives them."""

from typing import NamedTuple


class DType(NamedTuple):
    name: str
    """NumPy, ml_dtypes and torch all give the type this name."""
    size: int
    precision: str | None = None
    """This is the type's name in the settings, if an artifact can be built in it."""


DTYPES = {
    "F32": DType("float32", 4, "fp32"),
    "F16": DType("float16", 2, "fp16"),
    "BF16": DType("bfloat16", 2, "bf16"),
    "F64": DType("float64", 8),
    "F8_E4M3": DType("float8_e4m3fn", 1),
    "F8_E5M2": DType("float8_e5m2", 1),
    "BOOL": DType("bool", 1),
    **{f"I{bits}": DType(f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": DType(f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}
CODES = {dtype.name: code for code, dtype in DTYPES.items()}
FLOATS = frozenset(code for code, dtype in DTYPES.items() if "float" in dtype.name)
PRECISIONS = {dtype.precision: dtype for dtype in DTYPES.values() if dtype.precision}
