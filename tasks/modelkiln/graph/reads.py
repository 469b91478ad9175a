"""Finds the files that a user's own module runs or reads while it is traced."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from modelkiln import installed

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
