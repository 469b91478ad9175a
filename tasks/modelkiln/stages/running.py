"""Carrying tasks out. doit's actions and the Python API both come here."""

from collections.abc import Sequence

from modelkiln.stages.step import FRESH, Say
from modelkiln.stages.task import Task


def why_due(task: Task) -> str | None:
    """None for a task that has nothing to do."""
    if any(step.always_runs for step in task.steps):
        return "a measurement is taken each time"
    return None if (status := task.status()) == FRESH else status.reason


def run_task(task: Task, say: Say, force: bool = False) -> None:
    task.check()
    for step in task.steps:
        if force or len(task.steps) == 1 or step.always_runs or step.status() != FRESH:
            step.run(say, force)


def bring_up_to_date(tasks: Sequence[Task], say: Say) -> None:
    """With all that they need."""
    needed = {each.name: each for wanted in tasks for each in wanted.chain()}.values()
    for task in needed:
        task.check()
    for task in needed:
        if reason := why_due(task):
            say(f"{task.name}: {reason}")
            run_task(task, say)
