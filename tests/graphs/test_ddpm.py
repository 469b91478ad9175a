"""Unconditional diffusion, and a trained model through the whole chain."""

import json
import shutil

import diffusers
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import modelkiln
from modelkiln import KilnError
from modelkiln.runtime.engine import open_engine
from modelkiln.runtime.examples import cast_for
from support import miniatures, reference
from support.cases import NOT_IN_CI
from support.manual import commands
from support.matching import TOLERANCE, assert_matches
from support.plans import assert_is_plan_of
from support.reference import psnr
from support.workspace import CHECKOUT, NEW_WEIGHTS, manifest

TASK = "compile:unet_fp16"


def drawn_by_diffusers(source, pipeline_class, seed, steps):
    pipe = getattr(diffusers, pipeline_class).from_pretrained(source)
    (image,) = pipe(generator=torch.Generator().manual_seed(seed), num_inference_steps=steps).images
    assert np.asarray(image).std() > 10
    return image


def assert_engine_matches(engine, model, side, precision):
    inputs = {"sample": np.random.default_rng(0).standard_normal((1, 3, side, side), np.float32)}
    inputs["timestep"] = np.array([500], np.float32)
    error = reference.worst_error(engine(**cast_for(engine, inputs)), reference.outputs("unet", model, inputs))
    print(f"{engine.path.name}: relative L2 error {error:.1e}")
    assert error < TOLERANCE[precision]


def train(pipe):
    random, optimizer = torch.Generator().manual_seed(0), torch.optim.AdamW(pipe.unet.parameters(), 1e-4)
    for _ in range(3):
        pictures = torch.rand(2, 3, 1, 1, generator=random).expand(2, 3, 32, 32) * 2 - 1
        noise, steps = torch.randn(pictures.shape, generator=random), torch.randint(1000, (2,), generator=random)
        predicted = pipe.unet(pipe.scheduler.add_noise(pictures, noise, steps), steps).sample
        torch.nn.functional.mse_loss(predicted, noise).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(("scheduler", "pipeline_class"), [(None, "DDPMPipeline"), ("ddim", "DDIMPipeline")])
def test_the_picture_is_diffusers_own(build, pipeline, scheduler, pipeline_class):
    chosen = {"scheduler": scheduler} if scheduler else {}
    step = build("sample", source=pipeline("ddpm"), backend="onnxruntime", seed=3, steps=4, **chosen)
    assert psnr(Image.open(step.outputs[0]), drawn_by_diffusers(pipeline("ddpm"), pipeline_class, 3, 4)) >= 40


def test_the_pipeline_draws_at_the_size_that_is_set(build, pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipe = modelkiln.pipeline(source=pipeline("ddpm"), backend="onnxruntime", height=16, width=24)
    assert [image.size for image in pipe(batch_size=3, num_inference_steps=1).images] == [(24, 16)] * 3


def test_the_oldest_layout_and_a_lone_folder(build, pipeline, tmp_path):
    flat = shutil.copytree(pipeline("ddpm") / "unet", tmp_path / "flat")
    assert build("export:unet_fp32", source=flat).spec.opt_sizes == {"batch": 1, "height": 32, "width": 32}
    for name in ("model_index.json", "scheduler/scheduler_config.json"):
        shutil.copy(pipeline("ddpm") / name, flat)
    bundle = build("bundle", source=flat, backend="onnxruntime").folder
    assert "export:unet_fp32" not in build.ran
    assert json.loads((bundle / "scheduler" / "scheduler_config.json").read_text())["_class_name"] == "DDIMScheduler"


@pytest.mark.parametrize(
    ("task", "settings", "words"),
    [
        ("sample", {"prompt": "a cat"}, "prompt can have no effect on model .*unconditional"),
        ("sample", {"guidance": 7}, "guidance can have no effect"),
        ("sample", {"scheduler": "euler"}, "Use ddpm or ddim"),
        ("trace:unet_fp16", {"height": 36}, "not a multiple of 8"),
        ("export:unet_fp16", {"loras": "ink.safetensors"}, "DDPM takes no LoRAs"),
        ("export:unet_fp16", {"vae": "elsewhere"}, "DDPM has no such part"),
    ],
)
def test_what_cannot_apply_is_refused(build, pipeline, task, settings, words):
    with pytest.raises(KilnError, match=words):
        build(task, source=pipeline("ddpm"), **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"attention_head_dim": 4, "downsample_padding": 1, "center_input_sample": True, "out_channels": 6},
        {"resnet_time_scale_shift": "scale_shift", "downsample_type": "resnet", "upsample_type": "resnet"},
        {"time_embedding_type": "fourier", "mid_block_type": None},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_other_configs_match_pytorch(build, tmp_path, changes):
    folder = miniatures.write_part(tmp_path / "unet", miniatures.DDPM_UNET | changes)
    sizes = [{"batch": 1, "height": 8, "width": 40}, {"batch": 3, "height": 32, "width": 16}]
    assert_matches(build("optimize:unet_fp32", unet=folder), reference.load(folder), "fp32", sizes)


def test_a_learned_time_embedding_takes_whole_steps(build, tmp_path):
    changes = {"time_embedding_type": "learned", "num_train_timesteps": 50}
    folder = miniatures.write_part(tmp_path / "unet", miniatures.DDPM_UNET | changes)
    step = build("verify:unet_fp32", unet=folder, backend="onnxruntime")
    assert json.loads(step.outputs[0].read_text())["engine"]["result"] == "passed"
    assert onnxruntime.InferenceSession(step.folder / "model.onnx").get_inputs()[1].type == "tensor(int32)"


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
def test_the_trained_model_builds_and_verifies(empty, cifar):
    source = f"source={cifar}"
    empty.run(TASK, source, "backend=tensorrt-rtx")
    (plan,) = empty.artifact("unet_fp16").glob("*/model_b1_h32_w32_fp16.plan")
    assert_is_plan_of(plan, empty.artifact("unet_fp16"))
    assert manifest(empty.artifact("unet_fp16") / "model.onnx")["stats"]["tracer"] == "recorder"

    result = empty.run("verify:unet_fp32", "verify:unet_fp16", "verify:unet_bf16", source, "backend=onnxruntime")
    print(result.out)
    assert (result.out.count("optimized ONNX: passed"), result.out.count("engine: passed")) == (3, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", ["onnxruntime", pytest.param("tensorrt-rtx", marks=[pytest.mark.backend("tensorrt-rtx"), *NOT_IN_CI])]
)
def test_the_trained_model_draws_what_diffusers_does(build, cifar, backend):
    for settings, pipeline_class in [({}, "DDPMPipeline"), ({"scheduler": "ddim"}, "DDIMPipeline")]:
        (picture,) = build("sample", source=cifar, backend=backend, steps=20, **settings).outputs
        quality = psnr(Image.open(picture), drawn_by_diffusers(cifar, pipeline_class, 0, 20))
        print(f"{pipeline_class}, {backend}: {quality:.1f} dB")
        assert quality >= 40


@pytest.mark.slow
def test_the_readmes_command_draws_its_picture(empty, cifar):
    (command,) = (each for each in commands(CHECKOUT / "README.md") if cifar in each)
    drawn = empty.folder / empty.run(*command.split()[1:]).out.split()[-1]
    assert psnr(Image.open(drawn), Image.open(CHECKOUT / "docs" / "car.png")) >= 40


@pytest.mark.slow
@pytest.mark.backend("migraphx")
def test_the_trained_models_mxr_matches_pytorch(empty, cifar):
    # MIGraphX's CPU target is too slow for the model's own size.
    empty.run(TASK, f"source={cifar}", "backend=migraphx", "target=ref", "height=8", "width=8")
    (file,) = empty.artifact("unet_fp16").glob("*/*.mxr")
    assert_engine_matches(open_engine(file), diffusers.UNet2DModel.from_pretrained(cifar), 8, "fp16")


@pytest.mark.slow
def test_after_training_only_the_weights_and_the_engine_are_rebuilt(empty, cifar):
    pipe = diffusers.DDPMPipeline.from_pretrained(cifar)
    empty.settings('backend = "onnxruntime"\n')
    empty.run(TASK, f"source={cifar}")
    (file,) = empty.artifact("unet_fp16").glob("*/model_fp16.onnx")
    before = open_engine(file)

    train(pipe)
    pipe.save_pretrained(empty.folder / "trained")

    assert empty.run(TASK, "source=trained").ran == NEW_WEIGHTS
    assert_engine_matches(open_engine(file), pipe.unet, 32, "fp16")
    with pytest.raises(AssertionError):
        assert_engine_matches(before, pipe.unet, 32, "fp16")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "side"),
    [
        ({"backend": "onnxruntime"}, 32),
        pytest.param({"backend": "migraphx", "target": "ref"}, 8, marks=[pytest.mark.backend("migraphx"), *NOT_IN_CI]),
    ],
    ids=["onnxruntime", "migraphx"],
)
def test_the_trained_model_takes_new_weights_at_run_time(build, cifar, tmp_path, monkeypatch, where, side):
    monkeypatch.chdir(tmp_path)
    pipe, settings = diffusers.DDPMPipeline.from_pretrained(cifar), where | {"height": side, "width": side}
    engine = modelkiln.load("unet_fp16", source=cifar, runtime_weights=True, **settings)
    assert_engine_matches(engine, pipe.unet, side, "fp16")
    train(pipe)
    pipe.save_pretrained("trained")
    with pytest.raises(AssertionError):
        assert_engine_matches(engine, pipe.unet, side, "fp16")
    engine.set_weights(source="trained")
    assert_engine_matches(engine, pipe.unet, side, "fp16")
