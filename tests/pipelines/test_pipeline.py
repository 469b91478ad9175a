"""A pipeline of engines does what it is asked, or refuses."""

import gc
import weakref

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import modelkiln
from modelkiln import KilnError
from modelkiln.live import pipelines
from support import reference
from support.adapters import in_blocks, kohya, load_pipeline, pairs
from support.drawing import draw
from support.reference import psnr

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8))


@pytest.fixture
def pipe(build, pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return modelkiln.pipeline(source=pipeline("sd1"), backend="onnxruntime", safety_checker="none")


def test_what_an_engine_cannot_honour_is_refused_and_changes_nothing(pipe, pipeline, tmp_path):
    save_file(kohya("lora_unet_", pairs(reference.load(pipeline("sd1") / "unet"), in_blocks)), "lora.safetensors")
    controlnet, before = reference.load(pipeline("sd1") / "controlnet").to(pipe.device), draw(pipe)
    calls = {
        "runtime_weights = true.*loras=": lambda: pipe.load_lora_weights("lora.safetensors"),
        "load_lora_adapter": lambda: pipe.unet.load_lora_adapter("lora.safetensors"),
        "`enable_freeu`": lambda: pipe.enable_freeu(0.9, 0.2, 1.2, 1.4),
        "enable_freeu` cannot": lambda: pipe.unet.enable_freeu(0.9, 0.2, 1.2, 1.4),
        "set_pag_applied_layers": lambda: draw(diffusers.AutoPipelineForText2Image.from_pipe(pipe, enable_pag=True)),
        "controlled=True": lambda: draw(
            diffusers.StableDiffusionControlNetPipeline.from_pipe(pipe, controlnet=controlnet), image=PICTURE
        ),
        "no argument `strenght`": lambda: diffusers.AutoPipelineForImage2Image.from_pipe(pipe)("a", strenght=1),
        "load_textual_inversion.*`embeddings`": lambda: pipe.load_textual_inversion({"x": torch.ones(32)}),
        "load_ip_adapter": lambda: pipe.load_ip_adapter({}, "", ""),
        "leaves it no step": lambda: diffusers.AutoPipelineForImage2Image.from_pipe(pipe)("a", PICTURE, 0.1, 2),
        "enable_model_cpu_offload": pipe.enable_model_cpu_offload,
        "fuse_qkv_projections": pipe.vae.fuse_qkv_projections,
        "num_upsamplers": lambda: setattr(pipe.unet, "num_upsamplers", 0),
        "save_pretrained": lambda: pipe.save_pretrained(tmp_path / "saved"),
        "is float32 to its pipeline": lambda: pipe.to(torch.float16),
        "Leave `to` out": lambda: pipe.to("cuda:99"),
        "conv_in": lambda: pipe.unet.conv_in,
        "state_dict": pipe.unet.state_dict,
        "center_input_sample": lambda: pipe.unet.register_to_config(center_input_sample=True),
        "no argument `pag_scale`": lambda: draw(pipe, pag_scale=3),
        "no argument `image`": lambda: draw(pipe, image=PICTURE),
        "cross_attention_kwargs": lambda: draw(pipe, cross_attention_kwargs={"scale": 0.5}),
        "image_embeds": lambda: draw(pipe, ip_adapter_image_embeds=[torch.ones(2, 1, 24)]),
        "attention_mask": lambda: pipe.text_encoder(torch.ones(1, 2).int(), torch.tensor([[1, 0]])),
        "steps is a setting of `sample`": lambda: modelkiln.pipeline(steps=4),
        "no token 600": lambda: pipe.text_encoder(torch.tensor([[600]])),
    }
    for words, call in calls.items():
        with pytest.raises(KilnError, match=words):
            call()
    assert draw(pipe) == before


@pytest.mark.slow
def test_what_needs_no_layer_still_works(pipe, pipeline):
    theirs, steps = load_pipeline("sd1", pipeline("sd1")), []
    assert pipe.to("cpu", torch.float32) is pipe
    assert "UNet2DConditionModel" in repr(pipe) + repr(pipe.unet.eval())
    for each in (pipe, theirs):
        each.set_progress_bar_config(disable=True)
        each.scheduler = diffusers.EulerDiscreteScheduler.from_config(each.scheduler.config)
    more = {"negative_prompt": "an", "guidance_rescale": 0.5, "cross_attention_kwargs": {"scale": 1.0}}
    more["callback_on_step_end"] = lambda _, step, __, tensors: steps.append(step) or tensors
    assert psnr(draw(pipe, **more), draw(theirs, **more)) >= 40
    assert steps == [0, 1, 0, 1]

    def edit(each):
        editor = diffusers.StableDiffusionImg2ImgPipeline.from_pipe(each)
        return editor("the", PICTURE, num_inference_steps=3, generator=torch.Generator().manual_seed(0)).images[0]

    assert psnr(edit(pipe), edit(theirs)) >= 40


@pytest.mark.slow
def test_sdxls_clip_skip_applies_to_every_call(build, pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ours = modelkiln.pipeline(source=pipeline("sdxl"), backend="onnxruntime", clip_skip=1)
    theirs = load_pipeline("sdxl", pipeline("sdxl"))
    assert psnr(draw(ours), draw(theirs, clip_skip=1)) >= 40 > psnr(draw(ours), draw(theirs))


@pytest.mark.slow
def test_a_dropped_pipelines_engines_are_freed_before_the_next_pipeline_loads(build, pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"source": pipeline("sd1"), "backend": "onnxruntime", "safety_checker": "none"}
    first = modelkiln.pipeline(**settings)
    draw(first)
    diffusers.AutoPipelineForImage2Image.from_pipe(first)
    engines = weakref.WeakSet([first.unet.engine, first.text_encoder.engine, *first.vae.engines.values()])
    alive, assemble = [], pipelines.assemble
    monkeypatch.setattr(pipelines, "assemble", lambda *given: alive.append(len(engines)) or assemble(*given))
    gc.disable()
    try:
        del first
        modelkiln.pipeline(**settings)
    finally:
        gc.enable()
    assert alive == [0]


@pytest.mark.slow
def test_to_moves_the_pipelines_tensors_and_says_that_the_engines_stay(pipe, capsys):
    home = pipe.unet.engine.device
    assert (pipe.to("meta").device.type, pipe.vae.device.type, pipe.unet.engine.device) == ("meta", "meta", home)
    assert f"The engine of its UNet2DConditionModel stays on {home}" in capsys.readouterr().err
    assert draw(pipe.to(torch.device("cpu"))).size == (64, 64)


@pytest.mark.slow
def test_without_building_a_pipeline_goes_without_an_encoder_that_is_not_there(build, pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"source": pipeline("sd2"), "backend": "onnxruntime", "height": 64, "width": 64}
    build("sample", prompt="the", steps=1, **settings)
    editor = diffusers.AutoPipelineForImage2Image.from_pipe(modelkiln.pipeline(build=False, **settings))
    with pytest.raises(KilnError, match="made without the encoder's engine"):
        editor("the", PICTURE)
