"""Chooses which of a split engine's weights stay on its device. The others pass through a buffer in turn."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from modelkiln.store.chain import Link
from modelkiln.store.layout import BINDABLE


class Residency(NamedTuple):
    resident: Sequence[str]
    resident_bytes: int
    buffer_bytes: int

    @property
    def size(self) -> int:
        return self.resident_bytes + self.buffer_bytes


def padded(length: int) -> int:
    return -(-length // BINDABLE) * BINDABLE


def _choices(links: Sequence[Link], lengths: Mapping[str, int]) -> Iterator[Residency]:
    """Yields ever larger sets of resident weights, from none to all. The weights of kept links come last.

    Each takes one more weight from the link that lacks the most. So the blocks wait about equally long for their
    copies, and the buffer shrinks.
    """
    sizes = {name: padded(length) for name, length in lengths.items()}
    groups = list(dict.fromkeys((bool(link.kept_for), tuple(link.weights)) for link in links))
    lacking = [sum(sizes[name] for name in names) for _, names in groups]
    waiting = [sorted(names, key=sizes.__getitem__) for _, names in groups]
    readers: dict[str, list[int]] = {}
    for index, (_, names) in enumerate(groups):
        for name in names:
            readers.setdefault(name, []).append(index)

    def buffer_bytes() -> int:
        """Returns room for any one link, and for two of a step's blocks. A step's largest link may be a table."""
        in_a_step = sorted(size for (is_kept, _), size in zip(groups, lacking, strict=True) if not is_kept)
        return max(*lacking, 2 * sum(in_a_step[-2:-1]))

    resident, total = list[str](), 0
    yield Residency([], 0, buffer_bytes())
    while unfinished := [index for index, names in enumerate(waiting) if names]:
        name = waiting[max(unfinished, key=lambda index: (not groups[index][0], lacking[index]))][-1]
        for index in readers[name]:
            waiting[index].remove(name)
            lacking[index] -= sizes[name]
        resident, total = [*resident, name], total + sizes[name]
        yield Residency(resident, total, buffer_bytes())


def least_bytes(links: Sequence[Link], lengths: Mapping[str, int]) -> int:
    return min(choice.size for choice in _choices(links, lengths))


def within(budget: int, links: Sequence[Link], lengths: Mapping[str, int]) -> Residency | None:
    """Returns the choice that keeps the most on the device, if any fits."""
    found = None
    for choice in _choices(links, lengths):
        found = choice if choice.size <= budget else found
    return found
