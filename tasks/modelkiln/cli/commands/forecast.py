"""Implements `plan`, which shows what a run would do without doing it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from doit.cmd_base import DoitCmdBase

from modelkiln.builder.action import Step
from modelkiln.builder.scan import Scan
from modelkiln.builder.task import Task, with_chains
from modelkiln.cli import tables
from modelkiln.cli.commands.base import Planned, as_json, option
from modelkiln.errors import KilnError, NotFetched, Pending
from modelkiln.stages.plan import Plan
from modelkiln.store import folders
from modelkiln.units import count, human_size, human_time


class _Entry(NamedTuple):
    task: str
    reason: str
    bytes: int | None
    seconds: float | None


def _bytes(step: Step, scan: Scan) -> int:
    """Estimates what a step would write or, for the first of a chain, download."""
    if step.variant and (last := scan.last_record(step)):
        return last.size
    try:
        if not step.needs:
            scan.action(step)
    except NotFetched as missing:
        return missing.size
    return step.disk(scan)


def _entry(task: Task, reason: str, scan: Scan) -> _Entry:
    steps = task.due_steps(scan)
    times = [record.seconds for step in steps if (record := scan.last_record(step))]
    size = None
    with contextlib.suppress(Pending, KilnError):
        size = sum(_bytes(step, scan) for step in steps)
    return _Entry(task.name, reason, size, sum(filter(None, times)) if times else None)


def _table(entries: Sequence[_Entry]) -> Iterator[str]:
    rows = [["task", "disk", "last time"]]
    for entry in entries:
        disk = "?" if entry.bytes is None else human_size(entry.bytes) if entry.bytes else "-"
        rows.append([entry.task, disk, "?" if entry.seconds is None else human_time(entry.seconds)])
    starts = tables.table(rows, right=(1, 2))
    indent = " " * (len(starts[0]) + 2)
    for start, reason in zip(starts, ["why", *(entry.reason for entry in entries)], strict=True):
        yield tables.wrapped(reason, f"{start}  ", indent)


def _totals(plan: Plan, entries: Sequence[_Entry], fresh: int) -> Iterator[str]:
    size, free = sum(entry.bytes or 0 for entry in entries), folders.free_space(plan.project.artifacts)
    yield f"{count(len(entries), 'task')} would run; {fresh} fresh."
    about = "At least" if any(entry.bytes is None for entry in entries) else "About"
    yield f"{about} {human_size(size)} to write; {human_size(free)} free." + " That may not fit: see `gc`." * (
        size > free
    )
    if timed := [entry.seconds for entry in entries if entry.seconds is not None]:
        which = "They" if len(timed) == len(entries) else f"{len(timed)} of them"
        yield f"{which} took {human_time(sum(timed))} last time."


class Forecast(Planned, DoitCmdBase):
    name = "plan"
    doc_purpose = "show what would run and why, with its disk and last time"
    doc_usage = "[TASK ...]"
    cmd_options = (option("json", bool, False, "print the tasks that would run as JSON"),)

    def _execute(self, json: bool) -> Any:
        needed = self.needed_by(self.select(self.sel_tasks or []))
        with self.reading():
            for task in with_chains(needed):
                task.check()
            doubtful = [task for task in needed if task.lookup_after and task.why_due(self.scan)]
            names = {task.name for task in (*needed, *with_chains(doubtful))}
            needed = [task for task in with_chains(needed) if task.name in names]
            # A task that lacks only its companions is fresh once the tasks before it have run.
            due = [task for task in needed if task.due_steps(self.scan)]
            entries = [_entry(task, reason, self.scan) for task in due if (reason := task.why_due(self.scan))]
        if json:
            return print(as_json([entry._asdict() for entry in entries]))
        if not entries:
            return print(f"Nothing to do: {count(len(needed), 'task')} fresh.")
        print(*_table(entries), "", *_totals(self.plan, entries, len(needed) - len(entries)), sep="\n")
        if doubtful:
            print("The shared cache was not asked. An engine that it has spares the tasks before it.")
        return 0
