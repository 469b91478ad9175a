"""Versions of what is installed, found without importing it."""

import functools
import importlib.metadata
from pathlib import Path

from modelkiln.store import digests

_PACKAGE = Path(__file__).parent


@functools.cache
def version(*distributions: str) -> str | None:
    """Of the first of these that is installed."""
    for name in distributions:
        for found in importlib.metadata.distributions(name=name):
            # `found.version` would parse the package's whole README.
            for line in (found.read_text("METADATA") or found.read_text("PKG-INFO") or "").split("\n", 20):
                if line.startswith("Version:"):
                    return line.removeprefix("Version:").strip()
    return None


def versions(*libraries: str) -> dict[str, str | None]:
    return {library: version(library) for library in libraries}


@functools.cache
def recipe(*patterns: str) -> str:
    """A digest of our own source files, so that a changed recipe needs nobody to remember a number."""
    files = sorted({file for pattern in patterns for file in _PACKAGE.glob(pattern)})
    return digests.of_json([file.read_text(encoding="utf-8") for file in files])


def source_file(module: str) -> str:
    """The pattern for one of our modules."""
    return module.removeprefix("modelkiln.").replace(".", "/") + ".py"
