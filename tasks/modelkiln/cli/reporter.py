"""doit's console output, with the reason for each step and one plain message for each failure."""

import sys
import threading
from pathlib import Path
from typing import Any

from doit.exceptions import UnmetDependency
from doit.reporter import ConsoleReporter

from modelkiln.stages import CHAIN, TRIALS


def link_of(task: Any) -> Any:
    return (task.meta or {}).get("modelkiln")


def shown(path: Path) -> str:
    """Relative to where the command was typed, if it is below there."""
    import doit

    here = Path(doit.get_initial_workdir() or Path.cwd())
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


class Reporter(ConsoleReporter):
    def __init__(self, outstream: Any, options: Any) -> None:
        super().__init__(outstream, options)
        self._lock = threading.RLock()
        self._last_named = ""
        self._noticed: set[str] = set()

    def write(self, text: str) -> None:
        with self._lock:
            self.outstream.write(text)
            self.outstream.flush()

    def _say(self, name: str, text: str) -> None:
        # In a parallel build, another task's line may have come between.
        with self._lock:
            self.write(f"     {text}\n" if name == self._last_named else f"     ({name}) {text}\n")

    def get_status(self, task: Any) -> None:
        if link := link_of(task):
            link.say = lambda text: self._say(task.name, text)
            for notice in link.plan.notices.get(task.name, ()):
                if notice not in self._noticed:
                    self._noticed.add(notice)
                    self.write(notice + "\n")

    def execute_task(self, task: Any) -> None:
        with self._lock:
            super().execute_task(task)
            self._last_named = task.name
            if (link := link_of(task)) and link.reason and link.reason != "not built yet":
                self._say(task.name, link.reason)

    def skip_uptodate(self, task: Any) -> None:
        with self._lock:
            super().skip_uptodate(task)
            self._last_named = task.name
            self._summarise(task)

    def _summarise(self, task: Any) -> None:
        if (link := link_of(task)) and link.task and link.task.stage in TRIALS:
            for line in link.task.summary():
                self._say(task.name, line)

    def add_success(self, task: Any) -> None:
        self._summarise(task)
        link = link_of(task)
        if link and link.task and (link.task.stage not in CHAIN or any(link.task is t for t in link.plan.last_tasks)):
            for step in link.task.steps:
                self._say(task.name, f"wrote {shown(step.outputs[0])}")

    def add_failure(self, task: Any, fail: Any) -> None:
        if not link_of(task) or (fail.traceback and not isinstance(fail, UnmetDependency)):
            super().add_failure(task, fail)
        elif not isinstance(fail, UnmetDependency):
            sys.stderr.write(f"ERROR: {task.name}: {fail.message}\n")
