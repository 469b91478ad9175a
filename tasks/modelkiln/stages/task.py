"""Tasks, which users name, and the plan that holds them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from modelkiln.config.settings import DEFAULT_MODEL, Project
from modelkiln.errors import KilnError
from modelkiln.stages import PRODUCTS
from modelkiln.stages.step import FRESH, Status, Step
from modelkiln.stages.workshop import Workshop
from modelkiln.store import manifest


def task_name(stage: str, model: str, artifact: str) -> str:
    if stage in PRODUCTS:
        return stage if model == DEFAULT_MODEL else f"{stage}:{model}"
    return f"{stage}:{'' if model == DEFAULT_MODEL else model + '/'}{artifact}"


@dataclass
class Task:
    """It has one step, or one for each target, or none if it has a `problem`."""

    stage: str
    model: str
    artifact: str
    folder: Path
    steps: Sequence[Step]
    after: Sequence["Task"]
    problem: KilnError | None = None
    spares_chain: bool = False
    """Whether the shared cache may supply it, so that the tasks after `checkpoint` run only if that fails."""

    @cached_property
    def name(self) -> str:
        return task_name(self.stage, self.model, self.artifact)

    @property
    def outputs(self) -> list[Path]:
        return [output for step in self.steps for output in step.outputs]

    @property
    def size(self) -> int:
        """Of its outputs on disk."""
        return sum(file.stat().st_size for file in self.outputs if file.is_file())

    def chain(self) -> list["Task"]:
        """Everything that it needs, in an order that can run, and then itself."""
        return [*with_chains(self.after), self]

    @property
    def prerequisites(self) -> list["Task"]:
        """The tasks that come directly before it in any case."""
        if self.spares_chain:
            return self.chain()[:1]
        return [each for task in self.after for each in (*(task.after if task.spares_chain else ()), task)]

    def check(self) -> None:
        if self.problem:
            raise self.problem
        for step in self.steps:
            step.check()

    def manifests_on_disk(self) -> list[tuple[Path, manifest.Manifest]]:
        """Of this stage, whatever the settings were."""
        return manifest.find(self.folder, self.stage)

    def status(self) -> Status:
        if self.problem:
            return Status("stale" if self.manifests_on_disk() else "missing", str(self.problem))
        statuses = [step.status() for step in self.steps]
        return next((status for status in statuses if status != FRESH), FRESH)

    def summary(self) -> list[str]:
        records = [(step, manifest.read(step.manifest_path)) for step in self.steps]
        return [line for step, record in records if record for line in step.summary(record.stats)]


def with_chains(tasks: Sequence[Task]) -> list[Task]:
    return list({each.name: each for task in tasks for each in task.chain()}.values())


@dataclass
class Plan:
    project: Project
    workshop: Workshop
    tasks: dict[str, Task] = field(default_factory=dict)
    last_tasks: list[Task] = field(default_factory=list)
    """The last of each artifact's chain."""
    default_tasks: list[Task] = field(default_factory=list)
    """Those of them that are at their component's default precision."""
    notices: dict[str, list[str]] = field(default_factory=dict)
    """What to tell a user who asks for a task."""

    def add(self, task: Task) -> Task:
        self.tasks[task.name] = task
        for step in task.steps:
            step.workshop = self.workshop
        return task

    def add_steps(self, model: str, steps: Sequence[Step], *after: Task) -> Task:
        folder = steps[0].folder
        return self.add(Task(steps[0].stage, model, folder.name, folder, steps, after))

    def steps_of(self, stage: str, model: str, artifact: str) -> Sequence[Step]:
        task = self.tasks.get(task_name(stage, model, artifact))
        return task.steps if task else ()

    def end_with(self, last: Task, is_default: bool) -> None:
        self.last_tasks.append(last)
        self.default_tasks += [last] * is_default
