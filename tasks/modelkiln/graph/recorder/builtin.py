"""Lets `int`, `float`, `len`, `max` and `min` pass dynamic sizes on. Python's own insist on plain numbers."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from modelkiln.graph.recorder.sizes import Size
from modelkiln.graph.recorder.traced import Traced


class _Number(type):
    """Makes a class stand for the type of number that it derives from."""

    def __instancecheck__(cls, value: Any) -> bool:
        if isinstance(value, Size):
            return value.is_fraction == (cls.__base__ is float)
        return isinstance(value, cls.__mro__[1])

    def __call__(cls, value: Any = 0, *more: Any) -> Any:
        value = value.item() if isinstance(value, Traced) else value
        if not isinstance(value, Size):
            return cls.__mro__[1](value, *more)
        if cls.__base__ is float:
            return value * 1.0
        return math.ceil(value) if value.is_fraction and value < 0 else math.floor(value)


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Traced) else len(value)


def extreme(pick: Callable[..., Any], op_type: str) -> Callable[..., Any]:
    def function(*given: Any, **options: Any) -> Any:
        items = list(given if given[1:] else given[0])
        sizes = [item for item in items if isinstance(item, Size)]
        if not sizes or options or not all(isinstance(item, _WHOLE) for item in items):
            return pick(items, **options)
        recording = sizes[0].recording
        examples = tuple(map(pick, zip(*map(recording.examples_of, items), strict=True)))
        if examples in map(recording.examples_of, items):
            return pick(items)  # The comparisons agree in all examples, and are assumed from now on.
        return recording.size(examples, lambda: recording.op(op_type, *(recording.ints([item]) for item in items)))

    return function


_WHOLE, _FRACTION = (_Number(kind.__name__, (kind,), {}) for kind in (int, float))
_REPLACEMENTS = {
    "int": _WHOLE,
    "float": _FRACTION,
    "len": _length,
    "max": extreme(max, "Max"),
    "min": extreme(min, "Min"),
}


@contextlib.contextmanager
def taking_sizes(model: Any) -> Iterator[None]:
    """Replaces those functions in the libraries' files that define a model's layers."""
    names = {type(layer).__module__ for layer in model.modules()}
    with contextlib.ExitStack() as stack:
        for file in (sys.modules[name] for name in sorted(names) if name.startswith(("diffusers.", "transformers."))):
            absent: dict[str, Any] = {
                name: function for name, function in _REPLACEMENTS.items() if name not in vars(file)
            }
            stack.enter_context(mock.patch.multiple(file, create=True, **absent))
        yield
