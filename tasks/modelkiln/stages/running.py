"""Carrying tasks out. doit's actions and the Python API both come here."""

import contextlib
import contextvars
import threading
from collections.abc import Sequence

from modelkiln.errors import KilnError
from modelkiln.progress import Say
from modelkiln.stages.compile import Compile
from modelkiln.stages.step import FRESH, Pending, Step
from modelkiln.stages.task import Task, with_chains


def why_due(task: Task) -> str | None:
    """None for a task that has nothing to do."""
    if any(step.always_runs for step in task.steps):
        return "a measurement is taken each time"
    return None if (status := task.status()) == FRESH else status.reason


def due_steps(task: Task) -> list[Step]:
    return [step for step in task.steps if step.always_runs or step.status() != FRESH]


def restore_engines(task: Task, say: Say) -> list[str]:
    """Takes from the shared cache what it has for a task that `spares_chain`. Returns a line for each engine."""
    lines = []
    for step in task.steps:
        # The chain meets any such fault again, and reports it under the right task.
        with contextlib.suppress(Pending, KilnError):
            if isinstance(step, Compile) and step.status() != FRESH:
                step.check()
                step.export.fetch(say)
                if all(each.status() == FRESH or each.restore(say) for each in step.graphs()) and step.restore(say):
                    lines.append(f"{step.label} taken from the cache")
                    step.export.discard_if_outdated()
    return lines


def _run_side_by_side(steps: Sequence[Step], say: Say, force: bool) -> None:
    """Threads that an interrupt does not wait for. One step's failure leaves the others to finish."""
    failures: list[Exception] = []

    def run(step: Step) -> None:
        try:
            step.run(say, force)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=contextvars.copy_context().run, args=[run, s], daemon=True) for s in steps]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]


def run_task(task: Task, say: Say, force: bool = False) -> None:
    task.check()
    due = task.steps if force else due_steps(task)
    if len(due) > 1 and task.stage == "compile" and due[0].workshop.fleet:
        _run_side_by_side(due, say, force)
    else:
        for step in due:
            step.run(say, force)


def bring_up_to_date(tasks: Sequence[Task], say: Say) -> None:
    """With all that they need."""
    done: set[str] = set()

    def visit(task: Task) -> None:
        if task.name in done:
            return
        done.add(task.name)
        for earlier in task.prerequisites:
            visit(earlier)
        if task.spares_chain:
            for line in restore_engines(task, say):
                say(f"{task.name}: {line}")
            for earlier in task.after if why_due(task) else ():
                visit(earlier)
        if reason := why_due(task):
            say(f"{task.name}: {reason}")
            run_task(task, say)

    for task in with_chains(tasks):
        task.check()
    for task in tasks:
        visit(task)
