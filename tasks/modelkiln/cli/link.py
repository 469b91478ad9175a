"""What joins a doit task to the plan, in the task's `meta`."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.cli.display import Display
from modelkiln.config.load import load_project
from modelkiln.config.settings import Project
from modelkiln.progress import Say
from modelkiln.stages.plan import make_plan
from modelkiln.stages.task import Plan, Task


class Request(NamedTuple):
    """What it takes to make the same plan again."""

    folder: Path
    overrides: Mapping[str, Any]
    typed_in: Path
    named: Collection[str]
    only_named: bool
    builds: bool
    made_at: float

    def project(self) -> Project:
        return load_project(self.folder, self.overrides, self.typed_in, self.named)

    def plan(self, again: bool = False) -> Plan:
        project = replace(self.project(), refresh=False) if again else self.project()
        return make_plan(project, self.named if self.only_named else None, self.builds and not again)


@dataclass
class Link:
    request: Request
    plan: Plan
    task: Task | None
    """None for a group."""
    force: bool = False
    reason: str = ""
    restored: list[str] = field(default_factory=list)
    """What the shared cache supplied before the task's turn came."""
    say: Say = print
    display: Display | None = None

    def progress_shown(self, at_once: bool = False) -> contextlib.AbstractContextManager[None]:
        return self.display.line(self.task.name, at_once) if self.display and self.task else contextlib.nullcontext()


def link_of(task: Any) -> Any:
    return (task.meta or {}).get("modelkiln")
