"""Takes the arguments and results of a library's call apart into tensors, numbers and a template, and back again.

A template is JSON. Each node is a pair of a kind and its content, and each tensor or number is given by its name.
"""

import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from modelkiln.errors import KilnError

Template = Any
Leaves = dict[str, Any]
TENSOR, NUMBER, OPAQUE = "tensor", "number", "opaque"
_LIBRARIES = ("diffusers.", "transformers.")
_RESULTS = ("Output", "Distribution")
"""The libraries' classes for results have one of these words in their names. No other class is ever made."""


def _is_result_class(module: str, name: str) -> bool:
    return module.startswith(_LIBRARIES) and any(word in name for word in _RESULTS)


def _fields(value: Any) -> dict[str, Any] | None:
    """Returns the arguments that would make a result again, or None for any other object."""
    if not _is_result_class(type(value).__module__, type(value).__name__):
        return None
    if isinstance(value, Mapping):
        return {name: field for name, field in value.items() if field is not None}
    names = inspect.signature(type(value)).parameters
    return {name: getattr(value, name) for name in names} if all(hasattr(value, name) for name in names) else None


def describe(value: Any, name: str, leaves: Leaves) -> Template:
    """Returns a value's template, and adds its tensors and numbers to `leaves` under names that begin with `name`."""
    import numpy as np
    import torch

    def inner(key: object, item: Any) -> Template:
        return describe(item, f"{name}_{key}" if name else str(key), leaves)

    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, bool | str):
        return ["constant", value]
    if isinstance(value, torch.Tensor | int | float | torch.SymInt) and name not in leaves:
        leaves[name] = value
        return [TENSOR if isinstance(value, torch.Tensor) else NUMBER, name]
    if (fields := _fields(value)) is not None:
        path = f"{type(value).__module__}:{type(value).__name__}"
        return ["result", [path, [[key, inner(key, item)] for key, item in fields.items()]]]
    if type(value) is dict and all(isinstance(key, str | int) for key in value):
        return ["dict", [[key, inner(key, item)] for key, item in value.items()]]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [inner(at, item) for at, item in enumerate(value)]]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value).removeprefix("torch.")]
    if isinstance(value, torch.device):
        return ["device", None]
    return [OPAQUE, type(value).__name__]


def rebuild(template: Template, leaf: Callable[[str], Any]) -> Any:
    """Returns the value that a template describes. `leaf` gives each tensor and number, and None for what is opaque."""
    import torch

    kind, content = template
    if kind in (TENSOR, NUMBER):
        return leaf(content)
    if kind in ("list", "tuple"):
        items = [rebuild(item, leaf) for item in content]
        return items if kind == "list" else tuple(items)
    if kind == "dict":
        return {key: rebuild(item, leaf) for key, item in content}
    if kind == "result":
        # A bundle's record names the class.
        if not _is_result_class(*content[0].split(":")):
            raise KilnError(f"{content[0]} is no class of a library's results. Bundle the model again.")
        return pkgutil.resolve_name(content[0])(**rebuild(["dict", content[1]], leaf))
    if kind == "dtype":
        return getattr(torch, content)
    if kind == "device":
        return torch.device("cpu")
    return content if kind == "constant" else leaf("")


def nodes(template: Template) -> Iterator[Template]:
    """Yields the nodes of a template that hold no others."""
    kind, content = template
    if kind in ("list", "tuple"):
        inner = content
    elif kind in ("dict", "result"):
        inner = [item for _, item in (content if kind == "dict" else content[1])]
    else:
        yield template
        return
    for item in inner:
        yield from nodes(item)


def arguments_by_name(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns a call's arguments in the order of its parameters, without those that say no more than the defaults.

    A generator is left out too, as a network that draws random numbers is never made a graph.
    """
    found: dict[str, Any] = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            found |= sorted(value.items())
        elif parameter.kind is parameter.VAR_POSITIONAL:
            found["args"] = value
        elif value is not parameter.default or not (value is None or isinstance(value, bool)):
            found[name] = value
    return {name: value for name, value in found.items() if name != "generator"}
