"""Reads textual inversion files, and adds their vectors to a table of tokens."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from modelkiln.config.settings import EmbeddingSettings
from modelkiln.errors import KilnError
from modelkiln.sources import folder
from modelkiln.sources.locate import Locator
from modelkiln.sources.parts import Contents
from modelkiln.sources.trees import Location
from modelkiln.store import memo
from modelkiln.store.files import require_file
from modelkiln.util.dtypes import FLOATS
from modelkiln.util.wording import count, quoted, shortened
from modelkiln.weights import operations
from modelkiln.weights.expression import Reshaped, Rows, Tensor
from modelkiln.weights.formats.index import header_of, readers_version, stored_tensors
from modelkiln.weights.loras import Lora
from modelkiln.weights.loras.keys import EMBEDDINGS, WITHOUT_EMBEDDINGS

_SAVED_AS = ("learned_embeds.safetensors", "learned_embeds.bin")
_SAVED_BESIDE = ("learned_embeds_2.safetensors", "learned_embeds_2.bin")
_UNNAMED = ("emb_params", "string_to_param.*")
_TRAINERS_IDS = "string_to_token."
_BUNDLED = re.compile(r"(?P<name>.+?)\.(?P<key>string_to_(param|token)\..+|[^.]+)")
_OF_THE_FAMILY = "Use an embedding that was trained for this model's family."
_UNLISTED = "Take it out of `embeddings`; a LoRA goes in `loras`."
_MOST_VECTORS = 75
_BLOCK = 256
"""A table grows by whole blocks, so that other embeddings seldom need another graph."""


class Reader(NamedTuple):
    """Describes a part that takes embeddings."""

    key: str
    """A file that has vectors for several parts gives this one's under this key."""
    width: int


class Embedding(NamedTuple):
    file: Path
    key: str
    token: str
    vectors: int

    @property
    def tokens(self) -> list[str]:
        """Returns a token for each vector, named as diffusers names them."""
        return [self.token, *(f"{self.token}_{index}" for index in range(1, self.vectors))]


def _files_in(location: Location) -> list[Location]:
    """Returns an embedding's file, or those that one of diffusers' training scripts has saved in a folder."""
    names = location.names()
    saved = [next((name for name in usual if name in names), None) for usual in (_SAVED_AS, _SAVED_BESIDE)]
    return [location / name for name in saved if name] or [folder.sole_file(location)]


def _bundled_keys(file: Path) -> dict[str, dict[str, str]]:
    """Returns each embedding that is bundled in a LoRA, with the keys that it would have in a file of its own."""
    found: dict[str, dict[str, str]] = {}
    for key in sorted(key for key in header_of(file).tensors if key.startswith(EMBEDDINGS)):
        if not (match := _BUNDLED.fullmatch(key.removeprefix(EMBEDDINGS))):
            raise KilnError(f"{shortened(key)} in {file} is not a key of an embedding. {WITHOUT_EMBEDDINGS}")
        found.setdefault(match["name"], {})[match["key"]] = key
    return found


def bundled_in(file: Path) -> dict[str, dict[str, str]]:
    """Returns a LoRA's embeddings from memory, which spares a build with nothing to do the LoRA's whole header."""
    require_file(file)
    version = readers_version("weights/embeddings.py", "weights/loras/keys.py")
    return memo.remembered(file, "embeddings", _bundled_keys, version=version)


def _by_part(
    location: Location, stored_as: Mapping[str, str], token: str | None, readers: Mapping[str, Reader]
) -> dict[str, Embedding]:
    """Returns what one embedding holds for each part. `stored_as` gives each of its tensors' names in the file."""
    stored, metadata = header_of(location.path)
    keyed = {reader.key: part for part, reader in readers.items()}
    tensors = {key: stored[name] for key, name in stored_as.items() if not key.startswith(_TRAINERS_IDS)}
    what = str(location)
    remove_it, replace_it = _UNLISTED, _OF_THE_FAMILY
    if any(name.startswith(EMBEDDINGS) for name in stored_as.values()):
        what = f"The embedding {quoted(token)} in {location}"
        remove_it = replace_it = WITHOUT_EMBEDDINGS
    if not 0 < len(tensors) <= 3 or any(len(entry.shape) not in (1, 2) for entry in tensors.values()):
        raise KilnError(
            f"{what} is no textual inversion embedding: it has {count(len(tensors), 'tensor')}, and an embedding "
            f"has 1 to 3, each a few vectors. {remove_it}"
        )
    found = {}
    for key, entry in tensors.items():
        width, vectors = entry.shape[-1], math.prod(entry.shape[:-1])
        if key not in keyed and len(tensors) > 1:
            raise KilnError(
                f"{what} has {quoted(key)} among its {len(tensors)} tensors, and this model's encoders take only "
                f"{' and '.join(map(repr, keyed))}. {replace_it}"
            )
        candidates = [keyed[key]] if key in keyed else list(readers)
        candidates = candidates[::-1] if location.path.name in _SAVED_BESIDE else candidates
        if not (part := next((name for name in candidates if readers[name].width == width), None)):
            widths = " or ".join(str(readers[name].width) for name in candidates)
            raise KilnError(
                f"{what} has {quoted(key)}, whose vectors are {width} wide, and this model takes vectors that are "
                f"{widths} wide. {replace_it}"
            )
        if entry.dtype not in FLOATS or not 0 < vectors <= _MOST_VECTORS:
            raise KilnError(
                f"{what} has {count(vectors, 'vector')} of {entry.dtype}, and an embedding must have 1 to "
                f"{_MOST_VECTORS} vectors of floats. {remove_it}"
            )
        stated = (metadata.get("name") or location.path.stem) if key in (*keyed, *_UNNAMED) else key
        found[part] = Embedding(location.path, stored_as[key], token or stated, vectors)
    return found


def _in_file(file: Location, token: str | None, readers: Mapping[str, Reader]) -> list[dict[str, Embedding]]:
    """Returns the embedding that a file is, or those that are bundled in it."""
    if not (bundled := bundled_in(file.path)):
        return [_by_part(file, {key: key for key in header_of(file.path).tensors}, token, readers)]
    if token and len(bundled) > 1:
        raise KilnError(f"{file} has {len(bundled)} embeddings, which one token cannot name. Remove its `token`.")
    return [_by_part(file, stored_as, token or name, readers) for name, stored_as in bundled.items()]


def _is_repeated(embedding: Embedding, other: Embedding) -> bool:
    first, second = stored_tensors(embedding.file)[embedding.key], stored_tensors(other.file)[other.key]
    return embedding.tokens == other.tokens and first.digest == second.digest


def read_all(
    listed: Sequence[EmbeddingSettings], locator: Locator, readers: Mapping[str, Reader], loras: Sequence[Lora]
) -> dict[str, list[Embedding]]:
    """Returns each part's embeddings, in the order of their tokens: those listed, and then those in the LoRAs."""
    files = [(file, token) for source, token in listed for file in _files_in(locator.locate(source))]
    # A command that builds nothing goes on without a LoRA that is still on the hub. The steps that need it wait for it.
    active = [lora.location for lora in loras if lora.has_effect and locator.can_read(lora.location)]
    files += [(file, None) for file in active if bundled_in(locator.on_disk(file).path)]
    found: dict[str, list[Embedding]] = {part: [] for part in readers}
    # The tokenizer reads a prompt in lower case.
    taken: dict[tuple[str, str], Embedding] = {}
    for file, token in files:
        for by_part in _in_file(locator.on_disk(file), token, readers):
            for part, embedding in by_part.items():
                names = [(part, name.lower()) for name in embedding.tokens]
                if (other := next((taken[name] for name in names if name in taken), None)) is None:
                    found[part].append(embedding)
                    taken |= dict.fromkeys(names, embedding)
                elif not _is_repeated(embedding, other):
                    raise KilnError(
                        f"{file} has an embedding called {quoted(embedding.token)}, as another embedding is, in "
                        f"{other.file}. Leave one out, or in `embeddings` give one a name of its own: "
                        '{ source = "…", token = "<name>" }.'
                    )
    return found


def added_rows(embeddings: Sequence[Embedding]) -> int:
    return -(-sum(embedding.vectors for embedding in embeddings) // _BLOCK) * _BLOCK


class AddEmbeddings(NamedTuple):
    """Puts the vectors after the rows of a recipe's table of tokens. Copies of its first row fill the last block."""

    table: str
    width: int
    embeddings: Sequence[Embedding]

    def apply(self, contents: Contents) -> Contents:
        table = contents.named.get(self.table)
        if table is None or list(table.shape[1:]) != [self.width]:
            return contents  # That is reported with the other misfits.
        rows: list[Tensor] = [table]
        for embedding in self.embeddings:
            rows.append(Reshaped(stored_tensors(embedding.file)[embedding.key], [embedding.vectors, self.width]))
        if spare := added_rows(self.embeddings) - sum(embedding.vectors for embedding in self.embeddings):
            rows.append(Rows(table, [(0, 1)] * spare))
        return contents.updated({self.table: operations.joined(rows)})
