"""Finds the code that a user's own module is made of, by reading its imports: running them would take seconds."""

import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path
from typing import NamedTuple

from modelkiln import installed
from modelkiln.errors import KilnError
from modelkiln.store import code
from modelkiln.store.keys import File


class Code(NamedTuple):
    files: dict[str, File]
    libraries: dict[str, str | None]
    """It gives the version of each installed package that the files import."""


@functools.cache
def _distributions() -> dict[str, list[str]]:
    return dict(importlib.metadata.packages_distributions())


def is_installed(path: Path) -> bool:
    """Says whether a file is a library's or Python's own, and so changes only with a version."""
    in_python = path.is_relative_to(Path(os.__file__).parent)
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _places(name: str, folder: Path) -> list[Path]:
    """Returns the file or the folders of a package that is not the standard library's."""
    spec = importlib.machinery.PathFinder.find_spec(name, [str(folder)])
    if not (spec and spec.origin) and name not in sys.stdlib_module_names and name != "__main__":
        # A folder with no __init__.py counts only where no other package has its name.
        other = importlib.util.find_spec(name)
        spec = other if other and (other.origin or not spec) else spec
    if spec is None or (name in sys.stdlib_module_names and not spec.origin):
        return []
    return [Path(place) for place in spec.submodule_search_locations or filter(None, [spec.origin])]


def code_of(file: Path) -> Code:
    """Returns a file with all that it imports. A package that is not installed, or is editable, counts whole."""
    if not file.is_file():
        raise KilnError(f"{file} is missing. Correct the module's `class`.")
    found, libraries, seen = {}, {}, {file.stem}
    waiting = [(file.name, file)]
    while waiting:
        label, path = waiting.pop()
        source = code.read(path)
        found[label] = File(path, source.digest)
        for name in sorted({name.partition(".")[0] for name in source.imports} - seen):
            seen.add(name)
            for place in _places(name, file.parent):
                if is_installed(place):
                    libraries[name] = installed.version(name) or installed.version(*_distributions().get(name, ()))
                else:
                    files = place.rglob("*.py") if place.is_dir() else [place]
                    waiting += [(each.relative_to(place.parent).as_posix(), each) for each in files]
    return Code(found, libraries)
