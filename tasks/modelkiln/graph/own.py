"""Keeps either tracer from freezing a choice that a user's own module makes by a size."""

import contextlib
import linecache
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any
from unittest import mock

import torch

from modelkiln import installed
from modelkiln.errors import KilnError
from modelkiln.graph.recorder.sizes import NotRecordable


def _choice_at(frame: FrameType) -> str | None:
    """Returns the place of a line of the user's that compares sizes, unless it only checks them."""
    file, line = frame.f_code.co_filename, frame.f_lineno
    is_check = linecache.getline(file, line).lstrip().startswith("assert")
    return f"{file}, line {line}" if installed.is_users(file) and not is_check else None


def refuse_choice_by_size(caller: FrameType) -> None:
    """Tells the recorder that it cannot follow a comparison of the user's, which the exporter may then explain."""
    if place := _choice_at(caller):
        raise NotRecordable(f"{place}, compares a size that can vary")


@contextlib.contextmanager
def refusing_choices_by_size() -> Iterator[None]:
    """Refuses a module that chooses by a size that can vary, since a graph keeps one side of an `if`."""
    branches: list[str] = []

    def watched(kind: Any, method: str) -> Any:
        original = getattr(kind, method)

        def choose(value: Any) -> Any:
            if (place := _choice_at(sys._getframe(1))) and value.node.expr.free_symbols:
                branches.append(place)
            return original(value)

        return mock.patch.object(kind, method, choose)

    with watched(torch.SymBool, "__bool__"), watched(torch.SymInt, "__bool__"):
        yield
    if branches:
        raise KilnError(
            f"{branches[0]}, chooses by a size that can vary, so its graph would be wrong for some sizes. "
            "Compute it without a branch, make it an `assert`, or give that size as a number in `inputs`."
        )
