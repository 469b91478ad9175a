"""A bundle goes where it is told, whole or not at all, with each size and each customer's weights."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import modelkiln
from modelkiln import KilnError
from modelkiln.backends import all_backends
from modelkiln.runtime import old_bundles
from modelkiln.runtime.bundles import Bundle
from modelkiln.store import digests
from modelkiln.store import manifest as manifests
from support import reference
from support.adapters import in_blocks, kohya, pairs
from support.drawing import assert_same_picture, drawn, shipped, theirs
from support.workspace import edit_json, files, flip_last_byte, manifest

PROMPT = "the lighthouse"


def noise(height, width):
    sample = np.random.default_rng(0).standard_normal((1, 3, height, width), np.float32)
    return {"sample": sample, "timestep": np.array([500], np.float32)}


def assert_denoises(engine, folder, *size):
    with torch.no_grad():
        expected = reference.load(folder / "unet")(*map(torch.from_numpy, noise(*size).values())).sample.numpy()
    assert reference.relative_error(engine(**noise(*size))["out_sample"], expected) < 1e-4


def test_each_call_takes_the_engine_of_its_size(build, pipeline, tmp_path, sized_engines):
    bundle = shipped(build, tmp_path, pipeline("sd2"), backend="onnxruntime", sizes=["96x64", "64x128"])
    assert [len(list(bundle.glob(f"{name}/*/*.onnx"))) for name in ("unet", "vae_encoder", "text_encoder")] == [2, 2, 1]
    assert not [name for name in files(bundle) if name.endswith("weights.pb") or name == "unet/model.onnx"]
    ours, pipe = modelkiln.pipeline(bundle=bundle), theirs(pipeline("sd2"))
    for size in ({"width": 96, "height": 64}, {"width": 64, "height": 128}):
        assert_same_picture(drawn(ours, PROMPT, **size), drawn(pipe, PROMPT, **size))
    with pytest.raises(KilnError, match=r"takes float32\[2, 4, 8, 12\] or float32\[2, 4, 16, 8\]"):
        drawn(ours, PROMPT, width=64, height=64)
    assert modelkiln.load("unet", bundle=bundle, height=128).inputs["sample"].min == [2, 4, 16, 8]
    refusals = {
        "has no unet for that size and target": {"sizes": "96x64,64x64"},
        "has no text_encoder for that size and target": {"target": "sm89"},
        "precision cannot apply": {"precision": "fp16"},
        "low_vram can have no effect": {"low_vram": True},
        "has no model 'anime'": {"model": "anime"},
        "A hint needs a ControlNet": {"controlled": True},
    }
    for words, settings in refusals.items():
        with pytest.raises(KilnError, match=words):
            modelkiln.pipeline(bundle=bundle, **settings)
    for name in ("tokenizer/merges.txt", "text_encoder/host.pb", "unet/config.json"):
        kept = (bundle / name).read_bytes()
        flip_last_byte(bundle / name)
        with pytest.raises(KilnError, match=f"{name} was changed"):
            modelkiln.pipeline(bundle=bundle)
        (bundle / name).write_bytes(kept)


def test_the_migration_gives_back_the_fields_that_a_release_did_not_record(build, pipeline, tmp_path, sized_engines):
    folder = shipped(build, tmp_path, pipeline("sd2"), backend="onnxruntime", sizes=["96x64", "64x128"])
    bundle, stored = Bundle(folder), json.loads((folder / "bundle.json").read_text())
    assert stored["format"] == 3
    for entry in stored["components"].values():
        for field in ("is_tokenizer", "precision", "engine_sizes", *(["part"] if entry["is_tokenizer"] else [])):
            entry.pop(field, None)
    migrated = old_bundles.migrated(stored, manifests.read(folder / "bundle.json.manifest.json"))
    for name, entry in migrated["components"].items():
        if not entry["is_tokenizer"]:
            entry["engine_sizes"] = json.loads(json.dumps(old_bundles.engine_sizes(bundle, name)))
    assert migrated == bundle.document
    assert [sizes["height"] for sizes in bundle.components["unet"]["engine_sizes"].values()] == [[64] * 3, [128] * 3]


def test_the_migration_reads_a_range_in_an_engines_key():
    bundle = SimpleNamespace(keys=lambda component: {"engine": {"batch": "1-2-4", "height": "64", "target": "sm89"}})
    assert old_bundles.engine_sizes(bundle, "unet") == {"engine": {"batch": (1, 2, 4), "height": (64, 64, 64)}}


@pytest.mark.slow
@pytest.mark.backend("migraphx")
@pytest.mark.backend("tensorrt-rtx")
def test_sizes_and_targets_stand_side_by_side_and_share_runtime_weights(build, pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr("modelkiln.backends.devices.nvidia_gpus", list)
    settings = {"sizes": "8x8,16x8", "target": "sm89,ref", "precision": "fp32", "runtime_weights": True}
    bundle = shipped(build, tmp_path, pipeline("ddpm"), **settings)
    assert [len(list(bundle.glob(f"unet/*/*.{suffix}"))) for suffix in ("plan", "mxr")] == [2, 2]
    other = build("bundle", source=pipeline("ddpm", 1), **settings).folder
    engine = modelkiln.load("unet", bundle=bundle, low_vram=True)
    assert len(engine.bound._copies) == 1
    for each in (engine, modelkiln.load("unet", bundle=bundle)):
        assert_denoises(each, pipeline("ddpm"), 8, 16)
        each.set_weights(bundle=other)
        for size in ((8, 8), (8, 16)):
            assert_denoises(each, pipeline("ddpm", 1), *size)


@pytest.mark.parametrize(
    ("text", "typed", "expected"),
    [
        ("sizes = ['32x16', '8X8', '32x16']", {}, ["h16_w32", "h8_w8"]),
        ("sizes = ['32x16', '8x8']", {"height": 24}, ["h24_w32"]),
        ("height = 24", {"sizes": "[8x8, 16×8]"}, ["h8_w8", "h8_w16"]),
        ("sizes = '8x8,16x16'\n[components.unet]\nwidth = 24", {}, ["h8_w24"]),
        ("sizes = ['8x8']\nheight = 8", {}, "sizes and height are both set"),
        ("sizes = [512]", {}, "expected a width and a height"),
        ("sizes = ['8x8', '12x8']", {}, "width = 12 is not a multiple of 8"),
    ],
)
def test_sizes_and_the_sides_override_each_other(empty, pipeline, text, typed, expected):
    empty.settings(f"source = '{pipeline('ddpm')}'\nbackend = 'tensorrt-rtx'\ntarget = 'sm89'\n{text}\n")
    arguments = ["compile:unet_fp16", *(f"{key}={value}" for key, value in typed.items())]
    if isinstance(expected, str):
        assert expected in empty.refusal(*arguments)
    else:
        outputs = empty.listing(*arguments)[arguments[0]]["outputs"]
        assert [Path(each).name for each in outputs] == [f"model_b1_{each}_fp16.plan" for each in expected]


@pytest.fixture
def customers(pipeline, tmp_path, sized_engines):
    shutil.copytree(pipeline("sd2"), "base")
    shutil.copytree(pipeline("sd2", 1), "tuned")
    save_file(kohya("lora_unet_", pairs(reference.load(pipeline("sd2") / "unet"), in_blocks)), "ink.safetensors")
    (tmp_path / "modelkiln.toml").write_text(
        "source = 'base'\nbackend = 'onnxruntime'\nheight = 64\nwidth = 96\nruntime_weights = true\nclip_skip = 1\n"
        "engines_only = true\nout = 'served'\n[models.c1]\nsource = 'tuned'\n"
        "[models.c2]\nloras = 'ink.safetensors:0.7'\n"
        "[models.c3]\nsource = 'tuned'\n[models.v]\nprediction_type = 'v'\n"
    )


@pytest.mark.slow
def test_one_set_of_engines_serves_many_customers(build, pipeline, customers, tmp_path):
    bundle = build("bundle", include="c*").folder
    assert not [task for task in build.ran if task.startswith("compile:c")]
    weights = sorted(name.removesuffix("/weights.pb") for name in files(bundle / "models") if name.endswith(".pb"))
    assert weights == ["c1/text_encoder", "c1/unet", "c1/vae_decoder", "c1/vae_encoder"]
    assert (bundle / "models" / "c2" / "unet" / "difference.safetensors").is_file()
    document = json.loads((bundle / "bundle.json").read_text())
    ours, adapted = document["components"]["unet"], document["models"]["c2"]["components"]["unet"]
    assert (ours["sources"], ours["loras"], adapted["sources"]) == ([{"source": "base/unet"}], [], ours["sources"])
    digest = digests.read_whole(Path("ink.safetensors"))
    assert adapted["loras"] == [{"source": "ink.safetensors", "scale": 0.7, "digest": digest}]
    assert (
        ours["digest"] == manifest(bundle / "unet" / "weights.pb")["inputs"]["tensors"]["digest"] != adapted["digest"]
    )
    assert str(tmp_path) not in (bundle / "bundle.json").read_text()

    (inked := theirs(pipeline("sd2"))).load_lora_weights("ink.safetensors", adapter_name="ink")
    inked.set_adapters("ink", 0.7)
    pipes = {"c1": theirs(pipeline("sd2", 1)), "c2": inked, "default": theirs(pipeline("sd2"))}
    for folder in ("base", "tuned", "artifacts"):
        shutil.rmtree(folder)
    pipe = modelkiln.pipeline("c2", bundle=bundle)
    for name, original in pipes.items():
        pipe.set_weights(name)
        assert_same_picture(drawn(pipe, PROMPT), drawn(original, PROMPT, clip_skip=1), name)
    latents = np.ones((1, 4, 8, 12), np.float32)
    decoder, wanted = (
        modelkiln.load("vae_decoder", bundle=bundle),
        modelkiln.load("c3/vae_decoder", bundle=bundle)(latents),
    )
    decoder.set_weights("c1", bundle=bundle)
    np.testing.assert_array_equal(decoder(latents)["sample"], wanted["sample"])


@pytest.mark.slow
def test_models_that_cannot_share_a_bundle_are_refused(build, pipeline, customers, tmp_path, empty):
    edit_json(tmp_path / "tuned" / "unet" / "config.json", flip_sin_to_cos=False)
    refusals = {
        "The unet of model 'c1' has another graph": {"include": "c1"},
        "The unet of model 'c2' has other weights than the engine holds": {"include": "c2", "runtime_weights": False},
        "Model 'v' has another scheduler: its prediction_type is 'v_prediction', not 'epsilon'": {"include": "v"},
        "include names 'c9', which is no model": {"include": "c9"},
        "one set of weights": {"include": "c2", "layout": "triton", "runtime_weights": False},
        "holds other files than a bundle's": {"out": "base"},
        "overlaps the models' folders": {"out": "artifacts/default/unet_fp32"},
        "is a file": {"out": "ink.safetensors"},
    }
    for words, settings in refusals.items():
        with pytest.raises(KilnError, match=words):
            build("bundle", **settings)
    assert not (tmp_path / "served" / "bundle.json").exists()
    empty.folder = tmp_path
    assert "would both go to" in empty.refusal("bundle:c*", "out=elsewhere")


def test_a_bundle_whose_backend_is_a_plugin_that_is_not_installed(build, pipeline, compiled_here, monkeypatch):
    bundle = build("bundle", source=pipeline("ddpm"), backend="onnxruntime").folder
    monkeypatch.delitem(all_backends(), "onnxruntime")
    for settings in ({}, {"low_vram": True}):
        with pytest.raises(KilnError, match="the backend onnxruntime, whose plugin is not installed"):
            modelkiln.load("unet", bundle=bundle, **settings)


def test_a_failed_bundle_leaves_the_old_one_and_clean_takes_only_ours(build, pipeline, empty, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    settings = {"backend": "onnxruntime", "out": tmp_path / "served"}
    build("bundle", source=pipeline("ddpm"), **settings)
    monkeypatch.setattr("modelkiln.store.copies.clone", full_disk)
    with pytest.raises(OSError, match="No space"):
        build("bundle", source=pipeline("ddpm", 1), **settings)
    assert_denoises(modelkiln.load("unet", bundle=tmp_path / "served"), pipeline("ddpm"), 8, 8)
    (tmp_path / "served" / "notes.txt").write_text("mine")
    empty.folder = tmp_path
    empty.run("clean", "bundle", f"source={pipeline('ddpm')}", "out=served")
    assert files(tmp_path / "served") == [".lock", ".modelkiln-bundle.json", "notes.txt"]


def test_an_unconditional_model_draws_from_its_bundle(build, pipeline, compiled_here, tmp_path):
    bundle = shipped(build, tmp_path, pipeline("ddpm"), backend="onnxruntime")
    pipes = modelkiln.pipeline(bundle=bundle, scheduler="ddim"), theirs(pipeline("ddpm"), "DDIMPipeline")
    pictures = (each(num_inference_steps=3, generator=torch.Generator().manual_seed(0)).images[0] for each in pipes)
    assert_same_picture(*map(np.array, pictures))
