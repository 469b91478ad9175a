"""Implements the `modelkiln` command, which is doit with modelkiln's tasks, in any folder."""

import os
import sys
from pathlib import Path

from doit import loader
from doit.cmd_base import ModuleTaskLoader
from doit.doit_cmd import DoitMain
from doit.plugin import PluginDict, PluginEntry

from modelkiln import installed
from modelkiln.cli import tables, words
from modelkiln.cli.failures import guarded
from modelkiln.cli.tasks import doit_config, tasks
from modelkiln.config.load import find_project, working_folder


class _Main(DoitMain):
    BIN_NAME = "modelkiln"

    @staticmethod
    def print_version() -> None:
        print(f"modelkiln {installed.version('modelkiln')}")

    def get_cmds(self) -> PluginDict:
        """Returns doit's commands and ours. doit would search every installed package for more, which takes time."""
        ours = {name: PluginEntry("COMMAND", name, path) for name, path in words.PLUGINS.items()}
        return PluginDict({command.get_name(): command for command in self.DOIT_CMDS} | ours)

    def print_help(self) -> None:
        commands = self.get_cmds()
        rows = [[name, commands.get_plugin(name).doc_purpose] for name in words.COMMANDS]
        usage = Path(__file__).with_name("usage.txt").read_text(encoding="utf-8").rstrip()
        print(usage, *tables.table(rows, indent="  "), sep="\n")


def main() -> int:
    return int(guarded(_run) or 0)


def _run() -> int | None:
    here = working_folder()
    typed = [word for word in sys.argv[1:] if word]
    loader.initial_workdir = str(here)
    os.chdir(find_project(here))
    namespace = {
        "task_modelkiln": lambda: (yield from tasks(on_demand=True)),
        "DOIT_CONFIG": doit_config(remember=False),
    }
    program = _Main(ModuleTaskLoader(namespace), config_filenames=())
    if typed[:1] in (["--help"], ["-h"]) or typed == ["help"]:
        program.print_help()
        return 0
    code: int | None = program.run(typed)
    return code
