"""A pipeline of no family gets every task and keeps every guarantee, and nothing in it is frozen in silence."""

import json
import shutil

import av
import diffusers
import numpy as np
import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import modelkiln
from modelkiln import KilnError
from modelkiln.graph import tracers  # noqa: F401 (it fills the table of translations)
from modelkiln.graph.recorder.recording import TRANSLATIONS
from support import any_pipelines, miniatures
from support.adapters import pairs, shake, spelt
from support.any_pipelines import decibels, made, picture, theirs
from support.matching import record
from support.quantizing import few_prompts
from support.workspace import Workspace, edit_json, manifest, set_value

PROMPT = "red fox"
SIZE = {"height": 32, "width": 48}
pytestmark = pytest.mark.usefixtures("compiled_here", "in_the_project")
slow = pytest.mark.slow


@pytest.fixture
def in_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model(any_pipeline):
    """Returns the settings that build a miniature."""

    def settings(name, **more):
        given = {"source": str(any_pipeline(name)), "backend": "onnxruntime"} | any_pipelines.settings(name) | more
        return {key: value for key, value in given.items() if not (key in SIZE and "sizes" in more)}

    return settings


def assert_same(ours, source, prompt=PROMPT, **arguments):
    arguments = SIZE | {"max_sequence_length": 48} | arguments
    expected = made(source if callable(source) else theirs(source), prompt=prompt, **arguments)
    assert decibels(made(ours, prompt=prompt, **arguments), expected) >= 60


def engines(folder):
    return sorted(file.name for file in folder.glob("*/model*") if file.suffix in (".plan", ".mxr", ".onnx"))


def test_one_graph_serves_other_sizes_batches_and_guidance(model, any_pipeline):
    pipe, reference = modelkiln.pipeline(**model("chroma")), theirs(any_pipeline("chroma"))
    assert list(pipe.transformer.engine.graphs) == [0]
    assert_same(pipe, reference, height=64, width=32)
    assert_same(pipe, reference, ["red fox", "a cat", ""], guidance_scale=1)


def test_a_call_that_was_not_built_for_is_refused(model):
    pipe = modelkiln.pipeline(**model("chroma"))
    for arguments, words in [
        ({"height": 512, "width": 512}, r"shape \[1, 1024, 16\] for hidden_states, which it was not built for.*sizes="),
        ({"max_sequence_length": 40}, "for input_ids, which it was not built for.*sequence_length="),
        ({"joint_attention_kwargs": {"gain": 0.5}}, r"a dict of 1 as joint_attention_kwargs.*\[call\]"),
        ({"prompt": "cat " * 60}, "do not fit in 48.*sequence_length"),
        ({"steps": 3}, "has no argument `steps`"),
    ]:
        with pytest.raises(KilnError, match=words):
            made(pipe, **{"prompt": PROMPT} | arguments)
    with pytest.raises(KilnError, match=r"has no x_embedder\.weight to compute with"):
        pipe.transformer.x_embedder(torch.ones(1, 16))
    with pytest.raises(KilnError, match="`enable_model_cpu_offload` cannot work"):
        pipe.enable_model_cpu_offload()
    pipe.vae.enable_tiling()
    with pytest.raises(KilnError, match="another use_tiling than it was built with"):
        made(pipe, prompt=PROMPT)
    pipe.vae.disable_tiling()
    pipe.transformer.transformer_blocks[0].register_forward_hook(lambda *_: None)
    with pytest.raises(KilnError, match=r"another transformer_blocks\.0\._forward_hooks"):
        made(pipe, prompt=PROMPT)


def test_new_weights_and_sizes_redo_only_what_changed(build, model, tmp_path, monkeypatch):
    settings = model("chroma")
    settings["source"] = shutil.copytree(settings["source"], tmp_path / "model")
    build("compile:transformer_fp32", **settings)
    set_value(miniatures.weights_file(tmp_path / "model" / "transformer"), "proj_out.bias", 0.5)
    build("compile:transformer_fp32", **settings)
    assert build.ran == ["checkpoint:transformer", "export:transformer_fp32", "compile:transformer_fp32"]
    build("compile:transformer_fp32", **settings | {"width": 64})
    assert build.ran == ["trace:transformer_fp32"]


@slow
@pytest.mark.parametrize("runtime_weights", [False, True])
def test_a_graph_for_each_size_where_the_trace_cannot_follow(
    build, model, any_pipeline, tmp_path, profiles, runtime_weights
):
    """Lumina scales its attention by the logarithm of its length."""
    settings = model("lumina", sizes="32x32,48x32", runtime_weights=runtime_weights)
    build("bundle", out=tmp_path / "shipped", **settings)
    folder = tmp_path / "artifacts" / "default" / "transformer_fp32"
    assert sorted(file.name for file in folder.glob("*.onnx")) == [
        "model.2.onnx",
        "model.2.opt.onnx",
        "model.onnx",
        "model.opt.onnx",
    ]
    assert len(engines(folder)) == 2
    assert len(list(folder.glob("*.pb"))) == 1
    pipe, call = modelkiln.pipeline(bundle=tmp_path / "shipped"), settings["call"]
    assert_same(pipe, any_pipeline("lumina"), **call)
    assert_same(pipe, any_pipeline("lumina"), ["a red fox", "b", "c"], width=32, **call)
    with pytest.raises(KilnError, match="not built for"):
        made(pipe, prompt=PROMPT, height=64, width=64)
    build("verify:transformer_fp32", **settings)
    assert len(list(folder.glob("*/*.verify.json"))) == 2
    build("optimize:transformer_fp32", **settings | {"sizes": "32x32"})
    assert not (folder / "model.2.onnx").exists()


@slow
def test_a_shortcut_for_one_size_needs_no_graph_of_its_own(model, any_pipeline):
    """PixArt keeps its positions for 32x32, and computes those of any other size."""
    settings = model("pixart", sizes="32x32,48x32")
    pipe = modelkiln.pipeline(**settings)
    assert list(pipe.transformer.engine.graphs) == [0]
    for width in (32, 48):
        assert_same(pipe, any_pipeline("pixart"), width=width, **settings["call"])


@slow
def test_a_range_takes_the_sizes_in_between(model, any_pipeline, profiles):
    pipe = modelkiln.pipeline(**model("ltx", height=[32, 64, 128], frames=[9, 9, 25]))
    assert_same(pipe, any_pipeline("ltx"), height=96, width=64, num_frames=17)


@slow
def test_an_unpadded_prompt_of_any_length_needs_no_new_engine(model, any_pipeline, profiles):
    settings = model("cogview4")
    pipe = modelkiln.pipeline(**settings)
    for prompt in ("a", "seventeen letters", "x" * 48):
        assert_same(pipe, any_pipeline("cogview4"), prompt, negative_prompt="y" * (49 - len(prompt)))


@slow
def test_a_denoiser_that_selects_by_the_prompts_mask_is_refused(build, tmp_path):
    folder = any_pipelines.write(tmp_path / "mochi", "mochi")
    with pytest.raises(
        KilnError, match=r"transformer of MochiPipeline cannot be made a graph.*differ.*blocks\.0\.attn1"
    ):
        build("compile:transformer_fp32", source=folder, **any_pipelines.settings("mochi"))


def test_a_graph_that_differs_from_the_library_is_refused(build, model, tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setitem(TRANSLATIONS, "silu", TRANSLATIONS["relu"])
    with pytest.raises(
        KilnError, match=r"ChromaTransformer2DModel does not compute what diffusers does: out_0 is off by"
    ):
        build("trace:transformer_bf16", **model("chroma"))


@pytest.mark.parametrize("is_asked", [True, pytest.param(False, marks=slow)])
def test_a_network_with_no_graph_runs_in_pytorch(build, model, any_pipeline, tmp_path, monkeypatch, caplog, is_asked):
    settings = model("chroma", in_pytorch=["vae_decoder"]) if is_asked else model("chroma")
    if not is_asked:
        monkeypatch.setenv("MODELKILN_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.delitem(TRANSLATIONS, "group_norm")
    why = "in_pytorch names it" if is_asked else "there is no translation for group_norm ("
    settings["source"] = shutil.copytree(settings["source"], tmp_path / "model")
    build("bundle", out=tmp_path / "shipped", **settings)
    with pytest.raises(KilnError, match="The vae has no engine and runs in PyTorch"):
        modelkiln.build("compile:vae_decoder_fp32", **settings)
    shutil.rmtree(tmp_path / "model")
    assert why in json.loads((tmp_path / "shipped" / "bundle.json").read_text())["in_pytorch"]["vae"]
    assert_same(modelkiln.pipeline(bundle=tmp_path / "shipped"), any_pipeline("chroma"))
    assert f"The vae has no engine and runs in PyTorch, because {why}" in caplog.text


@slow
@pytest.mark.parametrize("name", ["chroma", "ltx"])
def test_verify_and_bench(build, model, name):
    for artifact in (
        "transformer_fp32",
        "transformer_fp16",
        "transformer_bf16",
        "text_encoder_bf16",
        "vae_decoder_bf16",
    ):
        assert record(build(f"verify:{artifact}", **model(name)))["onnx"]["result"] == "passed"
    assert record(build("verify:vae_encoder_fp32", **model(name)))["engine"]["result"] == "passed"
    if name == "ltx":
        assert len(record(build("bench:transformer_fp32", **model(name)))["results"]) > 1


def test_sample_draws_what_diffusers_does(build, model, any_pipeline):
    step = build("sample", **model("chroma", prompt=PROMPT, steps=3, seed=7, guidance=2))
    expected = made(theirs(any_pipeline("chroma")), prompt=PROMPT, guidance_scale=2, max_sequence_length=48, **SIZE)
    assert np.abs(np.array(Image.open(step.outputs[0])) - 255 * expected[0]).max() < 0.51


@slow
@pytest.mark.parametrize("name", ["ltx_from_picture", "modular_ltx"])
def test_sample_makes_a_video(build, model, name):
    settings = model(name, prompt=PROMPT, steps=2)
    if name == "ltx_from_picture":
        with pytest.raises(KilnError, match=r"works from a picture\. Add image="):
            build("sample", **settings)
        picture().save(settings.setdefault("image", "start.png"))
    with av.open(build("sample", **settings).outputs[0]) as video:
        assert [(frame.height, frame.width) for frame in video.decode(video=0)] == [(32, 64)] * 9
        assert video.streams.video[0].average_rate == 25


@slow
def test_sample_makes_a_sound_from_a_cold_cache(build, model, any_pipeline, tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE_DIR", str(tmp_path / "cache"))
    step = build("sample", **model("stable_audio", prompt=PROMPT, steps=3, seed=7))
    with av.open(step.outputs[0]) as sound:
        assert (step.outputs[0].suffix, sound.streams.audio[0].rate) == (".wav", 8000)
        samples = np.concatenate([frame.to_ndarray() for frame in sound.decode()], 1).reshape(-1, 2).T
    expected = made(theirs(any_pipeline("stable_audio")), prompt=PROMPT)[0].clip(-1, 1)
    assert decibels(samples / 2**15, expected) >= 60
    assert '<audio controls src="data:audio/wav' in Workspace(tmp_path).run("graph", "--format", "html").out


@slow
def test_a_workflow_chooses_another_of_diffusers_pipelines(build, model, any_pipeline, tmp_path):
    build("bundle", out=tmp_path / "shipped", **model("kandinsky3", task="img2img"))
    ours = modelkiln.pipeline(bundle="shipped")
    reference = diffusers.Kandinsky3Img2ImgPipeline.from_pretrained(any_pipeline("kandinsky3"))
    arguments = {"prompt": PROMPT, "image": picture(64, 128), "strength": 0.7}
    assert decibels(made(ours, **arguments), made(reference, **arguments)) >= 60


def write_lora(pipe, file):
    tensors = spelt("transformer.{}.lora_{}.weight", pairs(pipe.transformer, lambda name: "attn" in name))
    save_file(tensors, file)
    return str(file)


def test_loras_are_merged_and_swapped(build, model, any_pipeline, tmp_path):
    reference = theirs(any_pipeline("chroma"))
    lora, plain = write_lora(reference, tmp_path / "ink.safetensors"), theirs(any_pipeline("chroma"))
    reference.load_lora_weights(lora, adapter_name="ink")
    reference.set_adapters("ink", 0.7)
    assert_same(modelkiln.pipeline(**model("chroma", loras=f"{lora}:0.7")), reference)
    found = build("verify:transformer_fp32", **model("chroma", loras=f"{lora}:0.7"))
    assert "not checked" not in str(manifest(found.outputs[0])["stats"]["summary"])

    build("bundle", out=tmp_path / "shipped", **model("chroma", runtime_weights=True))
    pipe = modelkiln.pipeline(bundle="shipped")
    pipe.load_lora_weights(lora, adapter_name="ink")
    pipe.set_adapters("ink", 0.7)
    assert_same(pipe, reference)
    pipe.unload_lora_weights()
    assert_same(pipe, plain)
    save_file(spelt("unet.{}.lora_{}.weight", pairs(plain.transformer)), tmp_path / "other.safetensors")
    with pytest.raises(KilnError, match="matches no layer of ChromaPipeline"):
        pipe.load_lora_weights("other.safetensors")


@slow
@pytest.mark.parametrize("part", ["transformer", "text_encoder"])
def test_a_folder_that_peft_saved(model, any_pipeline, tmp_path, part):
    reference = theirs(any_pipeline("chroma"))
    adapted = peft.get_peft_model(
        getattr(reference, part), peft.LoraConfig(r=2, target_modules=["q", "to_q", "proj_out"])
    )
    shake(weight for name, weight in adapted.named_parameters() if "lora_" in name)
    adapted.save_pretrained(tmp_path / "adapter")
    assert_same(modelkiln.pipeline(**model("chroma", loras="adapter")), reference)


@slow
def test_a_bundle_takes_another_models_weights(build, model, any_pipeline, tmp_path):
    """LTX's pipeline computes with its VAE's statistics, which must change too."""
    other = any_pipeline("ltx", seed=1)
    (tmp_path / "modelkiln.toml").write_text(f"[models.other]\nsource = '{other}'")
    build("bundle", out=tmp_path / "shipped", include="other", **model("ltx", runtime_weights=True))
    pipe = modelkiln.pipeline(bundle="shipped")
    pipe.set_weights("other")
    assert_same(pipe, other, width=64, num_frames=9)


@slow
@pytest.mark.parametrize(
    ("name", "artifact"), [("chroma", "transformer_int8"), ("ltx", "transformer_int8"), ("chroma", "text_encoder_w8")]
)
def test_quantized_artifacts(build, model, tmp_path, name, artifact):
    settings = model(name)
    prompts = few_prompts(tmp_path, height=32, width=settings["width"])["calibration_prompts"]
    step = build(f"verify:{artifact}", calibration_prompts=prompts, **settings)
    found = record(step)
    assert (found["onnx"]["result"], found["inputs"]) == ("passed", "denoising run")
    assert all(
        layer.startswith(("transformer_blocks", "single_", "distilled", "encoder.block")) for layer in found["layers"]
    )


@slow
@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize(
    ("name", "more"),
    [("ltx", {"height": [32, 64, 128], "runtime_weights": True}), ("cogview4", {}), ("stable_audio", {})],
)
def test_every_network_builds_a_plan(build, model, tmp_path, name, more):
    build("bundle", out=tmp_path / "shipped", **model(name, backend="tensorrt-rtx", target="sm89", **more))
    plans = list((tmp_path / "shipped").glob("*/*/*.plan"))
    assert {plan.parts[-3] for plan in plans} >= {"text_encoder", "transformer", "vae_decoder", "vae_encoder"}
    assert all(manifest(plan)["stats"]["fused_attention"] for plan in plans if plan.parts[-3] == "transformer")


@slow
@pytest.mark.backend("migraphx")
def test_migraphx_runs_a_pipeline_and_refuses_an_unpadded_one(build, model, any_pipeline):
    on_ref = {"backend": "migraphx", "target": "ref", "precision": "fp32"}
    pipe = modelkiln.pipeline(**model("ltx", in_pytorch=["vae"], runtime_weights=True, **on_ref))
    assert pipe.transformer.engine.path.suffix == ".mxr"
    assert_same(pipe, any_pipeline("ltx"), width=64, num_frames=9)
    with pytest.raises(KilnError, match="from 16 to 48, as it does not pad its prompts"):
        build("compile:transformer_fp32", **model("cogview4", **on_ref))


CONTROLNETS = {
    "sd3": ("StableDiffusion3ControlNetPipeline", miniatures.newer.SD3 | {"_class_name": "SD3ControlNetModel"}),
    "z_image": (
        "ZImageControlNetPipeline",
        miniatures.newer.Z_IMAGE
        | {"_class_name": "ZImageControlNetModel", "control_layers_places": [0], "control_in_dim": 16},
    ),
    "qwen_image": (
        "QwenImageControlNetPipeline",
        miniatures.newer.QWEN_IMAGE | {"_class_name": "QwenImageControlNetModel"},
    ),
}


@slow
@pytest.mark.parametrize("name", CONTROLNETS)
def test_a_controlnet_that_a_family_lacks_is_observed(pipeline, tmp_path, name):
    class_name, config = CONTROLNETS[name]
    (controlnet := any_pipelines.seeded(config)).save_pretrained(tmp_path / "edges")
    pipe = modelkiln.pipeline(source=pipeline(name), controlnet="edges", controlled=True, backend="onnxruntime", **SIZE)
    reference = getattr(diffusers, class_name).from_pretrained(
        pipeline(name), controlnet=controlnet, dtype=torch.float32
    )
    arguments = {"prompt": PROMPT, "control_image": picture(), "controlnet_conditioning_scale": 0.6, **SIZE}
    # SD 3's pipeline samples the hint's latents with the default generator of its own device.
    assert decibels(made(pipe, **arguments), made(reference.to(pipe.device), **arguments)) >= 60


BAD_SETTINGS = [
    ({"call": {"use_binning": False}}, r"\[call\] has 'use_binning', which is no argument of ChromaPipeline"),
    ({"call": {"num_frames": 9}}, "num_frames has a setting of its own. Set frames"),
    ({"call": {"output_type": "np"}}, "output_type changes no engine"),
    ({"call": 3}, "expected a table"),
    ({"frames": 9}, "frames can have no effect on ChromaPipeline"),
    ({"controlnet": "."}, "no files|no controlnet|needs a part's folder"),
    ({"text_encoder_2": "."}, "ChromaPipeline has no such part"),
    ({"prediction_type": "epsilon"}, "prediction_type can have no effect"),
    pytest.param({"in_pytorch": ["transformer"]}, "needs its denoiser to be an engine", marks=slow),
    pytest.param({"in_pytorch": ["text_encoders"]}, "Did you mean 'text_encoder'", marks=slow),
    pytest.param({"sequence_length": 600}, "ChromaPipeline fails when it is called at height = 32.*512", marks=slow),
]


@pytest.mark.parametrize(("more", "words"), BAD_SETTINGS)
def test_a_setting_that_cannot_apply_is_refused(model, more, words):
    with pytest.raises(KilnError, match=words):
        modelkiln.build("compile:transformer_fp32", **model("chroma", **more))


def test_a_family_takes_no_call_table(pipeline):
    with pytest.raises(KilnError, match="call is for pipelines that are observed"):
        modelkiln.build("trace:unet_fp32", source=pipeline("sd2"), call={"eta": 1})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"_class_name": ["pipeline", "Theirs"]}, "names no pipeline class of diffusers"),
        ({"_class_name": "ChromaPipelines"}, "no such class as 'ChromaPipelines'.*Did you mean 'ChromaPipeline'"),
        ({"_class_name": "AutoModel"}, "never runs a checkpoint's own code"),
        ({"vae": ["theirs", "Theirs"]}, "has its own code for 'Theirs'"),
        ({"tokenizer": ["transformers", "pipeline"]}, "never runs a checkpoint's own code"),
        ({"../vae": ["diffusers", "AutoencoderKL"]}, "which is no name"),
    ],
)
def test_a_checkpoints_code_is_never_run(model, tmp_path, changes, words):
    folder = shutil.copytree(model("chroma")["source"], tmp_path / "model")
    for file in ("pipeline.py", "vae/theirs.py"):
        (folder / file).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(folder / "model_index.json", **changes)
    with pytest.raises(KilnError, match=words):
        modelkiln.build("compile:transformer_fp32", **model("chroma", source=folder))
    assert not (tmp_path / "ran").exists()


def test_a_denoiser_of_no_family_asks_for_its_pipeline(any_pipeline):
    for setting in ("source", "transformer"):
        with pytest.raises(KilnError, match=r"ChromaTransformer2DModel.* whole pipeline"):
            modelkiln.build("compile:transformer_fp32", **{setting: any_pipeline("chroma") / "transformer"})


@slow
def test_a_modular_pipeline_takes_parts_from_elsewhere(model, any_pipeline, tmp_path):
    (tmp_path / "model").mkdir()
    index = json.loads((any_pipeline("modular_ltx") / "modular_model_index.json").read_text())
    for entry in (entry for entry in index.values() if isinstance(entry, list)):
        entry[:2], entry[2]["pretrained_model_name_or_path"] = [None, None], str(any_pipeline("ltx"))
    (tmp_path / "model" / "modular_model_index.json").write_text(json.dumps(index))
    pipe = modelkiln.pipeline(**model("modular_ltx", source="model"))
    assert_same(pipe, any_pipeline("modular_ltx"), width=64, num_frames=9)


@slow
def test_from_the_hub_as_a_user_types_it(hub, kiln, any_pipeline):
    hub.publish("acme/sound", any_pipeline("stable_audio"))
    kiln.settings('source = "acme/sound"\nbackend = "onnxruntime"\n[components.projection_model]\nprecision = "fp16"')
    assert {"compile:transformer_bf16", "compile:projection_model_fp16"} <= kiln.states().keys()
    assert "compile:projection_model_fp16" in kiln.run().ran
    assert "hidden_states" in kiln.run("inspect", "transformer_fp32").out
    kiln.env["PYTHONPROFILEIMPORTTIME"] = 1
    again = kiln.run()
    assert again.ran == []
    assert not {line.rpartition("|")[2].strip() for line in again.err.splitlines()} & {"torch", "numpy", "diffusers"}
    del kiln.env["PYTHONPROFILEIMPORTTIME"]
    kiln.settings('source = "acme/sound"\n[components.projection]\nprecision = "fp16"')
    assert "unknown component 'projection'" in kiln.refusal("compile:transformer_bf16")
