"""Puts things that depend on one another in an order."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def depth_first(items: Iterable[T], before: Callable[[T], Iterable[T]], seen: set[T] | None = None) -> Iterator[T]:
    """Yields each item once, after all that come `before` it. It asks for the next of those only when it needs one."""
    seen = set() if seen is None else seen
    for item in items:
        if item not in seen:
            seen.add(item)
            yield from depth_first(before(item), before, seen)
            yield item
