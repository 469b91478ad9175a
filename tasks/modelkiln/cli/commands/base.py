"""What our commands add to doit's: they check names, look along the whole chain and fail in plain words."""

import contextlib
import gc
import json
import os
import signal
import sqlite3
import sys
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from modelkiln.cli import words
from modelkiln.cli.display import Display
from modelkiln.cli.link import link_of
from modelkiln.errors import KilnError, explain
from modelkiln.stages import names
from modelkiln.stages.task import Plan, Task

TASK_FAILED, BAD_INPUT = 1, 3


def complain(error: object, code: int) -> int:
    sys.stderr.write(f"ERROR: {error}\n")
    return code


def as_json(value: Any) -> str:
    return json.dumps(value, indent=1)


def option(name: str, kind: type, default: Any, text: str, **more: Any) -> dict[str, Any]:
    return {"name": name, "long": name.replace("_", "-"), "type": kind, "default": default, "help": text, **more}


def _keep_interrupts(unraisable: Any) -> None:
    """Python drops a Ctrl-C that arrives in a finalizer, as at the end of each import. This sends it again."""
    if not isinstance(unraisable.exc_value, KeyboardInterrupt):
        sys.__unraisablehook__(unraisable)
    elif os.name == "posix":
        threading.Timer(0.01, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    else:
        threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()


class Plain:
    """Mixed into each command."""

    name: str

    def parse_execute(self, arguments: list[str]) -> Any:
        # A plan is many small objects that all live to the end, so looking for garbage among them is wasted.
        gc.set_threshold(200_000)
        sys.unraisablehook = _keep_interrupts
        try:
            if "--help" in arguments or "-h" in arguments:
                return print(self.help())  # type: ignore[attr-defined]
            code = super().parse_execute(arguments)  # type: ignore[misc]
            sys.stdout.flush()
            return code
        except KilnError as error:
            return complain(error, BAD_INPUT)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        except OSError as error:
            return complain(explain(error), BAD_INPUT)
        except sqlite3.Error as error:
            return complain(f"doit cannot save its database ({error}). Free some space and run again.", BAD_INPUT)
        except KeyboardInterrupt:
            return complain("Interrupted. Finished steps are kept.", 128 + signal.SIGINT)

    def take_no_words(self, given: Sequence[str]) -> None:
        if given:
            raise KilnError(f"`{self.name}` takes no {given[0]!r}. See its --help.")


class Planned(Plain):
    """Mixed into each command that has tasks."""

    task_list: list[Any]
    sel_tasks: list[str] | None

    def execute(self, params: Any, args: list[str]) -> Any:
        return super().execute(params, [names.canonical(word) for word in args])  # type: ignore[misc]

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

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Around whatever may have to digest a new checkpoint."""
        return Display(sys.stderr).line("checking")

    def select(self, typed: Sequence[str]) -> list[str]:
        known = [task.name for task in self.task_list if not (task.name[0] == "_" and link_of(task))]
        return names.select(typed, self.plan, known, words.ALL_COMMANDS)

    def needed_by(self, selected: Sequence[str]) -> list[Task]:
        """Ours among these tasks and all that they need, in an order that can run."""
        by_name = {task.name: task for task in self.task_list}
        makers = {target: task.name for task in self.task_list for target in task.targets}
        seen, ordered = set(), []

        def visit(name: str) -> None:
            if name not in seen and (task := by_name.get(name)):
                seen.add(name)
                for earlier in (*task.task_dep, *(makers[file] for file in sorted(task.file_dep) if file in makers)):
                    visit(earlier)
                ordered.append(name)

        for name in selected:
            visit(name)
        return [self.plan.tasks[name] for name in ordered if name in self.plan.tasks]
