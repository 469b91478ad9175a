"""Calibration is a stage like the others, and quantized artifacts go wherever float ones do."""

import json
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import modelkiln
from modelkiln import KilnError
from modelkiln.config.load import load_project
from modelkiln.plan import Plan, names
from support import drawing, miniatures, reference
from support.adapters import in_blocks, kohya, pairs
from support.quantizing import PROMPTS, SMALL, few_prompts, layers
from support.workspace import BIN, Workspace, manifest, new_cache, set_value

TASK, RANGES = "compile:unet_int8", "calibration.safetensors"
INPUTS = {
    "sample": np.random.default_rng(0).standard_normal((2, 4, 8, 8), np.float32),
    "timestep": np.array([999, 20], np.float32),
    "encoder_hidden_states": np.random.default_rng(1).standard_normal((2, 7, 32), np.float32),
}


@pytest.fixture
def here(build, compiled_here, pipeline, tmp_path, monkeypatch):
    """The working folder has a model, a LoRA and settings that calibrate quickly. Returns the UNet's weights."""
    monkeypatch.chdir(tmp_path)
    # The ranges are compared with those of fp32, and a GPU calibrates in bf16.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    shutil.copytree(pipeline("sd2"), "model")
    few_prompts(tmp_path)
    text = "source = 'model'\nbackend = 'onnxruntime'\nheight = 64\nwidth = 64\ncalibration_prompts = 'prompts.toml'\n"
    Path("modelkiln.toml").write_text(text)
    save_file(kohya("lora_unet_", pairs(reference.load(tmp_path / "model" / "unet"), in_blocks)), "ink.sft")
    return miniatures.weights_file(tmp_path / "model" / "unet")


def test_the_ranges_are_those_of_diffusers_own_pipeline(build, here, tmp_path):
    found = load_file(build("calibrate:unet", loras="ink.sft", clip_skip=1).outputs[0])
    pipe, largest = drawing.theirs(tmp_path / "model"), {}
    pipe.load_lora_weights(load_file("ink.sft"))

    def note(name, x):
        largest[name] = max(largest.get(name, 0), x.abs().max().item())

    for name, layer in pipe.unet.named_modules():
        if f"{name}.input_range" in found:
            layer.register_forward_pre_hook(lambda _, given, name=name: note(name, given[0]))
    for seed, prompt in enumerate(PROMPTS, 1_000_000):
        drawing.drawn(pipe, prompt, width=64, clip_skip=1, generator=torch.Generator().manual_seed(seed))
    assert len(largest) > 90
    assert {name: found[f"{name}.input_range"].item() for name in largest} == pytest.approx(largest, rel=1e-3)


def test_a_gpus_bf16_gives_nearly_the_same_ranges(build, here, tmp_path, monkeypatch):
    exact = load_file(build("calibrate:unet", prediction_type="v").outputs[0])
    monkeypatch.setattr("modelkiln.quantize.eager._has_bf16", lambda device: True)
    monkeypatch.setenv("MODELKILN_CACHE_DIR", str(new_cache(tmp_path / "cache")))
    shutil.rmtree("artifacts/default/unet")
    narrow = load_file(build("calibrate:unet", prediction_type="v").outputs[0])
    ratios = torch.cat([narrow[name] / each for name, each in exact.items() if name.endswith("input_range")])
    assert 0 < (ratios - 1).abs().median() < 0.02


def test_only_what_changed_runs_again(build, here, tmp_path):
    def ran(task=TASK, **settings):
        build(task, **settings)
        return [name.partition(":")[0] for name in build.ran]

    build(TASK)
    assert str(tmp_path) not in json.dumps(manifest(tmp_path / "artifacts/default/unet" / RANGES))
    assert ran(height=128, batch=3, prompt="a dog", steps=9, seed=4) == []
    assert ran("export:unet_fp8") == ["trace", "export"]
    assert ran(keep_float="mid_block") == ["trace", "export", "optimize", "compile"]
    assert not any(name.startswith("mid_block") for name in layers(tmp_path / "artifacts/default/unet_int8"))
    build(TASK)
    set_value(miniatures.weights_file(tmp_path / "model" / "vae"), "decoder.conv_in.bias", 1)
    assert ran() == []
    set_value(here, "conv_in.bias", 1)
    assert ran() == ["checkpoint", "calibrate", "export", "compile"]
    set_value(miniatures.weights_file(tmp_path / "model" / "text_encoder"), "text_model.final_layer_norm.bias", 1)
    assert ran() == ["checkpoint", "calibrate", "export", "compile"]
    assert build.reasons[1] == "text_encoder changed"
    few_prompts(tmp_path, steps=2)
    assert (ran(), build.reasons[0]) == (["calibrate", "export", "compile"], "prompts changed")
    (tmp_path / "artifacts/default/unet" / RANGES).write_bytes(b"damaged")
    assert ran() == ["calibrate"]


def test_a_calibration_is_reused_on_purpose_and_the_manifest_says_so(build, here, tmp_path):
    folder = build("export:unet_int8").folder
    assert manifest(folder / "weights.pb")["inputs"]["calibration"] == "calibrated"
    set_value(here, "conv_in.bias", 1)
    for place in ("artifacts/default", "artifacts/default/unet", f"artifacts/default/unet/{RANGES}"):
        build("export:unet_int8", calibration=place)
        assert "calibrate:unet" not in build.ran
    assert manifest(folder / "weights.pb")["inputs"]["calibration"] == "reused"
    assert manifest(build(TASK, calibration=place).outputs[0])["stats"]["calibration"] == "reused"
    with pytest.raises(KilnError, match="used in place of a new one"):
        build("calibrate:unet", calibration="artifacts/default")

    ranges, described = load_file(f"artifacts/default/unet/{RANGES}"), {"modelkiln_calibration": "1"}
    ours, name = described | {"class": "UNet2DConditionModel"}, "mid_block.resnets.0.conv1.channels_range"
    for tensors, metadata, words in [
        (ranges, {}, "is not a calibration"),
        (ranges, ours | {"modelkiln_calibration": "2"}, "newer format"),
        (ranges, described | {"class": "UNet2DModel"}, "calibration of the class UNet2DModel"),
        ({key: each for key, each in ranges.items() if key != name}, ours, "no range for mid_block.resnets.0.conv1"),
        (ranges | {name: ranges[name][1:]}, ours, "ranges for mid_block.resnets.0.conv1, which needs"),
        (ranges | {name: ranges[name] * np.nan}, ours, "channels_range in .*other holds NaN"),
        (ranges | {name: -ranges[name]}, ours, "in .*other"),
    ]:
        save_file(tensors, "other", metadata)
        with pytest.raises(KilnError, match=words):
            build("export:unet_int8", calibration="other")


@pytest.mark.parametrize("quantization", ["int8", "w4", pytest.param("fp8", marks=pytest.mark.slow)])
def test_a_running_engine_takes_loras_and_weights_with_no_compile(build, here, pipeline, quantization):
    def result(engine):
        return engine(**INPUTS)["out_sample"].tobytes()

    name, settings = f"unet_{quantization}", {"runtime_weights": True}
    engine = modelkiln.load(name, **settings)
    plain, built = result(engine), engine.path.stat().st_mtime_ns
    engine.set_loras([("ink.sft", 0.05)])
    reused = {"calibration": "artifacts/default"} if quantization != "w4" else {}
    merged = modelkiln.load(name, loras=[{"source": "ink.sft", "scale": 0.05}], **reused, **settings)
    assert plain != result(engine) == result(merged)
    for each in (engine, merged):
        each.set_loras([])
        assert result(each) == plain
    engine.set_weights(source=pipeline("sd2", 1))
    assert plain != result(engine) == result(modelkiln.load(name, source=pipeline("sd2", 1), **settings))
    assert engine.path.stat().st_mtime_ns == built
    set_value(here, "mid_block.resnets.0.conv1.weight", 1)
    with pytest.raises(KilnError, match=r"Call set_weights\(\) first"):
        merged.set_loras([("ink.sft", 1)])
    assert result(merged) == plain


@pytest.mark.slow
def test_sample_and_a_bundle_take_the_quantization_that_is_set(build, here, tmp_path):
    with Path("modelkiln.toml").open("a") as file:
        file.write("prediction_type = 'v'\n")
        file.flush()
        expected = drawing.written(build("sample", prompt="the", steps=3, seed=7))
        file.write("precision = 'int8'\nruntime_weights = true\n[components.text_encoder]\nquantization = 'w8'\n")
    sampled = drawing.written(build("sample", prompt="the", steps=3, seed=7))
    assert {TASK, "compile:text_encoder_w8"} <= set(build.ran)
    assert 25 < reference.psnr(sampled, expected) < 60
    bundle = build("bundle", out="shipped").folder
    entry = json.loads((bundle / "bundle.json").read_text())["components"]["unet"]
    assert (entry["artifact"], entry["quantization"], entry["calibration"]) == ("unet_int8", "int8", "calibrated")
    for folder in ("model", "artifacts"):
        shutil.rmtree(folder)
    pipe = modelkiln.pipeline(bundle=bundle)
    with pytest.raises(KilnError, match="a bundle has no float weights"):
        pipe.load_lora_weights("ink.sft")
    np.testing.assert_array_equal(drawing.drawn(pipe, "the", width=64), sampled)


def test_no_old_pattern_matches_a_quantized_artifact(here, tmp_path):
    plan = Plan(load_project(tmp_path, {"quantization": "w8"}), words=[TASK])
    assert names.select(["compile:unet_*"], plan, plan.tasks) == [f"compile:unet_{n}" for n in ("fp32", "fp16", "bf16")]
    assert names.select(["c*:unet"], plan, plan.tasks) == ["checkpoint:unet"]
    assert names.select(["compile:*_w8"], plan, plan.tasks) == ["compile:text_encoder_w8", "compile:unet_w8"]
    assert not any(task.is_on_request for task in Plan(load_project(tmp_path, {})).tasks.values())


RTX = {"backend": "tensorrt-rtx"}


def on(backend, *case):
    return pytest.param(*case, marks=pytest.mark.backend(backend))


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        on("tensorrt-rtx", "unet_fp8", RTX | {"target": "sm86"}, "no fp8 for sm86. Build unet_int8, or .* target=sm89"),
        on("tensorrt-rtx", "unet_fp8", RTX | {"target": "sm86+sm89"}, "no fp8 for sm86"),
        on("tensorrt-rtx", "unet_fp8", RTX | {"target": "portable"}, "no fp8 for portable"),
        on("tensorrt-rtx", "unet_w4", RTX | {"target": "sm75"}, "no w4 for sm75. Build unet_w8"),
        on("migraphx", "unet_fp8", {"backend": "migraphx", "target": "ref"}, "no fp8 for ref. Build unet_int8"),
        on("migraphx", "unet_w8", {"backend": "migraphx", "target": "ref", "quantize": True}, "quantized already"),
        ("text_encoder_int8", {}, "Build text_encoder_w8 or text_encoder_w4"),
        ("vae_decoder_w8", {}, "vae_decoder cannot be quantized"),
        ("calibrate:unet_int8", {}, "Use calibrate:unet"),
        ("unet_w8", {"opset": 18}, "an opset of 21 or more"),
        ("unet_int8", {"calibration": "absent"}, "there is none for unet"),
        ("unet_int8", {"calibration_prompts": "absent.txt"}, "Cannot read the prompts file"),
        ("unet_int8", {"quantization": "int4"}, "not a known value"),
        ("unet_int8", {"quantization": "w8", "precision": "fp8"}, "two quantizations"),
    ],
)
def test_what_cannot_be_built_is_refused_before_any_work(here, tmp_path, name, settings, words):
    with pytest.raises(KilnError, match=words):
        modelkiln.build(name, **settings)
    assert not (tmp_path / "artifacts").exists()


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("p.txt", " \n\n", "has no prompts"),
        ("p.toml", "prompt = 'a'", "unknown key 'prompt'. Did you mean 'prompts'"),
        ("p.toml", "prompts = []", "expected one value or more"),
        ("p.toml", "prompts = [1]", "expected text"),
        ("p.toml", "runs = 3", r"Write each as \[\[runs\]\]"),
        ("p.toml", "[[runs]]\nsteps = 0", "steps = 0: expected a whole number"),
        ("p.toml", "height = 65", "not a multiple of 8"),
        ("p.toml", "frames = 5", "frames can have no effect"),
        ("p.toml", "image = 'absent.png'", "absent.png is not a file"),
        ("p.toml", "hint = 'a.png'", "A hint needs a ControlNet"),
    ],
)
def test_a_wrong_file_of_prompts(here, file, text, words):
    Path(file).write_text(text)
    with pytest.raises(KilnError, match=words):
        modelkiln.build("calibrate:unet", calibration_prompts=file)


def test_each_line_and_each_run_is_drawn(here, tmp_path):
    def drawn(file, text):
        Path(file).write_text(text, encoding="utf-8")
        plan = Plan(load_project(tmp_path, {"calibration_prompts": file}), words=["calibrate"])
        plan.executor.build((task := plan.tasks["calibrate:unet"]).after)
        runs = plan.executor.scan.action(task.steps[0]).request.prompts
        return [(each.calls[0].arguments["num_inference_steps"], text) for each in runs for _, text in each.draws]

    assert drawn("p.txt", "\ufeffa cat, # 1\r\n\r\n [猫] \n") == [(20, "a cat, # 1"), (20, "[猫]")]
    text = "steps = 4\nprompts = 'a, b'\n[[runs]]\nsteps = 2\n[[runs]]\nprompts = ['c', '']\n"
    assert drawn("p.toml", text) == [(2, "a, b"), (4, "c"), (4, "")]
    assert len(drawn("p.toml", "guidance = 2")) == 16


@pytest.mark.parametrize(
    ("text", "task", "words"),
    [
        ("[components.text_encoder]\nquantization = 'int8'", "export:text_encoder_fp32", "Use w8 or w4"),
        ("[components.vae_decoder]\nprecision = 'w8'", "export:vae_decoder_fp32", "can have no effect"),
        ("[components.text_encoder]\ncalibration = 'x'", "export:text_encoder_w8", "can have no effect"),
        ("keep_float = ['mid_blok.*']", "trace:unet_w8", "matches no layer"),
        ("keep_float = ['*']", "trace:unet_w8", "No layer is left"),
    ],
)
def test_a_setting_that_cannot_apply(build, pipeline, tmp_path, text, task, words):
    (tmp_path / "modelkiln.toml").write_text(f"source = '{pipeline('sd2')}'\nbackend = 'onnxruntime'\n{text}\n")
    with pytest.raises(KilnError, match=words):
        build(task)


def test_a_denoiser_that_no_pipeline_calls_says_what_it_needs(build, pipeline):
    with pytest.raises(KilnError, match=r'does not call controlnet.* hint = "edges.png"'):
        build("export:controlnet_int8", source=pipeline("sd1"), **SMALL)
    with pytest.raises(KilnError, match=r"Cannot calibrate unet: .*only loose parts"):
        build("export:unet_int8", unet=pipeline("sd2") / "unet", **SMALL)


@pytest.mark.slow
def test_the_commands_know_it_a_kill_loses_nothing_and_a_colleague_need_not_calibrate(here, tmp_path):
    kiln = Workspace(tmp_path)
    with Path("modelkiln.toml").open("a") as file:
        file.write(f"cache = '{tmp_path / 'store'}'\n")
    few_prompts(tmp_path, seed=5)
    process, log = kiln.start(TASK), kiln.artifact("unet") / f"{RANGES}.log"
    while not log.exists():
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGKILL)
    kiln.finish(process)
    assert kiln.states(TASK, "calibrate:unet")["calibrate:unet"] == "missing"
    assert kiln.run(TASK).ran == ["calibrate:unet", "export:unet_int8", "optimize:unet_int8", TASK]
    assert "compile:unet_int8 fresh fresh fresh fresh fresh" in " ".join(kiln.run("list").out.split())
    assert "calibrated" in kiln.run("inspect", "unet_int8").out
    assert "calibrate" in kiln.run("graph", "--format", "html").out

    other = Workspace(tmp_path / "colleague")
    shutil.copytree(tmp_path / "model", other.folder / "model")
    for name in ("modelkiln.toml", "prompts.toml"):
        shutil.copy(name, other.folder)
    other.env = {"MODELKILN_CACHE_DIR": new_cache(tmp_path / "their-cache")}
    assert [name for name in other.run(TASK).ran if not name.startswith("checkpoint")] == [TASK]
    assert not (other.artifact("unet_int8") / "weights.pb").exists()

    set_value(here, "conv_in.bias", 1)
    assert "calibrate:unet" in kiln.run("plan", TASK).out
    kiln.run("calibrate:unet")
    assert "unet_int8/weights.pb" in kiln.run("gc", "--dry-run").out
    kiln.run("clean")
    assert not list((tmp_path / "artifacts").rglob("*.*"))


OWN_TASKS = """
import modelkiln
DOIT_CONFIG = modelkiln.doit_config()
def task_modelkiln():
    yield from modelkiln.tasks(also=["text_encoder_w8"])
def task_ship():
    return {"actions": ["echo shipped"], "file_dep": modelkiln.outputs("export:text_encoder_w8")}
"""


@pytest.mark.slow
def test_a_users_own_task_can_depend_on_a_quantized_artifact(here, tmp_path):
    Path("dodo.py").write_text(OWN_TASKS)
    (kiln := Workspace(tmp_path)).program = [BIN / "doit"]
    assert kiln.run("ship").ran[-2:] == ["export:text_encoder_w8", "ship"]
