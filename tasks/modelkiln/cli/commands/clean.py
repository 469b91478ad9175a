"""Implements `clean`, which chooses the tasks whose files go."""

import contextlib
from typing import Any

from doit import cmd_clean

from modelkiln.builder.task import with_chains
from modelkiln.cli import cleaning
from modelkiln.cli.commands.base import PlanningCommand


class Clean(PlanningCommand, cmd_clean.Clean):
    doc_purpose = "remove what tasks have built"
    doc_description = "With no task named, removes everything that was built, for any settings."

    def clean_tasks(self, tasks: list[Any], dryrun: bool, cleanforget: bool) -> None:
        # doit would announce each of our clean actions, by its name in Python.
        for task in tasks:
            if ours := self.plan.tasks.get(task.name):
                task.clean = lambda _, dryrun, ours=ours: cleaning.clean(ours, dryrun, self.session.force)
        super().clean_tasks(tasks, dryrun, cleanforget)

    def _execute(self, dryrun: bool, cleandep: bool, cleanall: bool, cleanforget: bool, pos_args: list[str]) -> Any:
        selected = self.select(pos_args)
        # A stage's name cleans that stage, at every precision.
        groups = [group for name, group in self.groups().items() if name in pos_args]
        selected += [name for name, task in self.plan.tasks.items() if any(group.has(task) for group in groups)]
        if cleandep:
            selected += [task.name for task in with_chains(self.ours(selected))]
        if cleanall or not selected:
            self.sel_tasks = [*(self.sel_tasks or []), *self.plan.tasks]
            self.session.force = True
        with self.reading():
            self.give_to_doit()
        with contextlib.redirect_stdout(self.outstream):
            return super()._execute(dryrun, cleandep, cleanall, cleanforget, selected)
