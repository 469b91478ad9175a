"""A stage declares what its steps need, and its tasks follow from that."""

import hashlib
import os

import pytest

from modelkiln.config.load import load_project
from modelkiln.plan import Plan
from support.workspace import CHAIN, CHECKOUT, ENGINE, NEW_WEIGHTS, set_value


def planned(folder, *words, **settings):
    return Plan(load_project(folder, {name: str(value) for name, value in settings.items()}), words=words)


def names(tasks):
    return [task.name for task in tasks]


@pytest.mark.parametrize("settings", [{}, {"runtime_weights": True}, {"quantization": "int8"}, {"cache": "shared"}])
def test_every_step_that_a_task_needs_has_run_before_it(pipeline, tmp_path, settings):
    plan = planned(tmp_path, source=pipeline("sd2"), backend="onnxruntime", prompt="the", **settings)
    for task in plan.tasks.values():
        assert not task.problem
        made = {id(step) for earlier in task.chain[:-1] for step in earlier.steps}
        assert {id(need) for step in task.steps for need in step.needs} <= made, task.name


def test_a_calibration_joins_the_chain_and_keeps_its_own_needs_out_of_the_artifacts_row(pipeline, tmp_path):
    plan = planned(tmp_path, "unet_int8", source=pipeline("sd2"), backend="onnxruntime", cache="shared")
    task = plan.tasks["compile:unet_int8"]
    own = ["checkpoint:unet", "trace:unet_int8", "calibrate:unet", "export:unet_int8", "optimize:unet_int8", task.name]
    assert names(task.own_chain) == own
    assert {"trace:unet_fp32", "trace:text_encoder_fp32"} < set(names(task.chain))
    assert names(task.lookup_after) == ["checkpoint:unet", "checkpoint:text_encoder", "checkpoint:tokenizer"]


def test_a_task_with_a_fault_still_follows_its_artifacts_earlier_stages(pipeline, tmp_path):
    task = planned(tmp_path, source=pipeline("sd2"), loras="absent.safetensors").tasks["export:unet_fp16"]
    assert "absent.safetensors" in str(task.problem)
    assert names(task.chain) == ["checkpoint:unet", "trace:unet_fp16", "export:unet_fp16"]


def test_a_stage_from_outside_is_one_file(kiln):
    path = os.pathsep.join([str(CHECKOUT / "tests" / "support"), str(CHECKOUT / "tasks")])
    kiln.env |= {"MODELKILN_PLUGINS": "signing_plugin", "PYTHONPATH": path}
    task, sums = "sign:unet_fp16", kiln.artifact("unet_fp16") / "engines.sha256"
    assert kiln.run(task).ran == [task]
    assert kiln.run(task).ran == []

    set_value(kiln.unet, "conv_in.bias", 0.5)
    assert kiln.states(task)[task] == "stale"
    assert kiln.run(task).ran == [*NEW_WEIGHTS, task]
    assert sums.read_text().split()[0] == hashlib.sha256((sums.parent / ENGINE).read_bytes()).hexdigest()
    assert "sign:vae_decoder_fp32" in kiln.run("plan", "sign").out
    assert task in kiln.run("graph", "--format", "html", task).out
    kiln.run("clean", task)
    assert not sums.exists()


@pytest.mark.parametrize(("task", "weights"), [("optimize:unet_fp16", "false"), ("compile:unet_fp16", "true")])
def test_the_stages_run_in_their_order(kiln, task, weights):
    assert kiln.run(task, f"runtime_weights={weights}", "artifacts=new").ran == CHAIN[: CHAIN.index(task) + 1]
