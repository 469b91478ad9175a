"""Every command knows a plugin's stages, and follows the graph of stages when a project has a fault."""

import os
import re

import pytest

from support.workspace import CHECKOUT


@pytest.fixture
def extended(kiln):
    folders = [CHECKOUT / "tests" / "support", CHECKOUT / "tasks", kiln.folder]
    kiln.env |= {
        "MODELKILN_PLUGINS": "signing_plugin,listing_plugin",
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
    }
    return kiln


@pytest.mark.parametrize("settings", [[], ["out=elsewhere"]])
def test_a_models_stage_follows_the_bundle_wherever_that_lies(extended, settings):
    rows = [line.split()[0] for line in extended.run("plan", "contents", *settings).out.split("\n\n")[0].splitlines()]
    assert rows[-2:] == ["bundle", "contents"]


def test_each_plugins_stage_has_a_column_after_the_built_in_ones(extended):
    page = extended.run("graph", "--format", "html", "contents", "sign").out
    assert re.findall(r'class="heading".*>(.*)</text>', page)[-4:] == ["compile", "sample, bundle", "sign", "contents"]


def test_inspect_takes_a_plugins_task_for_its_artifact(extended):
    assert extended.run("inspect", "sign:unet_fp16").out == extended.run("inspect", "unet_fp16").out
    assert "not of one artifact" in extended.refusal("inspect", "contents")


def test_stages_are_completed_in_the_order_in_which_they_run(extended):
    extended.env["MODELKILN_COMPLETE"] = "modelkiln plan "
    assert extended.run("tabcompletion").out.split() == [
        *("checkpoint:", "trace:", "export:", "optimize:", "compile:", "calibrate:", "verify:", "bench:", "sign:"),
        *("sample", "bundle", "contents"),
    ]


@pytest.mark.parametrize("kinds", [["model", "float"], ["fp16"]])
def test_a_stage_of_unknown_or_mixed_kinds_is_refused(extended, kinds):
    (extended.folder / "odd.py").write_text(f"from modelkiln.stages import Stage\nSTAGE = Stage('odd', {kinds}, list)")
    extended.env["MODELKILN_PLUGINS"] = "odd"
    assert "needs some of the kinds" in extended.refusal("list")


def test_a_trace_does_not_follow_the_checkpoint_when_the_source_is_missing(kiln):
    assert "checkpoint:unet" not in kiln.run("graph", "trace:unet_fp16", "source=./gone").out


def test_a_missing_lora_leaves_the_optimized_graph_fresh_and_is_named_first(kiln):
    lines = kiln.attempt("info", "compile:unet_fp16", "loras=./gone.safetensors").out.splitlines()
    assert ["optimize:unet_fp16", "fresh"] in map(str.split, lines)
    for task in ("optimize:unet_fp16", "compile:unet_int8"):
        refusal = kiln.refusal(task, "loras=./gone.safetensors")
        assert "gone.safetensors does not exist" in refusal
        assert "Cannot calibrate" not in refusal
