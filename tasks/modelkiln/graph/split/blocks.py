"""Finds a graph's repeated blocks by their weights, and says which nodes lie in each."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

_NUMBER = re.compile(r"\.\d+(?=\.|$)")
_MERGED = re.compile(r"\+\d+$")
"""This ends the name of a slot that joins several layers."""


def _numbered(path: str) -> Iterator[str]:
    """Yields the members of lists that a module or a weight lies in, the outermost first."""
    return (path[: match.end()] for match in _NUMBER.finditer(path))


def _list_of(member: str) -> str:
    return member.rpartition(".")[0]


def find_blocks(weights: Sequence[Any]) -> set[str]:
    """Returns the members of the lists in which a module of several layers occurs again with the same shapes.

    Where one such list lies inside another, the longer one is taken.
    """
    contents: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for weight in weights:
        # A merged slot is named after its first layer, and may have the layers of other blocks too.
        for member in () if _MERGED.search(weight.name) else _numbered(weight.name):
            contents[member].add((weight.name.removeprefix(member), str(weight.shape)))
    lengths = Counter(map(_list_of, contents))
    kinds = Counter((_list_of(member), frozenset(own)) for member, own in contents.items())
    repeating = {
        name for (name, own), times in kinds.items() if times > 1 and len({_list_of(path) for path, _ in own}) > 1
    }
    chosen: list[str] = []
    for name in sorted(repeating, key=lambda name: (-lengths[name], len(name), name)):
        if not any(name.startswith(f"{other}.") or other.startswith(f"{name}.") for other in chosen):
            chosen.append(name)
    return {member for member in contents if _list_of(member) in chosen}


def block_of(path: str, blocks: Collection[str]) -> str | None:
    return next((member for member in _numbered(path) if member in blocks), None)


def role_of(weight: str, blocks: Collection[str]) -> str:
    """Returns a name that a weight shares with its counterparts in the other blocks of its list."""
    block = block_of(weight, blocks)
    return _MERGED.sub("", _list_of(block) + weight.removeprefix(block)) if block else weight


def scope_of(node: Any) -> str:
    """Returns the module that a tracer made a node in."""
    return str(node.name).partition("/")[0]


def segments(labels: Mapping[Any, str | None]) -> Iterator[tuple[str | None, list[Any]]]:
    """Yields runs of nodes with their block, given the blocks that some of them are known to lie in.

    What lies between two blocks of one list, such as adding a ControlNet's residual, goes with the earlier one.
    """
    runs = [(block, list(nodes)) for block, nodes in itertools.groupby(labels, labels.__getitem__)]
    for index in range(1, len(runs) - 1):
        before, after = runs[index - 1][0], runs[index + 1][0]
        if runs[index][0] is None and before and after and _list_of(before) == _list_of(after):
            runs[index] = before, runs[index][1]
    for block, alike in itertools.groupby(runs, lambda run: run[0]):
        yield block, [node for _, nodes in alike for node in nodes]
