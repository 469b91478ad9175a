"""Each task draws what diffusers' own pipeline draws: from `sample`, from a bundle, and through `from_pipe`."""

import shutil
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import modelkiln
from modelkiln import KilnError
from modelkiln.backends.onnxruntime.backend import OnnxRuntime
from support import miniatures, reference
from support.drawing import LAYERS, ORT, as_picture, assert_same_picture, drawn, shipped, theirs, written
from support.reference import psnr
from support.workspace import edit_json, edit_tensors, opened

pytestmark = pytest.mark.usefixtures("sized_engines")
PROMPT = "the lighthouse"
RUN = {"prompt": PROMPT, "seed": 7, "steps": 3}
UNSIZED = {"height": None, "width": None}
PICTURE = {"image": "c.png", "strength": 0.7}
MASKED, MASKED_CALL = PICTURE | {"mask": "mask.png"}, PICTURE | {"mask_image": "mask.png"}
SHORT, SHORT_CALL = {"sequence_length": 32}, {"max_sequence_length": 32}
WIDE, WIDE_CALL = {"width": 128, "reference_height": 64, "reference_width": 128}, MASKED_CALL | {"width": 128}
BLANK = {"negative_prompt": " "}
AUTO = {"img2img": diffusers.AutoPipelineForImage2Image, "inpaint": diffusers.AutoPipelineForInpainting}


def usual(stem, call=None, first=None):
    """Gives each task its pipeline, our settings and the arguments of diffusers' call."""
    return {
        "img2img": (f"{stem}Img2ImgPipeline", PICTURE, PICTURE | (call or {}) | (first or {})),
        "inpaint": (f"{stem}InpaintPipeline", MASKED, MASKED_CALL | (call or {})),
    }


def editing(stem, call):
    settings = {"image": "c.png", "image_guidance": 2}
    return {"edit": (f"{stem}InstructPix2PixPipeline", settings, {"image": "c.png", "image_guidance_scale": 2} | call)}


SD, XL = "StableDiffusion", "StableDiffusionXL"
# Each has a miniature, the channels that its UNet is to read, our settings for building, and its tasks.
MODELS = {
    "sd": ("sd2", None, {}, usual(SD, first=UNSIZED)),
    "sd_inpainting": ("sd2", 9, {}, {"inpaint": usual(SD)["inpaint"]}),
    "sd_pix2pix": ("sd2", 8, {}, editing(SD, UNSIZED)),
    "sdxl": ("sdxl", None, {"clip_skip": 1}, usual(XL, {"clip_skip": 1}, UNSIZED)),
    "sdxl_inpainting": ("sdxl", 9, {}, {"inpaint": usual(XL)["inpaint"]}),
    "sdxl_pix2pix": ("sdxl", 8, {}, editing(XL, {})),
    "sd3": ("sd3", None, SHORT, usual("StableDiffusion3", SHORT_CALL)),
    "flux": ("flux_xlabs", None, SHORT, usual("Flux", SHORT_CALL)),
    "flux_fill": ("fill", None, SHORT, {"inpaint": ("FluxFillPipeline", MASKED, MASKED_CALL | SHORT_CALL)}),
    "z_image": ("z_image", None, {}, usual("ZImage")),
    "qwen_image": ("qwen_image", None, {}, usual("QwenImage", BLANK)),
    "flux2_klein": (
        "flux2_klein",
        None,
        LAYERS | SHORT | {"references": 1, "reference_height": 64, "reference_width": 96},
        {"inpaint": ("Flux2KleinInpaintPipeline", MASKED, MASKED_CALL | LAYERS | SHORT_CALL)},
    ),
    "kontext": (
        "kontext",
        None,
        SHORT | WIDE,
        {"inpaint": ("FluxKontextInpaintPipeline", MASKED, WIDE_CALL | SHORT_CALL)},
    ),
    "qwen_edit": (
        "qwen_edit",
        None,
        WIDE | {"vision_tokens": 20},
        {"inpaint": ("QwenImageEditInpaintPipeline", MASKED, WIDE_CALL | BLANK)},
    ),
}
NOT_IN_CI = ("kontext", "qwen_edit", "sdxl_inpainting", "sdxl_pix2pix", "flux_fill")


def variant(pipeline, tmp_path, name, channels=None):
    """Returns a miniature with no ControlNet, whose UNet reads so many channels."""
    folder = shutil.copytree(pipeline(name), tmp_path / "variant")
    edit_json(folder / "model_index.json", controlnet=[None, None])
    if channels:
        miniatures.write_part(folder / "unet", miniatures.PIPELINES[name][1]["unet"] | {"in_channels": channels})
    return folder


def marks(is_quick=False, in_ci=True):
    return [*[pytest.mark.slow] * (not is_quick), *[pytest.mark.exhaustive] * (not in_ci)]


@pytest.mark.parametrize("case", [pytest.param(c, marks=marks(in_ci=c not in NOT_IN_CI)) for c in MODELS])
def test_a_picture_is_changed_as_diffusers_changes_it(build, pipeline, tmp_path, small_references, case):
    name, channels, building, tasks = MODELS[case]
    source, expected = variant(pipeline, tmp_path, name, channels), {}
    for task, (class_name, settings, arguments) in tasks.items():
        expected[task] = drawn(theirs(source, class_name), PROMPT, **arguments)
        step = build("sample", source=source, **ORT | building, **RUN, **settings)
        assert_same_picture(written(step), expected[task], f"sample, {task}")
    bundle = shipped(build, tmp_path, source, **ORT | building)
    first = modelkiln.pipeline(bundle=bundle)
    for task, (class_name, _, arguments) in tasks.items():
        # The bundle's own settings apply with no word in the call.
        ours = {key: value for key, value in arguments.items() if key not in ("clip_skip", *SHORT_CALL, *LAYERS)}
        pipe = modelkiln.pipeline(bundle=bundle, task=task)
        assert isinstance(pipe, getattr(diffusers, class_name))
        assert_same_picture(drawn(pipe, PROMPT, **ours), expected[task], f"bundle, {task}")
        if len(tasks) > 1:
            assert_same_picture(
                drawn(AUTO[task].from_pipe(first), PROMPT, **ours), expected[task], f"from_pipe, {task}"
            )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sd1", pytest.param("sdxl", marks=pytest.mark.exhaustive)])
def test_several_controlnets_with_scales_and_guess_mode_and_none(build, pipeline, tmp_path, name):
    stem, folders = XL if name == "sdxl" else SD, [pipeline(name, seed) / "controlnet" for seed in (0, 1)]
    building = ORT | {"controlnet": list(map(str, folders))} | ({"safety_checker": "none"} if name == "sd1" else {})
    hints, scales = ["d.png", "e.png"], [0.9, 0.4]
    common = {"controlnet_conditioning_scale": scales}
    cases = {
        "text2img": ("", {"guess_mode": True}, {"image": hints, "guess_mode": True}),
        "img2img": ("Img2Img", PICTURE, PICTURE | {"control_image": hints}),
        "inpaint": ("Inpaint", MASKED, MASKED_CALL | {"control_image": hints}),
    }
    expected = {}
    for task, (kind, settings, arguments) in cases.items():
        pipe = theirs(pipeline(name), f"{stem}ControlNet{kind}Pipeline", controlnet=list(map(reference.load, folders)))
        expected[task] = drawn(pipe, PROMPT, **arguments, **common)
        step = build(
            "sample", source=pipeline(name), hint=hints, conditioning_scale=scales, **building, **RUN, **settings
        )
        assert_same_picture(written(step), expected[task], f"sample, {task}")
    bundle = shipped(build, tmp_path, pipeline(name), **building)
    for task, (_, _, arguments) in cases.items():
        ours = modelkiln.pipeline(bundle=bundle, task=task, controlled=True).to("cpu")
        assert_same_picture(drawn(ours, PROMPT, **arguments, **common), expected[task], f"bundle, {task}")
    guessing = modelkiln.pipeline(bundle=bundle, controlled=True)
    assert psnr(drawn(guessing, PROMPT, image=hints, **common), expected["text2img"]) < 40
    plain = diffusers.AutoPipelineForText2Image.from_pipe(guessing, controlnet=None)
    assert "control_0" in plain.unet.engine.inputs
    assert_same_picture(drawn(plain, PROMPT), drawn(theirs(pipeline(name)), PROMPT), "no hint")


@pytest.mark.slow
def test_flux_takes_several_hints_or_none_and_changes_a_picture_under_control(build, pipeline, tmp_path):
    source, folders = pipeline("flux_union"), [pipeline("flux_union", seed) / "controlnet" for seed in (0, 1)]
    nets, building = list(map(reference.load, folders)), ORT | SHORT | {"controlnet": list(map(str, folders))}
    settings = {"hint": ["d.png", "e.png"], "conditioning_scale": [0.9, 0.4], "control_mode": [2, 0]}
    call = {"control_image": ["d.png", "e.png"], "controlnet_conditioning_scale": [0.9, 0.4], "control_mode": [2, 0]}

    def expected(kind, controlnet, **arguments):
        return drawn(
            theirs(source, f"FluxControlNet{kind}Pipeline", controlnet=controlnet), PROMPT, **SHORT_CALL, **arguments
        )

    step = build("sample", source=source, **ORT, **SHORT, **RUN, **settings)
    assert_same_picture(written(step), expected("", nets[:1], **call), "one union, two hints")
    one = {"control_image": "d.png", "controlnet_conditioning_scale": 1.0, "control_mode": 1}
    for kind, ours, arguments in (("Img2Img", PICTURE, PICTURE), ("Inpaint", MASKED, MASKED_CALL)):
        step = build("sample", source=source, hint="d.png", control_mode=1, **ORT, **SHORT, **RUN, **ours)
        assert_same_picture(written(step), expected(kind, nets[0], **one, **arguments), kind)
    pipe = modelkiln.pipeline(bundle=shipped(build, tmp_path, source, **building), controlled=True)
    assert_same_picture(drawn(pipe, PROMPT, **call), expected("", nets, **call), "two ControlNets")
    plain = diffusers.FluxPipeline.from_pipe(pipe)
    assert_same_picture(drawn(plain, PROMPT), drawn(theirs(source), PROMPT, **SHORT_CALL), "no hint")


@pytest.mark.slow
def test_the_refiner_takes_the_last_steps(build, pipeline, tmp_path):
    source, refiner = variant(pipeline, tmp_path, "sdxl"), tmp_path / "refiner"
    miniatures.write_part(
        source / "text_encoder_2", miniatures.PIPELINES["sdxl"][1]["text_encoder_2"] | {"projection_dim": 48}
    )
    miniatures.write_part(source / "unet", miniatures.SDXL_UNET | {"projection_class_embeddings_input_dim": 48 + 6 * 8})
    shutil.copytree(source, refiner)
    miniatures.write_part(refiner / "unet", miniatures.REFINER_UNET)
    absent = dict.fromkeys(("text_encoder", "tokenizer"), (None, None))
    options = {"requires_aesthetics_score": True, "force_zeros_for_empty_prompt": False}
    edit_json(refiner / "model_index.json", _class_name=f"{XL}Img2ImgPipeline", **absent, **options)

    def in_turn(first, second, start=0.6, both=None, **arguments):
        common = {"num_inference_steps": 5, "generator": torch.Generator().manual_seed(7), **(both or {})}
        given = {name: as_picture(each) for name, each in (common | arguments).items()}
        latents = first(PROMPT, height=64, width=96, denoising_end=start, output_type="latent", **given).images
        return drawn(second, PROMPT, image=latents, denoising_start=start, **common, **({} if both else UNSIZED))

    settings = {"source": source, "refiner": refiner, **ORT, **RUN, "steps": 5, "refiner_start": 0.6}
    expected = in_turn(theirs(source), second := theirs(refiner))
    assert_same_picture(written(build("sample", **settings)), expected, "sample")
    painters = theirs(source, f"{XL}InpaintPipeline"), theirs(refiner, f"{XL}InpaintPipeline")
    painted = in_turn(*painters, both={"mask_image": "mask.png"}, **PICTURE)
    assert_same_picture(written(build("sample", **settings, **MASKED)), painted, "inpaint")
    alone = drawn(second, PROMPT, **PICTURE, **UNSIZED)
    assert_same_picture(written(build("sample", source=refiner, **ORT, **RUN, **PICTURE)), alone, "as the source")
    edit_json(source / "scheduler" / "scheduler_config.json", prediction_type="v_prediction")
    expected = in_turn(theirs(source), second)
    assert_same_picture(written(build("sample", **settings)), expected, "after a base that predicts v")
    with pytest.raises(KilnError, match="it is no SDXL refiner"):
        build("trace:refiner_fp32", source=source, refiner=source)

    bundle = shipped(build, tmp_path, source, refiner=refiner, **ORT)
    ours = [modelkiln.pipeline(bundle=bundle, task=task) for task in ("text2img", "refine")]
    assert_same_picture(in_turn(*ours), expected, "bundle")


def test_clip_skip_and_long_prompts_are_as_in_diffusers(build, pipeline, tmp_path):
    pipe = theirs(source := pipeline("sd2"))
    skipped = drawn(pipe, PROMPT, clip_skip=1)
    assert psnr(skipped, drawn(pipe, PROMPT)) < 40
    ours = modelkiln.pipeline(bundle=shipped(build, tmp_path, source, clip_skip=1, sequence_length=154, **ORT))
    assert_same_picture(drawn(ours, PROMPT), skipped, "the setting, on an engine for longer prompts")
    assert_same_picture(drawn(ours, PROMPT, clip_skip=0), drawn(pipe, PROMPT), "the call")

    def in_two_pieces(each, **named):
        pieces = [each.encode_prompt(text, "cpu", 1, True, **named) for text in (PROMPT, "of an")]
        prompt, negative = (torch.cat(both, 1) for both in zip(*pieces, strict=True))
        return drawn(each, None, prompt_embeds=prompt, negative_prompt_embeds=negative)

    with torch.no_grad():
        assert_same_picture(in_two_pieces(ours), in_two_pieces(pipe, clip_skip=1), "long")


@pytest.mark.slow
def test_the_safety_checker_blanks_what_diffusers_blanks(build, pipeline, tmp_path):
    source = variant(pipeline, tmp_path, "sd1")
    processor = transformers.CLIPImageProcessorPil(size=28, crop_size=28, image_mean=[0.3, 0.5, 0.7])
    processor.save_pretrained(source / "feature_extractor")
    prompts, plain = [PROMPT] * 4, theirs(source)
    pixels = processor(list(drawn(plain, prompts)), return_tensors="pt").pixel_values
    checker = reference.load(source / "safety_checker")
    with torch.no_grad():
        seen = torch.nn.functional.normalize(checker.visual_projection(checker.vision_model(pixels)[1]))
    # A concept that tells the first picture from the others, by far more than rounding.
    concept = torch.nn.functional.normalize(torch.linalg.pinv(seen) @ torch.tensor([1.0, 0, 0, 0]), dim=0)

    def teach(tensors):
        tensors["concept_embeds"][:] = concept
        tensors["concept_embeds_weights"][:] = float(seen[0] @ concept) / 2

    edit_tensors(miniatures.weights_file(source / "safety_checker"), teach)
    checked = theirs(source, safety_checker=reference.load(source / "safety_checker"), feature_extractor=processor)
    expected = drawn(checked, prompts)
    assert expected.any(axis=(1, 2, 3)).tolist() == [False, True, True, True]
    ours = modelkiln.pipeline(bundle=shipped(build, tmp_path, source, **ORT))
    assert_same_picture(drawn(ours, prompts), expected)
    assert tuple(ours.feature_extractor.image_mean) == (0.3, 0.5, 0.7)
    assert modelkiln.pipeline(source=source, safety_checker="none", **ORT).safety_checker is None


@pytest.mark.parametrize("is_base", [False, True])
def test_a_safety_checker_that_is_listed_and_missing_is_refused(build, pipeline, tmp_path, is_base):
    folder = variant(pipeline, tmp_path, "sd1")
    miniatures.weights_file(folder / "safety_checker").unlink()
    shutil.copytree(folder / "unet", "checkpoint-1/unet")
    weights = {"source": "checkpoint-1", "base": folder} if is_base else {"source": folder}
    for call in (partial(build, "sample", prompt="a"), partial(build, "bundle"), modelkiln.pipeline):
        with pytest.raises(KilnError, match='set safety_checker = "none"'):
            call(**weights, **ORT)
    assert not list(tmp_path.glob("artifacts/*/*/weights.pb"))
    opened(tmp_path, safety_checker="none", **weights).require_optional_parts()


TILES = {"tile_sample_min_size": 32, "tile_latent_min_size": 4}
CAUSAL = {"tile_sample_min_height": 48, "tile_sample_min_width": 48}
CAUSAL |= {"tile_sample_stride_height": 32, "tile_sample_stride_width": 32}
VAES = {"sd2": TILES, "taesd": TILES, "flux2_klein": TILES, "qwen_image": CAUSAL, "wan_i2v": CAUSAL, "wan_5b": CAUSAL}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=marks(n == "sd2", n in ("sd2", "qwen_image", "wan_5b"))) for n in VAES]
)
def test_the_vae_tiles_and_slices_as_diffusers_does(build, pipeline, tmp_path, monkeypatch, name):
    def brighten(tensors):
        tensors["decoder.conv_out.weight"] *= 3

    source = shutil.copytree(pipeline(name), tmp_path / "model")
    if VAES[name] is CAUSAL:
        edit_tensors(miniatures.weights_file(source / "vae"), brighten)
    monkeypatch.setattr(OnnxRuntime, "sized", False)
    settings = miniatures.settings(name) | {"task": "img2img"} | ORT
    ours, vae = modelkiln.pipeline(source=source, **settings).vae, reference.load(source / "vae")
    frames = [] if VAES[name] is TILES else [5 if "wan" in name else 1]
    pixels = torch.rand(2, 3, *frames, 64, 96, generator=torch.Generator().manual_seed(0)) * 2 - 1

    def round_trip(each):
        with torch.no_grad():
            encoded = each.encode(pixels)
            latents = encoded.latents if name == "taesd" else encoded.latent_dist.mean
            return np.asarray(each.decode(latents).sample.clamp(-1, 1) * 127.5)

    whole = round_trip(vae)
    for each in (ours, vae):
        each.enable_tiling()
        each.enable_slicing()
        for attribute, size in VAES[name].items():
            setattr(each, attribute, size)
    assert_same_picture(round_trip(ours), expected := round_trip(vae), name)
    assert psnr(round_trip(ours), expected) > psnr(whole, expected) + 10
    if frames:
        # Where tiles are out of range, it matters that they are clamped only after blending.
        with torch.no_grad():
            latents = vae.encode(pixels).latent_dist.mean
            actual, expected = (each.decode(latents).sample.numpy() for each in (ours, vae))
        assert (abs(expected) >= 1).any()
        assert abs(actual - expected).max() < 1e-3
    if name == "qwen_image":
        for tiles in (True, False):
            ours.use_tiling = tiles
            with pytest.raises(KilnError, match="the latents have several frames"):
                ours.decode(latents.repeat(1, 1, 3, 1, 1))


@pytest.mark.slow
def test_sample_tiles_on_engines_of_the_tiles_sizes(build, pipeline, tmp_path):
    source = variant(pipeline, tmp_path, "sd2")
    edit_json(source / "vae" / "config.json", sample_size=64)
    (pipe := theirs(source)).vae.enable_tiling()
    with pytest.raises(KilnError, match=r"latent_sample has shape \[1, 4, 8, 8\].*sizes="):
        build("sample", source=source, vae_tiling=True, **ORT, **RUN)
    (tmp_path / "modelkiln.toml").write_text(
        "backend = 'onnxruntime'\nsizes = ['96x64']\n[components.vae_decoder]\nsizes = '64x64,48x64,64x16,48x16'"
    )
    assert_same_picture(written(build("sample", source=source, vae_tiling=True, **RUN)), drawn(pipe, PROMPT))


@pytest.mark.slow
def test_a_picture_with_no_mask_gives_its_size_and_among_sizes_takes_the_likest(build, pipeline):
    exif = Image.Exif()
    exif[274] = 6
    Image.open("c.png").resize((100, 70)).save("turned.jpg", exif=exif)
    common = {"source": pipeline("sd2"), "backend": "onnxruntime", "image": "turned.jpg"}
    assert build("trace:unet_fp32", **common).spec.opt_sizes.items() >= {"height": 96, "width": 64}.items()
    assert written(build("sample", sizes="96x64,32x48,64x64", **common, **RUN)).shape == (1, 48, 32, 3)


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("sd2", {"task": "edit"}, "has no workflow 'edit'. Choose from: text2img, img2img, inpaint."),
        ("sd2", {"task": "inpant"}, "has no workflow 'inpant'. Did you mean 'inpaint'?"),
        ("sd2", {"task": "x" * 999}, f"has no workflow '{'x' * 97}...{'x' * 98}'. Choose"),
        ("sd2", {"task": "text2img", "image": "c.png"}, "image can have no effect"),
        ("sd2", {"task": "inpaint", "image": "c.png"}, "Add image=FILE.png mask=FILE.png"),
        ("sd2", {"mask": "mask.png"}, "Add image=FILE.png mask=FILE.png"),
        ("sd2", {"strength": 0.5}, "strength can have no effect"),
        ("sd2", {"image": "c.png", "strength": 1.5}, "expected a number above 0, and at most 1"),
        ("sd2", {"image": "c.png", "image_guidance": 2}, "image_guidance can have no effect"),
        ("sd2", {"guess_mode": True}, "guess_mode can have no effect"),
        ("sd2", {"ip_adapter_image": "c.png"}, "ip_adapter_image can have no effect"),
        ("sd2", {"refiner": "x"}, "Stable Diffusion has no such part"),
        ("sd2", {"controlnet_2": "x"}, "Give them all as a list"),
        ("sd2", {"controlnet": list("abcdefg")}, "has 7 items. Name from 1 to 6"),
        ("sd1", {"hint": ["c.png", "d.png"]}, "takes 1 hint, and `hint` names 2"),
        ("sd1", {"hint": "c.png", "conditioning_scale": "1,2"}, "conditioning_scale has 2 values, for 1 hint."),
        ("sd1", {"conditioning_scale": 1, "safety_checker": "none"}, "conditioning_scale can have no effect"),
        ("sd2", {"guidance": 1, "negative_prompt": "a"}, "negative_prompt can have no effect"),
        ("sd2", {"shift_factor": 0.5}, "shift_factor can have no effect"),
        ("sdxl", {"guidance": 0, "negative_prompt": "a"}, "negative_prompt can have no effect"),
        ("sdxl", {"shift_factor": 0.5}, "shift_factor can have no effect"),
        ("flux_xlabs", {"negative_prompt": "a"}, "negative_prompt can have no effect"),
        ("sdxl", {"refiner_start": 0.5}, "refiner_start can have no effect"),
        ("sdxl", {"task": "refine"}, "has no workflow 'refine'"),
        ("ddpm", {"vae_tiling": True, "prompt": None}, "vae_tiling can have no effect"),
        ("wan", {"task": "inpaint"}, "Choose from: text2video, video2video."),
        ("wan", {"task": "video2video"}, "`sample` takes no video"),
        ("kontext", {"task": "inpaint"}, "height is 64 where reference_height is 1024. Make them equal."),
    ],
)
def test_what_a_task_cannot_use_is_refused_before_any_work(build, pipeline, tmp_path, name, settings, words):
    settings = {key: value for key, value in ({"prompt": "a"} | settings).items() if value is not None}
    with pytest.raises(KilnError) as refusal:
        build("sample", source=pipeline(name), **ORT, **settings)
    assert words in str(refusal.value)
    assert not list(tmp_path.glob("artifacts/*/*/weights.pb"))
