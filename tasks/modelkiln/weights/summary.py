"""Sums up a part's tensors for a key, so that a build with nothing to do need not list them."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

from modelkiln.store import digests
from modelkiln.store.memo import ChangedWhileRead
from modelkiln.weights.expression import Tensor


class Summary(NamedTuple):
    digest: str
    shapes: str
    """This is the digest of the tensors' shapes."""
    by_tensor: str
    """This has a short NAME:VALUES pair of digests for each tensor, by which a reason counts those that changed."""


def summarize(tensors: Mapping[str, Tensor]) -> Summary:
    found = {name: tensors[name].digest for name in sorted(tensors)}
    pairs = " ".join(f"{digests.of_bytes(name.encode())[:8]}:{digest[-8:]}" for name, digest in found.items())
    return Summary(digests.of_json(found), digests.of_json([tensors[name].shape for name in found]), pairs)


class Tensors:
    """Holds tensors by name. It has their summary from memory, and lists them only when they are asked for."""

    def __init__(self, load: Callable[[], Mapping[str, Tensor]], summary: Summary) -> None:
        self._load, self.summary = load, summary

    @cached_property
    def by_name(self) -> Mapping[str, Tensor]:
        # Whatever was keyed on the summary must not be made from other values.
        if summarize(loaded := self._load()) != self.summary:
            raise ChangedWhileRead("The checkpoint")
        return loaded

    def key(self) -> dict[str, str]:
        return {"digest": self.summary.digest, "each": self.summary.by_tensor}

    def __getstate__(self) -> dict[str, object]:
        return {"summary": self.summary, "by_name": self.by_name}
