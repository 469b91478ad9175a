"""Chooses which of a split engine's weights stay on its device. The others pass through two buffers in turn."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from modelkiln.store.chain import Link
from modelkiln.store.layout import BINDABLE


class Residency(NamedTuple):
    resident: Sequence[str]
    resident_bytes: int
    buffer_bytes: int
    """Each buffer has room for all that any one link lacks."""

    @property
    def size(self) -> int:
        return self.resident_bytes + 2 * self.buffer_bytes


def padded(length: int) -> int:
    return -(-length // BINDABLE) * BINDABLE


def _choices(links: Sequence[Link], lengths: Mapping[str, int]) -> Iterator[Residency]:
    """Yields ever larger sets of resident weights, from none to all. The weights of kept links come last.

    Each takes one more weight from the link that lacks the most. So the blocks wait about equally long for their
    copies, and the buffers shrink.
    """
    sizes = {name: padded(length) for name, length in lengths.items()}
    groups = list(dict.fromkeys((bool(link.kept_for), tuple(link.weights)) for link in links))
    lacking = [sum(sizes[name] for name in names) for _, names in groups]
    waiting = [sorted(names, key=sizes.__getitem__) for _, names in groups]
    readers: dict[str, list[int]] = {}
    for index, (_, names) in enumerate(groups):
        for name in names:
            readers.setdefault(name, []).append(index)
    resident, total = list[str](), 0
    yield Residency([], 0, max(lacking, default=0))
    while unfinished := [index for index, names in enumerate(waiting) if names]:
        name = waiting[max(unfinished, key=lambda index: (not groups[index][0], lacking[index]))][-1]
        for index in readers[name]:
            waiting[index].remove(name)
            lacking[index] -= sizes[name]
        resident, total = [*resident, name], total + sizes[name]
        yield Residency(resident, total, max(lacking))


def least_bytes(links: Sequence[Link], lengths: Mapping[str, int]) -> int:
    return min(choice.size for choice in _choices(links, lengths))


def within(budget: int, links: Sequence[Link], lengths: Mapping[str, int]) -> Residency | None:
    """Returns the choice that keeps the most on the device, if any fits."""
    found = None
    for choice in _choices(links, lengths):
        found = choice if choice.size <= budget else found
    return found
