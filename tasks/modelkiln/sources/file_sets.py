"""Finds the files that are read as one: the shards of a checkpoint, or a language model and its vision tower."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from modelkiln.errors import KilnError
from modelkiln.models.files import ARCHITECTURE, NAME_MARKS, Shapes
from modelkiln.models.networks.llama_cpp import WITH_A_TOWER
from modelkiln.sources import folder
from modelkiln.sources.locate import Locator
from modelkiln.sources.trees import Location
from modelkiln.weights.formats.index import header_of
from modelkiln.weights.formats.packed import weight_shapes

_TOWER = "mmproj"
_TOWER_TYPES = ("f32", "bf16", "f16")
_NOT_OF_THE_MODEL = re.compile(rf"\b({_TOWER}|model|ud|i1|[it]?q\d.*?(?={_TOWER}|$)|b?fp?(16|32)|\d{{5}} of \d{{5}})\b")


class FileSet(NamedTuple):
    """Holds files whose tensors make up one checkpoint. Messages name the first."""

    files: Sequence[Location]
    shapes: Shapes
    metadata: Mapping[str, str]
    label: str
    """This has the names that the file goes by, in lower case."""
    lack: str | None
    """This says how to add a file that the set could have, and does not."""

    def joined(self, other: "FileSet") -> "FileSet":
        metadata, shapes = {**other.metadata, **self.metadata}, {**other.shapes, **self.shapes}
        return self._replace(files=[*self.files, *other.files], shapes=shapes, metadata=metadata)


def _model_in(name: str) -> str:
    """Returns the part of a GGUF file's name that is the same for every quantization, and for the tower."""
    words = re.sub(r"[\W_]+", " ", name.lower().removesuffix(".gguf"))
    return _NOT_OF_THE_MODEL.sub("", words).replace(" ", "")


def _tower_among(names: Iterable[str], language_model: str) -> str | None:
    models = {name: _model_in(name) for name in names if name.lower().endswith(".gguf")}
    towers, own = [name for name in models if _TOWER in name.lower()], _model_in(language_model)
    named = [name for name in towers if models[name] == own]
    # In a repository of one model, the tower's name is only its type.
    if not named and {model for name, model in models.items() if name not in towers} == {own}:
        named = [name for name in towers if not models[name]]

    def rank(name: str) -> tuple[int, str]:
        words = re.findall(r"[a-z\d]+", name.lower())
        return next((at for at, kind in enumerate(_TOWER_TYPES) if kind in words), len(_TOWER_TYPES)), name

    return min(named, key=rank, default=None)


def _shards(file: Location) -> list[Location]:
    found = folder.SHARD.search(name := file.path.name)
    assert found
    names = [
        f"{name[: found.start()]}-{number:05}-of-{found[1]}.{name[found.end() :]}"
        for number in range(1, int(found[1]) + 1)
    ]
    present = set(file.parent.names())
    if absent := next((shard for shard in names if shard not in present), None):
        raise KilnError(f"{file} is one shard of a checkpoint, and {absent} is not beside it. Download that too.")
    return [file.parent / shard for shard in names] or [file]


def _alone(file: Location, locator: Locator) -> FileSet:
    header = header_of(locator.on_disk(file).path)
    names = [file.path.stem, *(header.metadata.get(key, "") for key in NAME_MARKS)]
    return FileSet([file], weight_shapes(header.tensors), header.metadata, " ".join(names).lower(), None)


def file_set(location: Location, locator: Locator) -> FileSet:
    """Opens a file, the only file of a folder, or a folder in which a model's authors have saved it as they name it."""
    file = location if location.is_file() else folder.first_file(location)
    is_usual = folder.has_usual_name(folder.SHARD.sub(".", file.path.name))
    authors = folder.authors_class(file.parent) if is_usual else None
    is_sharded = folder.SHARD.search(file.path.name) and (authors or file.path.suffix == ".gguf")
    first, *others = _shards(file) if is_sharded else [file]
    found = _alone(first, locator)
    for other in others:
        found = found.joined(_alone(other, locator))
    if authors:
        label = " ".join(file.path.absolute().parts[-3:-1]).lower()
        return found._replace(metadata={**found.metadata, ARCHITECTURE: authors}, label=label)
    if found.metadata.get(ARCHITECTURE) not in WITH_A_TOWER:
        return found
    if tower := _tower_among(file.parent.names(), file.path.name):
        return found.joined(_alone(file.parent / tower, locator))
    lack = f"llama.cpp keeps the vision tower in a second file. Put that beside it, as {file.path.stem}-{_TOWER}.gguf."
    return found._replace(lack=lack)
