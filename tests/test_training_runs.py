"""What diffusers' training scripts save, as accelerate saves it."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import miniatures
import reference
from adapters import DOWN, UP, kohya
from matching import assert_holds
from modelkiln.checkpoints.runs import numbered
from modelkiln.checkpoints.saving import half_saved
from modelkiln.errors import KilnError
from processes import Watch
from workspace import NEW_WEIGHTS, opened, set_value


def finish(folder):
    for name in ("optimizer.bin", "scheduler.bin", "random_states_0.pkl"):
        torch.save({"state": {}}, folder / name)
    return folder


def save(folder, **parts):
    for name, source in parts.items():
        shutil.copytree(source, folder / name, dirs_exist_ok=True, copy_function=shutil.copyfile)
    return folder


def test_a_checkpoint_folder_is_a_source_a_part_or_a_lora(build, pipeline, tmp_path):
    base, tuned = pipeline("sd1"), pipeline("sd1", seed=1)
    folder = finish(
        save(
            tmp_path / "checkpoint-5", unet=tuned / "unet", unet_ema=base / "unet", text_encoder=tuned / "text_encoder"
        )
    )
    for settings in ({"source": folder, "base": base}, {"source": base, "unet": folder}, {"source": folder}):
        for ema, expected in ((False, tuned), (True, base)):
            assert_holds(build("export:unet_fp32", ema=ema, **settings), reference.load(expected / "unet"))
    model = opened(tmp_path, source=folder, base=base)
    assert [model.part(name).location.path.parent for name in ("text_encoder", "tokenizer", "vae")] == [
        folder,
        base,
        base,
    ]
    assert model.scheduler_config()

    (lora := tmp_path / "checkpoint-6").mkdir()
    save_file(kohya("unet.", [("conv_in", DOWN, UP)]), finish(lora) / "pytorch_lora_weights.safetensors")
    shutil.copy(miniatures.weights_file(base / "unet"), lora / "model.safetensors")
    assert (
        opened(tmp_path, source=base, loras=lora).loras("unet")[0].files[0].name == "pytorch_lora_weights.safetensors"
    )

    (folder / "vae").mkdir()
    with pytest.raises(KilnError, match="checkpoint-5/vae is missing or empty"):
        opened(tmp_path, source=folder, base=base).part("vae")
    with pytest.raises(KilnError, match="its base is no pipeline with those"):
        opened(tmp_path, source=folder, base=pipeline("flux_dev"))
    with pytest.raises(KilnError, match="has t2iadapter, which is no part"):
        opened(tmp_path, source=save(folder, t2iadapter=base / "unet"), base=base)


def test_checkpoints_are_ordered_by_their_numbers():
    names = ["checkpoint-900", "checkpoint-1000", "checkpoint-last", "checkpoint-1100-tmp", "other-2000", "logs"]
    assert numbered(names, "checkpoint-*") == ["checkpoint-1000", "checkpoint-900"]
    assert numbered(["v2[a]-e2-s10.sft", "v2[a]-e10-s1.sft"], "v2[a]-e*-s*.sft")[0] == "v2[a]-e10-s1.sft"


@pytest.mark.parametrize("with_states", [True, False])
def test_a_pattern_follows_the_newest_whole_checkpoint(pipeline, tmp_path, with_states):
    def taken():
        model = opened(tmp_path, source="run/checkpoint-*", base=base, text_encoder="run/checkpoint-*/text_encoder")
        (name,) = {model.part(part).location.path.parent.name for part in ("unet", "text_encoder")}
        return name

    base, done = pipeline("sd1"), finish if with_states else lambda folder: None
    (tmp_path / "run").mkdir()
    with pytest.raises(KilnError, match="matches no whole checkpoint"):
        taken()
    done(save(tmp_path / "run" / "checkpoint-900", unet=base / "unet", text_encoder=base / "text_encoder"))
    with pytest.raises(KilnError, match=r"name .*run/checkpoint-\*"):
        opened(tmp_path, source="run")
    (new := tmp_path / "run" / "checkpoint-1000").mkdir()
    assert taken() == "checkpoint-900"
    save(new, unet=base / "unet")
    assert taken() == "checkpoint-900"
    data = (
        file := miniatures.weights_file(save(new, text_encoder=base / "text_encoder") / "text_encoder")
    ).read_bytes()
    assert taken() == ("checkpoint-900" if with_states else "checkpoint-1000")
    done(new)
    assert taken() == "checkpoint-1000"
    file.write_bytes(data[:-1])
    assert taken() == "checkpoint-900"


def test_a_pattern_of_files(pipeline, tmp_path):
    for step in ("000002", "000010", "000011"):
        save_file(kohya("unet.", [("conv_in", DOWN, UP)]), file := tmp_path / f"ink-{step}.safetensors")
    file.write_bytes(file.read_bytes()[:-1])
    (lora,) = opened(tmp_path, source=pipeline("sd1"), loras="ink-*.safetensors:0.5").loras("unet")
    assert lora.files == [tmp_path / "ink-000010.safetensors"]


@pytest.mark.slow
def test_watch_never_builds_a_mixture_of_two_saves(kiln):
    def begin(step, value):
        folder = save(kiln.folder / "run" / f"checkpoint-{step}", unet=kiln.unet.parent)
        set_value(miniatures.weights_file(folder / "unet"), "conv_in.bias", value)
        return folder

    def end(folder):
        finish(save(folder, text_encoder=kiln.folder / "model" / "text_encoder"))

    kiln.settings('source = "run/checkpoint-*"\nbase = "model"\nbackend = "onnxruntime"\n')
    with Watch(kiln) as watch:
        assert watch.until("does not exist") == []
        end(begin(9, 0.25))
        assert watch.until("Up to date") == NEW_WEIGHTS
        folder = begin(10, 0.5)
        assert watch.until("checkpoint-10 is not whole") == watch.until("Up to date") == []
        end(folder)
        assert watch.until("Up to date") == NEW_WEIGHTS
        # A resumed run saves over the same folder.
        begin(10, 0.75)
        assert watch.until("has been saved again") == []
        end(folder)
        assert watch.until("Up to date") == NEW_WEIGHTS


def test_shards_of_two_saves_are_noticed(tmp_path):
    first, second, other = (
        tmp_path / f"{name}.safetensors" for name in ("m-00001-of-00002", "m-00002-of-00002", "vae")
    )
    before = {first: 0, second: 0, other: 0}
    assert f"{second} not yet" in half_saved(before, before | {first: 1})
    assert half_saved(before, before | {first: 1, second: 1}) is half_saved(before, before | {other: 1}) is None
