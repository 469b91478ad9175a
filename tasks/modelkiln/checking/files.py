"""Reads a weights file with the library of its format, so that `verify` shares no reader with `export`."""

import contextlib
import json
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors
import torch

from modelkiln import installed
from modelkiln.checking.deferred import deferred
from modelkiln.store import open_files
from modelkiln.weights.evaluate import whole
from modelkiln.weights.expression import Stored, Tensor
from modelkiln.weights.formats import comfy
from modelkiln.weights.formats.index import format_of, header_of, stored_tensors
from modelkiln.weights.formats.packed import dequantized
from modelkiln.weights.formats.pickles import state_dict_in

Reader = Callable[[], torch.Tensor]
Readers = dict[str, Reader]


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


def _from_gguf(path: Path) -> Readers:
    import gguf

    reader = gguf.GGUFReader(path)

    def read(tensor: Any) -> torch.Tensor:
        stated = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        values = gguf.dequantize(tensor.data, tensor.tensor_type) if tensor.data.dtype == "uint8" else tensor.data
        return torch.tensor(values).reshape(stated.contents() if stated else tensor.shape.tolist()[::-1])

    return {tensor.name: partial(read, tensor) for tensor in reader.tensors}


def _readers(path: Path, files: contextlib.ExitStack, keep: bool) -> Readers:
    if (kind := format_of(path)) == "gguf":
        return _from_gguf(path)
    if kind == "safetensors":
        opened = files.enter_context(safetensors.safe_open(path, "pt"))
        return {name: partial(opened.get_tensor, name) for name in opened.keys()}  # noqa: SIM118
    with open_files.open_shared(path) as file:
        state = state_dict_in(torch.load(file, "cpu", _PICKLE, weights_only=False, errors="replace"))
    return {
        name: partial(state.get if keep else state.pop, name)
        for name, value in state.items()
        if isinstance(value, torch.Tensor)
    }


def _has_codes(path: Path) -> bool:
    return any(comfy.format_of(entry.dtype) for entry in header_of(path).tensors.values())


def lacks_reader(paths: Sequence[Path]) -> bool:
    """Says whether some of these files have weights that no installed library reads."""
    return not installed.version("comfy-kitchen") and any(map(_has_codes, paths))


def _declared(path: Path, readers: Readers) -> dict[str, dict[str, Any]]:
    """Returns what a file of ComfyUI's says of each quantized layer."""
    layers = json.loads(read_metadata(path).get("_quantization_metadata", "{}")).get("layers", {})
    for name in [name for name in readers if name.endswith(".comfy_quant")]:
        layers[name.removesuffix(".comfy_quant")] = json.loads(bytes(readers.pop(name)().tolist()))
    return {layer: {"format": said} if isinstance(said, str) else said for layer, said in layers.items()}


def _by_diffusers(declared: Mapping[str, Any], readers: Readers) -> torch.Tensor:
    """Dequantizes one layer, whose tensors are given by their last names."""
    from diffusers import ComfyQuantizationConfig
    from diffusers.quantizers.comfy import ComfyQuantizer

    state = {f"layer.{role}": read() for role, read in readers.items()}
    state["layer.comfy_quant"] = torch.tensor(list(json.dumps(declared).encode()), dtype=torch.uint8)
    quantizer = ComfyQuantizer(ComfyQuantizationConfig())
    # The config takes only the narrow types, for the sake of the kernels.
    quantizer.compute_dtype = torch.float32
    weight = quantizer.maybe_update_state_dict(state)["layer.weight"]
    return weight.dequantize() * (1 if weight.pre_quant_scale is None else weight.pre_quant_scale.float())


def _by_modelkiln(tensor: Tensor) -> torch.Tensor:
    return torch.from_numpy(whole(tensor))


def _scaled_fp8(codes: Reader, scale: Reader, declared: Mapping[str, Any]) -> torch.Tensor:
    tensor = codes()
    tensor = tensor.view(getattr(torch, declared["format"])) if tensor.dtype == torch.uint8 else tensor
    return tensor.float() * scale().float().reshape(-1, *[1] * (tensor.ndim - 1))


def _dequantizing(paths: Sequence[Path], files: contextlib.ExitStack, keep: bool = False) -> Readers:
    """Returns a reader for each tensor, which applies what lies beside a quantized weight.

    Only with `keep` may it be called twice.
    """
    readers = {name: read for path in paths for name, read in _readers(path, files, keep).items()}
    declared = {layer: said for path in paths for layer, said in _declared(path, readers).items()}
    types = {name: entry.dtype for path in paths for name, entry in header_of(path).tensors.items()}
    is_marked, stored = any(name.endswith("scaled_fp8") for name in readers), dict[str, Stored]()
    for path in paths if lacks_reader(paths) else ():
        stored |= stored_tensors(path)
    ours = dequantized(stored)
    for name in [name for name in readers if name.endswith(".weight")]:
        layer = name.removesuffix(".weight")
        scale = next((key for key in (f"{layer}.scale_weight", f"{layer}.weight_scale") if key in readers), None)
        if kind := comfy.format_of(types.get(name, "")):
            roles = [role for role in ("weight", *comfy.roles_of(kind)) if f"{layer}.{role}" in readers]
            own = {role: readers.pop(f"{layer}.{role}") for role in roles}
            readers[name] = partial(_by_modelkiln, ours[name]) if ours else partial(_by_diffusers, declared[layer], own)
        elif scale and (is_marked or types.get(name, "").startswith("F8")):
            readers[name] = partial(_scaled_fp8, readers[name], readers.pop(scale), declared.get(layer, {}))
    return readers


def read_tensors(paths: Sequence[Path], names: Collection[str] | None = None) -> dict[str, torch.Tensor]:
    """Returns these tensors, or all. Floats are fp32, and quantized weights are dequantized."""
    with contextlib.ExitStack() as files:
        readers = _dequantizing(paths, files)
        return {name: _widened(readers[name]()) for name in dict.fromkeys(names or readers) if name in readers}


def deferred_tensors(
    paths: Sequence[Path], names: Collection[str] | None, files: contextlib.ExitStack
) -> dict[str, Any]:
    """Returns the same as `read_tensors`, but each matrix is read when it is used, for as long as `files` is open."""
    readers = _dequantizing(paths, files, keep=True)

    def read(name: str) -> torch.Tensor:
        return _widened(readers[name]())

    return {
        name: deferred(read(name), partial(read, name)) for name in dict.fromkeys(names or readers) if name in readers
    }


def read_metadata(path: Path) -> dict[str, str]:
    if format_of(path) != "safetensors":
        return {}
    with safetensors.safe_open(path, "pt") as opened:
        return opened.metadata() or {}
