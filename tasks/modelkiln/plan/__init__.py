"""Turns settings into a plan, which has a task for each stage of each artifact."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence

from modelkiln import plugins
from modelkiln.backends.placement import Placement, place
from modelkiln.builder.executor import Executor
from modelkiln.builder.step import Step
from modelkiln.builder.task import Task
from modelkiln.config.settings import DEFAULT_MODEL, Project
from modelkiln.errors import KilnError
from modelkiln.quantize.schemes import schemes
from modelkiln.sources.configs import ConfigResolver
from modelkiln.sources.locate import Locator
from modelkiln.stages import (
    CALIBRATE,
    CHAIN,
    Stage,
    bench,
    bundle,
    calibrate,
    checkpoint,
    compile,
    export,
    onnx_source,
    optimize,
    sample,
    tokenizer,
    trace,
    verify,
    verify_onnx,
    verify_quantized,
)
from modelkiln.stages.artifact import Artifact, ModelContext
from modelkiln.store.layout import CALIBRATION
from modelkiln.util.dtypes import PRECISIONS
from modelkiln.util.wildcards import matching


@functools.cache
def all_stages() -> list[Stage]:
    """Returns the stages in the order in which an artifact lists its tasks."""
    modules = (checkpoint, trace, export, optimize, compile, calibrate, verify, verify_quantized, verify_onnx, bench)
    stages = [*tokenizer.STAGES, *onnx_source.STAGES, *(module.STAGE for module in (*modules, sample, bundle))]
    for stage in plugins.declared("STAGE"):
        if any(other.name == stage.name for other in stages):
            raise KilnError(f"A plugin declares the stage {stage.name!r}, which exists already. Give it another name.")
        stages.append(stage)
    return stages


@functools.cache
def stage_names(of_models: bool) -> list[str]:
    """Returns the names of the stages that work on a whole model, or else of those that work on an artifact."""
    return list(dict.fromkeys(stage.name for stage in all_stages() if ("model" in stage.kinds) == of_models))


def task_name(stage: str, model: str, artifact: str) -> str:
    if stage in stage_names(of_models=True):
        return stage if model == DEFAULT_MODEL else f"{stage}:{model}"
    return f"{stage}:{artifact}" if model == DEFAULT_MODEL else f"{stage}:{model}/{artifact}"


def on_request(word: str) -> list[str]:
    """Returns the quantization that a name or a pattern ends in, or the calibration's stage if it begins with that."""
    if word.startswith(CALIBRATE):
        return [CALIBRATE]
    return [name for name in schemes() if word.lower().endswith(name)]


class Plan:
    """Plans the models that `only` matches, or all. A plan that `builds` may download, and asks the cluster afresh."""

    def __init__(
        self, project: Project, only: Collection[str] | None = None, builds: bool = True, words: Iterable[str] = ()
    ) -> None:
        """It has the quantized artifacts that any of these `words`, such as tasks' names, ask for."""
        self.project, self.locator, self.builds = project, Locator(project, may_download=builds), builds
        self._asked = {request for word in words for request in on_request(word)}
        cache = cluster = None
        if project.cache:
            from modelkiln.builder.caches.shared import SharedCache

            cache = SharedCache(project.cache)
        if project.cluster:
            from modelkiln.builder.cluster.client import Cluster

            cluster = Cluster(project.cluster, may_remember=not builds)
        self.executor = Executor(project.memory, cache, cluster)
        resolver = ConfigResolver(cache if builds else None)
        self.place: Callable[[str, str], Placement] = functools.cache(cluster.place if cluster else place)
        wanted = {name for pattern in (["*"] if only is None else only) for name in matching(project.models, pattern)}
        while included := {other for name in wanted for other in project.models[name].bundle.include} - wanted:
            wanted |= included
        self.models = {
            name: ModelContext(settings, project, self.locator, resolver, self.place)
            for name, settings in project.models.items()
            if name in wanted
        }
        self.tasks: dict[str, Task] = {}
        self.last_task_of: dict[Artifact, Task] = {}
        """It gives the last task of each artifact's chain."""
        for model in self.models.values():
            model.included = {name: self.models[name] for name in model.settings.bundle.include}
            self._add_model(model)

    def _task_of(self, step: Step) -> Task:
        return self.tasks[task_name(step.stage, step.folder.parent.name, step.folder.name)]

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
        for stage in all_stages():
            if artifact.kind in stage.kinds and stage.name != CALIBRATE:
                task = self._add(stage, artifact.context, artifact, tuple(chain))
                task.is_on_request = artifact.kind == "quantized"
                if stage.name in CHAIN:
                    chain.append(task)
        if artifact.kind != "component":
            self.last_task_of[artifact] = chain[-1]
        return chain

    def _add_model(self, model: ModelContext) -> None:
        chains = {}
        for component, kind in model.components.items():
            chains[component] = self._add_artifact(model.artifact(component))
            for precision in PRECISIONS if kind == "component" else ():
                self._add_artifact(model.artifact(component, precision), chains[component])
        on_disk = set() if self.builds or not model.root.is_dir() else {path.name for path in model.root.iterdir()}
        for component, chain in chains.items():
            self._add_quantized(model.artifact(component), chain, on_disk)
        for stage in all_stages():
            if "model" in stage.kinds and not (model.is_onnx and stage is sample.STAGE):
                task = self._add(stage, model, None, ())
                if stage is bundle.STAGE and model.settings.bundle.out:
                    task.folder = model.settings.bundle.out

    def _add_quantized(self, component: Artifact, chain: Sequence[Task], on_disk: Collection[str]) -> None:
        """Adds the quantized artifacts that are named or set, and for a plan that only looks, those on disk."""
        wanted = {*self._asked, component.build.quantization}
        wanted |= {name for name in schemes() if f"{component.name}_{name}" in on_disk}
        if component.name in on_disk and (component.folder / CALIBRATION).exists():
            wanted.add(CALIBRATE)
        model = component.context
        possible = model.quantizations(component.name) if any(wanted) else []
        if any(schemes()[name].needs_calibration and {name, CALIBRATE} & wanted for name in possible):
            self._add(calibrate.STAGE, model, component, ()).is_on_request = True
        for name in possible:
            if name in wanted:
                self._add_artifact(model.artifact(component.name, name), chain)

    def checkpoint_of(self, task: Task) -> Task:
        """Returns the first task of an artifact's chain, without working out any step."""
        component = self.models[task.model].artifacts[task.artifact].component
        return self.tasks[task_name("checkpoint", task.model, component)]

    def tasks_for(self, model: ModelContext, components: Collection[str]) -> list[Task]:
        """Returns the last task of each of these components, at its default precision."""
        return [self.last_task_of[artifact] for name, artifact in model.defaults.items() if name in components]

    @property
    def last_tasks(self) -> list[Task]:
        return list(self.last_task_of.values())

    @property
    def default_tasks(self) -> list[Task]:
        """Returns the last task of each component at its default precision."""
        return [task for model in self.models.values() for task in self.tasks_for(model, model.components)]
