"""One part of a pipeline, such as its UNet: a config, and files that hold its tensors."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from modelkiln.checkpoints.index import stored_tensors
from modelkiln.checkpoints.tensors import Stored
from modelkiln.checkpoints.trees import Place
from modelkiln.errors import KilnError
from modelkiln.models.declaration import Architecture, Config
from modelkiln.progress import Say
from modelkiln.store import memo


@functools.cache
def _renamer(architecture: Architecture) -> Callable[[str], str]:
    patterns = [(re.compile(pattern), replacement) for pattern, replacement in architecture.renames]
    return functools.cache(lambda name: functools.reduce(lambda name, rule: rule[0].sub(rule[1], name), patterns, name))


class Part:
    variant: str | None = None

    def __init__(self, place: Place, class_name: str | None, config: Config, files: Sequence[Path]) -> None:
        self.place, self.class_name, self.config, self.files = place, class_name, config, files
        self._known: dict[tuple[object, ...], dict[str, Stored]] = {}

    def is_awaited(self) -> bool:
        """Whether `fetch` must come before `tensors`."""
        return self.place.tree.awaits(self.files)

    def fetch(self, say: Say) -> None:
        if self.place.tree.awaits(self.files):
            self.place.tree.fetch(self.files, say)

    def tensors(self, architecture: Architecture) -> dict[str, Stored]:
        """As they are on disk at this moment, by the names that the module gives them."""
        state = (architecture, *(memo.stamp(file) if file.exists() else None for file in self.files))
        if state not in self._known:
            rename = _renamer(architecture)
            self._known[state] = {rename(name): tensor for name, tensor in self.read().items()}
        return self._known[state]

    def read(self) -> dict[str, Stored]:
        return stored_tensors(self.files[0])

    def for_the_library(self) -> dict[str, Any]:
        """How diffusers or transformers is to load the same weights."""
        return {"folder": str(self.place.path), "variant": self.variant, "is_pickle": self.files[0].suffix == ".bin"}


class ShardedPart(Part):
    def __init__(self, place: Place, class_name: str | None, config: Config, shard_of: dict[str, Path]) -> None:
        super().__init__(place, class_name, config, sorted(set(shard_of.values())))
        self._shard_of = shard_of

    def read(self) -> dict[str, Stored]:
        shards = {file: stored_tensors(file) for file in self.files}
        for name, file in self._shard_of.items():
            if name not in shards[file]:
                raise KilnError(f"{file} lacks {name}, which the shard index puts there. Download the shards again.")
        return {name: shards[file][name] for name, file in self._shard_of.items()}


class OwnPart(Part):
    """The state dict of a user's own module."""

    def for_the_library(self) -> dict[str, Any]:
        return {"tensors": self.read(), "converter": None, "config": self.config}
