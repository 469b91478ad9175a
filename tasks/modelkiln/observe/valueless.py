"""Defines tensors that have a shape and no values, and that mix freely with real ones.

They claim to be on the CPU, because the libraries make their masks and positions on the device of their weights.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from modelkiln.graph.recorder.traced import needs_values

_NOISE = (torch.randn, torch.randn_like, torch.rand, torch.rand_like)
_FILLED = (torch.zeros, torch.ones, torch.empty, torch.full)
_MOST_REAL_VALUES, _PRODUCTS_FOR_A_VALUE = 2**24, 100
_NOT_A_USE = ("dtype", "device", "is_sparse", "requires_grad")


class _Form:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype


def _key(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return tuple(map(_key, item))
    return (item.shape, item.dtype) if isinstance(item, torch.Tensor) else (type(item), item)


def _on(device: str, make: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
    def moved(item: Any) -> Any:
        if isinstance(item, Valueless):
            return make(item.shape, dtype=item.dtype, device=device)
        if isinstance(item, torch.Tensor):
            return item.to(device)
        return torch.device(device) if isinstance(item, torch.device) else item

    return function(*tree_map(moved, args), **tree_map(moved, kwargs))


def _work(function: Any, args: Any, forms: Any) -> int:
    """Estimates a call's time on a CPU, counting each value that it writes as 1."""
    values = sum(math.prod(form.shape) for form in tree_leaves(forms) if isinstance(form, _Form))
    name = function.overloadpacket.__name__
    if "attention" in name:
        return int(math.prod(args[0].shape[:-1]) * args[1].shape[-2] * 4)
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return int(values * (1 + args[-1].shape[-2] / _PRODUCTS_FOR_A_VALUE))
    if name == "convolution":
        return int(values * (1 + math.prod(args[1].shape[1:]) / _PRODUCTS_FOR_A_VALUE))
    return 0 if function.is_view else values


class Valueless(torch.Tensor):
    """Stands for a weight, for noise, or for anything that is computed from those. Code that reads it sees zeros."""

    on_use: Callable[[], None] | None = None
    work: ClassVar[int] = 0
    """This adds up the work that real tensors would have been."""
    _forms: ClassVar[dict[Any, Any]] = {}

    def __new__(cls, like: Any) -> "Valueless":
        with torch._C.DisableTorchFunction():
            made: Valueless = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device="cpu")
        return made

    def _zeros(self) -> torch.Tensor:
        note_use(self)
        # They take no memory until something copies them.
        return torch.tensor(0, dtype=self.dtype).expand(self.shape)

    def numpy(self, *, force: bool = False) -> Any:
        return self._zeros().numpy()

    def tolist(self) -> Any:
        return self._zeros().tolist()

    def __repr__(self) -> str:
        return f"a tensor of shape {list(self.shape)}"

    def __deepcopy__(self, _: Any) -> "Valueless":
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for given in args:
            for item in given if isinstance(given, list | tuple) else [given]:
                note_use(item)
        if torch.Tag.inplace_view in function.tags:
            with torch._C._DisableTorchDispatch():
                return function(*args, **kwargs)
        if function._schema.is_mutable and not function.name().startswith(
            ("aten::native_batch", "aten::_native_batch")
        ):
            return kwargs.get("out", args[0])
        key: Any = function, _key(args), _key(list(kwargs.items()))
        if (forms := Valueless._forms.get(key)) is None:
            try:
                result = _on("meta", torch.empty, function, args, kwargs)
            except (NotImplementedError, RuntimeError) as error:
                if not needs_values(error):
                    raise
                # The result's shape depends on values, perhaps on those of a real mask.
                result, key = _on("cpu", torch.zeros, function, args, kwargs), None
            forms = tree_map(lambda item: _Form(item) if isinstance(item, torch.Tensor) else item, result)
            if key:
                Valueless._forms[key] = forms
        Valueless.work += _work(function, args, forms)
        if isinstance(forms, _Form):
            return Valueless(forms)
        return tree_map(lambda form: Valueless(form) if isinstance(form, _Form) else form, forms)


def note_use(item: Any) -> None:
    """Tells whoever watches a valueless tensor that it has been used. Anything else is passed over."""
    if isinstance(item, Valueless) and item.on_use:
        item.on_use()


class Result(Valueless):
    """Stands for a result of a network. Even a look at its shape is a use, for which the graph must then give it."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(getattr(function, "__self__", None), "__name__", None) not in _NOT_A_USE:
            for item in tree_leaves((args, kwargs)):
                if isinstance(item, Result):
                    note_use(item)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


class WithoutNoise(TorchFunctionMode):
    """Makes noise valueless, so that whatever is real follows from the call's arguments. So are very large tensors."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _NOISE or function in _FILLED:
            options = {name: value for name, value in kwargs.items() if name not in ("generator", "pin_memory")}
            like = _on("meta", torch.empty, function, args, options | {"device": "meta"})
            if function in _NOISE or like.numel() > _MOST_REAL_VALUES:
                return Valueless(like)
        return function(*args, **kwargs)
