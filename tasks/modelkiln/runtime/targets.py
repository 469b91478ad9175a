"""Says which engines can run on this machine, from what they were built with. Planning uses it too."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from modelkiln.backends import all_backends

T = TypeVar("T")


def why_not_runnable(built: Mapping[str, Any]) -> str | None:
    """Says why an engine cannot run here. `built` is what its manifest gives as its inputs."""
    if backend := all_backends().get(built["backend"]):
        return backend.why_not_runnable(built)
    return f"it was built with the backend {built['backend']}, whose plugin is not installed"


def first_runnable(engines: Sequence[T], built: Callable[[T], Mapping[str, Any]]) -> tuple[list[T], str | None]:
    """Returns the engines of the first target that can run here, or else the first target's and why they cannot."""
    keys = list(map(built, engines))
    chosen = next((key for key in keys if not why_not_runnable(key)), keys[0])
    alike = [(key["backend"], key["target"]) == (chosen["backend"], chosen["target"]) for key in keys]
    return list(itertools.compress(engines, alike)), why_not_runnable(chosen)
