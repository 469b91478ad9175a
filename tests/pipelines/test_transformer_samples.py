"""Each diffusion transformer draws what diffusers' own pipeline draws, through engines of one fixed size."""

import av
import diffusers
import numpy as np
import pytest
import torch
import transformers
from diffusers.pipelines.flux import pipeline_flux_kontext
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from PIL import Image

import modelkiln
from modelkiln import KilnError
from modelkiln.models.families import flux, flux2, qwen_image
from support import reference
from support.any_pipelines import decibels, made, picture
from support.drawing import LAYERS, ORT, assert_same_picture, drawn, shipped, theirs, written
from support.reference import psnr

PROMPTS = ("a cat", "an oil painting of a lighthouse at dawn, with gulls over the water")
REFERENCE = {"reference_height": 64, "reference_width": 128}


pytestmark = pytest.mark.usefixtures("sized_engines")


VIDEO, FRAMES = {"frames": 9}, {"num_frames": 9}
SHORT, SHORT_CALL = {"sequence_length": 128}, {"max_sequence_length": 128}
GUIDED, GUIDED_CALL = {"guidance": 3, "negative_prompt": "fog"}, {"guidance_scale": 3, "negative_prompt": "fog"}
TRUE_CFG = {"true_cfg_scale": 3, "negative_prompt": "fog"}
BLANK = {"negative_prompt": " "}
HINT = {"control_image": "c.png", "controlnet_conditioning_scale": 0.7}
ONE, TWO = {"image": "a.png"}, {"image": ["a.png", "b.png"]}
# Each has a miniature, our settings, the arguments of diffusers' call, and its pipeline if the index names another.
SAMPLES = {
    "z_image": ("z_image", GUIDED | {"sequence_length": 100}, GUIDED_CALL),
    "z_image_turbo": ("z_image", {"guidance": 0}, {"guidance_scale": 0}),
    "wan": ("wan", VIDEO | SHORT | GUIDED, FRAMES | SHORT_CALL | GUIDED_CALL),
    "wan_i2v": ("wan_i2v", VIDEO | ONE, FRAMES | ONE),
    "wan_a14b": ("wan_a14b", VIDEO, FRAMES),
    "wan_a14b_i2v": ("wan_a14b_i2v", VIDEO | ONE, FRAMES | ONE),
    "wan_5b": ("wan_5b", VIDEO, FRAMES),
    "wan_5b_i2v": ("wan_5b", VIDEO | ONE, FRAMES | ONE, "WanImageToVideoPipeline"),
    "qwen_image": ("qwen_image", GUIDED, TRUE_CFG),
    "qwen_edit": ("qwen_edit", ONE | REFERENCE | {"vision_tokens": 20}, ONE | BLANK),
    "qwen_edit_plus": ("qwen_edit_plus", TWO | REFERENCE | GUIDED | {"vision_tokens": 40}, TWO | TRUE_CFG),
    "flux2_dev": ("flux2_dev", LAYERS | SHORT, LAYERS | SHORT_CALL),
    "flux2_dev_edit": ("flux2_dev", LAYERS | TWO, LAYERS | TWO),
    "flux2_klein": ("flux2_klein", LAYERS | ONE | {"guidance": 3}, LAYERS | ONE | {"guidance_scale": 3}),
    "kontext": ("kontext", SHORT | ONE | REFERENCE, SHORT_CALL | ONE | {"max_area": 64 * 96}),
    "fill": (
        "fill",
        SHORT | {"image": "c.png", "mask": "mask.png"},
        SHORT_CALL | {"image": "c.png", "mask_image": "mask.png"},
    ),
    "flux_union": (
        "flux_union",
        SHORT | {"hint": "c.png", "conditioning_scale": 0.7, "control_mode": 2},
        SHORT_CALL | HINT | {"control_mode": 2},
        "FluxControlNetPipeline",
    ),
    "flux_xlabs": (
        "flux_xlabs",
        SHORT | {"hint": "c.png", "conditioning_scale": 0.7},
        SHORT_CALL | HINT,
        "FluxControlNetPipeline",
    ),
    "sd3": ("sd3", GUIDED | {"clip_skip": 1}, GUIDED_CALL | {"clip_skip": 1}),
    "taesd": ("taesd", {}, {}),
}
QUICK = ("z_image",)


@pytest.mark.parametrize(
    "case", [pytest.param(each, marks=() if each in QUICK else pytest.mark.slow) for each in SAMPLES]
)
def test_the_sample_is_diffusers_own_for_prompts_of_any_length(build, pipeline, small_references, case):
    name, settings, arguments, *class_name = SAMPLES[case]
    pipe, pictures = theirs(pipeline(name), *class_name), []
    for prompt in PROMPTS:
        step = build("sample", source=pipeline(name), prompt=prompt, seed=7, steps=3, **ORT, **settings)
        pictures.append(expected := drawn(pipe, prompt, **arguments))
        print(f"{case}: {psnr(written(step), expected):.1f} dB")
        assert expected.std() > 10
        assert psnr(written(step), expected) >= 40
    assert build.ran == ["sample"]
    # The comparison would pass for a wrong prompt too, if prompts made little difference.
    assert psnr(written(step), expected) > psnr(*pictures) + 10


BUNDLED_IN_CI = ("wan_5b_i2v", "qwen_edit_plus", "flux2_dev_edit")


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [pytest.param(each, marks=() if each in BUNDLED_IN_CI else pytest.mark.exhaustive) for each in SAMPLES]
)
def test_a_bundle_draws_the_same_with_no_checkpoint(build, pipeline, small_references, tmp_path, case):
    name, settings, arguments, *class_name = SAMPLES[case]
    bundle = shipped(build, tmp_path, pipeline(name), **ORT, **settings)
    ours = modelkiln.pipeline(
        bundle=bundle,
        task="img2img" if "image" in settings and "mask" not in settings else None,
        controlled="hint" in settings,
    )
    # The bundle's own settings apply with no word in the call.
    implied = ("max_area", "clip_skip", *SHORT_CALL, *LAYERS)
    actual = drawn(ours, PROMPTS[0], **{key: value for key, value in arguments.items() if key not in implied})
    assert_same_picture(actual, drawn(theirs(pipeline(name), *class_name), PROMPTS[0], **arguments), case)


@pytest.mark.slow
def test_sd3_draws_without_t5_and_with_a_clip_that_has_no_projection(build, pipeline):
    settings = {"prompt": PROMPTS[0], "seed": 7, "steps": 3, **ORT}
    step = build("sample", source=pipeline("sd3"), text_encoder_3="none", **settings)
    assert not [task for task in build.ran if "_3" in task]
    assert psnr(written(step), drawn(theirs(pipeline("sd3"), text_encoder_3=None, tokenizer_3=None), PROMPTS[0])) >= 40

    # diffusers gives a CLIP that is stored with no projection one that changes nothing.
    plain = reference.load(pipeline("sd3_clip_l") / "text_encoder")
    plain.config.projection_dim = plain.config.hidden_size
    projected = transformers.CLIPTextModelWithProjection(plain.config).eval()
    projected.text_model.load_state_dict(plain.state_dict())
    projected.text_projection.weight.data = torch.eye(plain.config.hidden_size)
    step = build("sample", source=pipeline("sd3_clip_l"), **settings)
    assert psnr(written(step), drawn(theirs(pipeline("sd3_clip_l"), text_encoder=projected), PROMPTS[0])) >= 40


@pytest.mark.slow
@pytest.mark.parametrize("name", ["z_image", "qwen_image"])
def test_prompts_of_two_lengths_share_a_batch_and_one_that_is_too_long_is_refused(build, pipeline, name):
    ours = modelkiln.pipeline(source=pipeline(name), sequence_length=300, batch=3, **ORT)
    assert psnr(drawn(ours, list(PROMPTS)), drawn(theirs(pipeline(name)), list(PROMPTS))) >= 40
    with pytest.raises(KilnError, match=r"300\. Shorten it, or raise sequence_length (by|to) \d+ or more"):
        drawn(ours, "a" * 301)


@pytest.mark.slow
def test_wan_changes_a_video(pipeline):
    ours = modelkiln.pipeline(source=pipeline("wan"), task="video2video", **ORT, **VIDEO)
    arguments = {"prompt": PROMPTS[0], "video": [picture(64, 96, seed) for seed in range(9)], "strength": 0.7}
    arguments |= {"height": ORT["height"], "width": ORT["width"]}
    assert (
        decibels(made(ours, **arguments), made(theirs(pipeline("wan"), "WanVideoToVideoPipeline"), **arguments)) >= 60
    )


@pytest.mark.slow
def test_the_video_is_an_mp4_of_the_same_frames(build, pipeline, empty):
    step = build("sample", source=pipeline("wan"), prompt=PROMPTS[0], steps=2, **ORT, **VIDEO)
    with av.open(step.outputs[0]) as container:
        assert container.streams.video[0].average_rate == 16
        frames = [frame.to_image().convert("L") for frame in container.decode(video=0)]
    exact = [Image.fromarray(each).convert("L") for each in written(step)[0]]
    assert len(frames) == len(exact) == 9
    assert psnr(frames, exact) > 25 > psnr(frames[1:], exact[:-1])

    empty.folder = step.folder.parents[2]
    assert (
        '<video controls loop src="data:video/mp4'
        in empty.run("graph", "--format", "html", f"source={pipeline('wan')}").out
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan", "wan_5b"])
def test_a_video_of_any_length_goes_through_the_vae_one_chunk_at_a_time(build, pipeline, name):
    settings = {"source": pipeline(name if name == "wan_5b" else "wan_a14b_i2v"), "image": "a.png", **ORT, **VIDEO}
    ours, vae = modelkiln.pipeline(**settings).vae, reference.load(pipeline(name) / "vae")
    for count in (1, 5, 14):
        video = torch.randn(2, 3, count, 64, 96, generator=torch.Generator().manual_seed(count))
        with torch.no_grad():
            latents = vae.encode(video).latent_dist.parameters
            expected = vae.decode(latents[:, :4]).sample
        assert reference.relative_error(ours.encode(video).latent_dist.parameters.numpy(), latents.numpy()) < 1e-4
        assert reference.relative_error(ours.decode(latents[:, :4]).sample.numpy(), expected.numpy()) < 1e-4
    assert not {"frames", "latent_frames"} & {dim for dims in ours.engine.dims.values() for dim in dims}


@pytest.mark.slow
def test_flux2_takes_its_latents_statistics_from_the_weights_that_are_bound(build, pipeline):
    ours = modelkiln.pipeline(source=pipeline("flux2_klein"), runtime_weights=True, **ORT, **LAYERS)
    for seed in (0, 1):
        ours.vae.engine.set_weights(source=pipeline("flux2_klein", seed))
        stored = reference.load(pipeline("flux2_klein", seed) / "vae").bn
        assert torch.equal(ours.vae.bn.running_var.cpu(), stored.running_var)
    with pytest.raises(KilnError, match=r"gives the hidden states \[1, 2\], and not 3"):
        drawn(ours, "a", text_encoder_out_layers=(1, 3))


@pytest.mark.parametrize("seed", range(2))
def test_a_reference_is_sized_as_each_pipeline_will_size_it(seed):
    random = np.random.default_rng(seed)
    kontext, processor = diffusers.image_processor.VaeImageProcessor(vae_scale_factor=16), diffusers.pipelines.flux2
    for height, width in random.integers(300, 2400, (40, 2)).tolist():
        picture = Image.new("1", (width, height))
        wanted = pipeline_qwenimage_edit_plus.calculate_dimensions(1024 * 1024, width / height)
        assert qwen_image.scaled(height, width) == wanted[::-1]

        rows, columns = kontext.get_default_height_width(picture)
        sizes = pipeline_flux_kontext.PREFERRED_KONTEXT_RESOLUTIONS
        assert flux.scaled(height, width) == min((abs(columns / rows - w / h), w, h) for w, h in sizes)[:0:-1]

        if height * width > 1024 * 1024:
            picture = processor.image_processor.Flux2ImageProcessor._resize_to_target_area(picture)
        assert flux2.scaled(height, width) == (picture.height // 16 * 16, picture.width // 16 * 16)


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("z_image", {"strength": 1}, "strength can have no effect on model 'default', which draws with ZImagePipeline"),
        ("z_image", {"hint": "a.png"}, "hint can have no effect on model 'default', which takes no ControlNet"),
        ("z_image", {"guidance": 0, "negative_prompt": "a"}, "negative_prompt can have no effect"),
        ("z_image", {"frames": 5}, "frames can have no effect"),
        ("z_image", {"padding": False}, "padding can have no effect"),
        ("z_image", {"text_encoder_3": "none"}, "Z-Image has no such part"),
        ("wan", {"image": "a.png"}, "image can have no effect"),
        ("wan", {"frames": 8}, "frames = 8 is not a multiple of 4 plus 1"),
        ("wan", {"transformer_2": "TRANSFORMER"}, "no boundary_ratio"),
        ("wan_i2v", {}, "WanImageToVideoPipeline works from a picture. Add image=FILE.png"),
        ("wan_i2v", {"image": "[a.png, b.png]"}, "works from one picture"),
        ("wan_i2v", {"image": "absent, really.png"}, "absent, really.png is not a file"),
        ("qwen_edit_plus", {"image": "mask.txt"}, "mask.txt is not a picture"),
        ("qwen_image", {"references": 1}, "needs processor, vision_encoder"),
        ("flux2_dev", {"reference_height": 64}, "reference_height can have no effect"),
        ("flux2_dev", {"negative_prompt": "a"}, "negative_prompt can have no effect"),
        ("flux2_dev", {"image": "small.png"}, "the picture is 8×8, and FLUX.2 takes sides of 64 pixels or more"),
        ("flux2_dev", {}, "text_encoder_out_layers has 30, but it has 3 layers"),
        ("fill", {"image": "a.png"}, "Add image=FILE.png mask=FILE.png"),
        ("qwen_edit_plus", {"mask": "a.png"}, "mask can have no effect"),
        ("flux_union", {"hint": "a.png", "control_mode": 3}, "this ControlNet's are 0 to 2"),
        ("flux_union", {"hint": "a.png"}, "takes several kinds of hint. Add control_mode"),
        ("flux_xlabs", {"hint": "a.png", "control_mode": 0}, "control_mode can have no effect"),
        ("sd3", {"height": 2048}, "height = 2048, but transformer takes at most 1024"),
    ],
)
def test_what_a_pipeline_cannot_draw_is_refused_before_any_work(build, pipeline, tmp_path, name, settings, words):
    Image.new("RGB", (8, 8)).save("small.png")
    (tmp_path / "mask.txt").write_text("text")
    settings = {
        key: pipeline(name) / "transformer" if each == "TRANSFORMER" else each for key, each in settings.items()
    }
    with pytest.raises(KilnError) as refusal:
        build("sample", **ORT | {"source": pipeline(name), "prompt": "a"} | settings)
    assert words in str(refusal.value)
    assert not list(tmp_path.glob("artifacts/*/*/weights.pb"))
