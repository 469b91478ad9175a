"""Turns settings into a plan: every task's name, the tasks that come before it, and how to make its steps."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path

from modelkiln.backends.placement import Placement, place
from modelkiln.builder.executor import Executor
from modelkiln.builder.step import Step
from modelkiln.builder.task import Task
from modelkiln.config.settings import DEFAULT_MODEL, ONNX_COMPONENT, ModelSettings, Project
from modelkiln.errors import KilnError, once
from modelkiln.models import registry
from modelkiln.models.spec import Component
from modelkiln.sources.configs import ConfigResolver
from modelkiln.sources.locate import Locator
from modelkiln.sources.model import OpenModel
from modelkiln.stages import CALIBRATE, PRODUCTS, onnx_source
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.checkpoint import checkpoint
from modelkiln.stages.comparison import bench, verify, verify_onnx
from modelkiln.stages.compile import compile_steps, source_of
from modelkiln.stages.export import export
from modelkiln.stages.optimize import optimize
from modelkiln.stages.sample import Drawing, drawing, sample
from modelkiln.stages.tokenizer import export_tokenizer, vocabulary
from modelkiln.stages.trace import trace
from modelkiln.store.layout import CALIBRATION
from modelkiln.util.dtypes import PRECISIONS, QUANTIZATIONS
from modelkiln.util.wildcards import matching


def task_name(stage: str, model: str, artifact: str) -> str:
    if stage in PRODUCTS:
        return stage if model == DEFAULT_MODEL else f"{stage}:{model}"
    return f"{stage}:{'' if model == DEFAULT_MODEL else model + '/'}{artifact}"


def on_request(word: str) -> list[str]:
    """Returns the quantization that a name or a pattern ends in, or the calibration's stage if it begins with that."""
    return (
        [CALIBRATE] if word.startswith(CALIBRATE) else [each for each in QUANTIZATIONS if word.lower().endswith(each)]
    )


class ModelPlan:
    """Adds one model's tasks to a plan. Nothing but its index is read until a task's steps are asked for."""

    def __init__(self, plan: "Plan", settings: ModelSettings) -> None:
        self.plan, self.settings, self.root = plan, settings, plan.project.artifacts / settings.name
        self.open = once(lambda: OpenModel(settings, plan.locator, plan.resolver))
        self.artifacts: dict[str, Artifact] = {}
        self.checkpoints: dict[str, Artifact] = {}
        self._in_float: dict[str, Artifact] = {}
        self.last_tasks: dict[Artifact, Task] = {}
        notices = plan.locator.notices(settings.sources)
        self.is_onnx = bool(settings.source and settings.source.text.lower().endswith(".onnx"))
        if self.is_onnx:
            self._add_onnx_source().notices = notices
            return
        try:
            components, notice = self.open().components, self.open().pipeline.notice
        except KilnError:
            # Each conceivable task then says why it cannot run.
            components, notice = registry().components, None
        for name in dict.fromkeys([*components, *settings.modules]):
            is_tokenizer = registry().is_tokenizer(name) and name not in settings.modules
            first = self._add_tokenizer(name) if is_tokenizer else self._add_network(name)
            first.notices = [notice, *notices] if notice else notices
        self._add_quantized({name: each for name, each in components.items() if name not in settings.modules})
        self._add_product(
            "sample",
            lambda: sample(self.drawing, self.root / "sample"),
            lambda: self.tasks_for(self.drawing.components),
        )
        self._add_bundle()

    def add(self, stage: str, artifact: Artifact, make: Callable[[Artifact], Step | list[Step]], *after: Task) -> Task:
        def steps() -> list[Step]:
            return made if isinstance(made := artifact.get(make), list) else [made]

        name = task_name(stage, self.settings.name, artifact.name)
        self.plan.tasks[name] = Task(name, stage, self.root, artifact.name, steps, lambda: after)
        return self.plan.tasks[name]

    def task(self, stage: str, artifact: str) -> Task:
        return self.plan.tasks[task_name(stage, self.settings.name, artifact)]

    def _end_with(self, artifact: Artifact, last: Task) -> None:
        self.artifacts[artifact.name], self.last_tasks[artifact] = artifact, last

    def _add_tokenizer(self, name: str) -> Task:
        first = self.add("checkpoint", artifact := Artifact(self, name), vocabulary)
        self._end_with(artifact, self.add("export", artifact, export_tokenizer, first))
        return first

    def add_compile(self, artifact: Artifact) -> Task:
        def optimized() -> list[Task]:
            sources = dict.fromkeys(source_of(artifact, each).name for each in artifact.placements)
            return [self.task("optimize", name) for name in sources]

        self._end_with(artifact, task := self.add("compile", artifact, compile_steps))
        task.find_earlier = optimized
        task.notices = [
            f"Backend: {each.backend.name} ({each.why}); backend=NAME takes another."
            for each in artifact.placements
            if each.why
        ]
        return task

    def _add_network(self, name: str) -> Task:
        self.checkpoints[name] = Artifact(self, name)
        first = self.add("checkpoint", self.checkpoints[name], checkpoint)
        for precision in PRECISIONS:
            traced = self.add("trace", artifact := Artifact(self, name, precision), trace)
            exported = self.add("export", artifact, export, first, traced)
            optimized = self.add("optimize", artifact, optimize, exported)
            compiled = self.add_compile(artifact)
            # An engine that holds its weights is all that is needed, so a cache can spare the tasks before it.
            compiled.lookup_after = [first] if self.plan.project.cache and not artifact.has_runtime_weights else []
            has_engine = any(precision in each.backend.precisions for each in artifact.placements)
            self.add("verify", artifact, verify, compiled if has_engine else optimized)
            self.add("bench", artifact, bench, compiled if has_engine else optimized)
        return first

    def _add_quantized(self, components: Mapping[str, Component]) -> None:
        """Adds those that are named or set, and for a plan that only looks, those that are on disk."""
        present = () if self.plan.builds or not self.root.is_dir() else {each.name for each in self.root.iterdir()}
        for name, component in components.items():
            wanted = {*self.plan.asked, self.settings.builds[name].quantization}
            wanted |= {each for each in QUANTIZATIONS if f"{name}_{each}" in present}
            wanted |= {CALIBRATE} if name in present and (self.root / name / CALIBRATION).exists() else set()
            if not any(wanted):
                continue
            possible = [each for each in component.quantizations if f"{name}_{each}" not in self.settings.modules]
            possible += [CALIBRATE] * any(QUANTIZATIONS[each].has_activations for each in possible)
            if chosen := [each for each in possible if each in wanted]:
                # A build that quantizes nothing is spared this import.
                from modelkiln.stages.quantized_tasks import add_quantized

                add_quantized(self, name, chosen)

    def _add_onnx_source(self) -> Task:
        first = self.add("checkpoint", artifact := Artifact(self, ONNX_COMPONENT), onnx_source.checkpoint)
        exported = self.add("export", artifact, onnx_source.export, first)
        self.add("optimize", artifact, onnx_source.optimize, exported)
        self.add("verify", artifact, verify_onnx, self.add_compile(artifact))
        self._add_bundle()
        return first

    def tasks_for(self, components: Collection[str]) -> list[Task]:
        """Returns the last task of each of these components, at its default precision."""
        return [self.last_tasks[artifact] for name, artifact in self.defaults.items() if name in components]

    def _add_bundle(self) -> None:
        def members() -> list[Task]:
            # The other models use this one's engines, and need only what comes before their own.
            others = [self.plan.models[name] for name in self.settings.bundle.include]
            theirs = [last for other in others for last in other.tasks_for(other.defaults)]
            before = [each for last in theirs for each in (last.after if last.stage == "compile" else [last])]
            return [*self.tasks_for(self.defaults), *before]

        def step() -> Step:
            # A build that makes no bundle is spared this import.
            from modelkiln.stages.bundle import bundle

            for planned in (self, *(self.plan.models[name] for name in self.settings.bundle.include)):
                if not planned.is_onnx:
                    planned.open().require_optional_parts()
            return bundle(self)

        self._add_product("bundle", step, members, self.settings.bundle.out)

    def _add_product(
        self, stage: str, make: Callable[[], Step], members: Callable[[], list[Task]], place: Path | None = None
    ) -> None:
        name = task_name(stage, self.settings.name, stage)
        task: Task = Task(
            name, stage, self.root, stage, lambda: [make()], lambda: [] if task.problem else members(), place
        )
        self.plan.tasks[name] = task

    def in_float(self, component: str) -> Artifact:
        """Returns a network's artifact at its default precision."""
        if component not in self._in_float:
            checkpoint, precision = self.checkpoints[component], "fp16"
            with contextlib.suppress(KilnError, OSError):
                precision = checkpoint.spec.precision
                preferred = {each.backend.default_precision for each in checkpoint.placements}
                if len(preferred) == 1 and not checkpoint.build.precision:
                    precision = preferred.pop() or precision
            self._in_float[component] = checkpoint.at(precision)
        return self._in_float[component]

    @cached_property
    def defaults(self) -> dict[str, Artifact]:
        """Returns each component's artifact at its default precision, or in the quantization that is set."""
        one_each = {artifact.component: artifact for artifact in self.artifacts.values()}
        return {
            name: self.artifacts.get(f"{name}_{each.build.quantization}") or self.in_float(name)
            if each.suffix
            else each
            for name, each in one_each.items()
        }

    @cached_property
    def drawing(self) -> Drawing:
        self.open().require_optional_parts()
        return drawing(self, self.open())


class Plan:
    """Plans the models that `only` matches, or all. A plan that `builds` may download, and asks the cluster afresh."""

    def __init__(
        self, project: Project, only: Collection[str] | None = None, builds: bool = True, words: Iterable[str] = ()
    ) -> None:
        """It has the quantized artifacts that any of these `words`, such as tasks' names, ask for."""
        self.project, self.locator, self.builds = project, Locator(project, may_download=builds), builds
        self.asked = {each for word in words for each in on_request(word)}
        cache = cluster = None
        if project.cache:
            from modelkiln.builder.caches.shared import SharedCache

            cache = SharedCache(project.cache)
        if project.cluster:
            from modelkiln.builder.cluster.client import Cluster

            cluster = Cluster(project.cluster, may_remember=not builds)
        self.executor = Executor(project.memory, cache, cluster)
        self.resolver = ConfigResolver(cache if builds else None)
        self.place: Callable[[str, str], Placement] = functools.cache(cluster.place if cluster else place)
        self.tasks: dict[str, Task] = {}
        wanted = {name for pattern in (["*"] if only is None else only) for name in matching(project.models, pattern)}
        while included := {other for name in wanted for other in project.models[name].bundle.include} - wanted:
            wanted |= included
        self.models = {name: ModelPlan(self, settings) for name, settings in project.models.items() if name in wanted}

    @property
    def last_tasks(self) -> list[Task]:
        """Returns the last task of each artifact's chain."""
        return [task for model in self.models.values() for task in model.last_tasks.values()]

    @property
    def default_tasks(self) -> list[Task]:
        """Returns the last task of each component at its default precision."""
        return [model.last_tasks[each] for model in self.models.values() for each in model.defaults.values()]
