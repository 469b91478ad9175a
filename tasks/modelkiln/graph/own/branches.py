"""Refuses a user's module that chooses by a size that can vary, since a graph keeps one side of an `if`."""

import contextlib
import linecache
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from modelkiln import installed
from modelkiln.errors import KilnError


@contextlib.contextmanager
def refusing_choices_by_size() -> Iterator[None]:
    branches: list[str] = []

    def watched(kind: Any, method: str) -> Any:
        original = getattr(kind, method)

        def choose(value: Any) -> Any:
            caller = sys._getframe(1)
            file, line = caller.f_code.co_filename, caller.f_lineno
            is_check = linecache.getline(file, line).lstrip().startswith("assert")
            if installed.is_users(file) and not is_check and value.node.expr.free_symbols:
                branches.append(f"{file}, line {line}")
            return original(value)

        return mock.patch.object(kind, method, choose)

    with watched(torch.SymBool, "__bool__"), watched(torch.SymInt, "__bool__"):
        yield
    if branches:
        raise KilnError(
            f"{branches[0]}, chooses by a size that can vary, so its graph would be wrong for some sizes. "
            "Compute it without a branch, make it an `assert`, or give that size as a number in `inputs`."
        )
