"""Components that several models have in common are built once."""

import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import save_file

import modelkiln
from modelkiln.builder.executor import _Attempt
from modelkiln.errors import KilnError
from modelkiln.live.project import planned
from modelkiln.store import copies, digests
from modelkiln.util.wording import human_size
from support import reference
from support.adapters import in_blocks, kohya, pairs
from support.workspace import flip_last_byte, manifest, set_value

RTX = "backend = 'tensorrt-rtx'\ntarget = 'sm89'\n"
PLAN = "tensorrt-rtx-sm89/model_b1_l77_fp16.plan"


@pytest.fixture
def fleet(empty, pipeline):
    """Gives a project some models that differ only by a LoRA of the UNet."""

    def make(count, settings):
        shutil.copytree(pipeline("sd2"), empty.folder / "model")
        save_file(
            kohya("lora_unet_", pairs(reference.load(pipeline("sd2") / "unet"), in_blocks)), empty.folder / "l.sft"
        )
        models = "".join(f"[models.m{n}]\nloras = 'l.sft:{(n + 1) / count}'\n" for n in range(count))
        empty.settings(f"source = 'model'\n{settings}{models}")
        return empty

    return make


def has_reflinks(folder):
    (folder / "first").write_text("x")
    return copies._reflinked(folder / "first", folder / "second")


@pytest.mark.backend("tensorrt-rtx")
def test_twenty_models_compile_their_text_encoder_once(fleet, tmp_path):
    project = fleet(20, RTX)
    assert project.run("-n", "4", "compile:*/text_encoder_fp16").out.count("taken from model") == 2 * 19
    folders = [project.artifact("text_encoder_fp16", f"m{n}") for n in range(20)]
    assert len({(folder / PLAN).read_bytes() for folder in folders}) == 1
    assert {(folder / PLAN).stat().st_nlink for folder in folders} == {1 if has_reflinks(tmp_path) else 20}
    assert {(folder / "weights.pb").stat().st_nlink for folder in folders} == {1}
    assert project.run("compile:*/text_encoder_fp16").ran == []


@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.slow
def test_what_befalls_one_copy_never_passes_unseen_in_another(fleet, tmp_path):
    project, everything = fleet(3, RTX), "compile:*/text_encoder_fp16"
    plans = [project.artifact("text_encoder_fp16", f"m{n}") / PLAN for n in range(3)]
    project.run(everything)
    good = plans[0].read_bytes()
    project.run("clean", "compile:m0/text_encoder_fp16")
    assert "taken from model" not in project.run("-a", "compile:m1/text_encoder_fp16").out
    assert plans[2].read_bytes() == good
    assert project.run(everything).ran == ["compile:m0/text_encoder_fp16"]

    flip_last_byte(plans[0])
    states = project.states(everything)
    for number, plan in enumerate(plans):
        is_sound = digests.read_whole(plan) == manifest(plan)["outputs"][plan.name]["digest"]
        assert states[f"compile:m{number}/text_encoder_fp16"] == ("fresh" if is_sound else "stale")
    assert "taken from model 'm2'" in project.run(everything).out
    assert {plan.read_bytes() for plan in plans} == {good}

    set_value(project.folder / "model/text_encoder/model.safetensors", "text_model.final_layer_norm.bias", 1)
    sizes = [file.stat().st_size for file in project.folder.glob("artifacts/*/*/weights.pb")]
    sizes += [len(good)] * (3 if has_reflinks(tmp_path) else 1)
    assert f"Freed {human_size(sum(sizes))}" in project.run("gc").out


def test_a_data_file_is_a_copy_and_only_equal_components_are_shared(fleet):
    project = fleet(2, "backend = 'onnxruntime'\ncache = 'shared'\ncache_read_only = true\n")
    project.run("compile:m0/text_encoder_fp16", "export:m0/unet_fp16")
    assert "taken from model" not in project.run("export:m1/unet_fp16").out
    assert "onnxruntime-cpu taken from model 'm0'" in project.run("compile:m1/text_encoder_fp16").out
    flip_last_byte(project.artifact("text_encoder_fp16", "m0") / "onnxruntime-cpu" / "model_fp16.onnx.data")
    states = project.states("compile:*/text_encoder_fp16")
    assert [states[f"compile:m{n}/text_encoder_fp16"] for n in range(2)] == ["stale", "fresh"]


@pytest.mark.backend("tensorrt-rtx")
def test_a_new_link_does_not_disturb_a_step_that_reads_the_engine(build, fleet, monkeypatch):
    monkeypatch.chdir(fleet(1, RTX).folder)
    (plan,) = modelkiln.build("text_encoder_fp16")
    with planned("verify:text_encoder_fp16", {}, True) as (_, task):
        attempt, before = _Attempt(task.steps[0]), plan.stat()
        Path("link").hardlink_to(plan)
        attempt.require_unchanged()
        flip_last_byte(plan)
        os.utime(plan, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(KilnError, match="changed while it was being read"):
            attempt.require_unchanged()
