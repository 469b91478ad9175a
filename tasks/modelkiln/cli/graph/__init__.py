"""Describes the dependency graph as plain data, for the modules that draw it."""

from collections.abc import Sequence
from typing import NamedTuple

from modelkiln.builder.scan import Scan
from modelkiln.builder.task import Task, with_chains
from modelkiln.util.units import human_size, human_time

COLOURS = {"fresh": ("#d9f2e1", "#1a7f43"), "stale": ("#fdecc2", "#a86a00"), "missing": ("#f1f2f4", "#7b828c")}
"""These are each state's fill and outline."""


class TaskNode(NamedTuple):
    id: str
    task: Task
    state: str
    reason: str
    cost: str
    after: list[str]

    @property
    def caption(self) -> str:
        return ", ".join(filter(None, [self.state, self.cost]))


def _cost(task: Task, scan: Scan) -> str:
    times = [record.seconds for step in task.steps if (record := scan.record(step))]
    return f"{human_size(size)}, {human_time(sum(filter(None, times)))}" if (size := task.size) else ""


def _directly_before(task: Task) -> list[Task]:
    """Returns the tasks that a task depends on, without those that it also reaches through another."""
    implied = {further for earlier in task.after for further in earlier.chain[:-1]}
    return [earlier for earlier in task.after if earlier not in implied]


def nodes_of(tasks: Sequence[Task], scan: Scan) -> list[TaskNode]:
    """Returns a node for each of these tasks, and for all that they need."""
    ids = {task: f"n{number}" for number, task in enumerate(with_chains(tasks))}
    after = {task: [ids[other] for other in _directly_before(task)] for task in ids}
    return [TaskNode(ids[task], task, *task.status(scan), _cost(task, scan), after[task]) for task in ids]
