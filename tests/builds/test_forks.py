"""The tests' fork servers run a worker as a new process would, or else leave it to one."""

import json
import os
import subprocess
import sys

import pytest

from support import forks

# The servers know a worker by its last name.
WORKER = """
import os, pathlib, signal, sys

def run(request, folder):
    if request:
        os.kill(os.getpid(), signal.SIGTERM)
    return {"is_forked": "onnx" in sys.modules, "cwd": os.getcwd(), "plugins": os.environ["MODELKILN_PLUGINS"]}
"""
LAUNCH = """
import json, pathlib, sys
from modelkiln import KilnError, launch
try:
    print(json.dumps(launch.run_worker("mine.optimize", tuple(sys.argv[1:]), pathlib.Path.cwd(), pathlib.Path("log"))))
except KilnError as error:
    print(json.dumps(str(error)))
"""


@pytest.fixture
def launched(tmp_path, fork_servers):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "optimize.py").write_text(WORKER, encoding="utf-8")

    def run(*request, **variables):
        variables |= {"PYTHONPATH": forks.with_site(str(tmp_path)), "MODELKILN_PLUGINS": ""}
        env = os.environ | fork_servers.environment | variables
        return json.loads(subprocess.check_output([sys.executable, "-c", LAUNCH, *request], cwd=tmp_path, env=env))

    return run


def test_a_fork_has_the_commands_folder_and_environment(launched, tmp_path):
    assert launched() == {"is_forked": True, "cwd": str(tmp_path), "plugins": ""}


def test_the_command_learns_of_a_forks_death(launched):
    assert "crashed (SIGTERM)" in launched("die")


def test_a_variable_that_is_read_at_import_needs_a_new_process(launched):
    assert not launched(HF_HOME="elsewhere")["is_forked"]


def test_a_library_in_the_python_path_needs_a_new_process(launched, tmp_path):
    (tmp_path / "onnx_ir.py").touch()
    assert not launched()["is_forked"]
