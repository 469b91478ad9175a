"""Gives the versions of the stages that are cheap to run again: digests of the code that they run."""

import functools
import sys
from pathlib import Path

from modelkiln.models import find_network
from modelkiln.models.spec import OwnModule
from modelkiln.store import code


def _with_imports(name: str, found: dict[str, Path]) -> dict[str, Path]:
    if name not in found and (file := getattr(sys.modules.get(name), "__file__", None)):
        found[name] = Path(file)
        for imported in code.read(found[name]).imports:
            if imported.startswith("modelkiln.models."):
                _with_imports(imported, found)
    return found


def is_built_in(network: str | OwnModule) -> bool:
    return isinstance(network, str) and find_network(network).forward.__module__.startswith("modelkiln.")


@functools.cache
def _declared_in(module: str) -> list[Path]:
    files = _with_imports(module, {})
    if not module.startswith("modelkiln."):
        from modelkiln.sources.own_code import code_of

        files |= {name: file.path for name, file in code_of(files[module]).files.items()}
    return [files[name] for name in sorted(files)]


def of(patterns: tuple[str, ...], *networks: str | OwnModule) -> str:
    """Digests some files of this package, with the declarations of these networks and all that they import."""
    modules = sorted({find_network(network).forward.__module__ for network in networks})
    return code.digest(*patterns, *(file for module in modules for file in _declared_in(module)))
