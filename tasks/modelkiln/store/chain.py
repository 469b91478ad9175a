"""Defines chain.json, which says how the pieces of a split engine are run one after another."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from modelkiln.util.values import Shapes

FORMAT = 1
CHAIN = "chain.json"
SUFFIX = ".zip"
"""A split engine is an archive of chain.json and its pieces, whose name has this after the backend's suffix."""


class Piece(NamedTuple):
    """Describes one engine in the archive, by the names of its own tensors."""

    file: str
    inputs: Sequence[str]
    weights: Sequence[str]
    """These are inputs of the engine too."""
    outputs: Sequence[str]
    shapes: Shapes
    """This is empty if the engine takes any."""
    figures: Mapping[str, Any] = {}
    """These are what its compiler has reported."""


class Link(NamedTuple):
    """Says what a piece is run on, in the order of that piece's own tensors."""

    piece: int
    inputs: Sequence[str]
    weights: Sequence[str]
    outputs: Sequence[str]
    kept_for: Mapping[str, Sequence[str]] | None = None
    """A link that reads no latents gives the same results for the same `values` and `shapes` of these inputs."""


class Chain(NamedTuple):
    inputs: Sequence[str]
    outputs: Sequence[str]
    pieces: Sequence[Piece]
    links: Sequence[Link]
    """Those whose results are kept come first."""

    def document(self) -> dict[str, Any]:
        lists = {"pieces": [piece._asdict() for piece in self.pieces], "links": [link._asdict() for link in self.links]}
        return {"format": FORMAT, **self._asdict(), **lists}

    def kept_weights(self) -> set[str]:
        """Returns the weights that a call does not read once its results are kept."""
        read = {name for link in self.links if not link.kept_for for name in link.weights}
        return {name for link in self.links for name in link.weights} - read

    def spent(self) -> list[list[str]]:
        """Returns for each link the tensors that nothing reads after it."""
        last_reader = {name: index for index, link in enumerate(self.links) for name in link.inputs}
        found: list[list[str]] = [[] for _ in self.links]
        for name, index in last_reader.items():
            if name not in self.outputs and name not in self.inputs:
                found[index].append(name)
        return found


def parse(document: Mapping[str, Any]) -> Chain:
    pieces, links = [Piece(**piece) for piece in document["pieces"]], [Link(**link) for link in document["links"]]
    return Chain(document["inputs"], document["outputs"], pieces, links)
