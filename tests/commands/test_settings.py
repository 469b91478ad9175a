"""Settings, and the choices that a plan makes from them and from published configs."""

import shutil
from pathlib import Path
from typing import Annotated, NamedTuple

import pytest

from modelkiln.builder.scan import Scan
from modelkiln.config.load import load_project
from modelkiln.config.table import Table
from modelkiln.errors import KilnError
from modelkiln.plan import Plan
from modelkiln.quantize.schemes import schemes
from modelkiln.sources import model as model_module
from modelkiln.util import values
from support.miniatures import PUBLISHED


@pytest.fixture
def load(tmp_path):
    def run(text, named=(), **overrides):
        (tmp_path / "modelkiln.toml").write_text(text)
        return load_project(tmp_path, overrides, named=named)

    return run


def test_one_row_declares_a_setting(tmp_path):
    class Record(NamedTuple):
        no_setting: int = 0
        split: Annotated[str | None, values.one_of(["blocks"]), values.Scope.NETWORK] = None
        answers: Annotated[Path | None, values.text_or_none] = None
        tries: Annotated[int, values.whole(1, 9)] = 3

    rows = values.settings_of(Record)
    assert [(row.name, row.default, row.scope) for row in rows.values()] == [
        ("split", None, values.Scope.NETWORK),
        ("answers", None, None),
        ("tries", 3, None),
    ]
    table = Table({"split": "Blocks", "answers": "here", "no_setting": 1}, "file", tmp_path)
    assert Record(**table.settings(rows)) == (0, "blocks", tmp_path / "here", 3)
    with pytest.raises(KilnError, match="file: tries = 10: expected a whole number"):
        table._replace(entries={"tries": 10}).settings(rows)


def test_a_quantization_that_is_added_late_can_be_set(load, monkeypatch):
    with pytest.raises(KilnError, match="not a known value"):
        load("quantization = 'w2'")
    monkeypatch.setitem(schemes(), "w2", schemes()["w8"])
    for key in ("quantization", "precision"):
        assert load(f"{key} = 'w2'").models["default"].builds["unet"].quantization == "w2"


def test_a_models_scheduler_is_read_once(pipeline, tmp_path, monkeypatch):
    read, usual = [], model_module.scheduler_in
    monkeypatch.setattr(model_module, "scheduler_in", lambda location: read.append(location) or usual(location))
    tasks = Plan(load_project(tmp_path, {"source": pipeline("sd2"), "backend": "onnxruntime", "prompt": "a"})).tasks
    assert (tasks["sample"].problem, tasks["bundle"].problem, len(read)) == (None, None, 1)


@pytest.fixture
def published(tmp_path):
    """Plans a published checkpoint. Planning reads no weights, so empty files stand for them."""

    def plan(name, **overrides):
        folder = shutil.copytree(PUBLISHED / name, tmp_path / name, dirs_exist_ok=True)
        for config in folder.glob("*/config.json"):
            if not list(config.parent.glob("*.index.json")):
                config.with_name("model.safetensors").touch()
        overrides = {"source": name, "backend": "tensorrt-rtx", "target": "sm89", **overrides}
        return Plan(load_project(tmp_path, overrides))

    return plan


@pytest.mark.published
@pytest.mark.parametrize(
    ("name", "engines"),
    [
        (
            "sd15",
            {
                "text_encoder_fp16": "b1_l77",
                "unet_fp16": "b2_h512_w512_l77",
                "vae_decoder_fp16": "b1_h512_w512",
                "vae_encoder_fp16": "b1_h512_w512",
                "safety_checker_fp16": "b1",
            },
        ),
        (
            "sd21",
            {
                "text_encoder_fp16": "b1_l77",
                "unet_fp16": "b2_h768_w768_l77",
                "vae_decoder_fp16": "b1_h768_w768",
                "vae_encoder_fp16": "b1_h768_w768",
            },
        ),
        (
            "sdxl",
            {
                "text_encoder_fp16": "b1_l77",
                "text_encoder_2_fp16": "b1_l77",
                "unet_fp16": "b2_h1024_w1024_l77",
                "vae_decoder_fp32": "b1_h1024_w1024",
                "vae_encoder_fp32": "b1_h1024_w1024",
            },
        ),
        (
            "flux-schnell",
            {
                "text_encoder_bf16": "b1_l77",
                "text_encoder_2_bf16": "b1_l256",
                "transformer_bf16": "b1_h1024_w1024_l256",
                "vae_decoder_bf16": "b1_h1024_w1024",
                "vae_encoder_bf16": "b1_h1024_w1024",
            },
        ),
    ],
)
def test_default_engines_of_published_models(published, name, engines):
    planned = {task.artifact: task.outputs[0].name for task in published(name).default_tasks if task.stage == "compile"}
    assert planned == {artifact: f"model_{sizes}_{artifact[-4:]}.plan" for artifact, sizes in engines.items()}


def test_flux_sequence_length_leaves_clip_alone(pipeline, tmp_path):
    overrides = {"source": pipeline("kontext"), "backend": "tensorrt-rtx", "target": "sm89", "sequence_length": "64"}
    tasks = Plan(load_project(tmp_path, overrides)).tasks
    lengths = [
        Scan().action(tasks[f"export:{name}"].steps[0]).request.sequence_length for name in ("tokenizer", "tokenizer_2")
    ]
    assert lengths == [77, 64]
    assert tasks["compile:text_encoder_bf16"].outputs[0].name == "model_b1_l77_bf16.plan"


@pytest.mark.published
def test_published_controlnet_fits_sd15_and_not_sd21(published, tmp_path):
    controlnet = shutil.copytree(PUBLISHED / "controlnet-canny", tmp_path / "canny")
    (controlnet / "model.safetensors").touch()
    spec = published("sd15", controlnet="canny").models["default"].open().spec("controlnet")
    assert spec.module.signature.outputs == tuple(f"control_{index}" for index in range(13))
    assert "does not fit" in str(published("sd21", controlnet="canny").tasks["trace:controlnet_fp16"].problem)
