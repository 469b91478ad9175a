"""Lets PyTorch run a model that is larger than the memory, by computing each weight only while a layer uses it."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from modelkiln.runtime.stand_ins import Absent

_CPU = torch.device("cpu")


class Deferred(Absent):
    """Stands for a weight. What is made of such weights alone, as by a converter, is deferred too."""

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function._schema.is_mutable and isinstance(args[0], Deferred):
            raise RuntimeError(f"{function} changes a weight in place, which takes the memory for the whole model")
        if function in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            function = torch.ops.aten.reshape.default  # The values may have other strides than their stand-in.
        compute = partial(Absent.__torch_dispatch__, function, types, args, kwargs)
        if any(
            isinstance(item, torch.Tensor) and not isinstance(item, Deferred) for item in tree_leaves((args, kwargs))
        ):
            return compute()
        try:
            shapes, options = tree_map(_on_meta, (args, kwargs or {}))
            results = function(*shapes, **options)
        except (NotImplementedError, RuntimeError):  # Its result depends on the values.
            return compute()
        if isinstance(results, torch.Tensor):
            return cls(results, _CPU, compute)
        if not (isinstance(results, list | tuple) and all(isinstance(result, torch.Tensor) for result in results)):
            return compute()
        return type(results)(cls(result, _CPU, partial(_item, compute, index)) for index, result in enumerate(results))


def _on_meta(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return torch.empty(item.shape, dtype=item.dtype, device="meta")
    return torch.device("meta") if isinstance(item, torch.device) else item


def _item(compute: Callable[[], Any], index: int) -> Any:
    return compute()[index]


def deferred(like: Any, compute: Callable[[], Any]) -> Any:
    """Stands for a matrix or a kernel that is like a tensor. Anything smaller is computed now."""
    return Deferred(like, _CPU, lambda: compute().contiguous()) if like.ndim > 1 else compute()


def computed(tensor: Any) -> Any:
    return tree_map_only(Deferred, lambda item: item.fetch(), tensor)


class _Widening(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compute = partial(function, *args, **kwargs or {})
        if function is not torch.ops.aten._to_copy.default or type(args[0]) is not torch.Tensor:
            return compute()
        is_widened = kwargs.get("dtype") == torch.float32 and args[0].is_floating_point() and args[0].device == _CPU
        if not is_widened or kwargs.get("device", _CPU) != _CPU or args[0].ndim < 2:
            return compute()
        return deferred(torch.empty(args[0].shape, dtype=torch.float32, device="meta"), compute)


@contextlib.contextmanager
def widening_later() -> Iterator[None]:
    """Defers each cast of a weight to fp32. A loader's tensors then stay in the files that it has mapped."""
    # A mode holds for one thread, and transformers would load in others.
    before = os.environ.get(variable := "HF_DEACTIVATE_ASYNC_LOAD", "")
    os.environ[variable] = "1"
    try:
        with _Widening():
            yield
    finally:
        os.environ[variable] = before
