"""Turns settings into a plan: every task's name, the tasks that come before it, and how to make its steps."""

import functools
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from modelkiln.backends.placement import Placement, place
from modelkiln.builder.action import Step
from modelkiln.builder.executor import Executor
from modelkiln.builder.task import Task
from modelkiln.checkpoints.configs import ConfigResolver
from modelkiln.checkpoints.locate import Locator
from modelkiln.config.settings import DEFAULT_MODEL, ONNX_COMPONENT, Build, ModelSettings, Project
from modelkiln.dtypes import PRECISIONS
from modelkiln.errors import KilnError, once
from modelkiln.models import registry
from modelkiln.models.spec import ComponentSpec
from modelkiln.stages import PRODUCTS
from modelkiln.stages.checkpoint import checkpoint
from modelkiln.stages.compile import Engine, compile_engine
from modelkiln.stages.export import export
from modelkiln.stages.model import OpenModel
from modelkiln.stages.optimize import Graph, component_graph, optimize
from modelkiln.stages.tokenizer import export_tokenizer, vocabulary
from modelkiln.stages.trace import trace

if TYPE_CHECKING:
    from modelkiln.checkpoints.trees import Location
    from modelkiln.stages.sample import Drawing


def task_name(stage: str, model: str, artifact: str) -> str:
    if stage in PRODUCTS:
        return stage if model == DEFAULT_MODEL else f"{stage}:{model}"
    return f"{stage}:{'' if model == DEFAULT_MODEL else model + '/'}{artifact}"


class Artifact(NamedTuple):
    """Holds one component at one precision. A tokenizer and an ONNX source have no precision."""

    component: str
    precision: str | None
    last: Task
    """This is the last task of its chain."""
    engines: Callable[[], Sequence[Engine]] = list


class ModelPlan:
    """Adds one model's tasks to a plan. Nothing but its index is read until a task's steps are asked for."""

    def __init__(self, plan: "Plan", settings: ModelSettings) -> None:
        self._plan, self.settings, self._root = plan, settings, plan.project.artifacts / settings.name
        self.open = once(lambda: OpenModel(settings, plan.locator, plan.resolver))
        self.artifacts: dict[str, Artifact] = {}
        self.graphs: dict[tuple[str, str | None], Callable[[], Graph]] = {}
        if settings.source and settings.source.text.lower().endswith(".onnx"):
            self._add_onnx_source(once(partial(plan.locator.locate, settings.source)))
            return
        try:
            components, notice = self.open().components, self.open().pipeline.notice
        except KilnError:
            # Each conceivable task then says why it cannot run.
            components, notice = registry().components, None
        for name in dict.fromkeys([*components, *settings.modules]):
            first = self._add_tokenizer(name) if registry().is_tokenizer(name) else self._add_network(name)
            plan.notices[first.name] = [notice] if notice else []
        self._add("sample", "sample", self._sample, self._drawn_with)
        self._add("bundle", "bundle", self._bundle, lambda: [each.last for each in self.defaults.values()])

    def _task(
        self,
        stage: str,
        artifact: str,
        make: Callable[[], Sequence[Step]],
        after: Sequence[Task] | Callable[[], list[Task]] = (),
    ) -> Task:
        return Task(task_name(stage, self.settings.name, artifact), stage, self._root, artifact, make, after)

    def _add(
        self, stage: str, artifact: str, make: Callable[[], Step], after: Sequence[Task] | Callable[[], list[Task]] = ()
    ) -> Task:
        return self._plan.add(self._task(stage, artifact, lambda: [make()], after))

    def _placements(self, build: Build) -> list[Placement]:
        placements = [self._plan.place(build.backend, target) for target in build.target]
        return list({(each.backend.name, each.target.name): each for each in placements}.values())

    def _add_tokenizer(self, name: str) -> Task:
        def exported() -> Step:
            model = self.open()
            part = model.part(model.components[name].part)
            return export_tokenizer(part, self.settings.builds[name], model.token_count(name), first.step)

        first: Task = self._add(
            "checkpoint", name, lambda: vocabulary(self.open().part(self.open().components[name].part), first.folder)
        )
        self.artifacts[name] = Artifact(name, None, self._add("export", name, exported, [first]))
        return first

    def _spec(self, name: str) -> ComponentSpec:
        return self.open().spec(name)

    def _graph_tasks(self, name: str, precision: str, first: Task) -> list[Task]:
        artifact, build = f"{name}_{precision}", self.settings.builds[name]
        traced: Task = self._task("trace", artifact, lambda: [trace(self._spec(name), build, precision, traced.folder)])
        exported = self._task(
            "export",
            artifact,
            lambda: [export(self.open(), self._spec(name), precision, traced.step, traced.folder)],
            [first, traced],
        )
        portable = name not in self.settings.modules
        optimized = self._task(
            "optimize", artifact, lambda: [optimize(traced.step, traced.folder, portable)], [exported]
        )
        self.graphs[name, precision] = once(lambda: component_graph(self._spec(name), exported.step, optimized.step))
        return [traced, exported, optimized]

    def _add_compile(
        self, name: str, precision: str | None, placements: list[Placement], optimized: dict[str | None, Task]
    ) -> Artifact:
        """Adds the task that compiles for each target. Its backend chooses the precision of the graph."""
        artifact, build = f"{name}_{precision}" if precision else name, self.settings.builds[name]
        sources = [
            precision
            and each.backend.graph_precision(each.backend.resolve_options(build.options, precision), precision)
            for each in placements
        ]

        @once
        def engines() -> list[Engine]:
            pairs = zip(placements, sources, strict=True)
            return [
                compile_engine(self.graphs[name, s](), p, placements, build, precision, task.folder) for p, s in pairs
            ]

        after = [optimized[source] for source in dict.fromkeys(sources)]
        task: Task = self._plan.add(self._task("compile", artifact, lambda: [each.step for each in engines()], after))
        self._plan.notices[task.name] = [
            f"Backend: {each.backend.name} ({each.why}); backend=NAME takes another." for each in placements if each.why
        ]
        self.artifacts[artifact] = Artifact(name, precision, task, engines)
        return self.artifacts[artifact]

    def _compare(self, stage: str, artifact: Artifact) -> list[Step]:
        from modelkiln.stages import comparison

        make, spec = getattr(comparison, stage), self._spec(artifact.component)
        return [make(self.open(), spec, artifact.precision, engine) for engine in artifact.engines()]

    def _add_network(self, name: str) -> Task:
        first: Task = self._add("checkpoint", name, lambda: checkpoint(self.open(), self._spec(name), first.folder))
        placements = self._placements(self.settings.builds[name])
        chains = {precision: self._graph_tasks(name, precision, first) for precision in PRECISIONS}
        for precision, chain in chains.items():
            for task in chain:
                self._plan.add(task)
            artifact = self._add_compile(
                name, precision, placements, {each: tasks[-1] for each, tasks in chains.items()}
            )
            artifact.last.lookup_after = [first] if self._plan.project.cache else []
            has_engine = any(precision in each.backend.precisions for each in placements)
            for stage in ("verify", "bench"):
                after = [artifact.last] if has_engine else artifact.last.after
                self._plan.add(
                    self._task(stage, artifact.last.artifact, partial(self._compare, stage, artifact), after)
                )
        return first

    def _add_onnx_source(self, location: Callable[[], "Location"]) -> None:
        from modelkiln.stages import onnx_source

        name, build = ONNX_COMPONENT, self.settings.builds[ONNX_COMPONENT]
        first: Task = self._add(
            "checkpoint", name, lambda: onnx_source.checkpoint(self.settings, location(), first.folder)
        )
        exported = self._add("export", name, lambda: onnx_source.export(location(), first.step), [first])
        optimized = self._add(
            "optimize", name, lambda: optimize(exported.step, first.folder, portable=False), [exported]
        )
        self.graphs[name, None] = once(
            lambda: onnx_source.graph(location(), build, first.step, exported.step, optimized.step)
        )
        self._add_compile(name, None, self._placements(build), {None: optimized})

    def _default_precision(self, component: str) -> str:
        build = self.settings.builds[component]
        try:
            own = self._spec(component).precision
        except (KilnError, OSError):
            return "fp16"
        preferred = {each.backend.default_precision for each in self._placements(build)}
        return (preferred.pop() if len(preferred) == 1 and not build.precision else None) or own

    @cached_property
    def defaults(self) -> dict[str, Artifact]:
        """Returns each component's artifact at its default precision."""
        names = dict.fromkeys(each.component for each in self.artifacts.values())
        return {
            name: self.artifacts.get(name) or self.artifacts[f"{name}_{self._default_precision(name)}"]
            for name in names
        }

    @cached_property
    def drawing(self) -> "Drawing":
        from modelkiln.stages.sample import drawing

        return drawing(self.open(), lambda name: self.defaults[name].engines())

    def _drawn_with(self) -> list[Task]:
        return [each.last for name, each in self.defaults.items() if name in self.drawing.sampling.components]

    def _sample(self) -> Step:
        from modelkiln.stages.sample import sample

        return sample(self.drawing, self._root / "sample")

    def _bundle(self) -> Step:
        from modelkiln.stages.bundle import bundle

        engines = {name: each.engines() for name, each in self.defaults.items() if each.precision}
        tokenizers = {name: each.last.step for name, each in self.defaults.items() if not each.precision}
        return bundle(self.open(), engines, tokenizers, self._root / "bundle")


class Plan:
    """Plans the models named in `only`, or all. A plan that `builds` may download, and asks the cluster afresh."""

    def __init__(self, project: Project, only: Collection[str] | None = None, builds: bool = True) -> None:
        self.project, self.locator = project, Locator(project, may_download=builds)
        cache = cluster = None
        if project.cache:
            from modelkiln.sharing.cache import SharedCache

            cache = SharedCache(project.cache)
        if project.cluster:
            from modelkiln.cluster.client import Cluster

            cluster = Cluster(project.cluster, may_remember=not builds)
        self.executor = Executor(project.memory, cache, cluster)
        self.resolver = ConfigResolver(cache if builds else None)
        self.place: Callable[[str, str], Placement] = functools.cache(cluster.place if cluster else place)
        self.tasks: dict[str, Task] = {}
        self.notices: dict[str, list[str]] = {}
        """A user who asks for one of these tasks is told this."""
        self.models = {
            name: ModelPlan(self, settings) for name, settings in project.models.items() if only is None or name in only
        }

    def add(self, task: Task) -> Task:
        self.tasks[task.name] = task
        return task

    @property
    def last_tasks(self) -> list[Task]:
        """Returns the last task of each artifact's chain."""
        return [each.last for model in self.models.values() for each in model.artifacts.values()]

    @property
    def default_tasks(self) -> list[Task]:
        """Returns the last task of each component at its default precision."""
        return [each.last for model in self.models.values() for each in model.defaults.values()]
