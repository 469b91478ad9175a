"""Reads [modules.NAME]: a PyTorch module of the user's own, built as a component."""

import itertools
import json
import math
import re
from typing import Any

from modelkiln.config.settings import ONNX_COMPONENT, ModuleSettings
from modelkiln.config.table import Table, expand
from modelkiln.errors import KilnError
from modelkiln.models import registry
from modelkiln.models.dims import COMMON_AXES, Dim, Input, Signature, pixel_step
from modelkiln.models.library import LIBRARIES
from modelkiln.models.spec import OwnModule
from modelkiln.store.path_limits import refuse_device_name
from modelkiln.util import values
from modelkiln.util.dtypes import PRECISIONS
from modelkiln.util.wording import quoted

_REQUIRED = {
    "class": '"upscaler.py:Upscaler"',
    "source": '"upscaler.safetensors"',
    "inputs": '{ image = ["batch", 3, "height", "width"] }',
    "outputs": '["upscaled"]',
}
_TAKEN = (ONNX_COMPONENT, "sample", "bundle", "scheduler")
_NAME = r"(?!tokenizer)[a-z][a-z0-9_]{0,59}"
_SIZE = r"batch|sequence_length|(height|width)(/[1-9][0-9]{0,3})?"
_dtype = values.one_of(("float32", "int32", "int64", "bool"))


def _class(value: Any) -> tuple[str, str]:
    file, _, name = values.text(value).rpartition(":")
    if not name.isidentifier() or not (file in LIBRARIES or re.search(r"(^|[/\\])[\w-]+\.py$", file)):
        raise ValueError(
            f"expected a Python file and a class in it, such as {_REQUIRED['class']}, or a class of "
            f'{" or ".join(LIBRARIES)}, such as "transformers:Dinov2Model".'
        )
    return file, name


def _arguments(value: Any) -> dict[str, Any]:
    try:
        if isinstance(value, dict):
            return dict(json.loads(json.dumps(value, allow_nan=False)))
    except (TypeError, ValueError):
        pass
    raise ValueError("expected a table of text, finite numbers, flags and lists, such as { width = 64 }.")


def _dim(size: int | str) -> int | Dim:
    if isinstance(size, int):
        return size
    axis, _, divisor = size.partition("/")
    return (COMMON_AXES[axis] // int(divisor)).named(f"{axis}_over_{divisor}") if divisor else COMMON_AXES[axis]


def _input(name: str, value: Any) -> tuple[Input, list[int]]:
    """Returns an input, and the numbers by which its sizes are divided."""
    entry = value if isinstance(value, dict) else {"shape": value}
    shape = entry.get("shape")
    if not name.isidentifier() or not isinstance(shape, list) or entry.keys() - {"shape", "dtype"}:
        raise ValueError(f"expected each argument of forward() with its shape, such as {_REQUIRED['inputs']}.")
    for size in shape:
        if not (re.fullmatch(_SIZE, size) if isinstance(size, str) else type(size) is int and 0 < size < 2**31):
            raise ValueError(
                f"{quoted(size)} is not a size. Give a number, one of {', '.join(COMMON_AXES)}, or a fraction such as "
                '"height/8".'
            )
    divisors = [int(str(size).partition("/")[2] or 1) for size in shape]
    return Input(name, tuple(map(_dim, shape)), _dtype(entry["dtype"]) if "dtype" in entry else None), divisors


def _inputs(value: Any) -> list[tuple[Input, list[int]]]:
    if not isinstance(value, dict) or not value:
        raise ValueError(f"expected a table, such as {_REQUIRED['inputs']}.")
    return [_input(name, entry) for name, entry in value.items()]


def _module(name: str, table: Table) -> ModuleSettings:
    # A name that only some families use is refused when a model of one is opened.
    built_in = [component for component in registry().loose.components if not component.like]
    taken = [*_TAKEN, *(word for component in built_in for word in (component.name, component.part))]
    if not re.fullmatch(_NAME, name) or name in taken or name.rpartition("_")[2] in PRECISIONS:
        raise KilnError(
            f"{table.place}: {quoted(name)} cannot name a module. Use at most 60 lower-case letters, digits and _, "
            "and not the name of a built-in component or a precision."
        )
    refuse_device_name(name, table.place)
    table.only((*_REQUIRED, "arguments", "size_step"), "key")
    for key, example in _REQUIRED.items():
        if key not in table.entries:
            raise KilnError(f"{table.place}: {key} is missing. Add it, as in {key} = {example}.")
    file, class_name = table.read("class", _class)
    inputs, divisors = zip(*table.read("inputs", _inputs), strict=True)
    outputs = table.read("outputs", values.words)
    if not outputs or {tensor.name for tensor in inputs} & set(outputs):
        raise KilnError(
            f"{table.place}: outputs = {quoted(list(outputs))}: give each a name that no input has, "
            "such as out_sample for a key `sample`."
        )
    step = math.lcm(table.read("size_step", values.whole(1, 1024)) or 1, *itertools.chain(*divisors))
    origin = file if file in LIBRARIES else expand(file, table.base)
    module = OwnModule(name, origin, class_name, Signature(inputs, outputs, pixel_step(step)))
    return ModuleSettings(module, table.source("source"), table.read("arguments", _arguments) or {})


def read_modules(tables: Table) -> dict[str, ModuleSettings]:
    return {name: _module(name, tables.table(name)) for name in tables.entries}
