"""Defines what a stage's function is given: one component of one model, at one precision."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from modelkiln.backends.placement import Placement
from modelkiln.errors import once
from modelkiln.models.spec import ComponentSpec
from modelkiln.sources.model import OpenModel
from modelkiln.util.dtypes import QUANTIZATIONS

if TYPE_CHECKING:
    from modelkiln.plan import ModelPlan

T = TypeVar("T")


class Artifact:
    """Stands for one folder of a model. A checkpoint's, a tokenizer's and an ONNX source's have no precision."""

    def __init__(self, owner: "ModelPlan", component: str, suffix: str = "") -> None:
        """The suffix of its name is a precision or a quantization."""
        self.owner, self.component, self.suffix = owner, component, suffix
        self.name = f"{component}_{suffix}" if suffix else component
        self.quantization = suffix if suffix in QUANTIZATIONS else None
        self.build = owner.settings.builds[component]
        self._made: dict[object, Callable[[], Any]] = {}

    def get(self, make: Callable[["Artifact"], T]) -> T:
        """Returns what a stage's function makes of this artifact, which is the same object each time."""
        if make not in self._made:
            self._made[make] = once(lambda: make(self))
        made: T = self._made[make]()
        return made

    @property
    def precision(self) -> str:
        """Returns that of its graph, or of all that is not quantized in it."""
        return self.owner.in_float(self.component).suffix if self.quantization else self.suffix

    def at(self, precision: str) -> "Artifact":
        return self if precision in ("", self.precision) else self.owner.artifacts[f"{self.component}_{precision}"]

    @property
    def has_runtime_weights(self) -> bool:
        return bool(self.suffix) and self.build.runtime_weights

    @cached_property
    def folder(self) -> Path:
        return self.owner.root / self.name

    @property
    def model(self) -> OpenModel:
        return self.owner.open()

    @property
    def spec(self) -> ComponentSpec:
        return self.model.spec(self.component)

    @property
    def placements(self) -> list[Placement]:
        """Returns where its engines are compiled: one place for each target."""
        placements = [self.owner.plan.place(self.build.backend, target) for target in self.build.target]
        return list({(each.backend.name, each.target.name): each for each in placements}.values())
