"""Finds the versions of installed libraries without importing them."""

import functools
import importlib.metadata


@functools.cache
def version(*distributions: str) -> str | None:
    """Returns the version of the first of these that is installed."""
    for name in distributions:
        for found in importlib.metadata.distributions(name=name):
            # `found.version` would parse the package's whole README.
            for line in (found.read_text("METADATA") or found.read_text("PKG-INFO") or "").split("\n", 20):
                if line.startswith("Version:"):
                    return line.removeprefix("Version:").strip()
    return None


def versions(*libraries: str) -> dict[str, str | None]:
    return {library: version(library) for library in libraries}
