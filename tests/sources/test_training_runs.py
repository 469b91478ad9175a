"""What diffusers' training scripts save, as accelerate saves it."""

import os
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import save_file

from modelkiln.errors import KilnError
from support import miniatures, reference
from support.adapters import DOWN, UP, kohya
from support.matching import assert_holds
from support.processes import Watch
from support.workspace import NEW_WEIGHTS, opened, set_value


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
        for step in (9, 10):
            os.link(kiln.folder / "run" / f"checkpoint-{step}" / "unet" / kiln.unet.name, kiln.folder / f"kept-{step}")
        assert watch.until("Up to date") == []
        # The trainer ends by saving a whole pipeline, with the index last.
        set_value(kiln.unet, "conv_in.bias", 1.0)
        save(kiln.folder / "run", **{part.name: part for part in (kiln.folder / "model").iterdir() if part.is_dir()})
        shutil.copyfile(kiln.folder / "model" / "model_index.json", kiln.folder / "run" / "model_index.json")
        assert watch.until("is the final save") + watch.until("Up to date") == NEW_WEIGHTS


def at(second, *places):
    """Dates the files in these places, but for the checkpoints inside them."""
    for place in places:
        for file in [place] if place.is_file() else place.rglob("*"):
            if not any(name.startswith("checkpoint-") for name in file.relative_to(place).parts):
                os.utime(file, (second, second))


def folder_of(part, tmp_path, **settings):
    return str(opened(tmp_path, **settings).part(part).location.path.relative_to(tmp_path))


def test_the_final_pipeline_is_taken_while_it_is_whole_and_the_latest(build, pipeline, tmp_path):
    def taken():
        (found,) = {folder_of(part, tmp_path, **settings).removesuffix(f"/{part}") for part in trained}
        assert folder_of("unet", tmp_path, source=base, unet="run/checkpoint-*/unet") == f"{found}/unet"
        return found

    def checkpoint(step, second):
        at(second, finish(save(run / f"checkpoint-{step}", **trained)))

    base, tuned, run = pipeline("sd1"), pipeline("sd1", seed=1), tmp_path / "run"
    trained = {part: base / part for part in ("unet", "text_encoder")}
    settings = {"source": "run/checkpoint-*", "base": base}
    checkpoint(500, 10)
    save(run, unet=tuned / "unet")
    assert taken() == "run/checkpoint-500"
    save(tmp_path, run=tuned)
    (run / "model_index.json").rename(tmp_path / "index")
    assert taken() == "run/checkpoint-500"
    (tmp_path / "index").rename(run / "model_index.json")
    at(20, run)
    assert taken() == "run"
    assert_holds(build("export:unet_fp32", **settings), reference.load(tuned / "unet"))
    assert opened(tmp_path, **settings).part("vae").location.path == base / "vae"

    # Pruning an old checkpoint does not make it new, nor does a checkpoint count before it is whole.
    (run / "checkpoint-500" / "optimizer.bin").unlink()
    save(run / "checkpoint-1000", unet=base / "unet")
    assert taken() == "run"
    # The run is resumed, and saves over its final pipeline one part at a time.
    checkpoint(1000, 30)
    assert taken() == "run/checkpoint-1000"
    at(40, run / "unet")
    assert taken() == "run/checkpoint-1000"
    at(40, run)
    assert taken() == "run"
    at(50, run / "unet")
    assert taken() == "run/checkpoint-1000"
    at(50, run)
    data = (file := miniatures.weights_file(run / "unet")).read_bytes()
    file.write_bytes(data[:-1])
    at(50, file)
    assert taken() == "run/checkpoint-1000"
    file.write_bytes(data)
    at(50, file)
    assert taken() == "run"
    # A new run starts from the first step.
    checkpoint(100, 60)
    assert taken() == "run/checkpoint-1000"

    for folder in run.glob("checkpoint-*"):
        shutil.rmtree(folder)
    assert taken() == "run"


def test_the_final_save_of_a_run_with_ema_has_only_the_average(pipeline, tmp_path):
    base = pipeline("sd1")
    at(10, finish(save(tmp_path / "run" / "checkpoint-5", unet=base / "unet", unet_ema=base / "unet")))
    at(20, save(tmp_path, run=base) / "run")
    for settings in ({"source": "run/checkpoint-*", "base": base}, {"source": base, "unet": "run/checkpoint-*"}):
        assert folder_of("unet", tmp_path, ema=True, **settings) == "run/unet"
        assert folder_of("unet", tmp_path, **settings) == "run/checkpoint-5/unet"
    assert folder_of("unet", tmp_path, source=base, unet="run/checkpoint-*/unet_ema") == "run/unet"


def test_a_final_save_may_be_one_network(pipeline, tmp_path):
    base, run = pipeline("sd1"), tmp_path / "run"
    diffusers.ControlNetModel.from_unet(reference.load(base / "unet")).save_pretrained(run)
    assert folder_of("controlnet", tmp_path, source=base, controlnet="run/checkpoint-*") == "run"
    at(10, finish(save(run / "checkpoint-5", controlnet=shutil.copytree(run, tmp_path / "copy"))))
    for second, expected in ((20, "run"), (5, "run/checkpoint-5/controlnet")):
        at(second, run)
        for pattern in ("run/checkpoint-*", "run/checkpoint-*/controlnet"):
            assert folder_of("controlnet", tmp_path, source=base, controlnet=pattern) == expected


def test_a_final_save_may_be_a_lora_or_an_embedding(pipeline, tmp_path):
    def taken():
        model = opened(tmp_path, source=pipeline("sd1"), loras="checkpoint-*", embeddings=f"{stem}-steps-*.safetensors")
        return [model.loras("unet")[0].files[0], model.embeddings("text_encoder")[0].file]

    stem, name = "learned_embeds", "pytorch_lora_weights.safetensors"
    (tmp_path / "checkpoint-5").mkdir()
    early = [finish(tmp_path / "checkpoint-5") / name, tmp_path / f"{stem}-steps-5.safetensors"]
    final = [tmp_path / name, tmp_path / f"{stem}.safetensors"]
    for lora, embedding in (early, final):
        save_file(kohya("unet.", [("conv_in", DOWN, UP)]), lora)
        save_file({"<toy>": torch.ones(1, 32)}, embedding)
    shutil.copy(early[1], tmp_path / "checkpoint-5" / "model.safetensors")
    at(10, tmp_path / "checkpoint-5", *early)
    assert taken() == final
    at(5, *final)
    assert taken() == early
    for file in final:
        file.write_bytes(file.read_bytes()[:-1])
    assert taken() == early
