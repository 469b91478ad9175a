"""Finds where the tensors of a PyTorch file (.ckpt, .pth, .bin) lie, without running any of its code.

torch.load(weights_only=True) refuses what training leaves in a checkpoint, gives no offsets and needs
torch. Here nothing that a pickle names is imported: every name stands for something inert.
"""

import io
import math
import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from modelkiln.checkpoints.tensors import MAX_RANK, Entry, Header
from modelkiln.dtypes import CODES, DTYPES
from modelkiln.errors import KilnError
from modelkiln.units import human_size

SUFFIXES = (".ckpt", ".pth", ".pt", ".bin")
_ZIP, _LEGACY = b"PK\x03\x04", b"\x80\x02\x8a\x0a"
STARTS = (_ZIP, _LEGACY)
MAX_PICKLE_BYTES = 64_000_000
_WRAPPERS = ("state_dict", "model_state_dict", "module", "model")

_STORAGES = {"Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16", "Long": "I64", "Int": "I32"}
_STORAGES |= {"Short": "I16", "Char": "I8", "Byte": "U8", "Bool": "BOOL", "Untyped": "U8"}
_TYPE_NAMES = {f"{name}Storage": dtype for name, dtype in _STORAGES.items()} | CODES


class _Storage(NamedTuple):
    dtype: Any
    key: Any


class _Tensor(NamedTuple):
    storage: _Storage
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _ignore(*_: Any, **__: Any) -> None:
    pass


# The pure-Python unpickler: the C one allocates whatever a damaged file's memo index asks for.
class _Unpickler(pickle._Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self.storages: dict[Any, Any] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Made afresh each time, since a pickle may set attributes on what it is given.
        if (module, name) == ("collections", "OrderedDict"):
            return type(name, (dict,), {})
        if module.partition(".")[0] == "torch":
            if name in _TYPE_NAMES:
                return _TYPE_NAMES[name]
            if name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
                return lambda *parts: _Tensor(*parts[:4])
            if name == "_rebuild_tensor_v3":
                return lambda *parts: _Tensor(_Storage(parts[6], parts[0].key), *parts[1:4])
            if name.startswith("_rebuild_parameter"):
                return lambda tensor, *_: tensor
        methods = ("__init__", "__call__", "__setstate__", "__setitem__", "append", "extend", "add")
        return type("Inert", (), dict.fromkeys(methods, _ignore))

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] != "storage":
            return reference[1]
        self.storages[reference[2]] = reference[1]
        return _Storage(reference[1], reference[2])


Spans = Callable[[Any], tuple[int, int]]
"""It gives a storage's offset and length in the file, by its key."""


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
            raise ValueError(f"{name} is over the limit of {human_size(MAX_PICKLE_BYTES)}")
        file.seek(offset)
        return file.read(length)

    if "byteorder" in entries and read("byteorder") != b"little":
        raise ValueError("it was saved on a big-endian machine")
    return _Unpickler(io.BytesIO(read("data.pkl"))).load(), lambda key: span(f"data/{key}")


def _read_legacy(file: BinaryIO) -> tuple[Any, Spans]:
    """Reads three pickles of preamble, the object, the storages' keys, then each storage after its length."""
    front = io.BytesIO(file.read(MAX_PICKLE_BYTES))
    readers = [_Unpickler(front) for _ in range(5)]
    *_, content, keys = [reader.load() for reader in readers]
    spans, offset = {}, front.tell()
    for key in keys:
        file.seek(offset)
        length = struct.unpack("<Q", file.read(8))[0] * DTYPES[readers[3].storages[key]].size
        spans[key], offset = (offset + 8, length), offset + 8 + length
    return content, spans.__getitem__


def _entry(tensor: _Tensor, spans: Spans, file_size: int) -> Entry:
    dtype, shape, strides = tensor.storage.dtype, list(tensor.shape), list(tensor.strides)
    if len(shape) > MAX_RANK or not all(type(n) is int and 0 <= n < 2**48 for n in (tensor.first, *shape, *strides)):
        raise ValueError("a tensor has an impossible shape")
    (offset, length), item = spans(tensor.storage.key), DTYPES[dtype].size
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0
    if (tensor.first + reach) * item > length or offset + length > file_size:
        raise ValueError("a tensor lies past the end of its data")
    in_order = all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
    return Entry(dtype, shape, offset + tensor.first * item, reach * item, None if in_order else strides)


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        try:
            start = file.read(4)
            file.seek(0)
            if start not in STARTS:
                raise ValueError("it does not begin as one")
            content, spans = _read_zip(path, file) if start == _ZIP else _read_legacy(file)
            step = content.get("global_step") if isinstance(content, dict) else None
            for wrapper in _WRAPPERS:
                if isinstance(content, dict) and isinstance(content.get(wrapper), dict):
                    content = content[wrapper]
            size = path.stat().st_size
            tensors = {
                name: _entry(item, spans, size)
                for name, item in (dict.items(content) if isinstance(content, dict) else ())
                if isinstance(name, str) and isinstance(item, _Tensor)
            }
        except KilnError:
            raise
        except Exception as error:
            why = "it is truncated" if isinstance(error, zipfile.BadZipFile | EOFError) else str(error)[:200]
            raise KilnError(f"{path} is not a sound PyTorch file: {why}. Download or save it again.") from None
    if not tensors:
        raise KilnError(f"{path} holds no dictionary of tensors. Save the model's state_dict(), not the model.")
    return Header(tensors, {"global_step": str(step)} if type(step) is int else {})
