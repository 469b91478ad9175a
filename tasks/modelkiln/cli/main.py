"""The `modelkiln` command: doit, with modelkiln's tasks, in any folder."""

import os
import sys
from pathlib import Path

from doit import loader
from doit.cmd_base import ModuleTaskLoader
from doit.doit_cmd import DoitMain

from modelkiln import installed
from modelkiln.cli.tasks import doit_config, tasks
from modelkiln.config.load import find_project

_COMMANDS = {name.lower(): f"modelkiln.cli.commands:{name}" for name in ("Run", "List", "Info", "Clean")}


class _Main(DoitMain):
    BIN_NAME = "modelkiln"

    @staticmethod
    def print_version() -> None:
        print(f"modelkiln {installed.version('modelkiln')}")


def main() -> int:
    here = Path.cwd()
    loader.initial_workdir = str(here)
    os.chdir(find_project(here))
    namespace = {"task_modelkiln": lambda: (yield from tasks()), "DOIT_CONFIG": doit_config(remember=False)}
    program = _Main(ModuleTaskLoader(namespace), config_filenames=(), extra_config={"COMMAND": _COMMANDS})
    return int(program.run([word for word in sys.argv[1:] if word]) or 0)
