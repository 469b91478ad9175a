"""Reads a weights file with the library of its format, so that `verify` shares no reader with `export`."""

import contextlib
import json
import pickle
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors
import torch

from modelkiln.store import open_files
from modelkiln.weights.formats.index import format_of
from modelkiln.weights.formats.pickles import state_dict_in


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
        return type("Inert", (dict,), dict.fromkeys(methods, lambda *_, **__: None) | {"__hash__": object.__hash__})


_PICKLE = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=lambda file, **_: _Unpickler(file).load())


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True).contiguous()


def _from_gguf(path: Path) -> dict[str, Callable[[], torch.Tensor]]:
    import gguf

    reader = gguf.GGUFReader(path)

    def read(tensor: Any) -> torch.Tensor:
        stated = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        values = gguf.dequantize(tensor.data, tensor.tensor_type) if tensor.data.dtype == "uint8" else tensor.data
        return torch.tensor(values).reshape(stated.contents() if stated else tensor.shape.tolist()[::-1])

    return {tensor.name: partial(read, tensor) for tensor in reader.tensors}


def _readers(path: Path, files: contextlib.ExitStack) -> dict[str, Callable[[], torch.Tensor]]:
    if (kind := format_of(path)) == "gguf":
        return _from_gguf(path)
    if kind == "safetensors":
        opened = files.enter_context(safetensors.safe_open(path, "pt"))
        return {name: partial(opened.get_tensor, name) for name in opened.keys()}  # noqa: SIM118
    with open_files.open_shared(path) as file:
        state = state_dict_in(torch.load(file, "cpu", _PICKLE, weights_only=False, errors="replace"))
    return {name: partial(state.pop, name) for name, value in state.items() if isinstance(value, torch.Tensor)}


def read_tensors(paths: Sequence[Path], names: Collection[str] | None = None) -> dict[str, torch.Tensor]:
    """Returns these tensors, or all. Floats are fp32, with the scales of ComfyUI's fp8 applied."""
    with contextlib.ExitStack() as files:
        readers = {name: read for path in paths for name, read in _readers(path, files).items()}
        formats = json.loads(read_metadata(paths[0]).get("_quantization_metadata", "{}")).get("layers", {})
        is_marked = any(name.endswith("scaled_fp8") for name in readers)
        found: dict[str, torch.Tensor] = {}
        for name in names or list(readers):
            if name not in readers:
                continue
            tensor = readers[name]()
            layer, _, role = name.rpartition(".")
            scale = next((key for key in (f"{layer}.scale_weight", f"{layer}.weight_scale") if key in readers), None)
            if role == "weight" and scale and (is_marked or tensor.itemsize == 1):
                if tensor.dtype == torch.uint8:
                    beside = readers.get(f"{layer}.comfy_quant")
                    stated = json.loads(bytes(beside().tolist())) if beside else formats[layer]
                    tensor = tensor.view(getattr(torch, stated if isinstance(stated, str) else stated["format"]))
                factors = found.pop(scale) if scale in found else readers.pop(scale)()
                tensor = tensor.float() * factors.float().reshape(-1, *[1] * (tensor.ndim - 1))
            found[name] = _widened(tensor)
        return found


def read_metadata(path: Path) -> dict[str, str]:
    if format_of(path) != "safetensors":
        return {}
    with safetensors.safe_open(path, "pt") as opened:
        return opened.metadata() or {}
