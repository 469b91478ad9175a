"""Reads textual inversion files, and adds their vectors to a table of tokens."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from modelkiln.checkpoints import folder, operations
from modelkiln.checkpoints.index import header_of, stored_tensors
from modelkiln.checkpoints.locate import Locator
from modelkiln.checkpoints.tensors import Reshaped, Rows, Tensor
from modelkiln.checkpoints.trees import Location
from modelkiln.config.settings import EmbeddingSettings
from modelkiln.dtypes import FLOATS
from modelkiln.errors import KilnError
from modelkiln.units import count
from modelkiln.wording import quoted

_SAVED_AS = ("learned_embeds.safetensors", "learned_embeds.bin")
_SAVED_BESIDE = ("learned_embeds_2.safetensors", "learned_embeds_2.bin")
_UNNAMED = ("emb_params", "string_to_param.*")
_OF_THE_FAMILY = "Use an embedding that was trained for this model's family."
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
    saved = [next((name for name in each if name in names), None) for each in (_SAVED_AS, _SAVED_BESIDE)]
    return [location / name for name in saved if name] or [folder.sole_file(location)]


def _by_part(location: Location, token: str | None, readers: Mapping[str, Reader]) -> dict[str, Embedding]:
    """Returns what a file holds for each part. Every tensor of it must be for one."""
    (tensors, metadata), keyed = header_of(location.path), {each.key: part for part, each in readers.items()}
    if not 0 < len(tensors) <= 3 or any(len(each.shape) not in (1, 2) for each in tensors.values()):
        raise KilnError(
            f"{location} is no textual inversion embedding: it has {count(len(tensors), 'tensor')}, and an embedding "
            "has 1 to 3, each a few vectors. Take it out of `embeddings`; a LoRA goes in `loras`."
        )
    found = {}
    for key, entry in tensors.items():
        width, vectors = entry.shape[-1], math.prod(entry.shape[:-1])
        if key not in keyed and len(tensors) > 1:
            raise KilnError(
                f"{location} has {quoted(key)} among its {len(tensors)} tensors, and this model's encoders take only "
                f"{' and '.join(map(repr, keyed))}. {_OF_THE_FAMILY}"
            )
        candidates = [keyed[key]] if key in keyed else list(readers)
        candidates = candidates[::-1] if location.path.name in _SAVED_BESIDE else candidates
        if not (part := next((each for each in candidates if readers[each].width == width), None)):
            widths = " or ".join(str(readers[each].width) for each in candidates)
            raise KilnError(
                f"{location} has {quoted(key)}, whose vectors are {width} wide, and this model takes vectors that are "
                f"{widths} wide. {_OF_THE_FAMILY}"
            )
        if entry.dtype not in FLOATS or not 0 < vectors <= _MOST_VECTORS:
            raise KilnError(
                f"{location} has {count(vectors, 'vector')} of {entry.dtype}, and an embedding must have 1 to "
                f"{_MOST_VECTORS} vectors of floats. Take it out of `embeddings`."
            )
        stated = metadata.get("name") or location.path.stem if key in (*keyed, *_UNNAMED) else key
        found[part] = Embedding(location.path, key, token or stated, vectors)
    return found


def read_all(
    listed: Sequence[EmbeddingSettings], locator: Locator, readers: Mapping[str, Reader]
) -> dict[str, list[Embedding]]:
    """Returns each part's embeddings, in the order of their tokens."""
    found: dict[str, list[Embedding]] = {part: [] for part in readers}
    for source, token in listed:
        for file in _files_in(locator.locate(source)):
            for part, embedding in _by_part(locator.on_disk(file), token, readers).items():
                # The tokenizer reads a prompt in lower case.
                taken = {name.lower() for each in found[part] for name in each.tokens}
                if not taken.isdisjoint(map(str.lower, embedding.tokens)):
                    raise KilnError(
                        f"{file} is called {quoted(embedding.token)}, as another embedding is. Give it a name of "
                        'its own: { source = "…", token = "<name>" }.'
                    )
                found[part].append(embedding)
    return found


def added_rows(embeddings: Sequence[Embedding]) -> int:
    return -(-sum(each.vectors for each in embeddings) // _BLOCK) * _BLOCK


def extended(table: Tensor, embeddings: Sequence[Embedding]) -> Tensor:
    """Returns a table with the vectors after its own rows. Copies of its first row fill the last block."""
    vectors = [Reshaped(stored_tensors(each.file)[each.key], [each.vectors, table.shape[1]]) for each in embeddings]
    spare = added_rows(embeddings) - sum(each.vectors for each in embeddings)
    return operations.joined([table, *vectors, *[Rows(table, [(0, 1)] * spare)] * bool(spare)])
