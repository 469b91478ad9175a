"""Works out which steps the shared cache would supply, and writes nothing in the project."""

import tempfile
from pathlib import Path

from modelkiln.builder.caches.shared import SharedCache
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Step
from modelkiln.errors import KilnError, Pending
from modelkiln.store.manifest import Manifest


class Foresight(Scan):
    """Sees the cache's manifests in place of missing or outdated ones, and so can work out the keys of later steps."""

    def __init__(self, cache: SharedCache) -> None:
        super().__init__()
        self._cache = cache
        self._shared: dict[int, Manifest | None] = {}

    def held(self, step: Step) -> Manifest | None:
        """Returns the cache's manifest of a step as it would be built now."""
        if id(step) not in self._shared:
            self._shared[id(step)] = None  # A step's action may look at its own last manifest.
            try:
                key = self.action(step).key if self._cache.serves(step) and not step.refusal else None
            except (Pending, KilnError, OSError):
                key = None
            record = self._cache.record(step.stage, key) if key else None
            self._shared[id(step)] = record if key and record and step.is_described_by(record, key) else None
        return self._shared[id(step)]

    def record(self, step: Step) -> Manifest | None:
        return self.held(step) or super().record(step)

    def content(self, step: Step, name: str | None = None) -> bytes:
        if (record := self.held(step)) is None:
            return super().content(step, name)
        wanted = self.output(step, name).path.name
        with tempfile.TemporaryDirectory() as folder:
            if not self._cache.get_files(record._replace(outputs={wanted: record.outputs[wanted]}), Path(folder)):
                raise Pending(f"{step.stage} must run first: the shared cache's {wanted} cannot be read")
            return Path(folder, wanted).read_bytes()
