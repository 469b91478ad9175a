"""Presents the plan as doit tasks. These alone keep every output right, under doit's own commands too."""

import contextlib
import inspect
import os
import sqlite3
import sys
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NoReturn

import doit
from doit.dependency import FileChangedChecker
from doit.doit_cmd import DoitMain
from doit.exceptions import InvalidDodoFile, TaskFailed

from modelkiln.builder.scan import Scan
from modelkiln.builder.task import Task, with_chains
from modelkiln.cli import cleaning, words
from modelkiln.cli.display import Display
from modelkiln.cli.failures import prepare_streams
from modelkiln.cli.reporter import Reporter
from modelkiln.cli.session import Invocation, Link, Session
from modelkiln.config.load import load_project
from modelkiln.config.settings import DEFAULT_MODEL
from modelkiln.errors import KilnError, Pending, explain, once
from modelkiln.plan import Plan, names, stage_names
from modelkiln.plan.names import Group
from modelkiln.stages import CALIBRATE, CHAIN
from modelkiln.store import digests, memo
from modelkiln.util import progress

_DATABASE = ".doit.db.sqlite3"


class Checker(FileChangedChecker):
    """Tells doit whether a `file_dep` has changed. A kept mtime does not fool it, and it never reads gigabytes."""

    def get_state(self, dep: str, current_state: Any) -> str:
        path = Path(dep)
        return digests.read_whole(path) if path.stat().st_size < 2**16 else str(memo.stamp(path))

    def check_modified(self, file_path: str, file_stat: Any, state: Any) -> bool:
        return bool(state != self.get_state(file_path, state))


def _why_due(link: Link, task: Task) -> str | None:
    executor = link.session.plan.executor
    if not link.session.is_partial:
        # A task of the user's may have written a checkpoint since the last look.
        executor.scan = Scan()
    return task.why_due(executor.scan)


def _is_fresh(task: Any, link: Link, ours: Task) -> bool:
    if link.restored:
        return False
    with link.reported():
        reason = _why_due(link, ours)
    link.reason = "" if ours.problem else reason or "asked for, though it is fresh"
    database = doit.Globals.dep_manager
    if reason is None and (task.file_dep or database.backend.get(task.name, "deps:")):
        # The manifest is the authority: what doit forgot, or saw touched, is no reason to run.
        with contextlib.suppress(OSError):
            database.save_success(task)
    return reason is None


# doit asks for this signature once for each task, and working it out takes longer than reading a manifest.
_is_fresh.__signature__ = inspect.signature(_is_fresh)  # type: ignore[attr-defined]


def _build(link: Link, task: Task) -> None:
    for line in link.restored:
        progress.info(line)
    link.session.plan.executor.run(task, link.session.force)


def _look_up(link: Link, task: Task) -> dict[str, list[str]]:
    """Tells doit which further tasks an engine needs: none, if it is fresh or the shared cache has it."""
    if (reason := _why_due(link, task)) and not link.session.force:
        link.reason, link.restored = reason, link.session.plan.executor.look_up(task)
    is_due = link.session.force or (reason and _why_due(link, task))
    return {"task_dep": [earlier.name for earlier in task.after] if is_due else []}


def _act(action: Callable[[Link, Task], Any], link: Link, ours: Task) -> Any:
    try:
        with link.reported(at_once=action is _build):
            return action(link, ours)
    except (KilnError, Pending, OSError) as error:
        return TaskFailed(str(explain(error)))


def as_doit_tasks(session: Session, task: Task) -> Iterator[dict[str, Any]]:
    """Yields doit's task for one of ours, after a hidden one that asks the shared cache if there is one."""
    link = Link(session, task)
    common = {
        "task_dep": [earlier.name for earlier in task.prerequisites],
        "meta": {"modelkiln": link},
        # With threads, capturing would leave sys.stdout redirected.
        "io": {"capture": False},
        "verbosity": 2,
    }
    own = {"actions": [(_act, [_build, link, task])], "uptodate": [(_is_fresh, [link, task])], **common}
    if task.lookup_after:
        lookup = f"_lookup_{task.name}"
        own["calc_dep"] = [lookup]
        yield {"basename": lookup, "actions": [(_act, [_look_up, link, task])], **common}
    if not session.is_partial:
        # By these, doit orders the user's tasks and ours. A file_dep on weights.pb would make doit write it.
        read = [file for earlier in task.lookup_after for file in earlier.outputs]
        for step in () if read else task.steps:
            read += [*(file for need in step.needs for file in need.outputs), *step.sources]
        written = list(map(str, task.outputs))
        own |= {"file_dep": [file for file in map(str, read) if file not in written], "targets": written}
        own["clean"] = [lambda dryrun: cleaning.clean(task, dryrun, every_setting=session.force)]
    yield {"basename": task.name, **own}


def group_members(group: Group, plan: Plan) -> list[str]:
    """Returns the task that takes each component, at its default precision, as far as the group's stage."""
    stage = group.stage
    lasts = [last for last in plan.default_tasks if group.model in (None, last.model)]
    if stage == CALIBRATE:
        needed = [task for task in with_chains(lasts) if group.has(task)]
        if not (found := needed or [task for task in plan.tasks.values() if group.has(task)]):
            raise KilnError("There is no denoiser to calibrate. `list` shows each model's components.")
        return [task.name for task in found]
    if stage not in CHAIN:
        own = {last.name: f"{stage}:{last.name.partition(':')[2]}" for last in lasts}
        return [name if name in plan.tasks else last for last, name in own.items()]
    stages = CHAIN[: CHAIN.index(stage) + 1]
    return [[task.name for task in last.own_chain if task.stage in stages][-1] for last in lasts]


def as_doit_group(session: Session, name: str, group: Group) -> dict[str, Any]:
    return {
        "basename": name,
        "actions": None,
        "task_dep": [] if session.is_partial else group_members(group, session.plan),
        "doc": f"every component at its default precision, as far as {group.stage}",
        "meta": {"modelkiln": Link(session, None, group)},
    }


def _invocation(ignore: Collection[str], also: Collection[str]) -> Invocation:
    overrides = {key: value for key, value in words.overrides().items() if key not in ignore}
    typed = sys.argv[1:]
    asked = [names.canonical(word) for word in (*typed, *also) if "=" not in word]
    # Only a word that names no component has the settings read a second time.
    which_file = {key: value for key, value in overrides.items() if key == "config"}
    models = once(lambda: load_project(Path.cwd(), which_file, words.typed_in()).models)
    groups = {word: group for word in asked if (group := names.model_group(word, models))}
    named, builds = words.models_named(typed, groups), words.builds(typed)
    return Invocation(Path.cwd(), overrides, words.typed_in(), *named, builds, time.monotonic(), asked, groups)


@contextlib.contextmanager
def _planning() -> Iterator[None]:
    try:
        # A single file on the hub is downloaded while planning, and a cluster is surveyed.
        with Display(sys.stderr).line("planning"):
            yield
    except KilnError as error:
        raise InvalidDodoFile(str(error)) from None


def outputs(name: str, ignore: Collection[str] = ()) -> list[Path]:
    """Returns the files that a task writes with the settings of this command line, for a dodo.py's `file_dep`."""
    with _planning():
        invocation = _invocation(ignore, ())
        model = names.model_of(names.completed(name)) or DEFAULT_MODEL
        plan = Plan(invocation.project()._replace(refresh=False), [model], invocation.builds, [name])
        task = names.select_one(name, plan)
        if task.problem and invocation.builds:
            raise task.problem
    return task.files


def _start_again_with_our_commands() -> NoReturn:
    """Runs the command line afresh, as doit has chosen its command before it loads a dodo.py."""
    os.chdir(words.typed_in())
    Session.has_started_again = True
    sys.exit(DoitMain(extra_config={"COMMAND": words.PLUGINS}).run(sys.argv[1:]))


def tasks(
    ignore: Collection[str] = (), on_demand: bool = False, also: Collection[str] = (), commands: bool = False
) -> Iterator[dict[str, Any]]:
    """Yields modelkiln's tasks, for a dodo.py. `ignore` names the `key=value` words that are that file's own.

    With `on_demand`, our commands make only the tasks that they need, so the dodo.py does not see them all.
    `also` names the quantized artifacts and whole models, as in `compile:anime`, that the file's own tasks depend on.
    With `commands`, `doit` has modelkiln's commands, such as `plan` and `watch`.
    """
    if commands and not (Session.under_our_command or Session.has_started_again):
        _start_again_with_our_commands()
    with _planning():
        session = Session(_invocation(ignore, also), on_demand)
        groups = {stage: Group(stage) for stage in stage_names(of_models=False) if stage != CALIBRATE}
        groups |= session.invocation.groups
        found = [as_doit_group(session, name, group) for name, group in groups.items()]
        for task in () if session.is_partial else session.plan.tasks.values():
            found += as_doit_tasks(session, task)
    yield from found


def _database() -> str:
    """Returns the path of doit's database. It holds nothing of ours, so a damaged or unwritable one is no error."""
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
    """Returns a dodo.py's DOIT_CONFIG. doit's database matters only to tasks that the file adds itself."""
    prepare_streams()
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
