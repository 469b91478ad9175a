"""Turns settings into a plan, which has a task for each stage of each artifact."""

import functools
import importlib
from collections.abc import Collection, Sequence
from typing import get_args

from modelkiln import plugins
from modelkiln.backends.placement import place
from modelkiln.builder.executor import Executor
from modelkiln.builder.step import Step
from modelkiln.builder.task import Task
from modelkiln.config.settings import DEFAULT_MODEL, Project
from modelkiln.errors import KilnError
from modelkiln.quantize.schemes import schemes
from modelkiln.sources.configs import ConfigResolver
from modelkiln.sources.locate import Locator
from modelkiln.stages import CALIBRATE, CHAIN, INCLUDE, Kind, Stage, calibrate
from modelkiln.stages.artifact import Artifact, ModelContext
from modelkiln.store.layout import CALIBRATION
from modelkiln.util.dtypes import PRECISIONS
from modelkiln.util.wildcards import matching

_CHAIN_MODULES = ("checkpoint", "trace", "export", "optimize", "tokenizer", "onnx_source", "compile")
_STAGE_MODULES = (*_CHAIN_MODULES, "calibrate", "verify", "bench", "sample", "bundle")


@functools.cache
def all_stages() -> list[Stage]:
    """Returns the stages, built-in and from plugins, in the order in which an artifact lists its tasks."""
    modules = [importlib.import_module(f"modelkiln.stages.{name}") for name in _STAGE_MODULES]
    stages = [stage for module in modules for stage in getattr(module, "STAGES", None) or [module.STAGE]]
    of_artifacts = [kind for kind in get_args(Kind) if kind != "model"]
    for stage in plugins.declared("STAGE"):
        if stage.name in (INCLUDE, *(other.name for other in stages)):
            raise KilnError(f"A plugin declares the stage {stage.name!r}, which exists already. Give it another name.")
        if set(stage.kinds) != {"model"} and not set(stage.kinds).issubset(of_artifacts):
            raise KilnError(f"The stage {stage.name!r} needs some of the kinds {of_artifacts}, or else only 'model'.")
        stages.append(stage)
    return stages


@functools.cache
def _stages_for(kind: Kind) -> list[Stage]:
    """Returns the stages that everything of a kind has a task for. A calibration has one only on request."""
    return [stage for stage in all_stages() if kind in stage.kinds and stage.name != CALIBRATE]


@functools.cache
def stage_names(of_models: bool) -> list[str]:
    """Returns the names of the stages that work on a whole model, or else of those that work on an artifact."""
    return list(dict.fromkeys(stage.name for stage in all_stages() if ("model" in stage.kinds) == of_models))


def task_name(stage: str, model: str, artifact: str) -> str:
    if stage in (*stage_names(of_models=True), INCLUDE):
        return stage if model == DEFAULT_MODEL else f"{stage}:{model}"
    return f"{stage}:{artifact}" if model == DEFAULT_MODEL else f"{stage}:{model}/{artifact}"


def on_request(word: str) -> list[str]:
    """Returns the quantization that a name or a pattern ends in, or the calibration's stage if it begins with that."""
    if word.startswith(CALIBRATE):
        return [CALIBRATE]
    # One name may end in another, as mxfp8 does.
    return sorted((name for name in schemes() if word.lower().endswith(name)), key=len)[-1:]


class Plan:
    """Plans the models that `only` matches, or all. A plan that `builds` may download, and asks the cluster afresh."""

    def __init__(
        self, project: Project, only: Collection[str] | None = None, builds: bool = True, words: Collection[str] = ()
    ) -> None:
        """The plan has the quantized artifacts that any of these `words`, such as tasks' names, ask for."""
        self.project, self.builds = project, builds
        self._asked = {request for word in words for request in on_request(word)}
        cache = cluster = None
        if project.cache:
            from modelkiln.builder.caches.shared import SharedCache

            cache = SharedCache(project.cache)
        if project.cluster:
            from modelkiln.builder.cluster.client import Cluster

            cluster = Cluster(project.cluster, may_remember=not builds)
        self.executor = Executor(project.memory, cache, cluster)
        locator, resolver = Locator(project, may_download=builds), ConfigResolver(cache if builds else None)
        self.find_placement = functools.cache(cluster.place if cluster else place)
        wanted = {name for pattern in (["*"] if only is None else only) for name in matching(project.models, pattern)}
        if any(word.startswith(f"{INCLUDE}:") for word in words):
            wanted |= {name for name, model in project.models.items() if wanted.intersection(model.bundle.include)}
        while included := {other for name in wanted for other in project.models[name].bundle.include} - wanted:
            wanted |= included
        self.models = {
            name: ModelContext(settings, project, locator, resolver, self.find_placement)
            for name, settings in project.models.items()
            if name in wanted
        }
        self.tasks: dict[str, Task] = {}
        self._last_task_of: dict[Artifact, Task] = {}
        for model in self.models.values():
            model.included = {name: self.models[name] for name in model.settings.bundle.include}
            for other in model.included.values():
                other.included_in.append(model)
        for model in self.models.values():
            self._add_model(model)

    def _task_of(self, step: Step) -> Task:
        if step.is_bundle:  # Its folder may lie anywhere.
            return next(task for task in self.tasks.values() if task.stage == step.stage and step in task.steps)
        return self.tasks[task_name(step.stage, *step.folder.parts[-2:])]

    def _add(self, stage: Stage, model: ModelContext, artifact: Artifact | None, earlier: Sequence[Task]) -> Task:
        subject = artifact or model

        def make_steps() -> list[Step]:
            steps = subject.get(stage.steps)
            return [steps] if isinstance(steps, Step) else list(steps)

        folder = artifact.name if artifact else stage.name
        name = task_name(stage.name, model.settings.name, folder)
        task = self.tasks[name] = Task(name, stage.name, model.root, folder, make_steps, self._task_of, earlier)
        task.notices = functools.partial(stage.notices, subject)
        return task

    def _add_artifact(self, artifact: Artifact, earlier: Sequence[Task] = ()) -> list[Task]:
        """Adds a task for each stage of an artifact, and returns its chain."""
        chain = list(earlier)
        for stage in _stages_for(artifact.kind):
            # A trace reads no weights, so it does not follow the checkpoint even when a fault leaves it with no steps.
            task = self._add(stage, artifact.context, artifact, () if stage.name == "trace" else tuple(chain))
            task.is_on_request = artifact.kind == "quantized"
            if stage.name in CHAIN:
                chain.append(task)
        if artifact.kind != "component":
            self._last_task_of[artifact] = chain[-1]
        return chain

    def _add_model(self, model: ModelContext) -> None:
        chains = {}
        for component, kind in model.components.items():
            chains[component] = self._add_artifact(model.artifact(component))
            for precision in PRECISIONS if kind == "component" else ():
                self._add_artifact(model.artifact(component, precision), chains[component])
        for component, chain in chains.items():
            self._add_quantized(model.artifact(component), chain)
        if model.included_in or (not self.builds and INCLUDE in model.on_disk):
            # A build that bundles no other model is spared this import.
            from modelkiln.stages import include

            self._add(include.STAGE, model, None, ())
        for stage in _stages_for("model"):
            if not (model.is_onnx and stage.name == "sample"):
                task = self._add(stage, model, None, ())
                if stage.name == "bundle" and model.settings.bundle.out:
                    task.folder = model.settings.bundle.out

    def _add_quantized(self, component: Artifact, chain: Sequence[Task]) -> None:
        """Adds the quantized artifacts that are named or set, and for a plan that only looks, those on disk."""
        model = component.context
        on_disk = () if self.builds else model.on_disk
        wanted = {*self._asked, component.build.quantization}
        wanted |= {name for name in schemes() if f"{component.name}_{name}" in on_disk}
        if component.name in on_disk and (component.folder / CALIBRATION).exists():
            wanted.add(CALIBRATE)
        possible = model.quantizations(component.name) if any(wanted) else []
        if any(schemes()[name].needs_calibration and {name, CALIBRATE} & wanted for name in possible):
            self._add(calibrate.STAGE, model, component, ()).is_on_request = True
        for name in possible:
            if name in wanted:
                self._add_artifact(model.artifact(component.name, name), chain)

    def tasks_for(self, model: ModelContext, components: Collection[str]) -> list[Task]:
        """Returns the last task of each of these components, at its default precision."""
        return [self._last_task_of[artifact] for name, artifact in model.defaults.items() if name in components]

    @property
    def last_tasks(self) -> list[Task]:
        """Returns the last task of each artifact's chain."""
        return list(self._last_task_of.values())

    @property
    def default_tasks(self) -> list[Task]:
        """Returns the last task of each component at its default precision."""
        return [task for model in self.models.values() for task in self.tasks_for(model, model.components)]
