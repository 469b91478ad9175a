"""NumPy's types, with those that it lacks, and passing arrays to and from torch."""

import functools
import sys
from typing import Any

import numpy as np

_NOT_IN_NUMPY = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


@functools.cache
def numpy_type(dtype: str) -> Any:
    """By a checkpoint's name for it, such as F16."""
    if dtype in _NOT_IN_NUMPY:
        # Importing it takes most of a second, as does importing onnx, which imports it.
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, _NOT_IN_NUMPY[dtype]))
    return np.dtype(bool if dtype == "BOOL" else f"{dtype[0].lower()}{int(dtype[1:]) // 8}")


def numpy_dtype(name: str) -> Any:
    """By NumPy's or torch's name for it, such as float16."""
    return numpy_type("BF16") if name == "bfloat16" else np.dtype(name)


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_numpy(value: Any) -> Any:
    if not is_tensor(value):
        return value
    torch = sys.modules["torch"]
    value = value.detach().cpu()
    return value.view(torch.int16).numpy().view(numpy_type("BF16")) if value.dtype == torch.bfloat16 else value.numpy()


def to_torch(value: Any, device: Any) -> Any:
    import torch

    if not is_tensor(value):
        value = np.require(value, requirements=["C", "W"])
        is_bf16 = value.dtype.name == "bfloat16"
        value = torch.from_numpy(value.view(np.int16)).view(torch.bfloat16) if is_bf16 else torch.from_numpy(value)
    return value.to(device)
