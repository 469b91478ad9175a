"""The plan as doit tasks. These alone keep every output right, under doit's own commands too."""

import contextlib
import os
import sqlite3
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import doit
from doit import doit_cmd
from doit.dependency import FileChangedChecker
from doit.exceptions import InvalidDodoFile, TaskFailed

from modelkiln.cli import cleaning, names
from modelkiln.cli.reporter import Reporter
from modelkiln.config.load import load_project
from modelkiln.errors import KilnError, explain
from modelkiln.stages import CHAIN, TRIALS
from modelkiln.stages.plan import make_plan
from modelkiln.stages.step import FRESH, Pending
from modelkiln.stages.task import Plan, Task
from modelkiln.store import digests, memo

_DATABASE = ".doit.db.sqlite3"


@dataclass(frozen=True)
class Request:
    """What it takes to make the same plan again."""

    folder: Path
    overrides: Mapping[str, Any]
    typed_in: Path
    named: Collection[str]
    only_named: bool
    builds: bool

    def plan(self, again: bool = False) -> Plan:
        project = load_project(self.folder, self.overrides, self.typed_in, self.named)
        project = replace(project, refresh=False) if again else project
        return make_plan(project, self.named if self.only_named else None, self.builds)


@dataclass
class Link:
    """Joins a doit task to the plan, in the task's `meta`."""

    request: Request
    plan: Plan
    task: Task | None
    force: bool = False
    reason: str = ""
    say: Any = print


class Checker(FileChangedChecker):
    """For `file_dep`: never fooled by a kept mtime, and never reading gigabytes."""

    def _state(self, dep: str) -> str:
        path = Path(dep)
        return digests.read_whole(path) if path.stat().st_size < 2**16 else str(memo.stamp(path))

    def check_modified(self, file_path: str, file_stat: Any, state: Any) -> bool:
        return bool(state != self._state(file_path))

    def get_state(self, dep: str, current_state: Any) -> str:
        return self._state(dep)


def _is_fresh(task: Any, link: Link) -> bool:
    assert link.task is not None
    if any(step.always_runs for step in link.task.steps):
        return False
    status = link.task.status()
    link.reason = "" if status == FRESH or link.task.problem else status.reason
    if status == FRESH:
        # The manifest is the authority: what doit forgot, or saw touched, is no reason to run.
        with contextlib.suppress(OSError):
            doit.Globals.dep_manager.save_success(task)
    return status == FRESH


def _run(link: Link) -> Any:
    assert link.task is not None
    try:
        link.task.check()
        for step in link.task.steps:
            if link.force or len(link.task.steps) == 1 or step.always_runs or step.status() != FRESH:
                step.run(link.say, link.force)
    except (KilnError, Pending) as error:
        return TaskFailed(str(error))
    except OSError as error:
        return TaskFailed(str(explain(error)))
    return True


def _doit_task(link: Link, task: Task) -> dict[str, Any]:
    return {
        "basename": task.name,
        "actions": [(_run, [link])],
        "file_dep": [str(file) for step in task.steps for file in step.sources()],
        "targets": [str(file) for file in task.outputs],
        "task_dep": [earlier.name for earlier in task.after],
        "uptodate": [(_is_fresh, [link])],
        "clean": [lambda dryrun: cleaning.clean(task, dryrun, every_setting=link.force)],
        "meta": {"modelkiln": link},
        # With threads, capturing would leave sys.stdout redirected.
        "io": {"capture": False},
        "verbosity": 2,
    }


def _last_up_to(stage: str, last: Task, plan: Plan) -> str:
    if stage in TRIALS:
        own = f"{stage}:{last.name.partition(':')[2]}"
        return own if own in plan.tasks else last.name
    return [task.name for task in last.chain() if CHAIN.index(task.stage) <= CHAIN.index(stage)][-1]


def _groups(request: Request, plan: Plan) -> Iterator[dict[str, Any]]:
    for stage in CHAIN + TRIALS:
        members = [_last_up_to(stage, last, plan) for last in plan.default_tasks]
        yield {
            "basename": stage,
            "actions": None,
            "task_dep": members,
            "doc": f"every component at its default precision, as far as {stage}",
            "meta": {"modelkiln": Link(request, plan, None)},
        }


def tasks(ignore: Collection[str] = ()) -> Iterator[dict[str, Any]]:
    """For a dodo.py. `ignore` names the `key=value` words that are that file's own."""
    overrides = {key: value for key, value in (doit_cmd._CMDLINE_VARS or {}).items() if key not in ignore}
    typed_in = Path(doit.get_initial_workdir() or Path.cwd())
    request = Request(Path.cwd(), overrides, typed_in, *names.models_named(sys.argv[1:]), names.builds(sys.argv[1:]))
    try:
        plan = request.plan()
    except KilnError as error:
        raise InvalidDodoFile(str(error)) from None
    yield from _groups(request, plan)
    for task in plan.tasks.values():
        yield _doit_task(Link(request, plan, task), task)


def _database() -> str:
    """Nothing of ours is lost with it, so a damaged or unwritable one is not worth an error."""
    path = Path(_DATABASE)
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        return ":memory:"
    try:
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute("create table if not exists doit (task_id text not null primary key, task_data json)")
            database.execute("select * from doit").fetchall()
    except sqlite3.OperationalError:
        return ":memory:"
    except sqlite3.DatabaseError:
        path.unlink(missing_ok=True)
    return _DATABASE


def doit_config(remember: bool = True) -> dict[str, Any]:
    """For a dodo.py's DOIT_CONFIG. doit's database matters only to tasks that the file adds itself."""
    return {
        "default_tasks": ["compile"],
        "check_file_uptodate": Checker,
        "reporter": Reporter,
        # The work is in child processes already, and doit hangs when one of its own is killed.
        "par_type": "thread",
        # The other backends lose records when two builds share a folder.
        "backend": "sqlite3",
        "dep_file": _database() if remember else ":memory:",
    }
