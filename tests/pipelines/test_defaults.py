"""With nothing but a prompt, a model draws what its own pipeline draws. Every further setting counts, or is refused."""

import contextlib
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import modelkiln
from modelkiln import KilnError
from modelkiln.backends.onnxruntime.backend import OnnxRuntime
from modelkiln.models import registry
from modelkiln.models.sampling import sampling_of
from modelkiln.models.spec import SampleSettings
from support import miniatures
from support.drawing import LAYERS, ORT, SIZE, assert_same_picture, drawn, shipped, theirs, with_scheduler, written
from support.workspace import edit_json, opened

pytestmark = pytest.mark.usefixtures("sized_engines")
PROMPT = "the lighthouse"
BARE = {"height": None, "width": None, "num_inference_steps": None}
# Each has a miniature, what it needs set besides a small size, and the same in the words of diffusers' call.
MODELS = {
    "sd": ("sd2", {}, {}),
    "lcm": ("sd2", {}, {}),
    "sdxl": ("sdxl", {}, {}),
    "sd3": ("sd3", {}, {}),
    "flux_dev": ("flux_xlabs", {}, {}),
    "flux_schnell": ("flux_xlabs", {}, {"max_sequence_length": 256}),
    "flux2_dev": ("flux2_dev", LAYERS, LAYERS),
    "flux2_klein": ("flux2_klein", LAYERS, LAYERS),
    "flux2_distilled": ("flux2_klein", LAYERS, LAYERS),
    "z_image": ("z_image", {}, {}),
    "qwen_image": ("qwen_image", {}, {}),
    "wan": ("wan", {"frames": 5}, {"num_frames": 5}),
}
ONLY_IN_SAMPLE = {"qwen_image": {"negative_prompt": " "}}


def checkpoint(pipeline, tmp_path, case):
    folder = shutil.copytree(pipeline(MODELS[case][0]), tmp_path / case)
    edit_json(folder / "model_index.json", controlnet=[None, None])
    if case == "lcm":
        miniatures.write_part(folder / "unet", miniatures.PIPELINES["lcm"][1]["unet"])
        edit_json(
            with_scheduler(folder, "LCMScheduler") / "model_index.json", _class_name=miniatures.PIPELINES["lcm"][0]
        )
    if case == "flux2_distilled":
        edit_json(folder / "model_index.json", is_distilled=True)
    if case == "flux_schnell":
        miniatures.write_part(folder / "transformer", miniatures.FLUX_TRANSFORMER)
    return folder


def own_pipeline(folder):
    unchecked = {"safety_checker": None, "feature_extractor": None} if folder.name == "lcm" else {}
    return theirs(folder, **unchecked)


def test_every_family_is_here(pipeline, tmp_path):
    found = {opened(tmp_path, source=pipeline(name)).family.name for name, _, _ in MODELS.values()}
    assert found | {"DDPM"} == {family.name for family in registry().families}


@pytest.mark.slow
@pytest.mark.parametrize("case", MODELS)
def test_a_prompt_alone_draws_what_diffusers_draws(build, pipeline, tmp_path, case):
    (_, settings, arguments), source = MODELS[case], checkpoint(pipeline, tmp_path, case)
    pipe, arguments = own_pipeline(source), BARE | SIZE | arguments
    expected = sampled = drawn(pipe, PROMPT, **arguments)
    if case in ONLY_IN_SAMPLE:
        sampled = drawn(pipe, PROMPT, **arguments, **ONLY_IN_SAMPLE[case])
    step = build("sample", source=source, prompt=PROMPT, seed=7, **ORT, **settings)
    assert_same_picture(written(step), sampled, "sample")
    ours = modelkiln.pipeline(source=source, **ORT, **settings)
    assert isinstance(ours, type(pipe))
    assert_same_picture(drawn(ours, PROMPT, **BARE), expected, "project")
    ours = modelkiln.pipeline(bundle=shipped(build, tmp_path, source, **ORT, **settings))
    assert_same_picture(drawn(ours, PROMPT, **BARE), expected, "bundle")


@pytest.mark.slow
def test_an_unconditional_model_draws_what_diffusers_draws(build, pipeline, tmp_path):
    source = shutil.copytree(pipeline("ddpm"), tmp_path / "ddpm")
    edit_json(source / "model_index.json", _class_name="DDIMPipeline")
    pipes = (
        diffusers.DiffusionPipeline.from_pretrained(source),
        modelkiln.pipeline(source=source, backend="onnxruntime"),
    )
    expected, actual = (np.array(pipe(generator=torch.Generator().manual_seed(0)).images) for pipe in pipes)
    assert_same_picture(actual, expected)
    assert_same_picture(written(build("sample", source=source, backend="onnxruntime")), expected)


def test_a_denoiser_from_another_pipeline_is_run_as_it_is_there(pipeline, tmp_path):
    def sampling(**settings):
        return sampling_of((model := opened(tmp_path, **settings)).family, model)

    lcm, klein = checkpoint(pipeline, tmp_path, "lcm"), checkpoint(pipeline, tmp_path, "flux2_distilled")
    assert sampling(source=pipeline("sd2"), unet=lcm).pipeline == "LatentConsistencyModelPipeline"
    assert sampling(source=lcm, unet=pipeline("sd2")).pipeline == "StableDiffusionPipeline"
    assert sampling(source=pipeline("flux2_klein"), transformer=klein).options == {"is_distilled": True}
    assert sampling(source=klein, transformer=pipeline("flux2_klein")).options == {"is_distilled": False}


class Sized(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("case", [*MODELS, "oldest"])
def test_the_default_size_is_diffusers_own(pipeline, tmp_path, case):
    def stop(*arguments, **named):
        raise Sized(*arguments, *named.values())

    source = checkpoint(pipeline, tmp_path, name := "sd" if case == "oldest" else case)
    if case == "oldest":
        edit_json(source / "unet" / "config.json", sample_size=32, _diffusers_version="0.2.2")
    pipe, model = own_pipeline(source), opened(tmp_path, source=source)
    pipe.prepare_latents = stop
    with pytest.raises(Sized) as sized:
        pipe(prompt=PROMPT, **(LAYERS if name.startswith("flux2") else {}))
    sizes = model.family.sizes(model)
    wanted = [sizes[axis] for axis in ("height", "width", "frames") if axis in sizes]
    assert [number for number in sized.value.args if isinstance(number, int)][2:] == wanted


CHANGES = {
    "prompt": "an", "negative_prompt": "of", "seed": 1, "steps": 3, "guidance": 2.5, "scheduler": "dpmsolver",
    "hint": "d.png", "conditioning_scale": 0.5, "task": "inpaint", "control_mode": 1, "guess_mode": True,
    "image": "c.png", "mask": "mask.png", "strength": 0.5, "image_guidance": 2, "ip_adapter_image": "d.png",
    "ip_adapter_scale": 0.5, "refiner_start": 0.5, "vae_tiling": True,
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("case", [*MODELS, "ddpm"])
def test_each_setting_of_sample_changes_the_pixels_or_is_refused(build, pipeline, tmp_path, monkeypatch, case):
    monkeypatch.setattr(OnnxRuntime, "sized", False)
    usual = {"source": pipeline("ddpm"), "backend": "onnxruntime", "steps": 2}
    if case != "ddpm":
        source = checkpoint(pipeline, tmp_path, case)
        # The picture must be larger than a tile, whose size the VAEs of video do not take from their configs.
        edit_json(source / "vae" / "config.json", sample_size=64)
        size = {"height": 32, "width": 272} if case in ("wan", "qwen_image") else SIZE
        usual |= {"source": source, "prompt": PROMPT, "steps": 4, **size, **MODELS[case][1]}
    before, idle = written(build("sample", **usual)), []
    assert CHANGES.keys() == set(SampleSettings._fields) - {"controlled"}
    for name, value in CHANGES.items():
        with contextlib.suppress(KilnError):
            if np.array_equal(written(build("sample", **usual | {name: value})), before):
                idle.append(name)
    assert idle == []


@pytest.fixture
def unsized(monkeypatch):
    monkeypatch.setattr(OnnxRuntime, "sized", False)


def test_a_call_draws_at_the_size_of_the_settings(build, pipeline, tmp_path, unsized):
    def size(pipe, **arguments):
        return pipe(PROMPT, num_inference_steps=1, **arguments).images[0].size

    common, picture = {"source": pipeline("sd2"), "backend": "onnxruntime"}, Image.new("RGB", (40, 80))
    pipe = modelkiln.pipeline(**common, sizes=["96x64", "32x48"])
    assert (size(pipe), size(pipe, height=48), size(pipe, height=16, width=24)) == ((96, 64), (32, 48), (24, 16))
    painter = diffusers.AutoPipelineForInpainting.from_pipe(pipe)
    assert size(painter, image=picture, mask_image=picture) == (32, 48)
    bundle = shipped(build, tmp_path, common.pop("source"), **common, sizes=["96x64", "32x48"])
    assert size(modelkiln.pipeline(bundle=bundle, height=48)) == (32, 48)


@pytest.mark.slow
def test_a_hint_gives_the_size_unless_the_settings_fix_one(build, pipeline, unsized):
    common = {"source": pipeline("sd1"), "backend": "onnxruntime", "safety_checker": "none", "controlled": True}
    for settings, expected in (({}, (40, 80)), (SIZE, (96, 64))):
        pipe = modelkiln.pipeline(**common, **settings)
        assert pipe(PROMPT, Image.new("RGB", (40, 80)), num_inference_steps=1).images[0].size == expected


@pytest.mark.slow
def test_an_lcm_keeps_its_defaults_in_a_pipeline_that_is_not_its_own(build, pipeline, tmp_path):
    source, masked = checkpoint(pipeline, tmp_path, "lcm"), {"image": "c.png", "mask_image": "mask.png"}
    painter = theirs(source, "StableDiffusionInpaintPipeline", safety_checker=None, feature_extractor=None)
    step = build("sample", source=source, prompt=PROMPT, seed=7, image="c.png", mask="mask.png", **ORT)
    assert_same_picture(written(step), drawn(painter, PROMPT, num_inference_steps=4, guidance_scale=8.5, **masked))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "refused", "accepted"),
    [
        ("sd", {"negative_prompt": "of", "guidance_scale": 1}, {"negative_prompt": "", "guidance_scale": 1}),
        ("z_image", {"negative_prompt": "of", "guidance_scale": 0}, {"negative_prompt": "of", "guidance_scale": 1}),
        ("flux_dev", {"negative_prompt": "of"}, {"negative_prompt": "of", "true_cfg_scale": 2}),
        ("flux_schnell", {"guidance_scale": 3.5}, {"guidance_scale": 0}),
        ("qwen_image", {"true_cfg_scale": 4}, {"true_cfg_scale": 1, "negative_prompt": " ", "guidance_scale": 1}),
    ],
)
def test_guidance_that_would_do_nothing_is_refused_in_a_call(build, pipeline, tmp_path, case, refused, accepted):
    source = checkpoint(pipeline, tmp_path, case)
    ours = modelkiln.pipeline(source=source, **ORT)
    with pytest.raises(KilnError, match=f"{next(iter(refused))} can have no effect"):
        drawn(ours, PROMPT, **refused)
    expected = drawn(own_pipeline(source), PROMPT, **accepted, **MODELS[case][2])
    assert_same_picture(drawn(ours, PROMPT, **accepted), expected)


@pytest.mark.parametrize(
    ("name", "file"),
    [("I;16", "deep.png"), ("I;16B", "deep.tiff"), ("I", "deep.pgm"), ("F", "deep.tiff")],
)
def test_a_picture_of_many_bits_is_the_same_picture(name, file):
    from modelkiln.runtime.drawing import _picture

    pixels = np.asarray(Image.open("mask.png"))
    deep = (
        (pixels / 255).astype("f4") if name == "F" else (pixels * np.uint16(257)).astype(">u2" if "B" in name else "u2")
    )
    Image.fromarray(deep).save(file)
    assert Image.open(file).mode.startswith(name[0])
    assert _picture(file, "RGB") == _picture("mask.png", "RGB")
    Image.fromarray(pixels.astype("f4")).save("metres.tiff")
    with pytest.raises(KilnError, match=r"metres\.tiff has values from .* from 0 to 1\."):
        _picture("metres.tiff", "RGB")


@pytest.mark.slow
def test_a_call_takes_a_mask_of_16_bits(build, pipeline):
    deep = Image.fromarray(np.asarray(Image.open("mask.png")) * np.uint16(257))
    ours = modelkiln.pipeline(source=pipeline("sd2"), task="inpaint", **ORT)
    expected = drawn(
        theirs(pipeline("sd2"), "StableDiffusionInpaintPipeline"), PROMPT, image="c.png", mask_image="mask.png"
    )
    assert_same_picture(drawn(ours, PROMPT, image="c.png", mask_image=deep), expected)
