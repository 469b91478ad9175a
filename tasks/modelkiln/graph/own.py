"""Guards the tracing of a user's own module, whose code nobody has tested with an exporter."""

import contextlib
import linecache
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import torch

from modelkiln import installed
from modelkiln.errors import KilnError
from modelkiln.graph.recorder.sizes import NotRecordable

_NOT_FILES = ("/proc/", "/sys/", "/dev/", "/etc/")


def _is_for_the_user(frame: FrameType | None) -> bool:
    """Says whether the user's code asked for what this frame does, and not a library that is being imported."""
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        if installed.is_users(frame.f_code.co_filename):
            return True
        if frame.f_globals.get("__name__", "").startswith(("modelkiln.", "torch._", "torch.fx", "linecache")):
            break
        frame = frame.f_back
    return False


@contextlib.contextmanager
def noted() -> Iterator[set[Path]]:
    """Notes the files that a user's module really runs or reads, which its `import` lines need not show."""
    files: set[Path] = set()
    written: set[str] = set()
    is_on = True

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if not is_on or event not in ("exec", "import", "open"):
            return
        name = arguments[1] if event == "import" else arguments[0]
        if event == "exec":
            name = getattr(name, "co_filename", None)
        if not isinstance(name, str | bytes | Path) or (file := os.fsdecode(name)).startswith(_NOT_FILES):
            return
        if event == "open" and arguments[2] & os.O_WRONLY:
            written.add(file)  # Such as code that a library generates, under another name each time.
        elif (
            file not in written and installed.is_users(file) and (event != "open" or _is_for_the_user(sys._getframe(1)))
        ):
            files.add(Path(file).absolute())

    sys.addaudithook(note)
    try:
        yield files
    finally:
        is_on = False  # A hook cannot be removed.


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
