"""Holds what the translations of torch functions have in common.

A translation takes the recording, the result (whose type and shape are already known), and the call's own arguments.
A decomposition takes only the call's arguments, and calls simpler torch functions. An argument that either does not
name makes the call unrecordable, so none is ever ignored.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.graph.recorder.recording import DECOMPOSITIONS, TRANSLATIONS, Function, Recording, Untranslated
from modelkiln.graph.recorder.sizes import Size
from modelkiln.graph.recorder.traced import Traced, operands

END = 2**63 - 1


def registering(table: dict[str, Function]) -> Callable[..., Callable[[Function], Function]]:
    def named(*names: str) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            table.update(dict.fromkeys(names, function))
            return function

        return register

    return named


translates, decomposes = registering(TRANSLATIONS), registering(DECOMPOSITIONS)


def require(condition: Any, what: str) -> None:
    if not condition:
        raise Untranslated(what)


def recording_of(*items: Any) -> Recording:
    recording: Recording = next(item.recording for item in operands(items) if isinstance(item, Size | Traced))
    return recording


def narrow(r: Recording, value: ir.Value, dtype: torch.dtype) -> ir.Value:
    """Brings back a value that was computed in fp32, as PyTorch's own kernel computes it."""
    return value if dtype in (torch.float32, torch.float64) else r.cast(value, dtype)


def sliced(r: Recording, value: ir.Value, axis: int, start: Any, stop: Any, step: int = 1) -> ir.Value:
    steps = [r.ints([step])] if step != 1 else []
    return r.op("Slice", value, r.ints([start]), r.ints([stop]), r.ints([axis]), *steps)


def listed(sizes: Sequence[Any]) -> list[Any]:
    """Returns the sizes or the axes that a method was given, one by one or as a list."""
    return list(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else list(sizes)


def per_axis(value: Any, count: int) -> list[Any]:
    """Returns an option that may be given once for all axes."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * count if len(values) == 1 else values


def with_trailing_axes(x: Any, count: int) -> Any:
    """Adds axes of size 1 at the end, so that a tensor broadcasts along them."""
    return x[(..., *[None] * count)]


def is_always(size: Any, number: int) -> bool:
    """Says whether a size is this number whatever the inputs are. Comparing a dynamic one would assume something."""
    return not isinstance(size, Size) and size == number
