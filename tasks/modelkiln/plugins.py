"""Imports the modules that MODELKILN_PLUGINS names. Workers inherit the variable, and so find the same ones."""

import importlib
import os
from types import ModuleType
from typing import Any

from modelkiln.errors import KilnError

_VARIABLE = "MODELKILN_PLUGINS"
_KINDS = ("FAMILY", "BACKEND", "STAGE", "SCHEME")


def modules() -> list[ModuleType]:
    found = []
    for name in os.environ.get(_VARIABLE, "").replace(",", " ").split():
        try:
            module = importlib.import_module(name)
        except Exception as error:
            raise KilnError(
                f"{_VARIABLE} names {name}, which fails to import: {error}. Install that module "
                f"or put its folder in PYTHONPATH, or else take its name out of {_VARIABLE}."
            ) from None
        if not any(hasattr(module, known) for known in _KINDS):
            raise KilnError(
                f"{_VARIABLE} names {name}, which has no {' and no '.join(_KINDS)}. Define one of those in that "
                f"module, or take its name out of {_VARIABLE}."
            )
        found.append(module)
    return found


def declared(kind: str) -> list[Any]:
    """Returns what each plugin defines under one of the names in `_KINDS`."""
    return [getattr(module, kind) for module in modules() if hasattr(module, kind)]
