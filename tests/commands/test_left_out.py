"""Where the published configs are absent, a run leaves their tests out and says so. CI fails instead."""

import os
import subprocess
import sys

import pytest

from support.workspace import CHECKOUT

CONFTEST = """
import pathlib
from support import miniatures

miniatures.PUBLISHED = pathlib.Path("published")

def pytest_configure(config):
    from support import needs

    config.addinivalue_line("markers", "published")
    config.pluginmanager.register(needs.LeftOut())
"""
TESTS = """
import pytest

@pytest.mark.parametrize("number", [1, *(pytest.param(number, marks=pytest.mark.published) for number in (2, 3))])
def test_number(number):
    assert number
"""
REASON = "the models' published configs are not in published"


@pytest.fixture
def report(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST, encoding="utf-8")
    (tmp_path / "test_some.py").write_text(TESTS, encoding="utf-8")

    def run(*arguments, ci=""):
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        env |= {"PYTHONPATH": str(CHECKOUT / "tests"), "MODELKILN_TEST_ALL_BACKENDS": ci}
        env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        command = [sys.executable, "-m", "pytest", "-p", "xdist.plugin", "-rs", "--basetemp=temp", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, encoding="utf-8").stdout

    return run


@pytest.mark.parametrize("workers", ["0", "2"])
def test_they_are_left_out_and_counted_once(report, workers):
    text = report("-n", workers)
    assert text.count(f"Left out 2 tests marked `published`, as {REASON}.\n") == 1
    assert "1 passed" in text and "skipped" not in text


def test_they_are_skipped_if_they_are_asked_for(report):
    text = report("-m", "published")
    assert "2 skipped" in text and REASON in text and "Left out" not in text


def test_they_fail_in_ci(report):
    assert "1 passed, 2 errors" in report(ci="1")


def test_they_run_where_the_folder_is(report, tmp_path):
    (tmp_path / "published").mkdir()
    assert "3 passed" in report()
