"""Whole models as tasks, `info`, `plan --check`, wrong options, and the commands under a user's own dodo.py."""

import json
import shutil

import pytest

from modelkiln.config.load import load_project
from modelkiln.plan.names import Group, model_group
from support.processes import Watch
from support.workspace import BIN, CHAIN, CHECKOUT, EXAMPLES, NEW_WEIGHTS, TASK, set_value

NETWORKS = ("text_encoder", "unet", "vae_decoder", "vae_encoder")


@pytest.fixture
def two(kiln):
    kiln.settings("source = 'model'\nbackend = 'onnxruntime'\n[models.anime]\n")
    return kiln


def planned(kiln, *arguments):
    return [entry["task"] for entry in json.loads(kiln.run("plan", "--json", *arguments).out)]


@pytest.mark.parametrize("stage", ["trace", "compile", "verify"])
def test_a_stage_takes_a_whole_model(two, stage):
    everything, theirs, ours = (planned(two, stage + model) for model in ("", ":anime", ":default"))
    assert {f"{stage}:anime/{name}_fp32" for name in NETWORKS} <= set(theirs)
    assert (theirs, ours) == tuple([task for task in everything if ("anime" in task) == own] for own in (True, False))


def test_calibrate_takes_whole_models_too(two):
    assert [task for task in planned(two, "calibrate") if "calibrate" in task] == [
        "calibrate:unet",
        "calibrate:anime/unet",
    ]
    assert planned(two, "calibrate:anime")[-1] == "calibrate:anime/unet"


@pytest.mark.parametrize("program", ["modelkiln", "doit"])
def test_a_whole_model_is_built_listed_and_cleaned_and_takes_the_typed_weights(two, program):
    shutil.copy(CHECKOUT / "dodo.py", two.folder)
    two.program = [BIN / program]
    set_value(shutil.copytree(two.folder / "model", two.folder / "tuned") / "unet" / two.unet.name, "conv_in.bias", 1)
    built = {f"checkpoint:anime/{name}" for name in (*NETWORKS, "tokenizer")}
    assert set(two.run("checkpoint:anime", "source=tuned").ran) == built
    two.program = [BIN / "modelkiln"]
    assert two.states("checkpoint:anime") == dict.fromkeys(built, "fresh") | {"checkpoint:anime/unet": "stale"}
    two.run("clean", "checkpoint:anime")
    assert not (two.folder / "artifacts" / "anime").exists()
    assert two.run(TASK).ran == []


@pytest.mark.parametrize(
    ("word", "model"),
    [
        ("compile:anime", "anime"),
        ("compile:anime/", "anime"),
        ("compile:old_fp16", "old_fp16"),
        ("compile:unet/", "unet"),
        ("checkpoint:unet", None),
        ("checkpoint:mine", None),
        ("compile:anime/unet_fp16", None),
        ("compile:an*", None),
        ("compile:absent", None),
    ],
)
def test_a_components_name_wins_over_a_models(empty, word, model):
    module = "class = 'a.py:A'\nsource = 'a.pt'\ninputs = { x = ['batch'] }\noutputs = ['y']\n"
    empty.settings(f"[modules.mine]\n{module}[models.anime]\n[models.unet]\n[models.mine]\n[models.old_fp16]\n")
    found = model_group(word, lambda: load_project(empty.folder, {}).models)
    assert found == (model and Group(word.partition(":")[0], model))


def test_a_wrong_model_gets_the_nearest(two):
    assert "Did you mean 'compile:anime'" in two.refusal("compile:amine")
    assert "is a whole model" in two.refusal("inspect", "anime")


def test_plan_check_and_info_exit_with_1_only_if_something_would_run(kiln):
    kiln.run("checkpoint")
    for words in (["plan", "--check", TASK], ["info", "checkpoint"], ["info", *CHAIN]):
        assert kiln.attempt(*words).code == 0
    assert kiln.run("info", "checkpoint").out.startswith("All 5 tasks are fresh.")
    set_value(kiln.unet, "conv_in.bias", 0.5)
    checked = kiln.attempt("plan", "--check", "--json", TASK)
    assert (checked.code, [entry["task"] for entry in json.loads(checked.out)]) == (1, NEW_WEIGHTS)
    result = kiln.attempt("info", "checkpoint:*")
    assert (result.code, result.out.splitlines()[0]) == (1, "1 of 5 tasks would run.")


def test_info_is_short_and_shows_no_python(kiln):
    for words in (["info"], ["info", "compile"], ["info", "--no-status", TASK]):
        text = kiln.attempt(*words).out
        assert "output: artifacts/default/unet_fp" in text
        assert len(text.splitlines()) < 50 and "object" not in text


def test_plan_does_not_say_that_nothing_would_be_written(kiln):
    assert "Only small files to write" in kiln.run("plan", "checkpoint").out


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("plan --chek", "`plan` has no option --chek. Did you mean '--check'?"),
        ("plan -check", "has no option -check. Did you mean '--check'?"),
        ("--frobnicate=1", "`run --help` lists its options"),
        ("--height 512", "Write it as height=VALUE"),
        ("forget --al1", "Did you mean '--all'?"),
        ("gc --days", "--days needs a value"),
        ("gc --days soon", "--days cannot be 'soon'. Give a whole number."),
        ("list --json=1", "--json takes no value"),
        ("graph --format htm", "Did you mean 'html'?"),
    ],
)
def test_a_wrong_option_gets_one_line(empty, typed, words):
    result = empty.attempt(*typed.split())
    assert (result.code, result.err.count("\n")) == (3, 1)
    assert words in result.err


def test_a_users_dodo_has_our_commands_with_no_table(kiln):
    shutil.copy(EXAMPLES / "deploy" / "dodo.py", kiln.folder)
    (elsewhere := kiln.folder / "elsewhere").mkdir()
    kiln.program = [BIN / "doit"]
    assert planned(kiln, "deploy") == ["deploy"]
    assert kiln.attempt("plan", "--check", "deploy").code == 1
    with Watch(kiln, "deploy") as watch:
        assert watch.until("Up to date") == ["deploy"]
    assert kiln.run("plan", "--check", "deploy").out == "Nothing to do: 5 tasks fresh.\n"
    assert kiln.run("-f", "../dodo.py", "plan", "--check", TASK, "source=../model", cwd=elsewhere).err == ""
    assert "up-to-date" in kiln.run("info", "deploy").out
    assert "Did you mean 'deploy'" in kiln.refusal("delpoy")
    assert kiln.run("list").out.startswith("task ")
    assert "Would free" in kiln.run("gc", "--dry-run").out
