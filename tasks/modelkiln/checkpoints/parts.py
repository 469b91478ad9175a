"""Describes one part of a pipeline: a config, and the files that hold its tensors."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.checkpoints.index import stored_tensors
from modelkiln.checkpoints.tensors import Stored, Summary, Tensor, Tensors, summarize
from modelkiln.checkpoints.trees import Location
from modelkiln.errors import KilnError
from modelkiln.models.spec import Architecture, Config
from modelkiln.store import code, digests, memo
from modelkiln.store.files import require_file

_CODE = ("checkpoints/parts.py", "checkpoints/tensors.py", "checkpoints/index.py")


class Selection(NamedTuple):
    """Picks some of a part's tensors. `key` identifies all that `apply` depends on."""

    key: object
    apply: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]


EVERY_TENSOR = Selection(None, lambda tensors: tensors)


class InFolder(NamedTuple):
    """Tells the library's `from_pretrained` where a part is."""

    folder: Path
    variant: str | None
    is_pickle: bool


class InFile(NamedTuple):
    """Gives a part's tensors as they are stored, with the library's converter for their names."""

    tensors: Mapping[str, Stored]
    convert: Callable[[dict[str, Any], Config], Any] | None
    config: Config


@functools.cache
def _renamer(renames: tuple[tuple[str, str], ...]) -> Callable[[str], str]:
    patterns = [(re.compile(pattern), replacement) for pattern, replacement in renames]
    return functools.cache(lambda name: functools.reduce(lambda name, rule: rule[0].sub(rule[1], name), patterns, name))


class Part:
    variant: str | None = None

    def __init__(self, location: Location, class_name: str | None, config: Config, files: Sequence[Path]) -> None:
        self.location, self.class_name, self.config, self.files = location, class_name, config, files
        self._known: dict[tuple[object, ...], Mapping[str, Tensor]] = {}

    def _named(self, architecture: Architecture) -> Mapping[str, Tensor]:
        state = (architecture.renames, *map(memo.stamp_if_present, self.files))
        if state not in self._known:
            rename = _renamer(architecture.renames)
            self._known[state] = {rename(name): tensor for name, tensor in self.read().items()}
        return self._known[state]

    def tensors(self, architecture: Architecture, selection: Selection = EVERY_TENSOR) -> Tensors:
        """Returns the tensors that are on disk at this moment, by the names that the module gives them."""
        self.location.tree.require(self.files, self.location)
        for file in self.files:
            require_file(file)

        def load() -> Mapping[str, Tensor]:
            return selection.apply(self._named(architecture))

        # A build with nothing to do needs only the summary, and would spend most of its time listing tensors.
        how = [code.digest(*_CODE), self.reading_key(), architecture.renames, selection.key]
        kind, (first, *others) = f"summary_{digests.of_json(how)}", self.files
        return Tensors(load, Summary(*memo.remembered(first, kind, lambda _: summarize(load()), others)))

    def reading_key(self) -> object:
        """Returns all that `read` depends on besides the content of the files."""
        return None

    def read(self) -> Mapping[str, Tensor]:
        return stored_tensors(self.files[0])

    def for_the_library(self) -> InFolder | InFile:
        """Says how diffusers or transformers is to load the same weights."""
        return InFolder(self.location.path, self.variant, self.files[0].suffix == ".bin")


class ShardedPart(Part):
    def __init__(self, location: Location, class_name: str | None, config: Config, shard_of: dict[str, Path]) -> None:
        super().__init__(location, class_name, config, sorted(set(shard_of.values())))
        self._shard_of = shard_of

    def reading_key(self) -> object:
        return {name: file.name for name, file in self._shard_of.items()}

    def read(self) -> Mapping[str, Tensor]:
        shards = {file: stored_tensors(file) for file in self.files}
        for name, file in self._shard_of.items():
            if name not in shards[file]:
                raise KilnError(f"{file} lacks {name}, which the shard index puts there. Download the shards again.")
        return {name: shards[file][name] for name, file in self._shard_of.items()}


class OwnPart(Part):
    """Holds the state dict of a user's own module."""

    def for_the_library(self) -> InFile:
        return InFile(stored_tensors(self.files[0]), None, self.config)
