"""Finds where the tensors of a PyTorch file (.ckpt, .pth, .bin) lie, without running any of its code.

torch.load(weights_only=True) refuses what training leaves in a checkpoint, gives no offsets and needs
torch. Here nothing that a pickle names is imported.
"""

import io
import math
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from modelkiln.errors import KilnError
from modelkiln.store import open_files
from modelkiln.util.dtypes import CODES, DTYPES
from modelkiln.util.wording import human_size, shortened
from modelkiln.weights.expression import MAX_RANK, Entry, Header
from modelkiln.weights.formats import unpickle
from modelkiln.weights.formats.unpickle import Name, Unsupported

_ZIP = b"PK\x03\x04"
# Before PyTorch 1.6, a file began with a pickled number, in any protocol.
STARTS = (_ZIP, b"\x80\x02\x8a\x0a", b"\x80\x03\x8a\x0a", b"\x80\x04\x95\x0d", b"\x80\x05\x95\x0d")
MAX_PICKLE_BYTES, MAX_TENSORS, MAX_SHARING = 64_000_000, 100_000, 64
_WRAPPERS = ("state_dict", "model_state_dict", "module", "model")

_STORAGES = {"Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16", "Long": "I64", "Int": "I32"}
_STORAGES |= {"Short": "I16", "Char": "I8", "Byte": "U8", "Bool": "BOOL", "Untyped": "U8"}
_TYPE_NAMES = {f"{name}Storage": dtype for name, dtype in _STORAGES.items()} | CODES
_SIZES = {code: dtype.size for code, dtype in DTYPES.items()} | {"ComplexFloatStorage": 8, "ComplexDoubleStorage": 16}


class _Storage(NamedTuple):
    dtype: str
    key: str


class _Tensor(NamedTuple):
    storage: _Storage
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    flags: Any = None
    """A view can be marked as the negative of what its storage holds."""


def _dtype(name: Any) -> str:
    """Returns a type's code, or for one that no weight can have, such as a complex one, its name."""
    if not isinstance(name, Name):
        raise ValueError("a tensor has no type")
    return _TYPE_NAMES.get(name.name, name.name[:40])


def _call(function: Name, arguments: Any) -> Any:
    if function == ("torch._tensor", "_rebuild_from_type_v2"):  # A tensor that has attributes, or a subclass.
        function, _, arguments, _ = arguments
    match function:
        case Name("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2"):
            return _Tensor(*arguments[:4], *arguments[6:7])
        case Name("torch._utils", "_rebuild_tensor_v3"):
            return _Tensor(_Storage(_dtype(arguments[6]), arguments[0].key), *arguments[1:4], *arguments[7:8])
        case Name("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state"):
            return arguments[0]
    return None


def _load(file: BinaryIO, storages: dict[str, str]) -> Any:
    """Reads one pickle, and notes the type of each storage that it names."""

    def persistent(reference: Any) -> Any:
        if reference[0] != "storage":
            return None
        if not isinstance(key := reference[2], str) or len(key) > 100:
            raise ValueError("a storage has no name")
        storages[key] = _dtype(reference[1])
        return _Storage(storages[key], key)

    return unpickle.load(file, _call, persistent)


Spans = Callable[[str], tuple[int, int]]
"""Gives a storage's offset and length in the file, by its key."""


def _read_zip(path: Path, file: BinaryIO) -> tuple[Any, Spans]:
    entries = {entry.filename.partition("/")[2]: entry for entry in zipfile.ZipFile(file).infolist()}

    def span(name: str) -> tuple[int, int]:
        if entries[name].compress_type != zipfile.ZIP_STORED:
            raise KilnError(f"{path} was compressed after it was saved. Load it in PyTorch and save it again.")
        file.seek(entries[name].header_offset + 26)
        return entries[name].header_offset + 30 + sum(struct.unpack("<HH", file.read(4))), entries[name].file_size

    def read(name: str) -> bytes:
        offset, length = span(name)
        if length > MAX_PICKLE_BYTES:
            raise Unsupported(f"{name} is over the limit of {human_size(MAX_PICKLE_BYTES)}")
        file.seek(offset)
        return file.read(length)

    if "data.pkl" not in entries:
        raise KilnError(f"{path} is a zip archive that PyTorch did not write. Name a file of weights, or unpack it.")
    if "byteorder" in entries and read("byteorder") != b"little":
        raise Unsupported("it was saved on a big-endian machine")
    return _load(io.BytesIO(read("data.pkl")), {}), lambda key: span(f"data/{key}")


def _read_legacy(file: BinaryIO) -> tuple[Any, Spans]:
    """Reads three pickles of preamble, the object, the storages' keys, then each storage after its length."""
    front = io.BytesIO(file.read(MAX_PICKLE_BYTES))
    storages: dict[str, str] = {}
    *_, content, keys = [_load(front, storages) for _ in range(5)]
    spans, offset = {}, front.tell()
    if not all(isinstance(key, str) for key in keys) or len(keys) > MAX_TENSORS:
        raise ValueError("its list of storages is damaged")
    for key in keys:
        file.seek(offset)
        length = struct.unpack("<Q", file.read(8))[0] * _SIZES[storages[key]]
        spans[key], offset = (offset + 8, length), offset + 8 + length
    return content, spans.__getitem__


def _entry(tensor: _Tensor, spans: Spans, file_size: int) -> Entry:
    if not isinstance(tensor.storage, _Storage) or not len(tensor.shape) == len(tensor.strides) <= MAX_RANK:
        raise ValueError("a tensor has no storage, or an impossible shape")
    dtype, shape, strides = tensor.storage.dtype, list(tensor.shape), list(tensor.strides)
    if not all(type(n) is int and 0 <= n < 2**48 for n in (tensor.first, *shape, *strides)):
        raise ValueError("a tensor has an impossible shape")
    (offset, length), item = spans(tensor.storage.key), _SIZES.get(dtype, 0)
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0
    if (tensor.first + reach) * item > length or offset + length > file_size:
        raise ValueError("a tensor lies past the end of its data")
    in_order = all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
    negated = isinstance(tensor.flags, dict) and bool(tensor.flags.get("neg"))
    return Entry(dtype, shape, offset + tensor.first * item, reach * item, None if in_order else strides, negated)


def state_dict_in(content: Any) -> dict[Any, Any]:
    """Returns what a file holds, without the dictionaries that trainers put around it."""
    for wrapper in _WRAPPERS:
        if isinstance(content, dict) and isinstance(content.get(wrapper), dict) and content[wrapper]:
            content = content[wrapper]
    if not isinstance(content, dict):
        return {}
    if any(hasattr(item, "shape") for item in content.values()):
        return content
    # Adapters and embeddings keep their tensors one level down.
    groups = {name: group for name, group in content.items() if isinstance(group, dict)}
    return {f"{name}.{key}": item for name, group in groups.items() for key, item in group.items()}


def _entries(content: Any, spans: Spans, file_size: int) -> dict[str, Entry]:
    found = {name: item for name, item in state_dict_in(content).items() if isinstance(item, _Tensor)}
    if len(found) > MAX_TENSORS:
        raise Unsupported(f"it is over the limit of {MAX_TENSORS:,} tensors")
    entries = {name: _entry(item, spans, file_size) for name, item in found.items()}
    if sum(max(entry.length, math.prod(entry.shape)) for entry in entries.values()) > MAX_SHARING * file_size:
        raise Unsupported(f"its tensors share data, and are over the limit of {MAX_SHARING} times the file's size")
    return entries


def read_header(path: Path) -> Header:
    with open_files.open_shared(path) as file:
        try:
            start = file.read(4)
            file.seek(0)
            content, spans = _read_zip(path, file) if start == _ZIP else _read_legacy(file)
            tensors = _entries(content, spans, path.stat().st_size)
        except KilnError:
            raise
        except Unsupported as error:
            raise KilnError(f"{path} cannot be read: {error}. If you trust it, convert it to safetensors.") from None
        except Exception as error:
            why = "it is truncated" if isinstance(error, zipfile.BadZipFile | EOFError) else shortened(str(error))
            raise KilnError(f"{path} is not a sound PyTorch file: {why}. Download or save it again.") from None
    if not tensors:
        raise KilnError(
            f"{path} is a PyTorch file of an unknown kind: it holds no dictionary of tensors. Name a checkpoint. "
            "If this one is from torch.save(model), save the model's state_dict() instead."
        )
    step = content.get("global_step")
    metadata = {"global_step": str(step)} if type(step) is int and abs(step) < 2**63 else {}
    if isinstance(name := content.get("name"), str):
        metadata["name"] = name[:1000]
    return Header(tensors, metadata)
