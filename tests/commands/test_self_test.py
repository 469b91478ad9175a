"""How `doctor --self-test` runs its checks. .ci/floors and test_gpu.py run the checks themselves."""

import sys
import tempfile
from pathlib import Path

import pytest

from modelkiln.self_test import SelfTest
from support.workspace import write_script

CRASHING = """
import os, sys
from modelkiln.self_test import checks

checks.write_project = lambda: None
checks.checks = lambda _: [("crash", lambda: os._exit(7)), ("error", lambda: 1 / 0), ("sound", lambda: "as it should")]
checks.main(*sys.argv[-3:])
"""


@pytest.mark.slow
def test_a_crash_fails_one_check_and_the_others_go_on(tmp_path, monkeypatch):
    (tmp_path / "crashing.py").write_text(CRASHING)
    python = write_script(tmp_path / "python", f'exec "{sys.executable}" "{tmp_path}/crashing.py" "$@"')
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with SelfTest({"backend": "onnxruntime"}) as test:
        ((crash, error, sound),) = (list(found) for _, found in test.sections())
    assert (crash.name, crash.is_fault, "7" in crash.text) == ("crash", True, True)
    assert (error.is_fault, sound) == (True, ("sound", "passed: as it should", False))
    assert test.summary().startswith("2 of 3 checks failed")
    assert "ZeroDivisionError" in Path(test.summary().rpartition("logs in ")[2], "onnxruntime.log").read_text()


@pytest.mark.parametrize(
    ("setting", "words"),
    [("height=64", "height cannot apply"), ("backend=tensorrt-rtx", "nothing to test"), ("backend=onx", "onnxruntime")],
)
def test_what_cannot_be_tested_is_refused(empty, machine, setting, words):
    machine()
    assert words in empty.refusal("doctor", "--self-test", setting)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_checks_of_quantized_engines_pass_on_the_cpu(build, tmp_path, monkeypatch):
    from modelkiln.backends import all_backends
    from modelkiln.self_test import checks, harness

    monkeypatch.chdir(tmp_path)
    harness.write_project()
    for name in ("w8", "w4", "int8", "fp8"):
        assert "relative L2 error" in checks._quantized(harness.Harness(all_backends()["onnxruntime"], "cpu"), name)
