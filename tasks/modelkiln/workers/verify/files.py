"""Reads a weights file with PyTorch or the safetensors library, so that `verify` shares no reader with `export`."""

import pickle
from collections.abc import Collection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors
import torch

from modelkiln.checkpoints.index import is_pickle
from modelkiln.checkpoints.pickles import state_dict_in


def _ignore(*_: Any, **__: Any) -> None:
    pass


class _Unpickler(pickle.Unpickler):
    """Makes tensors and dictionaries, and something inert for any other name. `weights_only` would refuse those."""

    def find_class(self, module: str, name: str) -> Any:
        # Each is made afresh, since a pickle may set attributes on what it is given.
        if (module, name) == ("collections", "OrderedDict"):
            return type(name, (dict,), {})
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return lambda *parts: getattr(torch._utils, name)(*parts)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return lambda rebuild, _, parts, __: rebuild(*parts)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return SimpleNamespace(dtype=torch.uint8)
        methods = ("__init__", "__call__", "__setstate__", "__setitem__", "append", "extend", "add")
        return type("Inert", (dict,), dict.fromkeys(methods, _ignore) | {"__hash__": object.__hash__})


_PICKLE = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=lambda file, **_: _Unpickler(file).load())


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True).contiguous()


def read_tensors(path: Path, names: Collection[str] | None = None) -> dict[str, torch.Tensor]:
    """Returns these tensors, or all. Floats are fp32."""
    if is_pickle(path):
        with path.open("rb") as file:
            state = state_dict_in(torch.load(file, "cpu", _PICKLE, weights_only=False, errors="replace"))
        wanted = [name for name in names or state if isinstance(state[name], torch.Tensor)]
        return {name: _widened(state.pop(name)) for name in wanted}
    with safetensors.safe_open(path, "pt") as opened:
        return {name: _widened(opened.get_tensor(name)) for name in names or opened.keys()}


def read_metadata(path: Path) -> dict[str, str]:
    if is_pickle(path):
        return {}
    with safetensors.safe_open(path, "pt") as opened:
        return opened.metadata() or {}
