"""Implements `watch`, which builds again whenever a checkpoint or the settings have been saved."""

import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from doit import cmd_run
from doit.cmd_base import DoitCmdBase

from modelkiln.builder.task import Task, with_chains
from modelkiln.checkpoints import saving
from modelkiln.checkpoints.local_files import files_of
from modelkiln.checkpoints.locate import NotDownloaded
from modelkiln.cli import words
from modelkiln.cli.commands.base import Planned, option
from modelkiln.cli.session import Invocation
from modelkiln.errors import KilnError, explain

# Polled, because a trainer on another machine causes no file events on this one.
_POLL = 0.25
Snapshot = dict[Path, object]


def _log(text: str) -> None:
    print(f"[{time.strftime('%H:%M:%S')}] {text}", flush=True)


def _run_command() -> list[str]:
    """Returns this command line as a build's. A new process sees new libraries, and gives its memory back."""
    typed = sys.argv[1:]
    program = [sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(typed)]]
    typed[typed.index("watch")] = "run"
    pairs = zip(["", *typed], typed, strict=False)
    return program + [word for before, word in pairs if before != "--settle" and not word.startswith("--settle")]


def _build() -> bool:
    with subprocess.Popen(
        _run_command(), cwd=words.typed_in(), stdin=subprocess.DEVNULL, start_new_session=True
    ) as build:
        try:
            return build.wait() == 0
        except KeyboardInterrupt:
            # So that it clears its live lines.
            with contextlib.suppress(ValueError, subprocess.TimeoutExpired):
                build.send_signal(signal.SIGINT)
                build.wait(2)
            build.kill()
            raise


class _Watcher:
    def __init__(self, invocation: Invocation, tasks: Sequence[Task], settle: float) -> None:
        self._invocation, self._settle = invocation, settle
        self._names, self._models = [task.name for task in tasks], {task.model for task in tasks}
        self._settings = invocation.project().file

    def snapshot(self) -> Snapshot:
        try:
            models = [model for name, model in self._invocation.project().models.items() if name in self._models]
        except KilnError:
            models = []
        return saving.stamps([self._settings, *(file for model in models for file in files_of(model))])

    def _not_ready(self) -> str | None:
        """Says what a build would only fail on."""
        try:
            tasks = self._invocation.plan(again=True).tasks
            for task in (tasks[name] for name in self._names if name in tasks):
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
            elif problem := self._not_ready():
                _log(f"Waiting: {problem}")
            elif self.snapshot() == seen:
                whole = seen
                _log("Up to date. Watching; Ctrl-C stops." if _build() else "The build failed. Still watching.")
            while (now := self.snapshot()) == seen:
                time.sleep(_POLL)
            changed = [file for file in {**now, **seen} if now.get(file) != seen.get(file)]
            _log(f"Changed: {words.shown(changed[0])}" + f" and {len(changed) - 1} more" * (len(changed) > 1))


class Watch(Planned, DoitCmdBase):
    doc_purpose = "build again whenever the weights or settings are saved"
    doc_usage = "[TASK ...]"
    cmd_options = (
        option("settle", float, 2.0, "the seconds for which files must stay unchanged [default: %(default)s]"),
        cmd_run.opt_num_process,
        cmd_run.opt_continue,
    )

    def _execute(self, settle: float) -> Any:
        if not 0 <= settle < float("inf"):
            raise KilnError(f"--settle {settle} is not a time. Give 0 or more seconds.")
        tasks = with_chains(self.needed_by(self.select(self.sel_tasks or [])))
        for name in ("SIGTERM", "SIGHUP"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            _Watcher(self.session.invocation, tasks, settle).run()
        _log("Stopped.")
        return 128 + signal.SIGINT
