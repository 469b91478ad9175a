"""Implements `info`, which says why one task would run."""

from typing import Any

from doit import cmd_info

from modelkiln.builder.scan import FRESH, Scan
from modelkiln.builder.task import Task
from modelkiln.cli.commands.base import Planned
from modelkiln.cli.words import shown
from modelkiln.errors import KilnError
from modelkiln.models import EXAMPLE_ARTIFACT


def _explanation(task: Task, scan: Scan) -> tuple[str, bool]:
    """Says why a task and those before it would run, and whether none would."""
    is_enough = task.lookup_after and task.status(scan) == FRESH
    statuses = {each.name: each.status(scan) for each in ([*task.prerequisites, task] if is_enough else task.chain)}
    own, width = statuses[task.name], max(map(len, statuses))
    lines = [f"{task.name} is {own.state}" + ("" if own == FRESH else f": {own.reason}"), ""]
    for name, status in statuses.items():
        lines.append(f"  {name:{width}}  {status.state:7}  {'' if status == FRESH else status.reason}".rstrip())
    lines += ["", *(f"output: {shown(output)}" for output in task.outputs)]
    return "\n".join(lines) + "\n", all(status == FRESH for status in statuses.values())


class Info(Planned, cmd_info.Info):
    doc_purpose = "say why a task would run"

    def _execute(self, pos_args: list[str], hide_status: bool) -> Any:
        if len(selected := self.select(pos_args)) != 1:
            raise KilnError(f"`info` takes one task, as in: info compile:{EXAMPLE_ARTIFACT}")
        if hide_status or selected[0] not in self.plan.tasks:
            self.give_to_doit()
            return super()._execute(selected, hide_status)
        with self.reading():
            text, all_fresh = _explanation(self.plan.tasks[selected[0]], self.scan)
        self.outstream.write(text)
        return 0 if all_fresh else 1
