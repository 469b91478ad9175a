"""A split engine's weights stay within their budget, and what it keeps never changes a result.

The tests of `GpuCopier` stand in for torch's streams, and so check our own order of calls alone: see test_cuda.py.
"""

import contextlib
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import modelkiln
from modelkiln import KilnError
from modelkiln.backends import copying
from modelkiln.runtime import streaming
from modelkiln.runtime.engine import Engine
from support import miniatures, reference
from support.adapters import pairs, spelt
from support.chains import DEEP_FLUX, SIZES, chain_of, flux_inputs, watch_links
from support.workspace import flip_last_byte, manifest

pytestmark = pytest.mark.usefixtures("compiled_here")
NAME = "transformer_fp32"


def result(engine, seed=0, **changed):
    return engine(**flux_inputs(seed, **changed))["out_hidden_states"].tobytes()


@pytest.fixture
def flux(build, made_once, tmp_path, monkeypatch):
    """Builds a split engine in the working folder, and gives its path."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("first", "second")):
        write = lambda folder, seed=seed: miniatures.write_part(folder, DEEP_FLUX, seed)  # noqa: E731
        shutil.copytree(made_once(f"deep-flux-{seed}", write), name)
    lines = ["transformer = 'first'", "backend = 'onnxruntime'", "split = 'blocks'"]
    lines += [*(f"{axis} = {size}" for axis, size in SIZES.items()), "[models.tuned]", "transformer = 'second'"]
    Path("modelkiln.toml").write_text("\n".join(lines))
    return modelkiln.build(NAME)[0]


def least(path):
    return manifest(path)["stats"]["least_weight_bytes"]


def streamed(path, times=1):
    return modelkiln.load(NAME, weights_memory_gb=times * least(path) / 1e9)


def held(engine):
    placed = engine.bound._placed
    return sum(map(len, [placed.memory, placed.buffer])) + engine.bound.kept.size


@pytest.fixture
def read(monkeypatch):
    """Gets the number of bytes of each read from a weights.pb."""
    from modelkiln.runtime.weights import WeightsFile

    sizes, read_at = [], WeightsFile.read_at
    monkeypatch.setattr(WeightsFile, "read_at", lambda *given: (sizes.append(len(given[2])), read_at(*given))[1])
    return sizes


def test_any_budget_gives_the_same_bits_and_a_larger_one_reads_less(flux, read):
    expected, costs = [result(modelkiln.load(NAME), seed) for seed in range(3)], []
    for times in (1, 1.5, 2.5, 100):
        engine = streamed(flux, times)
        for seed in (0, 1, 2, 1):
            read.clear()
            assert result(engine, seed) == expected[seed]
            assert held(engine) <= times * least(flux) + 3
        costs.append(sum(read))
    assert costs[0] > costs[1] > costs[2] > costs[3] == 0


def test_the_next_block_is_copied_in_while_one_runs(flux, monkeypatch):
    engine, copies, copy = streamed(flux), threading.Semaphore(0), copying.HostCopier.copy
    result(engine)
    monkeypatch.setattr(copying.HostCopier, "copy", lambda *given: (copy(*given), copies.release()))
    links = [link for link in engine._runners[0].chain.links if any(".attn." in name for name in link.weights)]

    def run_link(index, weights):
        before = [weight.copy() for weight in weights]
        # Its own copy has ended, and the next one ends before this returns, without touching these weights.
        for _ in range((index == 0) + (index + 1 < len(links))):
            assert copies.acquire(timeout=30)
        assert all(np.array_equal(*pair) for pair in zip(before, weights, strict=True))

    engine.bound.run(links, run_link)
    assert len(links) > 6


def test_what_reads_no_latents_runs_once_for_each_set_of_its_own_inputs(flux):
    engine, links = modelkiln.load(NAME), chain_of(flux)["links"]
    ran, other = watch_links(engine), flux_inputs(1)

    def again(*names):
        ran.clear()
        changed = {name: other[name] for name in names}
        assert result(engine, **changed) == result(modelkiln.load(NAME), **changed)
        return list(ran)

    def reading(*names):
        return [link["piece"] for link in links if not link["kept_for"] or {*names} & {*link["kept_for"]["values"]}]

    assert again() == [link["piece"] for link in links]
    assert again("hidden_states") == again("img_ids") == reading()
    assert again("timestep") == reading("timestep") != reading()
    assert again("encoder_hidden_states") == reading("encoder_hidden_states") != reading()
    assert again("pooled_projections") == reading("pooled_projections")
    assert again("timestep") == again("timestep", "encoder_hidden_states") == reading()


def test_an_input_that_is_changed_in_place_or_only_reshaped_is_not_taken_for_the_old_one(flux):
    engine, inputs = modelkiln.load(NAME), flux_inputs()
    engine(**inputs)
    inputs["timestep"] += 1
    assert result(engine, **inputs) == result(modelkiln.load(NAME), **inputs)
    wide = {name: np.concatenate([inputs[name]] * 2) for name in ("hidden_states", "pooled_projections", "timestep")}
    wide |= {
        "encoder_hidden_states": inputs["encoder_hidden_states"].reshape(2, 4, 40),
        "txt_ids": inputs["txt_ids"][:4],
    }
    assert result(engine, **wide) == result(modelkiln.load(NAME), **wide)


def test_kept_results_stay_within_their_bound_and_the_newest_stay(flux, monkeypatch):
    monkeypatch.setattr(streaming, "_MOST_KEPT", 20_000)
    engine = modelkiln.load(NAME)
    ran, counts = watch_links(engine), []
    for step in (*range(12), 11, 10, 0):
        ran.clear()
        result(engine, timestep=np.array([step], np.float32))
        assert 0 < engine.bound.kept.size <= 20_000
        counts.append(len(ran))
    assert counts[-3] == counts[-2] < counts[-1] == counts[1]


@pytest.mark.parametrize("times", [1, 2, 100])
def test_loras_and_new_weights_reach_resident_and_streamed_blocks_and_kept_results(flux, times):
    save_file(spelt("transformer.{}.lora_{}.weight", pairs(reference.load(Path("first")))), "a.sft")
    engine, whole = streamed(flux, times), modelkiln.load(NAME, split="none", runtime_weights=True)
    plain, seen = result(engine), set()
    for change in (
        lambda one: one.set_loras([("a.sft", 0.5)]),
        lambda one: one.set_weights("tuned"),
        lambda one: one.set_loras(["a.sft"]),
        lambda one: one.set_weights("default"),
    ):
        change(engine)
        change(whole)
        seen.add(result(engine))
        assert reference.worst_error(engine(**flux_inputs()), whole(**flux_inputs())) < 1e-5
    assert len(seen) == 4
    assert result(engine) == plain
    assert not engine.bound._changed


def test_a_later_build_does_not_change_the_weights_that_are_streamed(flux):
    engine = streamed(flux)
    expected = result(engine)
    modelkiln.build(NAME, transformer="second")
    assert result(engine) == expected


@pytest.mark.parametrize("damage", [flip_last_byte, lambda file: os.truncate(file, 5000)])
def test_a_file_that_is_written_to_while_it_is_streamed_is_refused(flux, damage):
    engine = streamed(flux)
    result(engine)
    damage(flux.parents[1] / "weights.pb")
    for _ in range(2):
        with pytest.raises(KilnError, match="was changed after it was built"):
            result(engine)


def test_threads_may_share_an_engine(flux):
    engine = streamed(flux, 1.5)
    expected = [result(engine, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda seed: result(engine, seed % 4), range(24))) == expected * 6


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_streaming_leaves_the_position_that_forked_processes_share(flux):
    engine = streamed(flux)
    result(engine)
    assert os.lseek(engine.bound.file._file.fileno(), 0, os.SEEK_CUR) == 0


def test_by_default_engines_take_what_is_free_and_give_way_to_each_other(flux, monkeypatch):
    engines, expected = [modelkiln.load(NAME) for _ in range(2)], result(modelkiln.load(NAME))

    def have(size):
        def room(_):
            return size - sum(held(engine) for engine in engines if engine.bound._placed)

        monkeypatch.setattr(copying.HostCopier, "room", room)
        streaming.make_room("cpu")

    for size, together in ((10**9, True), (2 * least(flux), False)):
        have(size)
        for engine in engines * 2:
            assert result(engine) == expected
            assert held(engine) <= size
        assert [bool(engine.bound._placed) for engine in engines] == [together, True]
    have(least(flux) - 1)
    with pytest.raises(KilnError, match=r"The machine has room for .* build a quantization"):
        result(engines[0])


def test_an_engine_that_finds_the_gpu_full_is_given_a_split_engines_memory(flux, monkeypatch):
    split = modelkiln.load(NAME)
    result(split)
    split.bound.device = "cuda"
    monkeypatch.setattr("modelkiln.runtime.engine.to_torch", lambda value, _: torch.as_tensor(value))
    runner = MagicMock(device="cuda", side_effect=[torch.OutOfMemoryError(), [torch.ones(1)], torch.OutOfMemoryError()])
    engine = Engine(Path("x.plan"), {"inputs": {"x": ["float32", [1]]}, "outputs": ["y"]}, (runner, {}))
    assert engine(np.ones(1, np.float32)) == {"y": 1}
    assert not split.bound._placed
    with pytest.raises(KilnError, match=r"no room for the activations .* Lower the batch or the sizes"):
        engine(np.ones(1, np.float32))


@pytest.mark.slow
@pytest.mark.backend("migraphx")
def test_with_low_vram_split_and_whole_engines_take_turns(flux):
    settings = {"backend": "migraphx", "target": "ref", "low_vram": True, "batch": 1}
    split, whole = (
        modelkiln.load(NAME, **settings),
        modelkiln.load(NAME, split="none", runtime_weights=True, **settings),
    )
    for engine in (split, whole, split):
        result(engine)
        assert (bool(split.bound._placed), bool(whole._runners[0]._runner)) == (engine is split, engine is whole)


@pytest.fixture
def copier(monkeypatch):
    """Copies in chunks of 16 bytes, may pin 100, and notes its calls to torch in `calls`."""
    calls, empty, copy = MagicMock(), torch.empty, torch.Tensor.copy_
    monkeypatch.setattr(copying, "_CHUNK", 16)
    monkeypatch.setattr(copying, "_pinnable_bytes", lambda: 100)
    monkeypatch.setattr(copying, "_gpu_copiers", set())
    monkeypatch.setattr(torch.cuda, "Stream", lambda *_, **__: calls.own)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: (calls.use(stream), contextlib.nullcontext())[1])
    monkeypatch.setattr(torch, "empty", lambda size, dtype, pin_memory: empty(size * pin_memory, dtype=dtype))
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *both, **options: (calls.copy(**options), copy(*both)))
    found = copying.GpuCopier("cuda")
    found.calls = calls
    return found


def copied(copier, source, size=40):
    """Returns the positions at which the source was read."""
    starts, target = [], torch.zeros(size, dtype=torch.uint8)

    def read(start, data):
        starts.append(start)
        data[:] = range(start, start + len(data))

    copier.copy(read, target, copier.calls.event, source)
    assert target.tolist() == list(range(size))
    return starts


def test_a_copy_waits_for_the_buffers_last_reader_and_is_done_when_it_returns(copier):
    copied(copier, "a")
    names = [name for name, *_ in copier.calls.mock_calls]
    assert names == ["event.synchronize", "use", "copy", "copy", "copy", "own.synchronize"]
    copier.calls.use.assert_called_with(copier.calls.own)
    copier.calls.copy.assert_called_with(non_blocking=True)


def test_as_much_is_pinned_as_the_host_has_room_for_over_all_engines(copier):
    copier.hold({"a": 40, "b": 40, "c": 40})
    assert [copied(copier, source) for source in "abcabc"] == [[0, 16, 32]] * 3 + [[], [], [0, 16, 32]]
    copier.forget(["b", "c"])
    assert [bool(copied(copier, source)) for source in "abb"] == [False, True, False]
    other = copying.GpuCopier("cuda")
    other.hold({"d": 40, "e": 20})
    assert list(other._pinned) == ["e"]
