"""With no size or precision set, a model's engines have those of its family."""

import pytest

from modelkiln.config.load import load_project
from modelkiln.plan import Plan
from support import miniatures
from support.workspace import opened


def with_vae(side, precision):
    return {f"vae_{half}_{precision}": f"b1_h{side}_w{side}" for half in ("decoder", "encoder")}


ENGINES = {
    "sd1": {
        "text_encoder_fp16": "b1_l77",
        "unet_fp16": "b2_h512_w512_l77",
        "safety_checker_fp16": "b1",
        **with_vae(512, "fp16"),
    },
    "sd2": {"text_encoder_fp16": "b1_l77", "unet_fp16": "b2_h768_w768_l77", **with_vae(768, "fp16")},
    "sdxl": {
        "text_encoder_fp16": "b1_l77",
        "text_encoder_2_fp16": "b1_l77",
        "unet_fp16": "b2_h1024_w1024_l77",
        **with_vae(1024, "fp32"),
    },
    "flux_schnell": {
        "text_encoder_bf16": "b1_l77",
        "text_encoder_2_bf16": "b1_l256",
        "transformer_bf16": "b1_h1024_w1024_l256",
        **with_vae(1024, "bf16"),
    },
}


def described(folder, name):
    """Planning reads no weights, so empty files stand for them."""
    folder.mkdir()
    miniatures.write_description(folder, name, without=("controlnet", "image_encoder"))
    for config in folder.glob("*/config.json"):
        config.with_name("model.safetensors").touch()
    return folder


@pytest.mark.parametrize(("name", "engines"), ENGINES.items(), ids=ENGINES)
def test_the_default_engines(tmp_path, name, engines):
    described(tmp_path / "model", name)
    plan = Plan(load_project(tmp_path, {"source": "model", "backend": "tensorrt-rtx", "target": "sm89"}))
    planned = {task.artifact: task.outputs[0].name for task in plan.default_tasks if task.stage == "compile"}
    assert planned == {artifact: f"model_{sizes}_{artifact[-4:]}.plan" for artifact, sizes in engines.items()}


def test_a_controlnet_has_an_output_for_each_skip_connection_and_the_middle(pipeline, tmp_path):
    outputs = opened(tmp_path, source=pipeline("sd1")).spec("controlnet").module.signature.outputs
    # The first convolution, three levels of one layer, two downsamplers, and the middle.
    assert outputs == tuple(f"control_{index}" for index in range(1 + 3 + 2 + 1))
