"""Reads [modules.NAME]: a PyTorch module of the user's own, built as a component."""

import json
import re
from typing import Any

from modelkiln.config import values
from modelkiln.config.settings import ONNX_COMPONENT, PARTS, Module
from modelkiln.config.table import Table, expand
from modelkiln.errors import KilnError
from modelkiln.models import COMPONENT_NAMES
from modelkiln.models.declaration import AXES

_REQUIRED = {
    "class": '"upscaler.py:Upscaler"',
    "source": '"upscaler.safetensors"',
    "inputs": '{ image = ["batch", 3, "height", "width"] }',
    "outputs": '["upscaled"]',
}
_TAKEN = (*COMPONENT_NAMES, *PARTS, ONNX_COMPONENT, "sample", "bundle", "scheduler")
_NAME = r"(?!tokenizer)[a-z][a-z0-9_]{0,59}"
_SIZE = r"batch|sequence_length|(height|width)(/[1-9][0-9]{0,3})?"
_dtype = values.one_of(("float32", "int32", "int64", "bool"))


def _class(value: Any) -> tuple[str, str]:
    file, _, name = values.text(value).rpartition(":")
    if not name.isidentifier() or not re.search(r"(^|[/\\])[\w-]+\.py$", file):
        raise ValueError(f"expected a Python file and a class in it, such as {_REQUIRED['class']}.")
    return file, name


def _arguments(value: Any) -> dict[str, Any]:
    try:
        if isinstance(value, dict):
            return dict(json.loads(json.dumps(value, allow_nan=False)))
    except (TypeError, ValueError):
        pass
    raise ValueError("expected a table of text, finite numbers, flags and lists, such as { width = 64 }.")


def _input(name: str, value: Any) -> list[Any]:
    entry = value if isinstance(value, dict) else {"shape": value}
    if (
        not name.isidentifier()
        or not isinstance(shape := entry.get("shape"), list)
        or entry.keys() - {"shape", "dtype"}
    ):
        raise ValueError(f"expected each argument of forward() with its shape, such as {_REQUIRED['inputs']}.")
    for size in shape:
        if not (re.fullmatch(_SIZE, size) if isinstance(size, str) else type(size) is int and 0 < size < 2**31):
            raise ValueError(f'{size!r} is not a size. Give a number, one of {", ".join(AXES)}, or as "height/8".')
    return [name, shape, _dtype(entry["dtype"]) if "dtype" in entry else None]


def _inputs(value: Any) -> list[list[Any]]:
    if not isinstance(value, dict) or not value:
        raise ValueError(f"expected a table, such as {_REQUIRED['inputs']}.")
    return [_input(name, each) for name, each in value.items()]


def _module(name: str, table: Table) -> Module:
    if not re.fullmatch(_NAME, name) or name in _TAKEN or name.rpartition("_")[2] in values.PRECISIONS:
        raise KilnError(
            f"{table.place}: {name!r} cannot name a module. Use lower-case letters, digits and _, "
            "and not the name of a built-in component or a precision."
        )
    table.only((*_REQUIRED, "arguments", "size_step"), "key")
    for key, example in _REQUIRED.items():
        if key not in table.entries:
            raise KilnError(f"{table.place}: {key} is missing. Add it, as in {key} = {example}.")
    file, class_name = table.read("class", _class)
    inputs, outputs = table.read("inputs", _inputs), table.read("outputs", values.words)
    if not outputs or {each[0] for each in inputs} & set(outputs):
        raise KilnError(f"{table.place}: outputs = {list(outputs)!r}: give each a name that no input has.")
    declaration = {"name": name, "file": str(expand(file, table.base)), "class": class_name}
    declaration |= {"inputs": inputs, "outputs": list(outputs)}
    declaration |= {"size_step": table.read("size_step", values.whole(1, 1024)) or 1}
    return Module(declaration, table.source("source"), table.read("arguments", _arguments) or {})


def read_modules(tables: Table) -> dict[str, Module]:
    return {name: _module(name, tables.table(name)) for name in tables.entries}
