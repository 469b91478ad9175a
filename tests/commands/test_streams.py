"""No stream and no working folder gives a traceback."""

import os
import resource
import shutil
import sys

import pytest

from support.workspace import BIN, CHECKOUT, TASK, set_value


@pytest.fixture(params=["modelkiln", "doit"])
def either(kiln, request):
    for name in ("dodo.py", "pyproject.toml"):
        shutil.copy(CHECKOUT / name, kiln.folder)
    kiln.program = [BIN / request.param]
    return kiln


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_stream_that_lacks_our_characters(either, encoding):
    either.env["PYTHONIOENCODING"] = encoding
    either.settings('source = "model"\nbackend = "onnxruntime"\nopset = 19\n[models."模型"]\n')
    for arguments in (["--help"], ["list"], ["list", "--help"], ["graph"], ["inspect", "unet_fp16"], ["doctor"]):
        assert either.run(*arguments, errors="replace").out
    assert "opset 18 -> 19" in either.run("plan", TASK).out
    assert "\\u6a21\\u578b" in either.run("list").out


@pytest.mark.parametrize("closed", [1, 2])
def test_a_closed_stream(either, closed):
    set_value(either.unet, "conv_in.bias", 0.5)
    for arguments in (["list"], ["graph"], [TASK], *[["--help"]] * (either.program[0].name != "doit")):
        either.run(*arguments, preexec_fn=lambda: os.close(closed))
    assert either.run(TASK).ran == []


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["list"], [TASK]], ids=str)
def test_a_full_stream(kiln, arguments):
    message = kiln.refusal(*arguments, preexec_fn=lambda: os.dup2(os.open("/dev/full", os.O_WRONLY), 1))
    assert message.splitlines() == ["ERROR: The disk is full: cannot write the output. Free some space and run again."]


def test_a_deleted_working_folder(empty):
    (gone := empty.folder / "gone").mkdir()
    assert "has been deleted" in empty.refusal("list", cwd=gone, preexec_fn=gone.rmdir)
    gone.mkdir()
    code = "import modelkiln\ntry: modelkiln.load('unet_fp16')\nexcept modelkiln.KilnError as error: print(error)"
    empty.program = [sys.executable, "-P", "-c", code]
    assert "has been deleted" in empty.run(cwd=gone, preexec_fn=gone.rmdir).out


def test_init_that_cannot_write_leaves_nothing(empty, pipeline):
    source = pipeline("sd2")
    empty.run("list", f"source={source}")
    message = empty.refusal("init", source, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10)))
    assert "modelkiln.toml" in message
    assert list(empty.folder.iterdir()) == []
    empty.run("init", source)
