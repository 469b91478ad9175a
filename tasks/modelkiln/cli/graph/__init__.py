"""Describes the dependency graph as plain data, and writes it as Mermaid or DOT."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from modelkiln.builder.scan import Scan
from modelkiln.builder.task import Task, with_chains
from modelkiln.util.wording import human_size, human_time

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


def as_mermaid(nodes: Sequence[TaskNode]) -> str:
    def quoted(text: str) -> str:
        return re.sub(r"[^\w :/.,+-]", lambda match: f"#{ord(match[0])};", text)

    captions = {node.id: node.caption.replace(" ", "\N{NO-BREAK SPACE}") for node in nodes}
    lines = [f'{node.id}["{quoted(node.task.name)}<br>{captions[node.id]}"]:::{node.state}' for node in nodes]
    lines += [f"{earlier} --> {node.id}" for node in nodes for earlier in node.after]
    lines += [f"classDef {state} fill:{fill},stroke:{line},color:#111" for state, (fill, line) in COLOURS.items()]
    return "flowchart LR\n" + "".join(f"    {line}\n" for line in lines)


def as_dot(nodes: Sequence[TaskNode]) -> str:
    def quoted(text: str) -> str:
        return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", r"\n") + '"'

    lines = ["rankdir=LR", 'node [shape=box, style="filled,rounded", fontname="sans-serif"]']
    for node in nodes:
        fill, line = COLOURS[node.state]
        label = quoted(f"{node.task.name}\n{node.caption}")
        lines.append(f'{node.id} [label={label}, tooltip={quoted(node.reason)}, fillcolor="{fill}", color="{line}"]')
    lines += [f"{earlier} -> {node.id}" for node in nodes for earlier in node.after]
    return "digraph modelkiln {\n" + "".join(f"    {line};\n" for line in lines) + "}\n"
