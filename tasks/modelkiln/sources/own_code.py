"""Finds the code that a user's own module is made of, from its imports and from what its last trace read."""

import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln import installed
from modelkiln.errors import KilnError
from modelkiln.store import answers, code, digests
from modelkiln.store.keys import File

_distributions = functools.cache(importlib.metadata.packages_distributions)


class Code(NamedTuple):
    files: dict[str, File]
    libraries: dict[str, str]
    """Each installed package that the files import is listed with its version."""


def _package_paths(name: str, folder: Path) -> list[Path]:
    """Returns the file or the folders of a package that is not the standard library's."""
    spec = importlib.machinery.PathFinder.find_spec(name, [str(folder)])
    if not (spec and spec.origin) and name not in sys.stdlib_module_names and name != "__main__":
        # A folder with no __init__.py counts only where no other package has its name.
        other = importlib.util.find_spec(name)
        spec = other if other and (other.origin or not spec) else spec
    if spec is None or (name in sys.stdlib_module_names and not spec.origin):
        return []
    return [Path(root) for root in spec.submodule_search_locations or filter(None, [spec.origin])]


def _version(name: str) -> str | None:
    return installed.version(name) or installed.version(*_distributions().get(name, ()))


def _from_imports(roots: Mapping[str, Path], folder: Path, besides: Collection[str] = ()) -> Code:
    """Follows imports from these files. A package that is not installed, or is editable, counts whole."""
    found, libraries = {}, {}
    seen = {Path(label).stem for label in roots if "/" not in label}
    waiting = list(roots.items())
    while waiting:
        label, path = waiting.pop()
        if path.suffix != ".py":
            found[label] = File(path, digests.of_file(path))
            continue
        source = code.read(path)
        found[label] = File(path, source.digest)
        for name in sorted({name.partition(".")[0] for name in source.imports} - seen - set(besides)):
            seen.add(name)
            for root in _package_paths(name, folder):
                if installed.is_library(root) and (version := _version(name)):
                    libraries[name] = version
                else:
                    files = root.rglob("*.py") if root.is_dir() else [root]
                    waiting += [(file.relative_to(root.parent).as_posix(), file) for file in files]
    return Code(found, libraries)


def code_of(file: Path, besides: Collection[str] = ()) -> Code:
    """Returns a file with all that its `import` lines lead to, `besides` some packages."""
    if not file.is_file():
        raise KilnError(f"{file} is missing. Correct the file's name in the module's `class`.")
    return _from_imports({file.name: file}, file.parent, besides)


def reads_key(file: Path, class_name: str, arguments: Mapping[str, Any]) -> str:
    """Returns the key under which the user cache lists what the module has read besides its `code_of`."""
    return digests.of_json(["reads", str(file), class_name, arguments, os.environ.get("PYTHONPATH")])


def _from_folder(path: Path, folder: Path) -> str:
    """Returns a file's path from a folder, in the same form on every system. On another drive, it is absolute."""
    return Path(os.path.relpath(path, folder) if path.drive.lower() == folder.drive.lower() else path).as_posix()


def other_reads(file: Path, key: str) -> Code | None:
    """Returns the other files that the module has read, or None if the module has not been traced where it lies now."""
    if (names := answers.recall(key)) is None:
        return None
    paths = [path for name in names if (path := Path(name)).is_file()]
    found = _from_imports({f"./{_from_folder(path, file.parent)}": path for path in paths}, file.parent)
    return found._replace(files={label: read for label, read in found.files.items() if label.startswith("./")})
