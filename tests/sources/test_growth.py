"""Work and memory grow no faster than the job: with DoRAs, with a run's checkpoints, and in a server."""

import gc
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import modelkiln
from modelkiln.config.load import load_project
from modelkiln.config.settings import LoraSettings
from modelkiln.errors import KilnError
from modelkiln.models import find_family
from modelkiln.sources.local_files import files_of
from modelkiln.sources.parts import Contents
from modelkiln.sources.training import runs, saving
from modelkiln.sources.trees import Location, Tree
from modelkiln.store import digests, memo
from modelkiln.weights import evaluate
from modelkiln.weights.formats.index import stored_tensors
from modelkiln.weights.loras import Lora
from modelkiln.weights.recipe import MergeLoras
from support import reference
from support.adapters import ATTENTION, kohya, pairs


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)

    def counting(*arguments, **options):
        calls.append(name)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, counting)
    return calls


def write_dora(tmp_path, axis, is_fused):
    """Returns a DoRA, the tensors that it is for, and a function that merges it some times in PyTorch."""
    torch.manual_seed(0)
    names = [f"transformer_blocks.0.attn.to_{letter}.weight" for letter in ("qkv" if is_fused else "q")]
    key = "diffusion_model.double_blocks.0.img_attn.qkv" if is_fused else "transformer.transformer_blocks.0.attn.to_q"
    weight = torch.randn(6 * len(names), 8)
    save_file({name: rows.clone() for name, rows in zip(names, weight.split(6), strict=True)}, tmp_path / "model.sft")
    down, up, magnitude = torch.randn(2, 8), torch.randn(len(weight), 2), weight.norm(dim=axis, keepdim=True)
    save_file(
        {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up, f"{key}.dora_scale": magnitude}, tmp_path / "d"
    )
    dora = Lora(Location(Tree(tmp_path), "d"), LoraSettings(None, 0.25), find_family("FLUX.1"), lambda part: {})

    def expected(count):
        merged = weight
        for _ in range(count):
            adapted = merged + up @ down
            merged = 0.75 * merged + 0.25 * adapted * magnitude / adapted.norm(dim=axis, keepdim=True)
        return merged

    return dora, Contents(stored_tensors(tmp_path / "model.sft")), expected


def evaluated(merged):
    return np.concatenate([evaluate.whole(tensor) for tensor in merged.values()])


@pytest.mark.parametrize(("axis", "pieces"), [(1, 1), (1, 3), (0, 1)], ids=["by output", "in pieces", "by input"])
@pytest.mark.parametrize("is_fused", [False, True])
def test_each_dora_adds_the_same_work(tmp_path, monkeypatch, axis, pieces, is_fused):
    dora, original, expected = write_dora(tmp_path, axis, is_fused)
    monkeypatch.setattr(digests, "PIECE", 6 * 8 * 4 // pieces)
    products, work = counted(monkeypatch, np, "multiply"), {}
    for count in (4, 8, 12):
        merged = MergeLoras([dora] * count, "transformer").changed(original)
        products.clear()
        found = evaluated(merged)
        work[count] = len(products)
    if is_fused and axis == 0:
        # The norm of an input channel takes one pass over the whole fused layer, as the DoRAs before have left it.
        assert work[12] <= 9 * work[4]
    else:
        assert work[12] - work[8] == work[8] - work[4] > 0
    np.testing.assert_allclose(found, expected(12), rtol=0, atol=1e-5)


def write_run(folder, count):
    folder.mkdir()
    save_file({"weight": torch.ones(1)}, folder / "weights")
    for step in range(count):
        (checkpoint := folder / f"checkpoint-{step}").mkdir()
        shutil.copy(folder / "weights", checkpoint / "pytorch_lora_weights.safetensors")
        (checkpoint / "random_states_0.pkl").touch()
    return folder


def test_watch_looks_at_no_more_files_in_a_longer_run(tmp_path, monkeypatch):
    listings, work = counted(monkeypatch, os, "listdir"), []
    for count in (5, 50):
        model = load_project(tmp_path, {"loras": f"{write_run(tmp_path / str(count), count)}/checkpoint-*"})
        listings.clear()
        work.append((len(saving.stamps(files_of(model.models["default"], only_newest=True))), len(listings)))
    assert work[0] == work[1]
    assert work[0][0] == 2


def test_a_half_saved_checkpoint_is_found_in_one_pass(monkeypatch):
    work, comparisons = [], counted(monkeypatch, Path, "__eq__")
    for count in (20, 40):
        names = ("a/model.safetensors", "b/model.safetensors", "random_states_0.pkl")
        before = {Path(f"checkpoint-{step}", name): (0, 0, 0, 0, 0) for step in range(count) for name in names}
        now = before | {Path("checkpoint-7/a/model.safetensors"): (0, 0, 0, 1, 1)}
        comparisons.clear()
        assert "checkpoint-7/b/model.safetensors not yet" in saving.half_saved(before, now)
        work.append(len(comparisons))
    assert 0 < work[1] <= 2 * work[0]


def test_checkpoints_that_are_not_whole_are_skipped_in_one_pass(tmp_path, monkeypatch):
    work, listings = [], counted(monkeypatch, os, "listdir")
    for count in (10, 20, 30):
        folder = write_run(tmp_path / str(count), count)
        for file in folder.glob("*/*"):
            file.unlink() if file.suffix == ".pkl" else file.write_bytes(b"")
        listings.clear()
        run = runs.TrainingRun(Location(Tree(folder)), "checkpoint-*")
        assert all(run.why_not_whole(index) for index in range(count))
        work.append(len(listings))
    assert work[2] - work[1] == work[1] - work[0]


def test_only_the_last_files_that_were_read_stay_in_memory(tmp_path):
    files = [tmp_path / str(number) for number in range(100)]
    for file in files:
        file.write_text(file.name)
    for file in files:
        memo.remembered(file, "text", Path.read_text, version=1)
    files[-1].unlink()
    memo.trim()
    assert [known.value for known in memo._in_process.values()] == [file.name for file in files[-64:-1]]
    assert memo._seen_young <= set(map(memo.stamp, files[-64:-1]))


@pytest.mark.slow
def test_a_server_that_changes_its_loras_keeps_none_of_the_old_ones(build, pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipe = modelkiln.pipeline(source=pipeline("sd2"), backend="onnxruntime", runtime_weights=True)
    unet = modelkiln.load("unet_fp32", source=pipeline("sd2"), backend="onnxruntime", runtime_weights=True)
    tensors = kohya("lora_unet_", pairs(reference.load(pipeline("sd2") / "unet"), lambda n: n.endswith(ATTENTION)))

    def serve(customer):
        save_file({key: tensor * customer for key, tensor in tensors.items()}, file := f"{customer}.sft")
        pipe.load_lora_weights(file, adapter_name="a")
        pipe.set_adapters("a", 0.5)
        pipe.unload_lora_weights()
        unet.set_loras([(file, 0.5)])
        unet.set_weights(loras=file)
        Path(file).unlink()
        with pytest.raises(KilnError, match="does not exist"):
            unet.set_loras([(file, 0.5)])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        held = [serve(customer) for customer in range(1, 9)]
    finally:
        tracemalloc.stop()
    # What is known of one such file takes 70 kB.
    assert held[-1] - held[2] < 70_000
