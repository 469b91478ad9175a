"""Every setting changes what is built, or is refused."""

import contextlib
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import modelkiln
from modelkiln.builder.scan import Scan
from modelkiln.config.load import command_line_keys, load_project
from modelkiln.errors import KilnError, Pending
from modelkiln.models.sample_settings import READERS
from modelkiln.plan import Plan
from support import originals, reference
from support.adapters import in_blocks, kohya, pairs
from support.foreign_files import write_model
from support.workspace import edit_tensors

VALUES = {
    "backend": "tensorrt-rtx", "target": "sm86", "precision": "bf16", "batch": 3, "height": 128, "width": 128,
    "sequence_length": 20, "opset": 19, "keep_fp32": "conv_in", "tolerance": 0.5, "padding": False, "offsets": True,
    "shapes": {"tokens": 5}, "clip_skip": 1, "exhaustive_tune": True, "optimization_level": 2, "workspace_gb": 1,
    "refit": True, "version_compatible": True, "hardware_compatibility": "ampere-plus", "offload_copy": False,
    "fast_math": False, "quantize": True, "prompt": "an", "negative_prompt": "of", "seed": 1, "steps": 2, "guidance": 2,
    "scheduler": "ddim", "hint": "hint.png", "conditioning_scale": 0.5, "loras": "lora.safetensors", "subfolder": "vae",
    "revision": "main", "variant": "fp16", "ema": True, "prediction_type": "sample", "artifacts": "elsewhere",
    "scaling_factor": 0.5, "shift_factor": 0.5, "global_pool_conditions": True, "runtime_weights": True,
    "tf32": True, "weight_streaming": True, "cuda_graphs": True, "low_vram": True, "frames": 5, "references": 2,
    "reference_height": 64, "reference_width": 64, "vision_tokens": 9, "text_encoder_out_layers": 1,
    "zero_cond_t": True, "image": "hint.png", "mask": "hint.png", "control_mode": 0,
    "task": "img2img", "guess_mode": True, "strength": 0.5, "image_guidance": 2, "ip_adapter_image": "hint.png",
    "ip_adapter_scale": 0.5, "refiner_start": 0.5, "vae_tiling": True, "sizes": "128x64", "out": "served",
    "engines_only": True, "layout": "triton", "include": "absent", "quantization": "w8",
}  # fmt: skip
# These say how a build is done, or apply only to some artifacts. Each has a test of its own.
NOT_IN_A_KEY = """config refresh memory_gb cache cache_read_only cache_timeout executor ray_address ray_timeout
    ignore_tensors keep_float calibration calibration_prompts""".split()  # noqa: SIM905
# Any model takes these, whatever it is made of. An ONNX source has no `sample`.
MAY_BE_IDLE = {
    "ddpm": {"sequence_length"},
    "onnx": set(READERS),
}


def fingerprint(folder, settings):
    """What the default tasks are keyed on and would write, or None if any of them is refused."""
    try:
        plan, scan, found = Plan(load_project(folder, settings)), Scan(), {}
        model = plan.models["default"]
        extras = [f"verify:{each.name}" for each in model.defaults.values()] + ["sample", "bundle"]
        for last in (*plan.default_tasks, *(plan.tasks[name] for name in extras if name in plan.tasks)):
            for task in last.chain:
                task.check()
                for step in task.steps:
                    key = None
                    with contextlib.suppress(Pending):
                        key = scan.action(step).key
                    found[step.outputs[0]] = key
        return found
    except KilnError:
        return None


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize("kind", ["a folder", "a single file", "ddpm", "onnx"])
def test_each_setting_changes_a_key_or_is_refused(build, pipeline, empty, tmp_path, kind):
    usual = {"source": str(pipeline("ddpm" if kind == "ddpm" else "sd2")), "backend": "onnxruntime"}
    usual |= {} if kind == "onnx" else {"precision": "fp16"}
    usual |= {} if kind in ("ddpm", "onnx") else {"prompt": "the", "height": 64, "width": 64}
    if kind == "a single file":
        torch.save(originals.of_miniature("sd2", pipeline("sd2")), tmp_path / "model.ckpt")
        usual |= {"source": "model.ckpt", "base": usual["source"]}
    if kind == "onnx":
        write_model(empty)
        usual |= {"source": "project/theirs/net.onnx", "backend": "tensorrt-rtx", "shapes": {"tokens": 4}}
    for task in Plan(load_project(tmp_path, usual)).default_tasks:
        build(task.name, **usual)
    Image.new("RGB", (64, 64)).save(tmp_path / "hint.png")
    save_file(
        kohya("lora_unet_", pairs(reference.load(pipeline("sd2") / "unet"), in_blocks)), tmp_path / VALUES["loras"]
    )
    other = shutil.copytree(pipeline("sd1", seed=1), tmp_path / "other")
    (other / "tokenizer" / "merges.txt").write_text("#version: 0.2\nt h\n")
    values = VALUES | {"backend": "onnxruntime"} if kind == "onnx" else VALUES

    before = fingerprint(tmp_path, usual)
    assert before
    idle = {
        key
        for key in set(command_line_keys()) - set(NOT_IN_A_KEY)
        if fingerprint(tmp_path, usual | {key: values.get(key, str(other))}) == before
    }
    assert idle == MAY_BE_IDLE.get(kind, set())


@pytest.mark.parametrize(
    ("name", "text", "task", "words"),
    [
        ("sd2", "ema = true", "export:unet_fp32", "unet is a folder"),
        ("flux_dev", "ema = true", "export:transformer_fp32", "no denoiser with them"),
        ("flux_schnell", "clip_skip = 1", "export:text_encoder_fp32", "clip_skip can have no effect on model"),
        ("flux_dev", "prediction_type = 'v'", "export:transformer_fp32", "prediction_type can have no effect"),
        ("sd2", "base = 'elsewhere'", "export:unet_fp32", "base completes a single file"),
        ("sd2", "shapes = { sample = 2 }", "export:unet_fp32", "shapes can have no effect"),
        ("sd2", "[components.unet]\nclip_skip = 1", "export:unet_fp32", "clip_skip can have no effect on unet"),
        ("sd2", "[components.text_encoder]\nheight = 64", "export:text_encoder_fp32", "height can have no effect"),
        ("sd2", "[components.tokenizer]\nopset = 19", "export:tokenizer", "opset can have no effect on tokenizer"),
    ],
)
def test_a_setting_that_cannot_apply(build, pipeline, tmp_path, name, text, task, words):
    (tmp_path / "modelkiln.toml").write_text(f"source = '{pipeline(name)}'\n{text}\n")
    with pytest.raises(KilnError, match=words):
        build(task)


def test_a_shared_setting_may_be_for_another_model(pipeline, tmp_path):
    text = f"clip_skip = 1\nbase = '{pipeline('sd2')}'\n[components.text_encoder]\nclip_skip = 1\n"
    text += "".join(f"[models.{name}]\nsource = '{pipeline(name)}'\n" for name in ("sd2", "flux_schnell"))
    (tmp_path / "modelkiln.toml").write_text(text)
    plan = Plan(load_project(tmp_path, {"clip_skip": 0}, named=["*"]))
    assert list(plan.models) == ["sd2", "flux_schnell"]
    assert [task.problem for task in plan.default_tasks if task.problem] == []


def test_the_file_need_not_fit_a_source_on_the_command_line(build, pipeline, tmp_path):
    (tmp_path / "modelkiln.toml").write_text("source = 'x.ckpt'\nbase = 'y'\nclip_skip = 1\nprediction_type = 'v'\n")
    assert build("checkpoint:transformer", source=pipeline("flux_dev")).outputs[0].exists()


def test_an_onnx_source_takes_only_its_own_precision(empty):
    write_model(empty)
    assert "keeps its own, and" in empty.refusal("compile:model", "precision=fp16")
    empty.run("compile:model", "precision=fp32")
    assert "is fp32" in empty.refusal("compile:model", "precision=fp16")


@pytest.mark.parametrize("pattern", ["export:*/unet_fp32", "ex*:an*/unet_fp32"])
def test_weights_go_to_the_models_that_a_pattern_matches(empty, pipeline, monkeypatch, pattern):
    def weights():
        return (empty.artifact("unet_fp32", "anime") / "weights.pb").read_bytes()

    save_file(kohya("lora_unet_", pairs(reference.load(pipeline("sd2") / "unet"), in_blocks)), empty.folder / "l.sft")
    empty.settings(f"[models.anime]\nsource = '{pipeline('sd2')}'\n")
    for setting in ("loras=l.sft", f"source={pipeline('sd2', seed=1)}"):
        empty.run(pattern, setting)
        assert empty.run("export:anime/unet_fp32", setting).ran == []
        changed = weights()
        monkeypatch.chdir(empty.folder)
        modelkiln.build(pattern)
        assert weights() != changed


@pytest.mark.parametrize("arguments", [[], ["export"], ["export:*unet_fp32"]], ids=str)
def test_weights_that_would_go_to_no_model_are_refused(empty, pipeline, arguments):
    empty.settings(f"[models.anime]\nsource = '{pipeline('sd2')}'\n")
    assert "loras goes to the models that the command names" in empty.refusal(*arguments, "loras=ink.safetensors")


def test_a_model_with_no_weights_of_its_own_has_the_top_levels(kiln, pipeline):
    torch.save(originals.of_miniature("sd2", pipeline("sd2")), kiln.folder / "last.ckpt")
    edit_tensors(kiln.unet, lambda tensors: tensors["conv_in.bias"].fill(1))
    text = 'source = "model"\nbase = "model"\nbackend = "onnxruntime"\n[models.tall]\nheight = 1024\n'
    kiln.settings(text + '[models.file]\nsource = "last.ckpt"\n')
    assert "miniature" not in kiln.run("export:unet_fp16", "export:tall/unet_fp16", "checkpoint:file/tokenizer").out
    first, second = (kiln.artifact("unet_fp16", model) / "weights.pb" for model in ("default", "tall"))
    assert first.read_bytes() == second.read_bytes()
