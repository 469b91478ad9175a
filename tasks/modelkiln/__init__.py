"""Builds diffusion inference engines as make builds programs."""

import importlib
from typing import TYPE_CHECKING, Any

from modelkiln.errors import KilnError, PromptTooLong

if TYPE_CHECKING:
    from modelkiln.api import build, load, pipeline, verify
    from modelkiln.cli.tasks import doit_config, outputs, tasks
    from modelkiln.runtime.engine import Engine

__all__ = [
    "Engine",
    "KilnError",
    "PromptTooLong",
    "build",
    "doit_config",
    "load",
    "outputs",
    "pipeline",
    "tasks",
    "verify",
]

_MODULES = {"build": "api", "load": "api", "pipeline": "api", "verify": "api", "Engine": "runtime.engine"}
_MODULES |= dict.fromkeys(("doit_config", "outputs", "tasks"), "cli.tasks")


def __getattr__(name: str) -> Any:
    # On first use, so that each process imports only the side that it needs.
    if name not in _MODULES:
        raise AttributeError(f"module 'modelkiln' has no attribute {name!r}")
    return getattr(importlib.import_module(f"modelkiln.{_MODULES[name]}"), name)
