"""Settings, and the choices that a plan makes from them and from published configs."""

import shutil
from pathlib import Path
from typing import Annotated, NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelkiln.builder.scan import Scan
from modelkiln.config.load import command_line_keys, load_project
from modelkiln.config.settings import ProjectSettings, build_settings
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


def test_precedence(load):
    layers = [
        "batch = 1\n",
        "[models.x]\nbatch = 2\n",
        "[components.unet]\nbatch = 3\n",
        "[models.x.components.unet]\nbatch = 4\n",
    ]
    for count in range(1, 5):
        text = "".join(layers[:count]) + "[models.x]\n" * (count == 1)
        assert load(text).models["x"].builds["unet"].sizes["batch"].opt == count
    assert load(text).models["x"].builds["vae_decoder"].sizes["batch"].opt == 2
    assert load(text, batch="5").models["x"].builds["unet"].sizes["batch"].opt == 5


def test_a_model_with_a_source_inherits_settings_but_not_weights(load):
    models = load('source = "a"\nvae = "v"\nheight = "768"\n[models.x]\nsource = "b"\n').models
    assert (models["x"].source.text, models["x"].parts, models["x"].builds["unet"].sizes["height"].opt) == (
        "b",
        {},
        768,
    )
    assert list(models["default"].parts) == ["vae"]


def test_a_model_that_names_no_weights_inherits_them_all(load):
    text = 'source = "a"\nvariant = "fp16"\nvae = "v"\nloras = "l"\n[models.x]\nloras = "m"\n[models.y]\nunet = "u"\n'
    default, x, y = load(text).models.values()
    assert (x.source, x.parts, [lora.source.text for lora in x.loras]) == (default.source, default.parts, ["m"])
    assert (y.source, list(y.parts), y.loras) == (None, ["unet"], ())


def test_weights_on_the_command_line_go_to_the_named_model(load):
    text = 'source = "a"\n[models.x]\nsource = "b"\n'
    assert [model.source.text for model in load(text, source="c").models.values()] == ["c", "b"]
    assert [model.source.text for model in load(text, named={"x"}, source="c").models.values()] == ["a", "c"]


def test_paths_are_relative_to_where_they_were_written(tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / "other.toml").write_text('source = "a"\nartifacts = "out"\n')
    project = load_project(tmp_path, {"config": "conf/other.toml", "vae": "b"})
    model = project.models["default"]
    assert (project.artifacts, model.source.base, model.parts["vae"].base) == (
        tmp_path / "conf/out",
        tmp_path / "conf",
        tmp_path,
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[models."../up"]', "cannot name a model"),
        ('[models."/root"]', "cannot name a model"),
        ('[models.".."]', "cannot name a model"),
        ("[models.a]\n[models.A]", "would share a folder"),
        ("[components.unt]", "Did you mean 'unet'"),
        ("[model.x]", "Did you mean 'models'"),
        ('[components.unet]\nsource = "x"', "cannot be set here"),
        ("models = 3", "must be a table"),
        ("height = true", "expected a whole number"),
        ("height = ", "not valid TOML"),
        ('source = "C:\\Users"', "single quotes"),
        ('source = "C:\\models"', r"Unescaped '\\' in a string"),
        ('revision = "main"', "source is not"),
        ("format = 2", "Upgrade modelkiln"),
        ("embeddings = '\"\"'", "embeddings = .*expected some text"),
        ("zzz = 1", r"unknown setting 'zzz'\. Remove it, or look up its name in docs/settings\.md\.$"),
        ("[components.zzz]", r"look up its name in docs/models\.md\.$"),
        ("vae = { zzz = 1 }", "Choose from: source, subfolder, revision, variant"),
    ],
)
def test_refusals(load, text, words):
    with pytest.raises(KilnError, match=words):
        load(text)


LONG = "x" * 100_000
HUGE = {
    "a key": f"{LONG} = 1",
    "a key, twice": f"[{LONG}]\n[{LONG}]",
    "a list": f"height = {[[1] * 100] * 100}",
    "a model": f"[models.{LONG}]",
    "a component": f"[components.{LONG}]",
    "a module": f"[modules.{LONG}]",
    "a module that is no table": f"modules.{LONG} = 1",
}


@pytest.mark.parametrize("text", HUGE.values(), ids=HUGE)
def test_a_huge_key_or_list_is_not_echoed_whole(load, text):
    with pytest.raises(KilnError) as error:
        load(text)
    assert len(str(error.value)) < 800


def test_a_huge_value_is_not_echoed_whole(load):
    for key in set(command_line_keys()) - {"prompt", "negative_prompt"}:
        with pytest.raises(KilnError, match=rf"{key}\b.* = 'x+\.\.\.x+'") as error:
            load("", **{key: LONG})
        assert len(str(error.value)) < 800
    assert load("", prompt=LONG).models["default"].sample.prompt == LONG


VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["source", "revision"]), inner),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.sampled_from([*build_settings(), *ProjectSettings._fields, "source", "vae"]), VALUES)
def test_any_value_is_taken_or_refused_by_name(shared_folder, key, value):
    try:
        assert "default" in load_project(shared_folder, {key: value}).models
    except KilnError as error:
        assert key in str(error)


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
