"""Implements `init`, which writes a modelkiln.toml to start from."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from doit.cmd_base import Command

from modelkiln.cli import words
from modelkiln.cli.commands.base import BaseCommand
from modelkiln.config.load import FILE_NAME, FORMAT, load_project
from modelkiln.errors import KilnError
from modelkiln.plan import Plan
from modelkiln.sources.locate import NotDownloaded
from modelkiln.store import folders


def _assignment(key: str, value: str) -> str:
    # A JSON string is a TOML string, but for DEL.
    return f"{key} = " + json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _settings(arguments: list[str], here: Path) -> dict[str, str]:
    settings = words.overrides()
    # doit has taken a path such as runs/lr=0.1/last for a setting.
    for key, value in list(settings.items()):
        if (here / f"{key}={value}").exists():
            arguments = [*arguments, f"{key}={settings.pop(key)}"]
    if len(arguments) + ("source" in settings) > 1 or "config" in settings:
        raise KilnError(f"`init` takes one source and writes {FILE_NAME}, as in: init ./my-model backend=tensorrt")
    return {"source": arguments[0]} | settings if arguments else settings


def _next_steps(plan: Plan, program: str) -> str:
    built = [task for task in plan.default_tasks if not task.problem]
    lines = [f"  {program} list", *[f"  {program} {task.name}" for task in built if task.stage == "compile"][:8]]
    return "\n".join([f"Wrote {FILE_NAME}. Next, one of:", *lines, f"  {program}"])


class Init(BaseCommand, Command):
    doc_purpose = f"write a commented {FILE_NAME} for a checkpoint"
    doc_usage = "[SOURCE] [key=value ...]"
    doc_description = "SOURCE is a hub id, a diffusers folder or a single file. It is checked, and no weights are read."

    def execute(self, params: Any, args: list[str]) -> Any:
        here = words.typed_in()
        if os.path.lexists(path := here / FILE_NAME):
            raise KilnError(f"{path} is already there. Edit it, or move it away first.")
        settings = _settings(args, here)
        plan = Plan(load_project(here, settings, here), builds=False)
        problems = [task.problem for task in plan.default_tasks if task.problem]
        if len(problems) == len(plan.default_tasks) and not isinstance(problems[0], NotDownloaded):
            raise problems[0]
        source = _assignment("source", settings.pop("source")) if "source" in settings else '# source = "./my-model"'
        typed = "".join(_assignment(key, value) + "\n" for key, value in settings.items())
        template = Path(__file__).with_name("init.toml").read_text(encoding="utf-8")
        text = template.format(format=FORMAT, source=source, typed=typed, program=self.bin_name)
        try:
            folders.replace_text(path, text)
        except UnicodeEncodeError:
            raise KilnError("A settings file is UTF-8, and that name is not. Rename it, or link to it.") from None
        for problem in dict.fromkeys(map(str, problems)):
            print(f"Note: {problem}", file=sys.stderr)
        return print(_next_steps(plan, self.bin_name))
