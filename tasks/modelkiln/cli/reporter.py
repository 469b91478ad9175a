"""Prints doit's console output, with the reason for each step, its progress, and a summary."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from doit.exceptions import UnmetDependency
from doit.reporter import ConsoleReporter

from modelkiln.builder.task import Task
from modelkiln.cli import tables
from modelkiln.cli.display import Display
from modelkiln.cli.session import link_of
from modelkiln.cli.words import shown
from modelkiln.util.wording import human_time


class Reporter(ConsoleReporter):
    def __init__(self, outstream: Any, options: Any) -> None:
        super().__init__(outstream, options)
        self._display = Display(outstream)
        self._started = time.monotonic()
        self._last_named = ""
        self._told: set[str] = set()
        self._outcomes: dict[str, str] = {}
        self._asked_for: list[Task] = []

    def initialize(self, tasks: dict[str, Any], selected_tasks: list[str]) -> None:
        for task in (tasks[name] for name in selected_tasks if name in tasks):
            if link := link_of(task):
                self._started = link.session.invocation.started  # Planning may have downloaded, or surveyed a cluster.
                members = [link.task.name] if link.task else task.task_dep
                self._asked_for += [link.session.plan.tasks[name] for name in members]

    def write(self, text: str) -> None:
        self._display.write(text)

    def _tell(self, name: str, text: str) -> None:
        # In a parallel build, another task's line may have come between.
        with self._display.lock:
            self.write(f"     {text}\n" if name == self._last_named else f"     ({name}) {text}\n")

    def following(self, name: str, at_once: bool) -> contextlib.AbstractContextManager[None]:
        return self._display.line(name, at_once, lambda text: self._tell(name, text))

    def _name(self, task: Any, mark: str, colour: str) -> None:
        self.write(self._display.paint(f"{mark} {task.title()}", colour) + "\n")
        self._last_named = task.name

    def _untold(self, lines: Sequence[str]) -> Iterator[str]:
        for line in lines:
            if line not in self._told:
                self._told.add(line)
                yield line

    def get_status(self, task: Any) -> None:
        if (link := link_of(task)) and link.task:
            link.reporter = self
            for notice in self._untold(link.task.notices()):
                self.write(tables.wrapped(notice) + "\n")

    def execute_task(self, task: Any) -> None:
        with self._display.lock:
            if task.actions and task.name[0] != "_":
                self._name(task, ". ", "bold")
                if (link := link_of(task)) and link.reason:
                    self._tell(task.name, link.reason)

    def skip_uptodate(self, task: Any) -> None:
        with self._display.lock:
            if task.name[0] != "_":
                self._name(task, "--", "dim")
            self._finish(task, "reused")

    def add_success(self, task: Any) -> None:
        self._finish(task, "restored" if (link := link_of(task)) and link.restored else "built")

    def _finish(self, task: Any, outcome: str) -> None:
        if (link := link_of(task)) and link.task and link.task.name == task.name:
            self._outcomes[task.name] = outcome
            scan = link.session.plan.executor.scan
            for record in filter(None, map(scan.record, link.task.steps)):
                for line in record.stats.get("summary", ()):
                    self._tell(task.name, line)
            for warning in self._untold(link.task.warnings(scan)):
                self._display.write(f"WARNING: {warning}\n", sys.stderr)

    def add_failure(self, task: Any, fail: Any) -> None:
        link = link_of(task)
        if not link or (fail.traceback and not isinstance(fail, UnmetDependency)):
            super().add_failure(task, fail)
        elif link.task and not isinstance(fail, UnmetDependency):
            self._outcomes[link.task.name] = "failed"
            self._display.write(f"ERROR: {link.task.name}: {fail.message}\n", sys.stderr)

    def _summary(self) -> Iterator[str]:
        counts = Counter(self._outcomes.values())
        tally = [f"{counts[outcome]} {outcome}" for outcome in ("built", "reused")]
        tally += [f"{counts[outcome]} {outcome}" for outcome in ("restored", "failed") if counts[outcome]]
        line = f"{', '.join(tally)} in {human_time(time.monotonic() - self._started)}"
        yield self._display.paint(line, "red" if counts["failed"] else "green")
        ready = [task for task in self._asked_for if self._outcomes.get(task.name, "failed") != "failed"]
        yield from dict.fromkeys(shown(step.outputs[0]) for task in ready for step in task.steps)

    def complete_run(self) -> None:
        self._display.close()
        super().complete_run()
        if self._outcomes:
            self.write("\n".join(["", *self._summary(), ""]))
