"""doit's commands, extended to check names, look along the whole chain and fail in plain words."""

import contextlib
import gc
import os
import signal
import sqlite3
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from doit import cmd_clean, cmd_info, cmd_list, cmd_run

from modelkiln.cli import listing, names
from modelkiln.cli.reporter import link_of
from modelkiln.errors import KilnError, explain
from modelkiln.stages import CHAIN, PRODUCTS, STAGES
from modelkiln.stages.step import FRESH
from modelkiln.stages.task import Plan, Task
from modelkiln.store import folders
from modelkiln.store.cache import cache_folder

_TASK_FAILED, _BAD_INPUT = 1, 3


class _Plain:
    """Mixed into each command."""

    task_list: list[Any]
    sel_tasks: list[str] | None

    def execute(self, params: Any, args: list[str]) -> Any:
        # A plan is many small objects that all live to the end, so looking for garbage among them is wasted.
        gc.set_threshold(200_000)
        try:
            return super().execute(params, [names.canonical(word) for word in args])  # type: ignore[misc]
        except KilnError as error:
            return _complain(error, _BAD_INPUT)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        except OSError as error:
            return _complain(explain(error), _BAD_INPUT)
        except sqlite3.Error as error:
            return _complain(f"doit cannot save its database ({error}). Free some space and run again.", _BAD_INPUT)
        except KeyboardInterrupt:
            return _complain("Interrupted. Finished steps are kept.", 128 + signal.SIGINT)

    @cached_property
    def links(self) -> list[Any]:
        return [link for task in self.task_list if (link := link_of(task))]

    @cached_property
    def plan(self) -> Plan:
        if not self.links:
            raise KilnError(
                "This dodo.py has none of modelkiln's tasks. Add them, or take its commands out of pyproject.toml."
            )
        plan: Plan = self.links[0].plan
        return plan

    def select(self, words: Sequence[str]) -> list[str]:
        return names.select(words, self.plan, [task.name for task in self.task_list])

    def needed_by(self, selected: Sequence[str]) -> list[Task]:
        by_name = {task.name: task for task in self.task_list}
        seen: dict[str, None] = {}

        def visit(name: str) -> None:
            if name not in seen and name in by_name:
                seen[name] = None
                for earlier in by_name[name].task_dep:
                    visit(earlier)

        for name in selected:
            visit(name)
        return [self.plan.tasks[name] for name in seen if name in self.plan.tasks]


def _complain(error: object, code: int) -> int:
    sys.stderr.write(f"ERROR: {error}\n")
    return code


def _own_words(words: Sequence[str], task_list: list[Any]) -> Iterator[str]:
    """Leaves out targets, and whatever follows a user's task that takes arguments."""
    targets = {target for task in task_list for target in task.targets}
    takes_arguments = {task.name for task in task_list if task.params or task.pos_arg or task.loader}
    for word in words:
        if word.partition(":")[0] in takes_arguments:
            return
        if word not in targets:
            yield word


class Run(_Plain, cmd_run.Run):
    def _execute(self, outfile: Any, verbosity: Any, always: bool, continue_: bool, reporter: Any,
                 num_process: int, single: bool, auto_delayed_regex: bool, force_verbosity: bool,
                 failure_verbosity: int, pdb: bool) -> Any:  # fmt: skip
        selected = self.select(list(_own_words(self.sel_tasks or [], self.task_list)))
        needed = (
            [self.plan.tasks[name] for name in selected if name in self.plan.tasks]
            if single
            else self.needed_by(selected)
        )
        if not continue_:
            for task in needed:
                task.check()
        for link in self.links:
            link.force = always
        folders.sweep(self.plan.project.artifacts, "*/*")
        for section in ("conversions", "graphs", "hub", "miniature"):
            folders.sweep(cache_folder(section), "*")

        code = super()._execute(
            outfile, verbosity, always, continue_, reporter, num_process, "thread", single,
            auto_delayed_regex, force_verbosity, failure_verbosity, pdb,
        )  # fmt: skip
        if code == 0 and any(task.executed and task.actions for task in self.task_list):
            return self._confirm(needed)
        return code

    def _confirm(self, tasks: Sequence[Task]) -> int:
        """A build takes minutes. Success must speak of the weights and settings that are on disk at its end."""
        now = self.links[0].request.plan(again=True).tasks
        for task in tasks:
            status = now[task.name].status() if task.name in now else None
            if status != FRESH:
                why = f" ({status.reason})" if status else ""
                return _complain(
                    f"Something changed during the build, so {task.name} is stale{why}. Run again.",
                    _TASK_FAILED,
                )
        return 0


class List(_Plain, cmd_list.List):
    doc_purpose = "list each artifact, with the state of its stages"
    cmd_options = (
        *cmd_list.List.cmd_options,
        {"name": "json", "long": "json", "type": bool, "default": False, "help": "print every task as JSON"},
    )

    def _execute(self, json: bool, subtasks: bool, quiet: bool, status: bool, private: bool, list_deps: bool,
                 template: Any, sort: str, pos_args: list[str]) -> Any:  # fmt: skip
        selected = self.select(pos_args or ["*"])
        groups = [name for name in selected if name in STAGES] if pos_args else []
        wanted = set(selected)
        tasks = [task for name, task in self.plan.tasks.items() if name in wanted or task.stage in groups]
        if quiet or list_deps or template or (subtasks and not json):
            return super()._execute(subtasks, quiet, status, private, list_deps, template, sort, pos_args and selected)
        self.outstream.write(listing.as_json(tasks) if json else listing.as_table(self.plan, tasks))
        theirs = [task.name for task in self.task_list if not link_of(task) and not task.subtask_of]
        if not json and (theirs := [name for name in theirs if name in wanted]):
            self.outstream.write("\n")
            super()._execute(subtasks, quiet, status, private, list_deps, template, sort, theirs)
        problems = dict.fromkeys(str(task.problem) for task in tasks if task.problem and task.stage in CHAIN)
        return max((_complain(problem, _BAD_INPUT) for problem in problems), default=0)


class Info(_Plain, cmd_info.Info):
    doc_purpose = "say why a task would run"

    def _execute(self, pos_args: list[str], hide_status: bool) -> Any:
        if len(selected := self.select(pos_args)) != 1:
            raise KilnError("`info` takes one task, as in: info compile:unet_fp16")
        if hide_status or selected[0] not in self.plan.tasks:
            return super()._execute(selected, hide_status)
        text, all_fresh = listing.explanation(self.plan.tasks[selected[0]])
        self.outstream.write(text)
        return 0 if all_fresh else 1


class Clean(_Plain, cmd_clean.Clean):
    doc_description = "With no task named, removes everything that was built, for any settings."

    def _execute(self, dryrun: bool, cleandep: bool, cleanall: bool, cleanforget: bool, pos_args: list[str]) -> Any:
        selected = self.select(pos_args)
        # A stage's name cleans that stage, at every precision.
        selected += [
            name for name, task in self.plan.tasks.items() if task.stage in pos_args and task.stage not in PRODUCTS
        ]
        if cleanall or not selected:
            self.sel_tasks = [*(self.sel_tasks or []), *self.plan.tasks]
            for link in self.links:
                link.force = True
        with contextlib.redirect_stdout(self.outstream):
            return super()._execute(dryrun, cleandep, cleanall, cleanforget, selected)
