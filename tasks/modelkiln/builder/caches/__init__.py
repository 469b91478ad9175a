"""Defines what the executor asks of a cache of steps' outputs."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

from modelkiln.builder.step import Step
from modelkiln.store.manifest import Manifest


class Hit(NamedTuple):
    """Stands for outputs that a cache may have."""

    fetch: Callable[[Path], Manifest | None]
    """This function writes them into an empty folder, and returns their manifest. None means absent or damaged."""
    origin: str = "the cache"


class Cache(Protocol):
    def serves(self, step: Step) -> bool:
        """Says whether the cache is for steps of this kind. It is asked nothing else about the others."""

    def find(self, step: Step, key: str) -> Iterable[Hit]: ...

    def reserved(self, step: Step, key: str) -> contextlib.AbstractContextManager[None]:
        """Keeps other builds from making the same outputs in the block. They wait, and then find them."""
        return contextlib.nullcontext()

    def store(self, step: Step, replace: bool) -> None:
        """Keeps the outputs of a step that is up to date. A sound entry that is there stays, unless `replace`."""
        return
