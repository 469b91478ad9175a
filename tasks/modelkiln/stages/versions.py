"""Gives the versions of the stages that are cheap to run again: digests of the code that they run."""

import functools
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelkiln.models import find_network
from modelkiln.models.spec import NetworkName
from modelkiln.store import code, digests

_NOT_PLUGINS = {"modelkiln", *sys.stdlib_module_names}


def _with_imports(name: str, found: dict[str, Path]) -> dict[str, Path]:
    if name not in found and (file := getattr(sys.modules.get(name), "__file__", None)):
        found[name] = Path(file)
        for imported in code.read(found[name]).imports:
            if imported.startswith("modelkiln.models."):
                _with_imports(imported, found)
    return found


@functools.cache
def _declared_in(module: str) -> list[Path]:
    files = _with_imports(module, {})
    if not module.startswith("modelkiln."):
        from modelkiln.sources.own_code import code_of

        files |= {name: file.path for name, file in code_of(files[module]).files.items()}
    return [files[name] for name in sorted(files)]


def _as_data(value: Any, modules: set[str]) -> Any:
    """Returns a declaration as JSON that names its functions and classes, whose modules it adds to `modules`."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, functools.partial):
        return _as_data((value.func, value.args, value.keywords), modules)
    definition = value if hasattr(value, "__qualname__") else type(value)
    modules.add(definition.__module__)
    if isinstance(value, Mapping | tuple | list):
        return [_as_data(item, modules) for item in (value.items() if isinstance(value, Mapping) else value)]
    return f"{definition.__module__}.{definition.__qualname__}"


@functools.cache
def _declaration(network: str | None) -> str:
    """Digests a network's data, and the code of every function that it holds. None stands for one of no family."""
    if network is None:
        from modelkiln.models import custom, observed

        return code.digest(*_declared_in(custom.__name__), *_declared_in(observed.__name__))
    modules: set[str] = set()
    data = _as_data(find_network(network), modules)
    # The rest of this package is in a version only where its stage names it.
    plugins = {name for name in modules if name.partition(".")[0] not in _NOT_PLUGINS}
    declaring = plugins | {name for name in modules if name.startswith("modelkiln.models.")}
    files = {file for module in declaring for file in _declared_in(module)}
    return digests.of_json([data, sorted(code.digest(file) for file in files)])


def of(patterns: tuple[str, ...], *networks: NetworkName) -> str:
    """Digests some files of this package, with the declarations of these networks and all that they import."""
    declarations = {_declaration(network if isinstance(network, str) else None) for network in networks}
    return digests.of_json([code.digest(*patterns), *sorted(declarations)])
