"""Defines tasks, which are what users name."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from modelkiln.builder.scan import FRESH, Scan, Status
from modelkiln.builder.step import Step
from modelkiln.errors import KilnError, explain
from modelkiln.store import manifest, memo, path_limits


class Task:
    """Holds one step, or one for each target. They are made on first use, so an unwanted task costs nothing."""

    def __init__(
        self,
        name: str,
        stage: str,
        root: Path,
        artifact: str,
        make_steps: Callable[[], Sequence[Step]],
        task_of: Callable[[Step], "Task"],
        earlier: Sequence["Task"],
    ) -> None:
        """`earlier` has the stages before it in its artifact, for the case that a fault leaves it with no steps."""
        self.name, self.stage, self.root, self.model, self.artifact = name, stage, root, root.name, artifact
        self._make_steps, self._task_of, self._earlier = make_steps, task_of, earlier
        self.notices: Callable[[], Sequence[str]] = tuple
        """A user who asks for the task is told these."""
        self.is_on_request = False
        """No pattern matches it by chance."""

    @cached_property
    def folder(self) -> Path:
        return self.root / self.artifact

    @cached_property
    def _outcome(self) -> Sequence[Step] | KilnError:
        try:
            return self._make_steps()
        except (KilnError, OSError) as error:
            return explain(error)

    @property
    def problem(self) -> KilnError | None:
        """Returns the reason why it has no steps. The rest of the project still builds, lists and cleans."""
        return self._outcome if isinstance(self._outcome, KilnError) else None

    @property
    def steps(self) -> Sequence[Step]:
        return () if isinstance(self._outcome, KilnError) else self._outcome

    @cached_property
    def after(self) -> Sequence["Task"]:
        """Returns the tasks of the steps that its own steps depend on."""
        if self.problem:
            return self._earlier
        earlier = (other for step in self.steps for other in (*step.after, *step.needs, *step.runtime_needs.values()))
        return [task for task in dict.fromkeys(map(self._task_of, earlier)) if task is not self]

    @cached_property
    def lookup_after(self) -> Sequence["Task"]:
        """Returns the tasks after which the shared cache is asked for it. The others run only if that has nothing."""
        if not any(step.spares_earlier for step in self.steps):
            return ()
        return [task for task in self.chain if not task.after and not any(step.shared_as for step in task.steps)]

    @cached_property
    def prerequisites(self) -> Sequence["Task"]:
        """Returns the tasks that come directly before it whatever the shared cache has."""
        # doit starts the nearest tasks first, so naming these again would take them out of the stages' order.
        implied = {further for earlier in self.after for further in earlier.prerequisites}
        return self.lookup_after or [*self.after[:1], *(task for task in self.after[1:] if task not in implied)]

    @cached_property
    def chain(self) -> list["Task"]:
        """Returns all that it needs, in an order that can run, and then itself."""
        return [*with_chains(self.after), self]

    @cached_property
    def own_chain(self) -> list["Task"]:
        """Returns the nearest task of each stage in its chain, which leaves out those of other artifacts."""
        nearest, waiting = dict[str, Task](), [self]
        for task in waiting:
            if task.stage not in nearest:
                nearest[task.stage] = task
                waiting += task.after
        return [task for task in self.chain if nearest.get(task.stage) is task]

    @property
    def outputs(self) -> list[Path]:
        return [output for step in self.steps for output in step.outputs]

    @property
    def runtime_needs(self) -> dict[Path, Step]:
        """Returns the files of earlier tasks without which its outputs are of no use."""
        return {file: writer for step in self.steps for file, writer in step.runtime_needs.items()}

    @property
    def files(self) -> list[Path]:
        """Returns all that a user of its result needs."""
        return [*self.outputs, *self.runtime_needs]

    @property
    def size(self) -> int:
        """Returns the size of its outputs on disk."""
        return sum(stamp[2] for file in self.outputs if (stamp := memo.stamp_if_present(file)))

    def check(self) -> None:
        """Refuses a task that cannot succeed."""
        if refusal := self.problem or next((step.refusal for step in self.steps if step.refusal), None):
            raise refusal
        path_limits.refuse_long_paths(self.outputs)

    def manifests_on_disk(self) -> list[tuple[Path, manifest.Manifest]]:
        """Returns the manifests of its stage, whatever the settings were."""
        return manifest.find(self.folder, self.stage)

    def status(self, scan: Scan) -> Status:
        if self.problem:
            return Status("stale" if self.manifests_on_disk() else "missing", str(self.problem))
        own = (status for status in map(scan.status, self.steps) if status != FRESH)
        return next(own, None) or self.status_of_runtime_needs(scan)

    def status_of_runtime_needs(self, scan: Scan) -> Status:
        for file, step in self.runtime_needs.items():
            if (status := scan.status(step)) != FRESH:
                return Status("stale", f"its {file.name} is {status.state} ({status.reason})")
        return FRESH

    def warnings(self, scan: Scan) -> list[str]:
        """Returns what the user is told once the task is up to date."""
        recorded = [record.stats.get("warning") for record in filter(None, map(scan.record, self.steps))]
        return [*filter(None, recorded), *(text for step in self.steps for text in step.warnings())]

    def due_steps(self, scan: Scan) -> list[Step]:
        return [step for step in self.steps if step.always_runs or scan.status(step) != FRESH]

    def why_due(self, scan: Scan) -> str | None:
        """Returns None for a task that has nothing to do."""
        if any(step.always_runs for step in self.steps):
            return "a measurement is taken each time"
        return None if (status := self.status(scan)) == FRESH else status.reason


def with_chains(tasks: Sequence[Task]) -> list[Task]:
    return list(dict.fromkeys(link for task in tasks for link in task.chain))
