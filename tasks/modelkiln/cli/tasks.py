"""The plan as doit tasks. These alone keep every output right, under doit's own commands too."""

import contextlib
import os
import sqlite3
import sys
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import doit
from doit.dependency import FileChangedChecker
from doit.exceptions import InvalidDodoFile, TaskFailed

from modelkiln.cli import cleaning, words
from modelkiln.cli.display import Display
from modelkiln.cli.link import Link, Request
from modelkiln.cli.reporter import Reporter
from modelkiln.config.settings import DEFAULT_MODEL
from modelkiln.errors import KilnError, explain
from modelkiln.stages import CHAIN, TRIALS, names, running
from modelkiln.stages.plan import make_plan
from modelkiln.stages.step import Pending
from modelkiln.stages.task import Plan, Task
from modelkiln.store import digests, memo

_DATABASE = ".doit.db.sqlite3"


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
    if link.restored:
        return False
    with link.progress_shown():
        reason = running.why_due(link.task)
    link.reason = "" if link.task.problem else reason or "asked for, though it is fresh"
    if reason is None:
        # The manifest is the authority: what doit forgot, or saw touched, is no reason to run.
        with contextlib.suppress(OSError):
            doit.Globals.dep_manager.save_success(task)
    return reason is None


def _build(link: Link, task: Task) -> bool:
    for line in link.restored:
        link.say(line)
    with link.progress_shown(at_once=True):
        running.run_task(task, link.say, link.force)
    return True


def _look_up(link: Link, task: Task) -> dict[str, list[str]]:
    """Tells doit which further tasks an engine needs: none, if it is fresh or the shared cache has it."""
    with link.progress_shown():
        if (reason := running.why_due(task)) and not link.force:
            link.reason, link.restored = reason, running.restore_engines(task, link.say)
        is_due = link.force or (reason and running.why_due(task))
    return {"task_dep": [earlier.name for earlier in task.after] if is_due else []}


def _act(action: Callable[[Link, Task], Any], link: Link) -> Any:
    assert link.task is not None
    try:
        return action(link, link.task)
    except (KilnError, Pending) as error:
        return TaskFailed(str(error))
    except OSError as error:
        return TaskFailed(str(explain(error)))


def _doit_tasks(link: Link, task: Task) -> Iterator[dict[str, Any]]:
    common = {
        "task_dep": [earlier.name for earlier in task.prerequisites],
        "meta": {"modelkiln": link},
        # With threads, capturing would leave sys.stdout redirected.
        "io": {"capture": False},
        "verbosity": 2,
    }
    if task.spares_chain:
        # A file_dep on weights.pb would make doit write it.
        files, lookups = task.prerequisites[0].outputs, [f"_lookup_{task.name}"]
        yield {"basename": lookups[0], "actions": [(_act, [_look_up, link])], **common}
    else:
        files, lookups = [file for step in task.steps for file in step.sources()], []
    yield {
        "basename": task.name,
        "actions": [(_act, [_build, link])],
        "file_dep": list(map(str, files)),
        "calc_dep": lookups,
        "targets": list(map(str, task.outputs)),
        "uptodate": [(_is_fresh, [link])],
        "clean": [lambda dryrun: cleaning.clean(task, dryrun, every_setting=link.force)],
        **common,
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


def _request(ignore: Collection[str]) -> Request:
    overrides, typed = {key: value for key, value in words.overrides().items() if key not in ignore}, sys.argv[1:]
    return Request(
        Path.cwd(), overrides, words.typed_in(), *words.models_named(typed), words.builds(typed), time.monotonic()
    )


@contextlib.contextmanager
def _planning() -> Iterator[None]:
    try:
        # A single file on the hub is downloaded while planning, and a cluster is surveyed.
        with Display(sys.stderr).line("planning"):
            yield
    except KilnError as error:
        raise InvalidDodoFile(str(error)) from None


def outputs(name: str, ignore: Collection[str] = ()) -> list[Path]:
    """For a dodo.py's `file_dep`: the files that a task writes with the settings of this command line."""
    request, model = _request(ignore), names.model_of(names.completed(name)) or DEFAULT_MODEL
    with _planning():
        task = names.select_one(name, make_plan(replace(request.project(), refresh=False), [model], request.builds))
        if task.problem and request.builds:
            raise task.problem
    return task.outputs


def tasks(ignore: Collection[str] = ()) -> Iterator[dict[str, Any]]:
    """For a dodo.py. `ignore` names the `key=value` words that are that file's own."""
    with _planning():
        plan = (request := _request(ignore)).plan()
    yield from _groups(request, plan)
    for task in plan.tasks.values():
        yield from _doit_tasks(Link(request, plan, task), task)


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
