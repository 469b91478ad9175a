"""Joins doit's tasks to the plan, through each task's `meta`."""

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.builder.task import Task
from modelkiln.config.load import load_project
from modelkiln.config.settings import Project
from modelkiln.plan import Plan
from modelkiln.plan.names import Group
from modelkiln.util import progress


class Invocation(NamedTuple):
    """Holds what it takes to make the same plan again."""

    folder: Path
    overrides: Mapping[str, Any]
    typed_in: Path
    named: Collection[str]
    only_named: bool
    builds: bool
    started: float
    words: Collection[str] = ()
    """These words may name quantized artifacts, which a plan has only on request."""
    groups: Mapping[str, Group] = {}
    """These are the words that stand for one whole model."""

    def project(self) -> Project:
        return load_project(self.folder, self.overrides, self.typed_in, self.named)

    def plan(self, again: bool = False) -> Plan:
        project = self.project()._replace(refresh=False) if again else self.project()
        only = {*self.named, *(group.model or "*" for group in self.groups.values())} if self.only_named else None
        return Plan(project, only, self.builds and not again, self.words)


class Session:
    """Holds what all of modelkiln's tasks in one command share."""

    under_our_command = False
    """Each of our commands sets this while doit loads the dodo.py."""
    has_started_again = False
    """A dodo.py has asked for our commands, and doit has been started a second time with them."""

    def __init__(self, invocation: Invocation, on_demand: bool) -> None:
        self.invocation, self.plan = invocation, invocation.plan()
        self.force = False
        self.is_partial = on_demand and self.under_our_command
        """doit has only the tasks that the command has given it, and none of the user's that could touch our files."""


class Link:
    """Joins one of doit's tasks to the task of the plan, or the group of them, that it stands for."""

    def __init__(self, session: Session, task: Task | None, group: Group | None = None) -> None:
        self.session, self.task, self.group = session, task, group
        self.reason = ""
        self.restored: list[str] = []
        """These lines say what the shared cache supplied before the task's turn came."""
        self.reporter: Any = None

    def reported(self, at_once: bool = False) -> contextlib.AbstractContextManager[None]:
        """Sends this thread's progress and messages to our reporter, or prints the messages under another."""
        if self.reporter and self.task:
            shown: contextlib.AbstractContextManager[None] = self.reporter.following(self.task.name, at_once)
            return shown
        return progress.sent_to(lambda event: print(event) if isinstance(event, progress.Message) else None)


def link_of(task: Any) -> Link | None:
    link: Link | None = (task.meta or {}).get("modelkiln")
    return link
