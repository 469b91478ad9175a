"""Bad input gets one message with the cause and the cure; ordinary input just works."""

import json
import os
import resource
import shutil

import numpy as np
import pytest

from modelkiln.errors import KilnError
from support import miniatures
from support.workspace import ENGINE, TASK, edit_json, edit_tensors, opened, set_value


def header(document, data=b""):
    text = json.dumps(document).encode()
    return len(text).to_bytes(8, "little") + text + data


def tensor(shape, offsets):
    return {"dtype": "F32", "shape": shape, "data_offsets": offsets}


IMPOSTORS = {
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 3438167540\n", "git lfs pull"),
    "html": (b"\n<!DOCTYPE html><html>Sign in</html>", "HTML page"),
    "empty": (b"", "is empty"),
    "short": (b"\x10\0\0", "truncated"),
    "huge header": ((2**62).to_bytes(8, "little") + b"{}" * 9, "the limit is 16.0 MB"),
    "huge tensor": (header({"a": tensor([2**40], [0, 2**42])}), "truncated"),
    "huge shape": (header({"a": tensor([10**30] * 8, [0, 4])}, bytes(4)), "do not agree"),
    "negative offset": (header({"a": tensor([1], [-4, 0])}), "do not agree"),
    "overlap": (header({"a": tensor([2], [0, 8]), "b": tensor([2], [4, 12])}, bytes(12)), "overlaps"),
    "nested": ((10**6).to_bytes(8, "little") + b"[" * 10**6, "not a JSON object"),
    "a list": (header([1, 2]), "not a JSON object"),
}


def assert_refused_and_nothing_lost(kiln, *words, arguments=(), **options):
    engine = kiln.artifact("unet_fp16") / ENGINE
    before = engine.read_bytes()
    message = kiln.refusal(TASK, *arguments, **options)
    assert [word for word in words if word not in message] == [], message
    assert engine.read_bytes() == before


@pytest.mark.parametrize("kind", IMPOSTORS)
def test_something_else_in_place_of_the_weights(kiln, kind):
    data, cause = IMPOSTORS[kind]
    kiln.unet.write_bytes(data)
    cap = (2**29, 2**29)
    assert_refused_and_nothing_lost(
        kiln, kiln.unet.name, cause, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, cap)
    )
    assert kiln.states()[TASK] == "stale"


def test_a_truncated_download(kiln):
    os.truncate(kiln.unet, kiln.unet.stat().st_size - 1)
    assert_refused_and_nothing_lost(kiln, "truncated", "Download it again")


def test_a_pipe_in_place_of_the_weights(kiln):
    kiln.unet.unlink()
    os.mkfifo(kiln.unet)
    assert_refused_and_nothing_lost(kiln, "not an ordinary file")


@pytest.mark.parametrize("shard", ["../vae/diffusion_pytorch_model.safetensors", "/elsewhere/x", "..", "a\\b"])
def test_a_shard_index_that_points_outside_its_folder(kiln, shard):
    index = kiln.unet.with_name(kiln.unet.name + ".index.json")
    index.write_text(json.dumps({"weight_map": {"conv_in.bias": shard}}))
    assert_refused_and_nothing_lost(kiln, "points outside its folder")


@pytest.mark.parametrize(
    ("value", "words"),
    [(np.nan, ["NaN"]), (-np.inf, ["infinity"]), (-70000, ["70000", "overflows fp16", 'keep_fp32 = ["conv_out"]'])],
)
def test_a_value_that_is_not_finite_names_its_tensor(kiln, value, words):
    set_value(kiln.unet, "conv_out.weight", value)
    assert_refused_and_nothing_lost(kiln, "conv_out.weight", *words)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop("conv_in.bias"), "lacks conv_in.bias"),
        (lambda tensors: tensors.update({"conv_in.bias": np.zeros((4, 4), np.float32)}), "[4, 4], not [16]"),
        (lambda tensors: tensors.update({"conv_in.bias": np.zeros(16, np.int8)}), "stored as I8"),
    ],
)
def test_a_missing_or_misshapen_tensor(kiln, change, cause):
    edit_tensors(kiln.unet, change)
    assert_refused_and_nothing_lost(kiln, cause)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "does not hold a JSON object"),
        ('{"cross_attention_dim": "wide"}', "wrong or missing value"),
        ('{"num_class_embeds": 10}', "class labels"),
    ],
)
def test_a_bad_config(kiln, text, cause):
    kiln.unet.with_name("config.json").write_text(text)
    assert_refused_and_nothing_lost(kiln, cause)


def test_a_damaged_part_stops_only_what_needs_it(kiln):
    shutil.rmtree(kiln.folder / "model" / "text_encoder")
    assert "text_encoder is missing or empty" in kiln.refusal("compile:text_encoder_fp32")
    assert kiln.run(TASK).ran == []


def test_a_pipeline_class_that_needs_other_parts_names_them(kiln):
    edit_json(kiln.folder / "model" / "model_index.json", _class_name="KandinskyPipeline")
    assert_refused_and_nothing_lost(kiln, "KandinskyPipeline", "it has no movq")


@pytest.mark.parametrize(
    ("files", "settings", "words"),
    [
        ({"model_index.json": '{"_class_name": "FluxxPipeline"}'}, {}, "Did you mean 'FluxPipeline'"),
        ({"model_index.json": '{"_class_name": "KandinskyPipeline"}'}, {}, "it has no text_encoder, tokenizer, unet"),
        ({"model_index.json": "{}"}, {}, "names no pipeline class"),
        (
            {"config.json": '{"_class_name": "AutoencoderDC"}', "model.safetensors": ""},
            {},
            r"holds a model of the class AutoencoderDC, .* \[modules\.NAME\]",
        ),
        ({f"{n:02}.ckpt": "" for n in range(30)}, {}, r"has 30 files of weights\. .*, 11\.ckpt and 18 more\.$"),
        ({f"{n:02}.ckpt": "" for n in range(30)}, {"subfolder": "unet"}, r", 11\.ckpt and 18 more\.$"),
        ({"notes.txt": ""}, {}, "no file of weights"),
    ],
)
def test_a_folder_that_is_no_known_model(tmp_path, files, settings, words):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(KilnError, match=words):
        opened(tmp_path, source=tmp_path, **settings)


def test_a_controlnet_that_does_not_fit(kiln, pipeline):
    message = kiln.refusal("compile:controlnet_fp16", f"controlnet={pipeline('sdxl') / 'controlnet'}")
    assert "does not fit the UNet: its text width is 80 and the model's is 32" in message


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["compile:unet_pf16"], "Did you mean 'compile:unet_"),
        (["compil:unet_fp16"], "Did you mean 'compile:unet_fp16'"),
        (["compile:unet"], "needs a precision"),
        (["compile:*_fp61"], "matches no task"),
        (["compile:anime/unet_fp16"], "no model 'anime'"),
        (["compile:controlnet_fp16"], "has no controlnet"),
        (["compile:tokenizer"], "export:tokenizer"),
        (["lsit"], "Did you mean 'list'"),
        (["info", "compile:unet_pf16"], "Did you mean"),
        (["clean", "compile:*_fp61"], "matches no task"),
        ([TASK, "-n", "2"], "Options go before"),
        ([TASK, "hieght=512"], "Did you mean 'height'"),
        ([TASK, "backend=tensort"], "Did you mean 'tensorrt'"),
        ([TASK, "height=tall"], "expected a whole number"),
        ([TASK, "height=500"], "not a multiple of 8, as unet needs. Use 496 or 504"),
        ([TASK, "batch=4,2,1"], "rising order"),
        ([TASK, "source=./modle"], "Did you mean 'model'"),
        ([TASK, "config=absent.toml"], "Cannot read the settings file"),
        ([TASK, "target=sm89"], "only the target 'cpu'"),
        ([TASK, "exhaustive_tune=true"], "has no exhaustive_tune"),
        (["compile:unet_bf16"], "cannot run bf16"),
        (["compile:text_encoder_fp32", "clip_skip=2"], "has 2 layers"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_bad_command_line_is_refused_before_any_work(kiln, arguments, words):
    result = kiln.attempt(*arguments)
    assert (result.code, result.ran, result.err.count("ERROR")) == (3, [], 1)
    assert words in result.err


def test_a_backend_that_is_not_installed_says_how_to_get_it(kiln):
    kiln.env["MODELKILN_MIGRAPHX_DRIVER"] = "/absent/migraphx-driver"
    assert_refused_and_nothing_lost(kiln, "not installed", "/absent/migraphx-driver", arguments=["backend=migraphx"])


@pytest.mark.backend("migraphx")
def test_migraphx_never_falls_back_to_ref_and_takes_no_range(kiln):
    assert "use target=ref" in kiln.refusal(TASK, "backend=migraphx", "target=gfx000")
    assert "one size" in kiln.refusal(TASK, "backend=migraphx", "target=ref", "batch=1,2,4")


def test_keep_fp32_that_matches_nothing_suggests_a_module(build, pipeline):
    with pytest.raises(Exception, match="Did you mean 'conv_out'"):
        build("trace:unet_fp16", source=pipeline("sd1"), keep_fp32="conv_ot")


def test_ordinary_spellings(kiln, tmp_path):
    home = tmp_path / "home"
    model = shutil.move(kiln.folder / "model", home / "mes modèles" / "$x 'y' *")
    miniatures.weights_file(model / "unet").chmod(0o444)
    kiln.env["HOME"] = home
    text = (
        """source = "~/mes modèles/$x 'y' *"\r\nbackend = "ONNXRuntime"\r\nopset = "18"\r\nprecision = "FLOAT16"\r\n"""
    )
    (kiln.folder / "modelkiln.toml").write_bytes(text.encode("utf-8-sig"))
    for task in (TASK, "compile:unet_FP16", "compile:unet_float16", "compile:default/unet_fp16"):
        result = kiln.run(task)
        assert (result.ran, result.out.splitlines()[4]) == ([], f"-- {TASK}")


def test_running_from_a_subfolder(kiln):
    inside = kiln.folder / "model" / "unet"
    assert kiln.run(TASK, cwd=inside).ran == []
    assert kiln.run(TASK, "source=..", cwd=inside).ran == []
    assert not (inside / "artifacts").exists()


def test_a_users_file_does_not_shadow_a_library(kiln):
    (kiln.folder / "numpy.py").write_text("raise SystemExit(7)")
    (kiln.artifact("unet_fp16") / "weights.pb").unlink()
    assert kiln.run(TASK).ran == ["export:unet_fp16"]


def test_a_base_beside_a_lone_part_says_that_it_adds_nothing(kiln):
    kiln.settings("unet = 'model/unet'\nbackend = 'onnxruntime'")
    assert "has no source" not in kiln.run(TASK).out
    assert "has no source" in kiln.run(TASK, "base=model").out
