"""One part of a pipeline, such as its UNet: a config, and files that hold its tensors."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.checkpoints.index import stored_tensors
from modelkiln.checkpoints.tensors import Stored
from modelkiln.checkpoints.trees import Place
from modelkiln.errors import KilnError
from modelkiln.models.declaration import Architecture, Config
from modelkiln.store import memo


@functools.cache
def _module_name(architecture: Architecture, name: str) -> str:
    for pattern, replacement in architecture.renames:
        name = re.sub(pattern, replacement, name)
    return name


@dataclass(frozen=True)
class Part:
    place: Place
    class_name: str | None
    config: Config
    files: Sequence[Path]
    shard_of: dict[str, Path] | None = None
    """Where a shard index says each tensor is."""
    _known: dict[tuple[object, ...], dict[str, Stored]] = field(default_factory=dict)

    def is_awaited(self) -> bool:
        return self.place.tree.awaits(self.files)

    def tensors(self, architecture: Architecture) -> dict[str, Stored]:
        """As they are on disk at this moment, by the names that the module gives them."""
        state = (architecture, *(memo.stamp(file) if file.exists() else None for file in self.files))
        if state not in self._known:
            self._known[state] = {_module_name(architecture, n): tensor for n, tensor in self._read().items()}
        return self._known[state]

    def _read(self) -> dict[str, Stored]:
        shards = {file: stored_tensors(file) for file in self.files}
        if self.shard_of is None:
            return shards[self.files[0]]
        for name, file in self.shard_of.items():
            if name not in shards[file]:
                raise KilnError(f"{file} lacks {name}, which the shard index puts there. Download the shards again.")
        return {name: shards[file][name] for name, file in self.shard_of.items()}
