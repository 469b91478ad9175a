"""Plans and builds on behalf of a call from Python, whose messages go to the log and whose failures are KilnErrors."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from modelkiln.builder.scan import Scan
from modelkiln.builder.task import Task
from modelkiln.config.load import find_project, load_project, working_folder
from modelkiln.config.settings import DEFAULT_MODEL
from modelkiln.errors import KilnError
from modelkiln.live import reported
from modelkiln.plan import Plan, names
from modelkiln.store import memo

_MOST_ATTEMPTS = 4
T = TypeVar("T")


@contextlib.contextmanager
def planned(
    name: str, settings: Mapping[str, Any], builds: bool, folder: Path | None = None
) -> Iterator[tuple[Plan, Task]]:
    """Finds a task, in the project of this folder or of the working folder."""
    if not importlib.util.find_spec("doit"):
        raise KilnError("This installation only loads bundles. Give bundle=FOLDER, or install modelkiln to build.")
    models = [names.model_of(names.completed(name)) or DEFAULT_MODEL]
    with reported():
        here = folder or working_folder()
        plan = Plan(load_project(find_project(here), settings, here, models), models, builds, [name])
        try:
            yield plan, names.select_one(name, plan)
        finally:
            memo.trim()


def open_fresh(plan: Plan, tasks: Sequence[Task], may_build: bool, open_files: Callable[[], T]) -> T:
    """Opens the very files that were found fresh, though another process may be building in the same folder."""
    steps = [step for task in tasks for step in (*task.runtime_needs.values(), *task.steps)]
    files = [file for step in steps for file in (*step.outputs, step.manifest_path, *step.sources)]
    for _ in range(_MOST_ATTEMPTS):
        stale: list[Task] = []
        with contextlib.suppress(memo.ChangedWhileRead):
            with memo.unchanged(files):
                plan.executor.scan = scan = Scan()
                # If a task is fresh, nothing before it matters.
                if not (stale := [task for task in tasks if task.why_due(scan)]):
                    return open_files()
            if not may_build:
                stale[0].check()
                state, reason = stale[0].status(scan)
                raise KilnError(
                    f"{stale[0].name} is {state}: {reason}. Give build=True, or first run "
                    f"`modelkiln {stale[0].name}` with the same settings."
                )
        if may_build:
            plan.executor.build(stale)
    raise KilnError(f"Another process keeps changing {steps[-1].folder}. Give each its own artifacts=FOLDER.")
