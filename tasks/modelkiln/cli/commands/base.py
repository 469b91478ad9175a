"""Adds to doit's commands what ours share: checks of names, a view of the whole chain, and plain errors."""

import atexit
import contextlib
import gc
import getopt
import json
import signal
import sys
import threading
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from doit.cmdparse import CmdOption, CmdParse, CmdParseError
from doit.dependency import SqliteDB
from doit.task import dict_to_task

from modelkiln.builder.scan import Scan
from modelkiln.builder.task import Task
from modelkiln.cli import words
from modelkiln.cli.display import Display
from modelkiln.cli.failures import guarded
from modelkiln.cli.session import Session, link_of
from modelkiln.cli.tasks import as_doit_group, as_doit_tasks, group_members
from modelkiln.config.load import command_line_keys
from modelkiln.errors import KilnError, suggest
from modelkiln.plan import Plan, names
from modelkiln.stages import CALIBRATE
from modelkiln.util.ordering import depth_first


def _why_unknown(name: str, arguments: Sequence[str], options: Sequence[CmdOption], command: str) -> str:
    # Given -check, getopt reports only the first letter that it does not know.
    word = next(word for word in arguments if word[:1] == "-" and name in word).partition("=")[0]
    if (key := word.lstrip("-").replace("-", "_")) in command_line_keys():
        return f"{word} is not an option, but there is such a setting. Write it as {key}=VALUE."
    known = [f"--{long}" for option in options for long in (option.long, option.inverse) if long]
    nearest = suggest(f"--{word.lstrip('-')}", [*known, "--help"], otherwise=())
    return f"`{command}` has no option {word}. {nearest or f'`{command} --help` lists its options.'}"


def check(parser: CmdParse, arguments: Sequence[str], command: str) -> None:
    """Refuses an option that a command does not have, or a value that an option cannot take."""
    try:
        given, _ = getopt.getopt(list(arguments), parser.get_short(), parser.get_long())
    except getopt.GetoptError as error:
        flag = f"-{error.opt}" if len(error.opt) == 1 else f"--{error.opt}"
        if (found := parser.get_option(flag)[0]) is None:
            raise KilnError(_why_unknown(error.opt, arguments, parser.options, command)) from None
        fault = "takes no value" if found.type is bool else "needs a value after it"
        raise KilnError(f"{flag} {fault}. See `{command} --help`.") from None
    for flag, value in given:
        option = parser.get_option(flag)[0]
        try:
            if option.type is not bool:
                option.str2type(value)
        except CmdParseError:
            number = "whole number" if option.type is int else "number"
            cure = suggest(value, option.choices) or f"Give a {number}."
            raise KilnError(f"{flag} cannot be {value!r}. {cure}") from None


def as_json(value: Any) -> str:
    return json.dumps(value, indent=1)


def option(name: str, kind: type, default: Any, text: str, **more: Any) -> dict[str, Any]:
    return {"name": name, "long": name.replace("_", "-"), "type": kind, "default": default, "help": text, **more}


def _keep_interrupts(unraisable: Any) -> None:
    """Sends again a Ctrl-C that Python dropped because it arrived in a finalizer, as at the end of an import."""
    if not isinstance(unraisable.exc_value, KeyboardInterrupt):
        sys.__unraisablehook__(unraisable)
    elif sys.platform != "win32":
        threading.Timer(0.01, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    else:
        threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()


class BaseCommand:
    """Gives each command its help, and turns its failures into one line."""

    name: str
    bin_name: str
    cmdparser: Any

    def parse_execute(self, arguments: list[str]) -> Any:
        # A plan is many small objects that all live to the end, so looking for garbage among them is wasted.
        gc.set_threshold(1_000_000)
        atexit.register(gc.freeze)
        sys.unraisablehook = _keep_interrupts
        return guarded(lambda: self._parse_execute(arguments))

    def _parse_execute(self, arguments: list[str]) -> Any:
        if "--help" in arguments or "-h" in arguments:
            return print(self.help())  # type: ignore[attr-defined]
        check(self.cmdparser, arguments, self.name)
        # doit took sys.stdout before a closed stream was replaced.
        self.outstream = sys.stdout
        return super().parse_execute(arguments)  # type: ignore[misc]

    def take_no_words(self, given: Sequence[str]) -> None:
        if given:
            allowed = "only options and key=value settings"
            raise KilnError(f"`{self.name}` takes no {given[0]!r}, {allowed}. See its --help.")


class PlanningCommand(BaseCommand):
    """Gives a command the plan. Where the dodo.py allows it, doit gets only the tasks that the command needs."""

    task_list: list[Any]
    sel_tasks: list[str] | None

    def get_backends(self) -> Any:
        """Returns the kinds of database. `modelkiln` keeps its own in memory, so it skips doit's search for more."""
        if self.bin_name != "modelkiln":
            return super().get_backends()  # type: ignore[misc]
        self.cmdparser["backend"].choices = {"sqlite3": ""}
        return {"sqlite3": SqliteDB}

    def execute(self, params: Any, args: list[str]) -> Any:
        Session.under_our_command = True
        try:
            return super().execute(params, [names.canonical(word) for word in args])  # type: ignore[misc]
        finally:
            Session.under_our_command = False

    @cached_property
    def session(self) -> Session:
        if (link := next(filter(None, map(link_of, self.task_list)), None)) is None:
            raise KilnError(
                "This dodo.py has none of modelkiln's tasks. Have one of its task functions yield from "
                "modelkiln.tasks(), or take modelkiln's commands out of pyproject.toml."
            )
        return link.session

    @property
    def plan(self) -> Plan:
        return self.session.plan

    @property
    def scan(self) -> Scan:
        return self.plan.executor.scan

    @cached_property
    def users_tasks(self) -> list[Any]:
        return [task for task in self.task_list if not link_of(task)]

    def ours(self, task_names: Iterable[str]) -> list[Task]:
        """Returns the plan's tasks of these names, leaving out groups and the user's own tasks."""
        return [self.plan.tasks[name] for name in task_names if name in self.plan.tasks]

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Shows the progress of whatever may have to digest a new checkpoint, or ask a library."""
        return Display(sys.stderr).line("checking")

    def give_to_doit(self, tasks: Iterable[Task] | None = None) -> None:
        """Adds tasks that doit does not have yet. With None it adds all, with the files that they read and write."""
        if not self.session.is_partial:
            return
        if tasks is None:
            for task in self.task_list:
                self._fill_group(task)
            self.session.is_partial = False
        for task in self.plan.tasks.values() if tasks is None else tasks:
            for doit_task in as_doit_tasks(self.session, task):
                self._add(doit_task)

    def _add(self, task: dict[str, Any]) -> None:
        self.task_list.append(dict_to_task({"name": task.pop("basename"), **task}))

    def _fill_group(self, task: Any) -> None:
        if self.session.is_partial and (link := link_of(task)) and link.group:
            task.task_dep = group_members(link.group, self.plan)

    def groups(self) -> dict[str, names.Group]:
        return {task.name: link.group for task in self.task_list if (link := link_of(task)) and link.group}

    def members(self, selected: Sequence[str]) -> list[str]:
        """Returns these names, with each group's tasks in the place of that group."""
        groups, found = self.groups(), []
        for name in selected:
            found += group_members(groups[name], self.plan) if name in groups else [name]
        return list(dict.fromkeys(found))

    def select(self, typed: Sequence[str]) -> list[str]:
        # This group is made only here, as a dodo.py may have a task of this name.
        if CALIBRATE in typed and all(task.name != CALIBRATE for task in self.task_list):
            self._add(as_doit_group(self.session, CALIBRATE, names.Group(CALIBRATE)))
        known = [task.name for task in self.task_list if not (task.name[0] == "_" and link_of(task))]
        known += self.plan.tasks if self.session.is_partial else ()
        return names.select(typed, self.plan, dict.fromkeys(known), words.ALL_COMMANDS)

    def in_order(self, selected: Sequence[str]) -> list[str]:
        """Returns the names of these tasks and of all that they need, in an order that can run."""
        if self.users_tasks:
            self.give_to_doit()
        by_name = {task.name: task for task in self.task_list}
        makers = {target: task.name for task in self.task_list for target in task.targets}

        def before(name: str) -> list[str]:
            if (task := by_name.get(name)) is None:
                return [earlier.name for task in self.ours([name]) for earlier in task.prerequisites]
            self._fill_group(task)
            return [*task.task_dep, *(makers[file] for file in sorted(task.file_dep) if file in makers)]

        with self.reading():
            return list(depth_first(selected, before))

    def needed_by(self, selected: Sequence[str]) -> list[Task]:
        """Returns ours among these tasks and all that they need, in an order that can run."""
        ours = self.ours(self.in_order(selected))
        for key, models in self.plan.project.typed_weights.items():
            if ours and not any(task.model in models for task in ours):
                raise KilnError(
                    f"{key} goes to the models that the command names, and it names none of those that it builds. "
                    f"Name one, as in {ours[-1].name}, or all, as in '{ours[-1].stage}:*/{ours[-1].artifact}'."
                )
        return ours
