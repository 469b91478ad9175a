"""Reads [modules.NAME]: a PyTorch module of the user's own, built as a component."""

import ast
import math
import operator
import re
from collections.abc import Sequence
from typing import Any

from modelkiln.config.settings import ONNX_COMPONENT, ModuleSettings
from modelkiln.config.table import Table, expand
from modelkiln.errors import KilnError
from modelkiln.models import registry
from modelkiln.models.any_pipeline import FRAMES
from modelkiln.models.dims import COMMON_AXES, SIDES, Axis, Dim, Input, Limit, Signature, pixel_step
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
_AXES, _LONGEST_SIZE = (*COMMON_AXES, FRAMES), 100
_SPELT = {"/": "over", "*": "times", "+": "plus", "-": "minus"}
_OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_Limits = list[tuple[str, Limit]]
_dtype = values.one_of(("float32", "int32", "int64", "bool"))


def _class(value: Any) -> tuple[str, str]:
    file, _, name = values.text(value).rpartition(":")
    if not name.isidentifier() or not (file in LIBRARIES or re.search(r"(^|[/\\])[\w-]+\.py$", file)):
        raise ValueError(
            f"expected a Python file and a class in it, such as {_REQUIRED['class']}, or a class of "
            f'{" or ".join(LIBRARIES)}, such as "transformers:Dinov2Model".'
        )
    return file, name


def _method(value: Any) -> str:
    if not all(name.isidentifier() for name in values.text(value).split(".")):
        raise ValueError('expected the name of a method, such as "decode".')
    return "__call__" if value == "forward" else str(value)


def _expression(node: ast.expr, limits: _Limits) -> Any:
    """Returns the dimension that a piece of Python stands for, and notes what it needs of the sizes that it divides."""
    match node:
        case ast.Constant(value=int(number)) if 0 < number < 2**31 and number is not True:
            return number
        case ast.Name(id=name) if name in _AXES:
            return registry().axes[name]
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div()):
            left, right = _expression(node.left, limits), _expression(node.right, limits)
            if isinstance(node.op, ast.Div) and isinstance(right, int) and right < 10_000 and isinstance(left, Dim):
                limits.append(_divisible(node.left, right))
                return left // right
            if isinstance(node.op, ast.Add | ast.Mult) and isinstance(left, int):
                left, right = right, left
            if isinstance(left, Dim) and not isinstance(node.op, ast.Div):
                return _OPERATIONS[type(node.op)](left, right)
    raise ValueError


def _divisible(node: ast.expr, divisor: int) -> tuple[str, Limit]:
    """Returns the axis whose sizes make a dividend a multiple of its divisor, and those sizes."""
    match node:
        case ast.Name(id=axis):
            return axis, Limit(divisor)
        case ast.BinOp(left=ast.Name(id=axis), op=ast.Sub(), right=ast.Constant(value=int(offset))):
            return axis, Limit(divisor, offset % divisor)
        case ast.BinOp(op=ast.Mult()):  # As in height/32*width/32.
            return _divisible(node.right, divisor)
    raise ValueError


def _dim(size: Any, limits: _Limits) -> int | Dim:
    try:
        if not (type(size) is int or (isinstance(size, str) and len(size) <= _LONGEST_SIZE)):
            raise ValueError
        dim: int | Dim = _expression(ast.parse(str(size).strip(), mode="eval").body, limits)
    except (SyntaxError, ValueError):
        raise ValueError(
            f"{quoted(size)} is not a size. Give a number, one of {', '.join(_AXES)}, or an expression such as "
            '"height/8", "height/32*width/32" or "(frames-1)/4+1".'
        ) from None
    if isinstance(dim, Axis | int):
        return dim
    words = re.findall(r"\w+|[-+*/]", str(size))
    return dim.named("_".join(_SPELT.get(word, word) for word in words))


def _input(name: str, value: Any) -> tuple[Input, _Limits]:
    """Returns an input, and what its divisions need of the axes."""
    entry = value if isinstance(value, dict) else {"shape": value}
    shape, limits = entry.get("shape"), _Limits()
    if not name.isidentifier() or not isinstance(shape, list) or entry.keys() - {"shape", "dtype"}:
        raise ValueError(f"expected each argument of forward() with its shape, such as {_REQUIRED['inputs']}.")
    dims = tuple(_dim(size, limits) for size in shape)
    return Input(name, dims, _dtype(entry["dtype"]) if "dtype" in entry else None), limits


def _limits(needed: Sequence[tuple[str, Limit]], size_step: int, table: Table) -> dict[str, Limit]:
    """Returns the sizes that suit every division. Heights and widths get one step."""
    found = pixel_step(
        math.lcm(size_step, *(limit.step for axis, limit in needed if axis in SIDES and not limit.offset))
    )
    for axis, limit in needed:
        other = found.get(axis, Limit())
        step = math.lcm(other.step, limit.step)
        offsets = (size for size in range(limit.offset, step, limit.step) if size % other.step == other.offset)
        if (offset := next(offsets, None)) is None:
            raise KilnError(f"{table.place}: no {axis} suits all the divisions in `inputs`. Correct them.")
        found[axis] = Limit(step, offset)
    return found


def _inputs(value: Any) -> list[tuple[Input, _Limits]]:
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
    table.only((*_REQUIRED, "arguments", "constants", "method", "size_step"), "key")
    for key, example in _REQUIRED.items():
        if key not in table.entries:
            raise KilnError(f"{table.place}: {key} is missing. Add it, as in {key} = {example}.")
    file, class_name = table.read("class", _class)
    inputs, needed = zip(*table.read("inputs", _inputs), strict=True)
    outputs = table.read("outputs", values.words)
    if not outputs or {tensor.name for tensor in inputs} & set(outputs):
        raise KilnError(
            f"{table.place}: outputs = {quoted(list(outputs))}: give each a name that no input has, "
            "such as out_sample for a key `sample`."
        )
    size_step = table.read("size_step", values.whole(1, 1024)) or 1
    constants = table.read("constants", values.json_table) or {}
    if twice := next((tensor.name for tensor in inputs if tensor.name in constants), None):
        raise KilnError(f"{table.place}: {twice} is in both `inputs` and `constants`. Remove one.")
    signature = Signature(inputs, outputs, _limits([pair for own in needed for pair in own], size_step, table))
    origin = file if file in LIBRARIES else expand(file, table.base)
    method = table.read("method", _method) or "__call__"
    module = OwnModule(name, origin, class_name, signature, method, constants)
    return ModuleSettings(module, table.source("source"), table.read("arguments", values.json_table) or {})


def read_modules(tables: Table) -> dict[str, ModuleSettings]:
    return {name: _module(name, tables.table(name)) for name in tables.entries}
