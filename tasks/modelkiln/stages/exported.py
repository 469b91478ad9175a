"""What `compile` needs to know from the step that wrote weights.pb."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from modelkiln.config.settings import Build
from modelkiln.config.values import Range
from modelkiln.stages.step import Step
from modelkiln.store import folders, manifest

Shapes = dict[str, list[list[int]]]
"""Each input's smallest, best and largest shape."""


class Exported(Step):
    stage = "export"
    build: Build
    precision: str | None = None
    sizes: Mapping[str, Range]
    shapes_setting: Mapping[str, Any] | None = None

    @abstractmethod
    def input_shapes(self) -> Shapes: ...

    @abstractmethod
    def size(self) -> int:
        """Of the weights, in bytes."""

    def disk_needed(self) -> int:
        return self.size()

    def discard_if_outdated(self) -> None:
        """For when it is spared: the graphs beside a fresh engine must not run on other weights."""
        with folders.locked(self.folder / folders.LOCK):
            record = manifest.read(self.manifest_path)
            if record and record.inputs != self.inputs() and not record.damage(self.folder):
                folders.remove(self.folder, self.own_files())
