"""Settings become a plan: every task's name, its steps and the tasks that come before it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.backends import BACKENDS, choose_backend
from modelkiln.backends.base import Backend
from modelkiln.checkpoints.locate import Locator
from modelkiln.checkpoints.loras import Lora
from modelkiln.checkpoints.pipeline import open_pipeline
from modelkiln.checkpoints.trees import Place
from modelkiln.config.settings import DEFAULT_MODEL, ONNX_COMPONENT, Build, Model, Project
from modelkiln.config.values import PRECISIONS
from modelkiln.errors import KilnError, explain
from modelkiln.models import COMPONENT_NAMES
from modelkiln.models.declaration import Component
from modelkiln.stages import STAGES
from modelkiln.stages.checkpoint import Checkpoint
from modelkiln.stages.compile import Compile
from modelkiln.stages.export import Export
from modelkiln.stages.exported import Exported
from modelkiln.stages.onnx_source import OnnxCheckpoint, OnnxExport
from modelkiln.stages.optimize import Optimize
from modelkiln.stages.step import FRESH, Status, Step
from modelkiln.stages.subject import Context, describe
from modelkiln.stages.tokenizer import ExportTokenizer, Vocabulary
from modelkiln.stages.trace import Trace
from modelkiln.store import manifest


@dataclass
class Task:
    """What a user names. It has one step, or one for each target, or none if its model cannot be read."""

    stage: str
    model: str
    artifact: str
    folder: Path
    steps: Sequence[Step]
    after: "Task | None"
    problem: KilnError | None = None

    @property
    def name(self) -> str:
        return f"{self.stage}:{'' if self.model == DEFAULT_MODEL else self.model + '/'}{self.artifact}"

    @property
    def outputs(self) -> list[Path]:
        return [output for step in self.steps for output in step.outputs]

    def chain(self) -> list["Task"]:
        return [*(self.after.chain() if self.after else []), self]

    def check(self) -> None:
        if self.problem:
            raise self.problem
        for step in self.steps:
            step.check()

    def manifests_on_disk(self) -> list[tuple[Path, manifest.Manifest]]:
        """Of this stage, whatever the settings were."""
        paths = self.folder.glob(("*/*" if self.stage == "compile" else "*") + manifest.SUFFIX)
        return [(path, found) for path in sorted(paths) if (found := manifest.read(path)) and found.stage == self.stage]

    def status(self) -> Status:
        if self.problem:
            return Status("stale" if self.manifests_on_disk() else "missing", str(self.problem))
        statuses = [step.status() for step in self.steps]
        return next((status for status in statuses if status != FRESH), FRESH)


@dataclass
class Plan:
    project: Project
    tasks: dict[str, Task] = field(default_factory=dict)
    last_tasks: list[Task] = field(default_factory=list)
    """The last of each artifact."""
    default_tasks: list[Task] = field(default_factory=list)
    """The last of each component at its default precision."""
    notices: dict[str, list[str]] = field(default_factory=dict)
    """What to tell a user who asks for a task."""

    def add(self, last: Task, is_default: bool) -> None:
        self.tasks |= {task.name: task for task in last.chain()}
        self.last_tasks.append(last)
        self.default_tasks += [last] * is_default


def _chain(model: str, artifact: str, folder: Path, stages: Sequence[Sequence[Step]], after: Task | None) -> Task:
    for steps in stages:
        after = Task(steps[0].stage, model, artifact, folder, steps, after)
    assert after is not None
    return after


def _unreadable(plan: Plan, model: Model, component: str, error: Exception) -> Iterator[tuple[Task, bool]]:
    """Tasks that say why they cannot run, so that the rest of the project still builds, lists and cleans."""
    problem = explain(error) if isinstance(error, OSError) else KilnError(str(error))
    root = plan.project.artifacts / model.name
    first = Task("checkpoint", model.name, component, root / component, [], None, problem)
    stages = STAGES[2:3] if component.startswith("tokenizer") else STAGES[2 if component == ONNX_COMPONENT else 1 :]
    for artifact in [f"{component}_{precision}" for precision in PRECISIONS] if "trace" in stages else [component]:
        task = first
        for stage in stages:
            task = Task(stage, model.name, artifact, root / artifact, [], task, problem)
        yield task, artifact == component or artifact.endswith("fp16")


def _backend(build: Build) -> tuple[Backend, list[str]]:
    if build.backend != "auto":
        return BACKENDS[build.backend], []
    backend, why = choose_backend()
    return backend, [f"Backend: {backend.name} ({why}). Choose another with backend=NAME."]


def _compiled(
    plan: Plan, model: str, stages: list[Sequence[Step]], export: Exported, optimize: Optimize, after: Task | None
) -> Task:
    (backend, notices), folder = _backend(export.build), export.folder
    compiles = [Compile(folder, export, optimize, backend, target) for target in export.build.target]
    distinct = list({step.target.name: step for step in compiles}.values())
    last = _chain(model, folder.name, folder, [*stages, distinct], after)
    plan.notices[last.name] = notices
    return last


def _tokenizer(plan: Plan, model: Model, component: Component, context: Context) -> Iterator[tuple[Task, bool]]:
    folder, build = plan.project.artifacts / model.name / component.name, model.builds[component.name]
    vocabulary = Vocabulary(folder, context.part(component.part))
    length = context.token_count(component, build)
    export = ExportTokenizer(folder, vocabulary, build, length)
    yield _chain(model.name, component.name, folder, [[vocabulary], [export]], None), True


def _network(plan: Plan, model: Model, component: Component, context: Context) -> Iterator[tuple[Task, bool]]:
    root, build = plan.project.artifacts / model.name, model.builds[component.name]
    subject = describe(component, build, context)
    checkpoint = Checkpoint(root / component.name, subject)
    first = _chain(model.name, component.name, checkpoint.folder, [[checkpoint]], None)
    backend = _backend(build)[0]
    default = subject.safe_precision if build.precision else backend.default_precision or subject.safe_precision
    for precision in PRECISIONS:
        folder = root / f"{component.name}_{precision}"
        trace = Trace(folder, checkpoint, precision)
        export, optimize = Export(folder, trace), Optimize(folder, trace)
        last = _compiled(plan, model.name, [[trace], [export], [optimize]], export, optimize, first)
        yield last, precision == default


def _onnx_file(plan: Plan, model: Model, place: Place) -> Task:
    folder, build = plan.project.artifacts / model.name / ONNX_COMPONENT, model.builds[ONNX_COMPONENT]
    if model.parts or model.loras:
        raise KilnError(f"{place} is an ONNX file, which takes no parts and no LoRAs. Remove those settings.")
    checkpoint = OnnxCheckpoint(folder, place)
    export = OnnxExport(folder, checkpoint, build)
    optimize = Optimize(folder, export, portable=False)
    return _compiled(plan, model.name, [[checkpoint], [export], [optimize]], export, optimize, None)


def _add_model(plan: Plan, model: Model, locator: Locator) -> None:
    is_onnx = model.source is not None and model.source.text.lower().endswith(".onnx")
    try:
        if model.source and is_onnx:
            return plan.add(_onnx_file(plan, model, locator.locate(model.source)), True)
        pipeline = open_pipeline(model, locator)
    except (KilnError, OSError) as error:
        for name in [ONNX_COMPONENT] if is_onnx else COMPONENT_NAMES:
            for last, is_default in _unreadable(plan, model, name, error):
                plan.add(last, is_default)
        return
    context = Context(
        pipeline, lambda: [Lora(locator.locate(source), scale, pipeline.family) for source, scale in model.loras]
    )
    for component in pipeline.family.components:
        if not context.has(component.part) or (component.needs and not context.has(component.needs)):
            continue
        try:
            chains = list((_network if component.networks else _tokenizer)(plan, model, component, context))
        except (KilnError, OSError) as error:
            chains = list(_unreadable(plan, model, component.name, error))
        for last, is_default in chains:
            plan.add(last, is_default)
            if pipeline.notice:
                plan.notices[last.chain()[0].name] = [pipeline.notice]


def make_plan(project: Project, only: Collection[str] | None = None, may_download: bool = True) -> Plan:
    """`only` names the models to plan, so that the others cost no time and no network."""
    plan, locator = Plan(project), Locator(project, may_download)
    for model in project.models.values():
        if only is None or model.name in only:
            _add_model(plan, model, locator)
    for task in plan.tasks.values():
        for step in task.steps:
            step.memory_budget = project.memory
    return plan
