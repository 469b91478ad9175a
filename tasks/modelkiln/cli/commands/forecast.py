"""Implements `plan`, which shows what a run would do without doing it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from doit.cmd_base import DoitCmdBase

from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Step
from modelkiln.builder.task import Task, with_chains
from modelkiln.cli import tables
from modelkiln.cli.commands.base import PlanningCommand, as_json, option
from modelkiln.errors import KilnError, NotFetched, Pending
from modelkiln.plan import Plan
from modelkiln.store import folders
from modelkiln.util.wording import count, human_size, human_time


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
        disk = "?" if entry.bytes is None else tables.size_cell(entry.bytes)
        rows.append([entry.task, disk, "?" if entry.seconds is None else human_time(entry.seconds)])
    starts = tables.table(rows, right=(1, 2))
    indent = " " * (len(starts[0]) + 2)
    for start, reason in zip(starts, ["why", *(entry.reason for entry in entries)], strict=True):
        yield tables.wrapped(reason, f"{start}  ", indent)


def _totals(plan: Plan, entries: Sequence[_Entry], fresh: int) -> Iterator[str]:
    size, free = sum(entry.bytes or 0 for entry in entries), folders.free_space(plan.project.artifacts)
    yield f"{count(len(entries), 'task')} would run; {fresh} fresh."
    is_known = all(entry.bytes is not None for entry in entries)
    if size:
        written = f"{'About' if is_known else 'At least'} {human_size(size)} to write"
    else:
        written = "Only small files to write" if is_known else "The size of what would be written is not known yet"
    warning = " That may not fit, and `gc` may make room." if size > free else ""
    yield f"{written}; {human_size(free)} free.{warning}"
    if timed := [entry.seconds for entry in entries if entry.seconds is not None]:
        all_of_them = "They" if len(timed) > 1 else "It"
        which = f"{len(timed)} of them" if len(timed) < len(entries) else all_of_them
        yield f"{which} took {human_time(sum(timed))} last time."


class Forecast(PlanningCommand, DoitCmdBase):
    name = "plan"
    doc_purpose = "show what would run and why, with its disk and last time"
    doc_usage = "[TASK ...]"
    cmd_options = (
        option("json", bool, False, "print the tasks that would run as JSON"),
        option("check", bool, False, "exit with 1 if anything would run"),
        option("shared", bool, False, "count as built what the shared cache holds"),
    )

    def _without_shared(self, due: Sequence[Task], asked: Sequence[Task]) -> list[Task]:
        """Leaves out the tasks that the shared cache would supply, and those that only prepare for them."""
        from modelkiln.builder.caches.foresight import Foresight
        from modelkiln.builder.caches.shared import SharedCache

        if not (settings := self.plan.project.cache):
            raise KilnError("--shared asks the shared cache, and none is set. Set `cache`, or leave --shared out.")
        foresight = Foresight(SharedCache(settings))
        left = [task for task in due if not all(map(foresight.held, task.due_steps(self.scan)))]
        goals = [task for task in left if task in asked or any(step.shared_as for step in task.steps)]
        wanted = set(with_chains(goals))
        return [task for task in left if task in wanted]

    def _users_entries(self, selected: Sequence[str]) -> Iterator[_Entry]:
        """Asks doit about the tasks of the user's own dodo.py, as their files are now."""
        by_name = {task.name: task for task in self.task_list}
        wanted = set(self.in_order(selected)) if self.users_tasks else ()
        for task in self.users_tasks:
            is_wanted = task.name in wanted and task.actions and not self.dep_manager.status_is_ignore(task)
            if is_wanted and self.dep_manager.get_status(task, by_name).status != "up-to-date":
                yield _Entry(task.name, "doit does not find it up to date", None, None)

    def _execute(self, json: bool, check: bool, shared: bool) -> int:
        selected = self.select(self.sel_tasks or [])
        needed = self.needed_by(selected)
        with self.reading():
            for task in with_chains(needed):
                task.check()
            doubtful = [task for task in needed if task.lookup_after and task.why_due(self.scan)]
            names = {task.name for task in (*needed, *with_chains(doubtful))}
            needed = [task for task in with_chains(needed) if task.name in names]
            # A task that lacks only its runtime_needs is fresh once the tasks before it have run.
            due = [task for task in needed if task.due_steps(self.scan)]
            fresh = len(needed) - len(due)
            due = self._without_shared(due, self.ours(self.members(selected))) if shared else due
            entries = [_entry(task, reason, self.scan) for task in due if (reason := task.why_due(self.scan))]
        entries += self._users_entries(selected)
        if json:
            print(as_json([entry._asdict() for entry in entries]))
        elif not entries and fresh < len(needed):
            print("Nothing to build: the shared cache has every graph and engine that is not fresh here.")
        elif not entries:
            print(f"Nothing to do: {count(fresh, 'task')} fresh.")
        else:
            print(*_table(entries), "", *_totals(self.plan, entries, fresh), sep="\n")
            if doubtful and not shared:
                print("The shared cache was not asked. If it has an engine, the tasks before that will not run.")
        return int(check and bool(entries))
