"""Implements `info`, which says whether tasks are fresh, and why not."""

from collections.abc import Iterator, Mapping, Sequence

from doit import cmd_info

from modelkiln.builder.scan import FRESH, Scan, Status
from modelkiln.builder.task import Task
from modelkiln.cli import tables
from modelkiln.cli.commands.base import PlanningCommand
from modelkiln.cli.words import shown
from modelkiln.util.wording import count


def _statuses(tasks: Sequence[Task], scan: Scan) -> dict[Task, Status]:
    """Returns the state of these tasks and of those before them. With a shared cache, a fresh engine needs few."""
    statuses: dict[Task, Status] = {}
    for task in tasks:
        is_spared = task.lookup_after and task.status(scan) == FRESH
        statuses |= {other: other.status(scan) for other in ([*task.prerequisites, task] if is_spared else task.chain)}
    return statuses


def _explanation(tasks: Sequence[Task], statuses: Mapping[Task, Status]) -> Iterator[str]:
    due = {task for task, status in statuses.items() if status != FRESH}
    if len(tasks) == 1:
        own, listed = statuses[tasks[0]], set(statuses)
        yield f"{tasks[0].name} is {own.state}" + ("" if own == FRESH else f": {own.reason}")
    else:
        listed = {*tasks, *due}
        total = count(len(statuses), "task")
        yield f"{len(due)} of {total} would run." if due else f"All {total} are fresh."
    rows = [[task.name, state, why if task in due else ""] for task, (state, why) in statuses.items() if task in listed]
    yield from ("", *tables.table(rows, indent="  "), "")


class Info(PlanningCommand, cmd_info.Info):
    doc_purpose = "say whether tasks are fresh, and why not"
    doc_usage = "[TASK ...]"

    def _execute(self, hide_status: bool) -> int:
        selected = self.select(self.sel_tasks or [])
        code = 0
        with self.reading():
            names = self.members(selected)
            ours = self.ours(names)
            if ours and not hide_status:
                statuses = _statuses(ours, self.scan)
                print(*_explanation(ours, statuses), sep="\n")
                code = int(any(status != FRESH for status in statuses.values()))
        for task in ours:
            for output in task.outputs:
                print(f"output: {shown(output)}")
        for task in self.users_tasks:
            if task.name in names:
                self.give_to_doit()
                code |= super()._execute([task.name], hide_status)
        return code
