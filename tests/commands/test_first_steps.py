"""init, help and completion."""

import os
import re
import shlex
import subprocess

import pytest

from modelkiln.cli.words import COMMANDS
from modelkiln.config.load import load_project
from support.workspace import BIN, TASK


@pytest.mark.parametrize("name", ["model", 'a "b" \\ {c}\n é', "lr=0.1"])
def test_init_writes_settings_that_build(kiln, name):
    (kiln.folder / "modelkiln.toml").unlink()
    (kiln.folder / "model").rename(kiln.folder / name)
    assert "modelkiln compile:unet_fp32" in kiln.run("init", name, "backend=onnxruntime").out
    assert kiln.run(TASK).ran == []


def test_every_commented_line_of_inits_file_is_a_valid_setting(empty):
    empty.run("init")
    text = (empty.folder / "modelkiln.toml").read_text()
    empty.settings(re.sub(r"^# (?=\[|\w+ = )", "", text, flags=re.MULTILINE))
    models = load_project(empty.folder, {}).models
    assert (list(models), models["default"].builds["unet"].sizes["batch"].opt) == (["default", "anime"], 4)


@pytest.mark.parametrize(
    ("arguments", "words"), [("./absent", "does not exist"), ("a b", "one source"), ("hieght=1", "'height'")]
)
def test_init_writes_nothing_for_bad_input(empty, arguments, words):
    assert words in empty.refusal("init", *arguments.split())
    assert list(empty.folder.iterdir()) == []


def test_help_and_version_need_no_sound_project(empty):
    empty.settings("not toml")
    overview = empty.run("--help").out
    assert max(map(len, overview.splitlines())) <= 80
    for command in COMMANDS:
        assert f"\n  {command} " in overview
        assert f"modelkiln {command}" in empty.run(command, "--help").out
    assert re.fullmatch(r"modelkiln \d+\.\d+\.\d+\n", empty.run("--version").out)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ins", ["inspect"]),
        ("comp", ["compile:"]),
        ("plan compile:unet_f", ["unet_fp32", "unet_fp16", "unet_fp8"]),
        ("inspect vae_decoder_b", ["vae_decoder_bf16"]),
        ("compile hei", ["height="]),
        ("compile backend=tensorrt", ["tensorrt", "tensorrt-rtx"]),
        ("gc --max", ["--max-size"]),
        ("compile source=./mo", []),  # The shell's own file names take over.
    ],
)
def test_bash_completes(kiln, typed, offered):
    script = f"""eval "$(modelkiln tabcompletion)"
COMP_WORDBREAKS=$' :=' COMP_LINE={shlex.quote(f"modelkiln {typed}")}; COMP_POINT=${{#COMP_LINE}}
_modelkiln_complete; echo "${{COMPREPLY[@]}}" """
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], cwd=kiln.folder, env=env, text=True).split() == offered
