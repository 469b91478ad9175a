"""Implements `watch`, which builds again whenever a checkpoint or the settings have been saved."""

import contextlib
import gc
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from doit import cmd_run
from doit.cmd_base import DoitCmdBase

from modelkiln.builder.task import Task, with_chains
from modelkiln.cli import words
from modelkiln.cli.commands.base import PlanningCommand, option
from modelkiln.cli.session import Session
from modelkiln.cli.tasks import group_members
from modelkiln.errors import KilnError, explain
from modelkiln.plan import Plan, names
from modelkiln.sources.hub import pins
from modelkiln.sources.local_files import files_of
from modelkiln.sources.locate import NotDownloaded
from modelkiln.sources.training import saving
from modelkiln.store import memo
from modelkiln.util.wording import first_few

# Polled, because a trainer on another machine causes no file events on this one.
_POLL = 0.25
Snapshot = dict[Path, memo.Stamp]


def _log(text: str) -> None:
    print(f"[{time.strftime('%H:%M:%S')}] {text}", flush=True)


def _is_settle(word: str) -> bool:
    """Says whether a word is that option, which may be cut short."""
    return word.startswith("--se") and "--settle".startswith(word)


def _run_command() -> list[str]:
    """Returns this command line as a build's. A new process sees new libraries, and gives its memory back."""
    typed = sys.argv[1:]
    program = [sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(typed)]]
    typed[typed.index("watch")] = "run"
    pairs = zip(["", *typed], typed, strict=False)
    return program + [word for before, word in pairs if not _is_settle(before) and not _is_settle(word.split("=")[0])]


def _build() -> bool:
    command = _run_command()
    with subprocess.Popen(command, cwd=words.typed_in(), stdin=subprocess.DEVNULL, start_new_session=True) as build:
        try:
            return build.wait() == 0
        except KeyboardInterrupt:
            # The build is given time to clear its live lines.
            with contextlib.suppress(subprocess.TimeoutExpired):
                if sys.platform != "win32":  # On Windows, it shares the console and has had the Ctrl-C too.
                    build.send_signal(signal.SIGINT)
                build.wait(2)
            build.kill()
            raise


def _models_of(tasks: Sequence[Task], plan: Plan) -> set[str]:
    # A bundle that cannot be planned has no tasks before it, and the cause may lie in a model that it includes.
    bundles = [plan.project.models[task.model].bundle for task in tasks if task.stage == "bundle"]
    return {task.model for task in tasks}.union(*(bundle.include for bundle in bundles))


class _Watcher:
    def __init__(self, session: Session, select: Callable[[Plan], list[Task]], settle: float) -> None:
        """`select` gives the tasks that the command line stands for in a plan, which change with the settings."""
        self._invocation, self._select, self._settle = session.invocation, select, settle
        self._models = _models_of(select(session.plan), session.plan)
        self._settings = session.plan.project.file

    def snapshot(self) -> Snapshot:
        try:
            models = [model for name, model in self._invocation.project().models.items() if name in self._models]
        except KilnError:
            models = []
        files = [file for model in models for file in files_of(model, only_newest=True)]
        return saving.stamps([self._settings, self._settings.with_name(pins.FILE_NAME), *files])

    def _plan_again(self) -> str | None:
        """Follows the models that a build would now read, and says what it would only fail on."""
        try:
            plan = self._invocation.plan(again=True)
            tasks = self._select(plan)
            self._models |= _models_of(tasks, plan)
            for task in tasks:
                if task.problem and not isinstance(task.problem, NotDownloaded):
                    raise task.problem
                for step in task.steps:
                    saving.require_whole(step.sources)
        except (KilnError, OSError) as error:
            return str(explain(error))
        return None

    def _at_rest(self, seen: Snapshot) -> Snapshot:
        """Waits until nothing has changed for a while, and nothing that did change is open for writing."""
        latest, since, told = self.snapshot(), time.monotonic(), None
        while True:
            time.sleep(_POLL)
            if (now := self.snapshot()) != latest:
                latest, since = now, time.monotonic()
            elif time.monotonic() - since >= self._settle:
                if not (writer := saving.writer_of([file for file in now if now[file] != seen.get(file)])):
                    return now
                if writer != told:
                    _log(f"Waiting: {writer}.")
                told, since = writer, time.monotonic()

    def run(self) -> None:
        seen: Snapshot = {}
        whole: Snapshot = {}
        while True:
            seen = self._at_rest(seen)
            if mixed := saving.half_saved(whole, seen):
                _log(f"Waiting: {mixed}. If that is all, start `watch` again.")
            elif problem := self._plan_again():
                _log(f"Waiting: {problem}")
            elif self.snapshot() == seen:
                whole = seen
                _log("Up to date. Watching; Ctrl-C stops." if _build() else "The build failed. Still watching.")
            memo.trim()
            gc.collect()  # Commands leave old plans to the end of the process, which this one may never reach.
            while (now := self.snapshot()) == seen:
                time.sleep(_POLL)
            changed = [words.shown(file) for file in {**now, **seen} if now.get(file) != seen.get(file)]
            _log(f"Changed: {first_few(changed, 1)}")


class Watch(PlanningCommand, DoitCmdBase):
    doc_purpose = "build again whenever the weights or settings are saved"
    doc_usage = "[TASK ...]"
    cmd_options = (
        option("settle", float, 2.0, "the seconds for which files must stay unchanged [default: %(default)s]"),
        cmd_run.opt_num_process,
        cmd_run.opt_continue,
    )

    def _selector(self, typed: Sequence[str]) -> Callable[[Plan], list[Task]]:
        """Returns a function that finds the tasks for these words in a later plan, which may have other models."""
        selected = self.select(typed)
        reached = self.in_order(selected)
        self.needed_by(selected)  # This refuses settings that go to no model.
        groups = [group for name, group in self.groups().items() if name in reached]
        users = [task.name for task in self.users_tasks if task.name in selected]
        named = [*typed, *self.in_order(users)]

        def select(plan: Plan) -> list[Task]:
            found = [name for name in named if name in plan.tasks]
            found += [name for group in groups for name in group_members(group, plan)]
            for pattern in (word for word in typed if "*" in word):
                with contextlib.suppress(KilnError):  # It may match only tasks of a dodo.py.
                    found += names.select([pattern], plan, plan.tasks)
            return with_chains([plan.tasks[name] for name in found])

        return select

    def _execute(self, settle: float) -> Any:
        if not 0 <= settle < float("inf"):
            raise KilnError(f"--settle {settle} is not a time. Give 0 or more seconds.")
        select = self._selector(self.sel_tasks or [])
        for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            _Watcher(self.session, select, settle).run()
        _log("Stopped.")
        return 128 + signal.SIGINT
