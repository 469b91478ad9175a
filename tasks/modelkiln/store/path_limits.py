"""Refuses the names and paths that Windows cannot store, before any work is spent on them."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path

from modelkiln.errors import KilnError
from modelkiln.util.wording import quoted

_DEVICE = re.compile(r"(con|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\..*)?", re.IGNORECASE)
_LONGEST_PATH = 259
_ADDED_WHILE_BUILDING = 64
"""A staging folder's name and a manifest's suffix make an output's path longer by less than this."""


def refuse_device_name(name: str, where: str) -> None:
    if sys.platform == "win32" and _DEVICE.fullmatch(name):
        raise KilnError(f"{where}: {quoted(name)} is a device's name on Windows, and cannot name a folder. Rename it.")


def refuse_long_paths(outputs: Iterable[Path]) -> None:
    if sys.platform == "win32":
        from modelkiln.util import windows

        longest = max(map(str, outputs), key=len)
        excess = len(longest) + _ADDED_WHILE_BUILDING - _LONGEST_PATH
        if excess > 0 and not windows.has_long_paths():
            raise KilnError(
                f"The path {longest} is {excess} characters too long to be built under Windows' limit. Set artifacts= "
                "or out= to a shorter path, or turn on LongPathsEnabled in Windows."
            )
