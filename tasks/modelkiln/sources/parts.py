"""Describes one part of a pipeline: a config, and the files that hold its tensors."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from modelkiln.errors import KilnError
from modelkiln.models.files import Metadata
from modelkiln.models.spec import Architecture, Config
from modelkiln.sources.trees import Location
from modelkiln.store import memo
from modelkiln.store.files import require_file
from modelkiln.util.wording import shortened
from modelkiln.weights.expression import Computed, Tensor
from modelkiln.weights.formats.index import stored_tensors
from modelkiln.weights.formats.packed import dequantized

ConfigOrigin = Literal["own", "base", "shapes", "arguments"]
_CURES: dict[ConfigOrigin, str] = {
    "own": "Its config.json and its weights must come from one checkpoint.",
    "base": "Its config is that of `base`: name a base of the same architecture.",
    "shapes": "It has no config, and is not laid out as any known model: set `base` to a folder that has its config.",
    "arguments": "The module's `class` and `arguments` must be those that the weights were saved from.",
}


class Contents(NamedTuple):
    """Holds every tensor of a part."""

    named: Mapping[str, Tensor]
    """These are under the names that the module would give them."""
    unnamed: Mapping[str, Tensor] = {}
    """These have no name there: a converter or the shard index leaves them out, or another has taken their name."""
    safe_to_ignore: Sequence[str] = ()

    def updated(self, tensors: Mapping[str, Tensor]) -> "Contents":
        return self._replace(named={**self.named, **tensors})


class InFolder(NamedTuple):
    """Tells the library's `from_pretrained` where a part is."""

    folder: Path
    variant: str | None
    is_pickle: bool
    overrides: Config
    """These keys override its config's."""


class InFile(NamedTuple):
    """Tells where a part is within a file, and gives the library's converter for its names."""

    files: Sequence[Path]
    names: Mapping[str, str] | None
    """This gives each tensor's name in the file. With None, the part is all that the files hold."""
    convert: Callable[[dict[str, Any], Config], Any] | None
    config: Config
    restored: Mapping[str, Tensor] = {}
    """These further tensors are made of stored ones, in a way for which no library has a converter."""


@functools.cache
def renamer(renames: tuple[tuple[str, str], ...]) -> Callable[[str], str]:
    patterns = [(re.compile(pattern), replacement) for pattern, replacement in renames]
    return functools.cache(lambda name: functools.reduce(lambda name, rule: rule[0].sub(rule[1], name), patterns, name))


def is_copy(tensor: Tensor, other: Tensor | None) -> bool:
    return other is not None and tensor.digest == other.digest


def _renamed(contents: Contents, architecture: Architecture) -> Contents:
    rename = renamer(architecture.renames)
    # Where a tensor is stored under both names, the libraries take the one that they have to rename.
    named = {rename(name): contents.named[name] for name in sorted(contents.named, key=lambda n: rename(n) != n)}
    shadowed = {name: tensor for name, tensor in contents.named.items() if not is_copy(tensor, named[rename(name)])}
    return Contents(named, {**contents.unnamed, **shadowed}, [*contents.safe_to_ignore, *architecture.safe_to_ignore])


class Part:
    variant: str | None = None
    is_ema = False
    config_origin: ConfigOrigin = "own"
    metadata = Metadata()
    is_single_file = False
    label = ""
    """A single file goes by these names."""

    def __init__(self, location: Location, class_name: str | None, config: Config, files: Sequence[Path]) -> None:
        self.location, self.class_name, self.config, self.files = location, class_name, config, files
        self._known: dict[tuple[object, ...], Contents] = {}

    @property
    def cure(self) -> str:
        """Returns what to do when the tensors do not fit the config."""
        return _CURES[self.config_origin]

    @property
    def needs_converter(self) -> bool:
        """Says whether its tensors have no names until a converter has run."""
        return self.location.is_file()

    def require_files(self) -> None:
        self.location.tree.require(self.files, self.location)
        for file in self.files:
            require_file(file)

    def contents(self, architecture: Architecture) -> Contents:
        self.require_files()
        if (state := (architecture, *map(memo.stamp_if_present, self.files))) not in self._known:
            found = _renamed(self.read(), architecture)
            for name, what in architecture.unsupported:
                if name in found.named or name in found.unnamed:
                    raise KilnError(f"{self.location} is {what}")
            self._known[state] = found
        return self._known[state]

    def key(self) -> object:
        """Stands for the part in a recipe's key, once its files are on the disk."""
        self.require_files()
        return self.reading_key()

    def reading_key(self) -> object:
        """Returns all that `read` depends on besides the content of the files."""
        return None

    def read(self) -> Contents:
        return Contents(dequantized(stored_tensors(self.files[0])))

    def for_the_library(self) -> InFolder | InFile:
        """Says how diffusers or transformers is to load the same weights."""
        self.require_files()
        if any(isinstance(tensor, Computed) for tensor in self.read().named.values()):
            # Their loaders would leave the scales out.
            return InFile(self.files, None, None, self.config)
        return InFolder(self.location.path, self.variant, self.files[0].suffix == ".bin", {})


class ShardedPart(Part):
    def __init__(self, location: Location, class_name: str | None, config: Config, shard_of: dict[str, Path]) -> None:
        super().__init__(location, class_name, config, sorted(set(shard_of.values())))
        self._shard_of = shard_of

    def reading_key(self) -> object:
        return {name: file.name for name, file in self._shard_of.items()}

    def read(self) -> Contents:
        shards = {file: stored_tensors(file) for file in self.files}
        for name, file in self._shard_of.items():
            if name not in shards[file]:
                raise KilnError(
                    f"{file} lacks {shortened(name)}, which the shard index puts there. Download the shards again."
                )
        named = {name: shards[file][name] for name, file in self._shard_of.items()}
        everything = (tensor for shard in shards.values() for tensor in shard.values())
        left_out = {tensor.name: tensor for tensor in everything if not is_copy(tensor, named.get(tensor.name))}
        return Contents(dequantized(named), left_out)


class OwnPart(Part):
    """Holds the state dict of a user's own module."""

    config_origin = "arguments"

    def for_the_library(self) -> InFile:
        return InFile(self.files, None, None, self.config)
