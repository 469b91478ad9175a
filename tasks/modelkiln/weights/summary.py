"""Sums up a part's tensors for a key, so that a build with nothing to do need not list them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from modelkiln.store import digests
from modelkiln.store.memo import ChangedWhileRead
from modelkiln.weights.expression import Tensor


class Summary(NamedTuple):
    digest: str
    shapes: str
    """This is the digest of the tensors' shapes."""
    each: str
    """It has a short NAME:VALUES pair of digests for each tensor, by which a reason counts those that changed."""


def summarize(tensors: Mapping[str, Tensor]) -> Summary:
    found = {name: tensors[name].digest for name in sorted(tensors)}
    each = " ".join(f"{digests.of_bytes(name.encode())[:8]}:{digest[-8:]}" for name, digest in found.items())
    return Summary(digests.of_json(found), digests.of_json([tensors[name].shape for name in found]), each)


class Tensors:
    """Holds tensors by name. Given a summary that was remembered, it lists them only when they are asked for."""

    def __init__(self, load: Callable[[], Mapping[str, Tensor]], summary: Summary | None = None) -> None:
        self._load, self._loaded = load, None if summary else load()
        self.summary = summary or summarize(self._loaded or {})

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Tensors":
        return cls(lambda: tensors)

    @property
    def by_name(self) -> Mapping[str, Tensor]:
        if self._loaded is None:
            # Whatever was keyed on the summary must not be made from other values.
            if summarize(loaded := self._load()) != self.summary:
                raise ChangedWhileRead("The checkpoint")
            self._loaded = loaded
        return self._loaded

    def key(self) -> dict[str, str]:
        return {"digest": self.summary.digest, "each": self.summary.each}

    def __reduce__(self) -> tuple[object, ...]:
        return Tensors.of, (self.by_name,)
