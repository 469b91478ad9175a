"""Gives NumPy the types that it lacks, and passes arrays to and from torch."""

import functools
import sys
from typing import Any

import numpy as np

from modelkiln.util.dtypes import DTYPES


@functools.cache
def numpy_dtype(name: str) -> Any:
    """Returns the type that NumPy calls `name` (float16), or that a checkpoint does (F16)."""
    name = DTYPES[name].name if name in DTYPES else name
    if hasattr(np, name):
        return np.dtype(name)
    # Importing it takes most of a second, as does importing onnx, which imports it.
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_numpy(value: Any) -> Any:
    if not is_tensor(value):
        return value
    torch = sys.modules["torch"]
    value = value.detach().cpu()
    return value.view(torch.int16).numpy().view(numpy_dtype("BF16")) if value.dtype == torch.bfloat16 else value.numpy()


def to_torch(value: Any, device: Any) -> Any:
    import torch

    if not is_tensor(value):
        value = np.require(value, requirements=["C", "W"])
        if hasattr(np, value.dtype.name):
            value = torch.from_numpy(value)
        else:
            value = torch.from_numpy(value.view(f"i{value.itemsize}")).view(getattr(torch, value.dtype.name))
    return value.to(device)
