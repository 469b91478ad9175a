"""Each workflow of the families that are built by observing draws from its bundle what diffusers draws."""

import json
import shutil
from collections.abc import Callable, Mapping
from typing import NamedTuple

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import modelkiln
from modelkiln import KilnError
from modelkiln.models import fronts
from modelkiln.models.observed_families import qwen_image21
from modelkiln.models.observed_families.ltx2 import decoding
from support import observed_families as support
from support.any_pipelines import picture, seeded
from support.chains import deeper
from support.matching import record
from support.observed_families import assert_alike, made
from support.quantizing import few_prompts
from support.workspace import edit_json, manifest

PROMPTS = ("red fox", "an old map of the moon, 35mm")
SIZES, STEPS, SIZE = ["64x32", "64x96"], {"num_inference_steps": 3}, {"height": 32, "width": 64}
pytestmark = pytest.mark.usefixtures("compiled_here")
slow = pytest.mark.slow


class Case(NamedTuple):
    miniature: str
    settings: Mapping = {}
    arguments: Mapping = STEPS
    pipeline: str | None = None
    adapt: Callable = lambda pipe, folder: pipe
    """This function makes of diffusers' pipeline what the family is to match."""


_EDIT, _FROM_PICTURE = {"task": "edit"}, {"task": "img2video"}
_TWO_PASSES = {"latent_upsampler": "checkpoint", "sizes": ["64x64", "64x128"]}
CASES = {
    "krea2": Case("krea2"),
    "krea2_turbo": Case("krea2_turbo", arguments={}),
    "qwen_image21": Case("qwen_image21", arguments=STEPS | {"negative_prompt": "blurred", "true_cfg_scale": 3}),
    "qwen_image21_edit": Case("qwen_image21", _EDIT),
    "ltx2": Case("ltx2"),
    "ltx2_from_picture": Case("ltx2", _FROM_PICTURE, pipeline="LTX2ImageToVideoPipeline"),
    "ltx2_5_in_two_passes": Case("ltx2_5", _TWO_PASSES, {}, adapt=support.in_two_passes),
    "minimax_h3": Case("minimax_h3"),
    "minimax_h3_from_picture": Case("minimax_h3", _FROM_PICTURE),
    "minimax_h3_from_references": Case("minimax_h3", _EDIT, adapt=lambda pipe, _: support.with_references(pipe)),
    "flux3": Case("flux3"),
    "flux3_edit": Case("flux3", _EDIT),
    "flux3_distilled": Case("flux3_distilled", arguments={}),
}
QUICK = ("qwen_image21",)
SPLIT_IN_CI = ("qwen_image21", "minimax_h3")
WITH_EVERY_NETWORK = ["krea2", "qwen_image21_edit", "ltx2_5_in_two_passes", "minimax_h3_from_picture", "flux3_edit"]


@pytest.fixture
def model(observed_family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, **more: support.settings(name, source=str(observed_family(name)), **SIZE) | more


@pytest.fixture
def ship(build, observed_family, tmp_path):
    """Bundles a case and deletes its checkpoint. Returns its sizes, and diffusers' pipeline."""

    def run(case, **more):
        copy = shutil.copytree(observed_family(case.miniature), tmp_path / "checkpoint")
        if "split" in more:
            seeded(deeper(support.MINIATURES[case.miniature].parts["transformer"])).save_pretrained(
                copy / "transformer"
            )
        settings = support.settings(case.miniature, sizes=SIZES) | case.settings | more
        theirs = case.adapt(support.theirs(copy, case.pipeline), copy)
        build("bundle", source=copy, out=tmp_path / "shipped", **settings)
        for folder in (copy, tmp_path / "artifacts"):
            shutil.rmtree(folder)
        assert json.loads((tmp_path / "shipped" / "bundle.json").read_bytes())["in_pytorch"] == {}
        return settings["sizes"], theirs

    return run


def assert_matches(case, bundle, sizes, theirs):
    ours = modelkiln.pipeline(bundle=bundle)
    for index, prompt in enumerate(PROMPTS):
        width, height = map(int, sizes[index % len(sizes)].split("x"))
        given = {"prompt": prompt, "height": height, "width": width, **case.arguments}
        given |= {"image": picture(height, width, index)} if "task" in case.settings else {}
        assert_alike(made(ours, **given), made(theirs, **given, **support.call_for_diffusers(case.miniature)))


@pytest.mark.parametrize("name", [pytest.param(name, marks=[] if name in QUICK else [slow]) for name in CASES])
def test_its_bundle_matches_diffusers_at_two_sizes(ship, tmp_path, name):
    assert_matches(CASES[name], tmp_path / "shipped", *ship(CASES[name]))


@slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in SPLIT_IN_CI else [pytest.mark.exhaustive]) for name in CASES]
)
def test_its_bundle_of_split_engines_does_too(ship, tmp_path, name):
    assert_matches(CASES[name], tmp_path / "shipped", *ship(CASES[name], split="blocks"))


@slow
@pytest.mark.parametrize(
    ("name", "frames", "between"),
    [
        ("krea2", None, {}),
        ("qwen_image21", None, {}),
        ("flux3", None, {}),
        ("ltx2_5", [9, 25, 121], {"num_frames": 57}),
        ("minimax_h3", [124, 141, 175], {"num_frames": 158}),
    ],
)
def test_a_range_takes_the_sizes_between_and_any_prompt(model, observed_family, profiles, name, frames, between):
    settings = model(name, height=[32, 64, 128], **({"frames": frames} if frames else {}))
    ours, theirs = modelkiln.pipeline(**settings), support.theirs(observed_family(name))
    for prompt in ("a", "long " * {"minimax_h3": 51, "krea2": 15}.get(name, 35)):
        given = {"prompt": prompt, "height": 96, "width": 64, **between, **({} if name == "ltx2_5" else STEPS)}
        assert_alike(made(ours, **given), made(theirs, **support.call_for_diffusers(name) | given))


@slow
@pytest.mark.backend("migraphx")
@pytest.mark.parametrize("name", WITH_EVERY_NETWORK)
def test_every_network_runs_as_an_mxr_on_any_prompt(ship, tmp_path, name):
    case = CASES[name]._replace(arguments=CASES[name].arguments and {"num_inference_steps": 2})
    sizes = case.settings.get("sizes", SIZES)[:1]
    shipped = ship(case, backend="migraphx", target="ref", precision="fp32", sizes=sizes)
    assert_matches(case, tmp_path / "shipped", *shipped)


@slow
@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize("name", WITH_EVERY_NETWORK)
def test_every_network_builds_a_plan(ship, tmp_path, name):
    ship(CASES[name], backend="tensorrt-rtx", target="sm89", sizes=CASES[name].settings.get("sizes", SIZES)[:1])
    plans = list((tmp_path / "shipped").glob("transformer/*/*.plan"))
    assert plans
    assert all(manifest(plan)["stats"]["fused_attention"] for plan in plans)


@slow
@pytest.mark.parametrize("name", ["krea2", "qwen_image21", "ltx2_5", "minimax_h3", "flux3"])
def test_its_default_precision_and_a_quantization_pass_verify(build, model, tmp_path, name):
    prompts = few_prompts(tmp_path, **SIZE)["calibration_prompts"]
    if name == "ltx2_5":
        prompts.write_text(prompts.read_text().replace("steps = 3\n", ""))
    for artifact in ("transformer_bf16", "text_encoder_bf16", "vae_decoder_bf16"):
        assert record(build(f"verify:{artifact}", **model(name)))["onnx"]["result"] == "passed"
    found = record(build("verify:transformer_int8", calibration_prompts=prompts, **model(name)))
    assert found["onnx"]["result"] == "passed"
    assert found["layers"]
    assert not [layer for layer in found["layers"] if "blocks" not in layer or "refiner" in layer or "logits" in layer]


@slow
@pytest.mark.parametrize(("name", "frames"), [("ltx2_5", 25), ("minimax_h3", 124)])
def test_sample_writes_the_sound_into_the_video(build, model, name, frames):
    steps = {"steps": 2} if name == "minimax_h3" else {}
    with av.open(build("sample", **model(name, prompt="rain", **steps)).outputs[0]) as video:
        assert (video.streams.video[0].frames, video.streams.video[0].average_rate) == (frames, 24)
        assert sum(frame.samples for frame in video.decode(audio=0)) > 0


@slow
def test_sample_edits_a_picture_with_its_transparency(build, model, observed_family):
    (given := picture(32, 64)).putalpha(picture(32, 64, 1).convert("L"))
    given.save("cutout.png")
    step = build("sample", **model("qwen_image21", image="cutout.png", prompt="fox", steps=2, seed=7))
    arguments = {"image": given, "prompt": "fox", "num_inference_steps": 2, "output_resolution": 64, **SIZE}
    (expected,) = made(support.theirs(observed_family("qwen_image21")), **arguments)["pictures"]
    assert np.abs(np.array(Image.open(step.outputs[0])) - 255 * expected).max() < 0.51


@slow
@pytest.mark.parametrize("name", ["qwen_image21", "minimax_h3", "flux3"])
def test_two_pictures_of_their_own_sizes(model, observed_family, name):
    pictures = {"first.png": picture(32, 64), "second.png": picture(64, 96, 1)}
    for file, one in pictures.items():
        one.save(file)
    ours, (first, second) = modelkiln.pipeline(**model(name, image=list(pictures))), pictures.values()
    named = {"image": first, "last_image": second} if name == "minimax_h3" else {"image": [first, second]}
    given = {"prompt": "fox", **SIZE, **STEPS}
    expected = made(support.theirs(observed_family(name)), **given, **named, **support.call_for_diffusers(name))
    assert_alike(made(ours, **given, image=[first, second]), expected)


def test_the_cache_goes_from_one_engine_to_the_other_as_it_is(model, monkeypatch):
    pipe = modelkiln.pipeline(**model("qwen_image21", precision="fp16"))
    engine, calls = type(pipe.transformer.engine), []
    run = engine.__call__

    def noted(self, **inputs):
        calls.append((inputs, outputs := run(self, **inputs)))
        return outputs

    monkeypatch.setattr(engine, "__call__", noted)
    made(pipe, prompt="fox", num_inference_steps=3)
    (kept,) = [outputs["out_keys_1"] for _, outputs in calls if "out_keys_1" in outputs]
    assert kept.dtype == torch.float16
    assert [inputs["keys_1"].data_ptr() for inputs, _ in calls if "keys_1" in inputs] == [kept.data_ptr()] * 3
    # Both engines read one copy of the weights.
    assert pipe.transformer.engine.bound


@pytest.mark.parametrize("is_causal", [False, True])
def test_ltx2_decodes_any_number_of_frames_exactly_through_the_same_windows(is_causal):
    vae, largest = seeded(support.LTX2_5["vae"] | {"decoder_causal": is_causal}), {}
    latents = {frames: torch.randn(1, 4, frames, 1, 1) for frames in (1, 2, 19, 31, 45)}
    with torch.no_grad():
        expected = {frames: vae.decode(given).sample for frames, given in latents.items()}

        def run(graph, named):
            largest[frames] = max(largest.get(frames, 0), named["hidden_states"].numel())
            return graph(vae, **named)

        fronts.install(decoding.FRONT, vae, fronts.Host(run, 0, pads=False))
        for frames, given in latents.items():
            torch.testing.assert_close(vae.decode(given).sample, expected[frames], rtol=1e-4, atol=1e-4)
    assert largest[19] == largest[31] == largest[45]


def test_a_front_that_differs_from_the_library_is_refused(model, monkeypatch, tmp_path):
    monkeypatch.setenv("MODELKILN_CACHE_DIR", str(tmp_path / "cache"))
    block = qwen_image21._through_blocks
    monkeypatch.setattr(qwen_image21, "_through_blocks", lambda *args, **named: 1.001 * block(*args, **named))
    with pytest.raises(KilnError, match=r"QwenImage21Transformer2DModel in diffusers .* does not run as modelkiln"):
        modelkiln.pipeline(**model("qwen_image21"))


def test_what_would_be_cut_or_ignored_is_refused(model, observed_family, tmp_path):
    pipe = modelkiln.pipeline(**model("qwen_image21"))
    with pytest.raises(KilnError, match=r"do not fit in 256\. Shorten it, or raise sequence_length"):
        made(pipe, prompt="a" * 256)
    pipe.text_encoder.model.language_model.norm.register_forward_hook(lambda *_: None)
    with pytest.raises(KilnError, match="a hook on its last norm cannot work"):
        made(pipe, prompt="fox")
    with pytest.raises(KilnError, match="height = 48 is not a multiple of 32"):
        modelkiln.pipeline(**model("qwen_image21", height=48))
    with pytest.raises(KilnError, match="transformer can have no effect on edit, which runs the transformer_ref"):
        modelkiln.pipeline(**model("minimax_h3", task="edit", transformer=str(observed_family("minimax_h3"))))
    with pytest.raises(KilnError, match="distilled can have no effect"):
        modelkiln.pipeline(**model("qwen_image21", distilled=True))


@slow
def test_distilled_weights_have_their_own_steps_and_guidance(model, observed_family, tmp_path):
    turbo = modelkiln.pipeline(**model("krea2", distilled=True))
    expected = made(
        support.theirs(observed_family("krea2_turbo")),
        prompt="fox",
        **SIZE,
        **support.call_for_diffusers("krea2_turbo"),
    )
    assert_alike(made(turbo, prompt="fox"), expected)
    with pytest.raises(KilnError, match="negative_prompt can have no effect at a guidance of 0"):
        made(turbo, prompt="fox", negative_prompt="blurred")

    copy = shutil.copytree(observed_family("qwen_image21"), tmp_path / "turbo")
    edit_json(copy / "model_index.json", sample_sigmas=[1.0, 0.7, 0.2])
    pipe = modelkiln.pipeline(**model("qwen_image21", source=str(copy)))
    assert_alike(made(pipe, prompt="fox"), made(support.theirs(copy), prompt="fox", **SIZE))
    with pytest.raises(KilnError, match="has 3 noise levels of its own"):
        made(pipe, prompt="fox", num_inference_steps=9)
    with pytest.raises(KilnError, match="latent_upsampler needs distilled weights"):
        modelkiln.pipeline(**model("ltx2", latent_upsampler=str(observed_family("ltx2_5"))))


@slow
def test_flux3s_prompt_upsampler_stays_in_pytorch(model, observed_family, tmp_path):
    copy = shutil.copytree(observed_family("flux3"), tmp_path / "upsampling")
    text = support.FLUX3["text_encoder"]["text_config"] | {"layer_types": ["full_attention"] * 2, "vocab_size": 256}
    writer = support.FLUX3["text_encoder"] | {"architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": text}
    writer["text_config"] |= {"vocab_size": 263, "rope_scaling": {"rope_type": "default", "mrope_section": [1, 1, 0]}}
    seeded(writer).save_pretrained(copy / "prompt_upsampler")
    shutil.copytree(copy / "tokenizer", copy / "prompt_upsampler_processor")
    entries = {"prompt_upsampler": ["transformers", writer["architectures"][0]]}
    edit_json(copy / "model_index.json", prompt_upsampler_processor=["transformers", "Qwen3VLProcessor"], **entries)
    given, call = {"prompt": "fox", **STEPS}, SIZE | support.call_for_diffusers("flux3")

    pipe = modelkiln.pipeline(**model("flux3", source=str(copy)))
    assert isinstance(pipe.prompt_upsampler, transformers.Qwen3_5ForConditionalGeneration)
    assert_alike(made(pipe, **given, max_new_tokens=6), made(support.theirs(copy), **given, **call, max_new_tokens=6))
    pipe = modelkiln.pipeline(**model("flux3", source=str(copy), prompt_upsampler="none"))
    assert_alike(made(pipe, **given), made(support.theirs(observed_family("flux3")), **given, **call))
