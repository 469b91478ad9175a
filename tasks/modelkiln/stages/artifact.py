"""Defines what a stage is given: one artifact, in the context of its model. Neither knows of tasks."""

import contextlib
import os
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar

from modelkiln.backends.placement import Placement
from modelkiln.config.settings import ONNX_COMPONENT, ModelSettings, Project
from modelkiln.errors import KilnError, once
from modelkiln.models import find_network, registry
from modelkiln.models.any_pipeline import UNOBSERVED, in_pytorch_notice
from modelkiln.models.spec import Component, ComponentSpec, Network
from modelkiln.quantize.schemes import schemes
from modelkiln.sources.configs import ConfigResolver
from modelkiln.sources.locate import Locator
from modelkiln.sources.model import OpenModel
from modelkiln.sources.opening import open_pipeline
from modelkiln.stages import Kind

T = TypeVar("T")
Placer = Callable[[str, str], Placement]
"""Finds where a backend builds for a target, given their names."""


def _open_model(settings: ModelSettings, locator: Locator, resolver: ConfigResolver, placer: Placer) -> OpenModel:
    if (pipeline := open_pipeline(settings, locator)).family is not UNOBSERVED:
        return OpenModel(settings, pipeline, locator, resolver)
    from modelkiln.sources.observed import ObservedModel

    def has_fixed_shapes() -> bool:
        places = {(build.backend, target) for build in settings.builds.values() for target in build.target}
        with contextlib.suppress(KilnError):  # It is reported when an engine is compiled.
            return any(not (found := placer(*place).backend).has_profiles and found.sized for place in sorted(places))
        return False

    return ObservedModel(settings, pipeline, locator, resolver, has_fixed_shapes)


class _Memoized:
    def __init__(self) -> None:
        self._results: dict[object, Callable[[], Any]] = {}

    def get(self, make: Callable[[Self], T]) -> T:
        """Returns what a function, such as a stage's, makes of this object. The function is called only once."""
        if make not in self._results:
            self._results[make] = once(partial(make, self))
        result: T = self._results[make]()
        return result


class Artifact(_Memoized):
    """Stands for one folder of a model. The suffix of its name, if there is one, is a precision or a quantization."""

    def __init__(self, context: "ModelContext", component: str, suffix: str) -> None:
        super().__init__()
        self.context, self.component, self.suffix = context, component, suffix
        self.name = f"{component}_{suffix}" if suffix else component
        self.quantization = suffix if suffix in schemes() else None
        self.build = context.settings.build_of(component)
        self.kind: Kind = context.components[component]
        if suffix:
            self.kind = "quantized" if self.quantization else "float"

    @property
    def precision(self) -> str:
        """Returns the precision of its graph, or of all that is not quantized in it."""
        return self.context.in_float(self.component).suffix if self.quantization else self.suffix

    def at(self, precision: str) -> "Artifact":
        return self if precision in ("", self.precision) else self.context.artifact(self.component, precision)

    @property
    def has_runtime_weights(self) -> bool:
        return bool(self.suffix) and self.build.runtime_weights

    @property
    def is_split(self) -> bool:
        return self.has_runtime_weights and bool(self.build.split)

    @cached_property
    def folder(self) -> Path:
        return self.context.root / self.name

    @property
    def model(self) -> OpenModel:
        return self.context.open()

    @property
    def spec(self) -> ComponentSpec:
        return self.model.spec(self.component)

    @property
    def declared(self) -> Component:
        return self.model.components[self.component]

    @property
    def network(self) -> Network:
        return find_network(self.spec.module.network)

    @property
    def placements(self) -> list[Placement]:
        """Returns where its engines are compiled, with one placement for each target."""
        placements = [self.context.find_placement(self.build.backend, target) for target in self.build.target]
        return list({(placement.backend.name, placement.target.name): placement for placement in placements}.values())


class ModelContext(_Memoized):
    """Holds one model's settings and artifacts. Nothing but the model's index is read until a step is asked for."""

    def __init__(
        self, settings: ModelSettings, project: Project, locator: Locator, resolver: ConfigResolver, placer: Placer
    ) -> None:
        super().__init__()
        self.settings, self.project, self.locator, self.find_placement = settings, project, locator, placer
        self.root = project.artifacts / settings.name
        self.open = once(lambda: _open_model(settings, locator, resolver, placer))
        self.included: dict[str, ModelContext] = {}
        """The model's bundle holds the weights of these other models too."""
        self.included_in: list[ModelContext] = []
        self.keeps_last_good = False
        """Its bundle is made though an included model cannot be built, with the weights that that one had."""
        self.artifacts: dict[str, Artifact] = {}
        self.notices = list(locator.notices(settings.sources))
        self.is_onnx = bool(settings.source and settings.source.text.lower().endswith(".onnx"))
        self._declared = {} if self.is_onnx else self._declared_components()
        self.components: dict[str, Kind] = {
            name: "component" if component.networks else "tokenizer" for name, component in self._declared.items()
        }
        self.components |= {ONNX_COMPONENT: "onnx"} if self.is_onnx else dict.fromkeys(settings.modules, "component")

    def _declared_components(self) -> Mapping[str, Component]:
        try:
            model = self.open()
        except KilnError:
            return registry().components  # Each conceivable task then says why it cannot run.
        self.settings = model.settings  # Its family may have filled in defaults.
        if model.pipeline.notice:
            self.notices.insert(0, model.pipeline.notice)
        return model.components

    @cached_property
    def on_disk(self) -> set[str]:
        """Returns the names in the model's folder, as they were when this was first asked."""
        return set(os.listdir(self.root)) if self.root.is_dir() else set()  # noqa: PTH208

    def artifact(self, component: str, suffix: str = "") -> Artifact:
        name = f"{component}_{suffix}" if suffix else component
        if name not in self.artifacts:
            self.artifacts[name] = Artifact(self, component, suffix)
        return self.artifacts[name]

    def quantizations(self, component: str) -> list[str]:
        """Returns the quantizations that a component can be built in."""
        modules = self.settings.modules
        if component not in self._declared:
            return []
        return [name for name in self._declared[component].quantizations if f"{component}_{name}" not in modules]

    def why_no_engine(self, component: str) -> str | None:
        """Says that a component is of a network that stays in PyTorch, or why the model cannot be opened at all."""
        try:
            record = None if self.is_onnx else self.open().family.record
        except KilnError as error:
            return str(error)
        parts = record["in_pytorch"] if record else {}
        part = next((part for part in parts if component in (part, f"{part}_decoder", f"{part}_encoder")), None)
        return part and f"{in_pytorch_notice(part, parts[part])} `bundle` ships its files."

    def in_float(self, component: str) -> Artifact:
        """Returns a network's artifact at its default precision."""
        return self.artifact(component, self.artifact(component).get(_default_precision))

    def _default(self, component: str) -> Artifact:
        if self.components[component] != "component":
            return self.artifact(component)
        quantization = self.settings.build_of(component).quantization
        if quantization and quantization in self.quantizations(component):
            return self.artifact(component, quantization)
        return self.in_float(component)

    @cached_property
    def defaults(self) -> dict[str, Artifact]:
        """Returns each component's artifact at its default precision, or in the quantization that is set."""
        return {component: self._default(component) for component in self.components}


def _default_precision(component: Artifact) -> str:
    precision = "fp16"
    with contextlib.suppress(KilnError, OSError):
        precision = component.spec.precision
        preferred = {placement.backend.default_precision for placement in component.placements}
        if len(preferred) == 1 and not component.build.precision:
            precision = preferred.pop() or precision
    return precision
