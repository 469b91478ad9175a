"""Turns ComfyUI's and GGUF's quantized tensors into plain weights, and refuses the other packed formats by name."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.store import open_files
from modelkiln.util.dtypes import CODES, FLOATS
from modelkiln.util.wording import shortened
from modelkiln.weights import operations
from modelkiln.weights.expression import Entry, Header, Stored, Tensor
from modelkiln.weights.formats import comfy

UNQUANTIZED = "Use the fp16, bf16 or fp32 original, or a file in GGUF or in ComfyUI's scaled fp8, int8, NVFP4 or MXFP8."
# Read as plain weights, the tensors beside these would give wrong numbers and no error.
_PACKED = {
    "bitsandbytes": r"quant_state\.bitsandbytes__\w+|absmax|SCB",
    "GPTQ, AWQ or SVDQuant": "qweight",
    "quanto": r"weight\._data",
    "torchao": r"_weight_qdata|weight\.qdata",
    "HQQ": "W_q",
    "compressed-tensors": "weight_packed",
    "DFloat11": "encoded_exponent",
    "NVFP4 that is not marked as ComfyUI's": "weight_scale_2",
    "fp8 in blocks": "weight_scale_inv",
    "smoothed weights": "pre_quant_scale",
}
_ANY_PACKED = re.compile(r"\.(?:" + "|".join(f"({pattern})" for pattern in _PACKED.values()) + ")$")
_FP8 = {name: code for name, code in CODES.items() if name.startswith("float8")}
# ComfyUI's older layout, then its newer one.
_MARKER, _SCALES, _FORMAT = "scaled_fp8", (".scale_weight", ".weight_scale"), ".comfy_quant"
INPUT_SCALES = (".scale_input", ".input_scale")
"""Only an fp8 artifact has a use for these."""
_BESIDE_A_SCALE = (*INPUT_SCALES, _FORMAT)
_WITH_NO_EFFECT = {"format", "full_precision_matrix_mult", "orig_dtype", "orig_shape"}
_BLOCK_TYPE = re.compile(r"[IT]?Q\d\w*|\w\wFP4")


def _refusal(path: object, kind: str, sign: str) -> KilnError:
    return KilnError(
        f"{path} is quantized with {shortened(kind)} ({shortened(sign)}), which cannot be built. {UNQUANTIZED}"
    )


def _declared_formats(path: Path, header: Header) -> dict[str, dict[str, Any]]:
    layers = dict(json.loads(header.metadata.get("_quantization_metadata", "{}")).get("layers", {}))
    with open_files.open_shared(path) as file:
        for name, entry in header.tensors.items():
            if name.endswith(_FORMAT):
                file.seek(entry.offset)
                layers[name.removesuffix(_FORMAT)] = json.loads(file.read(min(entry.length, 2**16)))
    found: dict[str, Any] = {
        layer: {"format": entry} if isinstance(entry, str) else dict(entry) for layer, entry in layers.items()
    }
    return {layer: {**declared.pop("params", {}), **declared} for layer, declared in found.items()}


@contextlib.contextmanager
def _damage_in(path: object, name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise KilnError(
            f"{path} says that {shortened(name)} is in {kind}, but {shortened(str(error))}. Download the file again, "
            "or quantize the original again."
        ) from None


def checked(path: Path, header: Header) -> Header:
    """Refuses a format that cannot be built, and gives the weights that are stored as codes their true types."""
    try:
        formats = _declared_formats(path, header)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise KilnError(f"{path} describes its quantization in a way that is not known. {UNQUANTIZED}") from None
    tensors = dict(header.tensors)
    for layer, declared in formats.items():
        kind, name = str(declared.get("format")), f"{layer}.weight"
        known = _WITH_NO_EFFECT | comfy.OPTIONS if kind in comfy.FORMATS else _WITH_NO_EFFECT
        others = [key for key, value in declared.items() if value and key not in known]
        if kind not in (*_FP8, *comfy.FORMATS) or others:
            raise _refusal(path, " and ".join([kind, *others]), f"in {layer}")
        if name not in tensors:
            continue
        if kind in comfy.FORMATS:
            with _damage_in(path, name, kind):
                tensors[name] = comfy.described(tensors[name], declared)
        elif not any(layer + suffix in tensors for suffix in _SCALES):
            raise KilnError(f"{path} says that {shortened(name)} is scaled fp8, and has no scale for it. {UNQUANTIZED}")
        elif tensors[name].dtype == "U8":
            tensors[name] = tensors[name]._replace(dtype=_FP8[kind])
    read = _beside_codes(tensors)
    if found := next(filter(None, (_ANY_PACKED.search(name) for name in tensors if name not in read)), None):
        raise _refusal(path, list(_PACKED)[(found.lastindex or 1) - 1], f"it has {found.string}")
    return header._replace(tensors=tensors)


def _coded(tensors: Mapping[str, Entry | Stored]) -> dict[str, comfy.Format]:
    """Returns the format of each layer that `comfy` reads."""
    kinds = {dtype: comfy.format_of(dtype) for dtype in {tensor.dtype for tensor in tensors.values()}}
    return {name.removesuffix(".weight"): kind for name, tensor in tensors.items() if (kind := kinds[tensor.dtype])}


def _beside_codes(tensors: Mapping[str, Entry | Stored]) -> set[str]:
    """Returns the names of all that is there only for the sake of those layers' codes."""
    layers = _coded(tensors)
    found = {f"{layer}.{role}" for layer, kind in layers.items() for role in comfy.roles_of(kind)}
    return found | {layer + suffix for layer in layers for suffix in _BESIDE_A_SCALE}


def _scales(tensors: Mapping[str, Entry | Stored]) -> tuple[dict[str, str], set[str]]:
    """Returns the name of each fp8 weight's scale, and the names of all that is there only for quantization."""
    scales, extras = dict[str, str](), _beside_codes(tensors)
    candidates = [name for name in tensors if name.endswith((_MARKER, *_SCALES)) and name not in extras]
    markers = {name for name in candidates if name.rpartition(".")[2] == _MARKER}
    for name in candidates:
        layer = name.rpartition(".")[0]
        weight = tensors.get(f"{layer}.weight") if name.endswith(_SCALES) else None
        # Beside a wide weight in an unmarked file, it may be a parameter like any other.
        if weight and (markers or weight.dtype not in FLOATS or weight.dtype in _FP8.values()):
            extras |= {scales.setdefault(f"{layer}.weight", name), *(layer + suffix for suffix in _BESIDE_A_SCALE)}
    return scales, extras | markers


def weight_shapes(tensors: Mapping[str, Entry]) -> dict[str, Any]:
    """Returns the shapes that `dequantized` would give, by name."""
    extras = _scales(tensors)[1]
    return {name: entry.shape for name, entry in sorted(tensors.items()) if name not in extras}


def dequantized(stored: Mapping[str, Stored]) -> dict[str, Tensor]:
    """Returns a file's weights with their scales applied and their blocks unpacked."""
    scales, extras = _scales(stored)
    blocks = set(filter(_BLOCK_TYPE.fullmatch, {tensor.dtype for tensor in stored.values()}))
    found: dict[str, Tensor] = {
        name: operations.unpacked(tensor) if tensor.dtype in blocks else tensor
        for name, tensor in stored.items()
        if name not in extras
    }
    for layer, kind in _coded(stored).items():
        name, weight = f"{layer}.weight", stored[f"{layer}.weight"]
        beside = {role: stored[f"{layer}.{role}"] for role in comfy.roles_of(kind) if f"{layer}.{role}" in stored}
        with _damage_in(weight.file, weight.name, weight.dtype.partition("/")[0]):
            found[name] = comfy.dequantized(weight, beside)
    for name, scale in ((name, stored[scale_name]) for name, scale_name in scales.items()):
        if found[name].dtype not in FLOATS or scale.dtype not in FLOATS:
            sign = f"{name} is {found[name].dtype} and its scale is {scale.dtype}"
            raise _refusal(scale.file, "scaled integers", sign)
        try:
            found[name] = operations.scaled(found[name], 1, scale)
        except ValueError:
            raise _refusal(scale.file, "fp8 in blocks", f"{scale.name} has shape {scale.shape}") from None
    return found
