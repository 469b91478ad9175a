"""What differs on Windows: dying with the parent, Ctrl-C, open files, change times, paths and the console."""

import gc
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import save_file

import modelkiln
from modelkiln import launch
from modelkiln.runtime.low_vram import LowVramRunner
from modelkiln.sources.training import saving
from modelkiln.store import bundle_folders, digests, folders, open_files
from modelkiln.store.layout import BUNDLE
from support import drawing
from support.plans import assert_is_plan_of
from support.processes import leftovers, living
from support.servers import wait_for
from support.workspace import ENGINE, NEW_WEIGHTS, TASK, files, flip_last_byte, set_value

pytestmark = pytest.mark.windows

# A compiler that starts a program of its own, and then holds the GIL.
ENDLESS_COMPILER = """
import ctypes, os, pathlib, subprocess, sys
child = subprocess.Popen([sys._base_executable, "-c", "import time; time.sleep(600)"], creationflags=0x0800_0000)
pathlib.Path("pids.new").write_text(f"{os.getpid()} {child.pid}")
os.rename("pids.new", "pids")
ctypes.PyDLL("kernel32").Sleep(600_000)
"""
# It runs a command, and presses Ctrl-C in their console once that compiler has started.
PRESSES_CTRL_C = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGINT, lambda *_: None)
command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=sys.stdout, stderr=sys.stderr)
while not os.path.exists("pids") and command.poll() is None:
    time.sleep(0.05)
os.kill(0, signal.CTRL_C_EVENT)
sys.exit(command.wait(60))
"""


def set_aside(folder):
    return list(folder.rglob(".modelkiln-replaced-*"))


@pytest.mark.backend("tensorrt-rtx")
def test_a_plan_is_built_and_follows_a_write_that_keeps_the_times(kiln):
    settings = ["backend=tensorrt-rtx", "target=sm89", "height=64", "width=64"]
    kiln.run(TASK, *settings)
    (plan,) = kiln.artifact("unet_fp16").glob("*/*.plan")
    assert_is_plan_of(plan, kiln.artifact("unet_fp16"))
    assert kiln.run(TASK, *settings).ran == []
    flip_last_byte(kiln.unet)
    assert kiln.run(TASK, *settings).ran == NEW_WEIGHTS
    assert_is_plan_of(plan, kiln.artifact("unet_fp16"))


@pytest.fixture
def stuck(kiln, tmp_path):
    """A project with new weights, whose next compile never ends."""
    (tmp_path / "onnxruntime.py").write_text(ENDLESS_COMPILER)
    kiln.env["PYTHONPATH"] = tmp_path
    set_value(kiln.unet, "conv_in.bias", 0.5)
    return kiln


def assert_recovers(kiln):
    pids = [int(pid) for pid in (kiln.folder / "pids").read_text().split()]
    wait_for(lambda: not any(map(psutil.pid_exists, pids)))
    kiln.env.clear()
    assert kiln.run(TASK).ran == [TASK]
    assert leftovers(kiln) == []


def test_a_killed_build_takes_its_workers_and_their_children_along(stuck):
    build = stuck.start(TASK)
    wait_for((stuck.folder / "pids").exists)
    processes = [psutil.Process(int(pid)) for pid in (stuck.folder / "pids").read_text().split()]
    assert living(processes) == processes
    build.kill()
    build.communicate()
    assert_recovers(stuck)


@pytest.mark.parametrize("words", [[], ["-n", "2"], ["watch", "--settle", "0"]], ids=["alone", "threads", "watch"])
def test_ctrl_c_stops_a_compile_at_once(stuck, words):
    program, stuck.program = stuck.program, [sys.executable, "-c", PRESSES_CTRL_C, *stuck.program]
    result = stuck.attempt(*words, TASK, creationflags=subprocess.CREATE_NO_WINDOW)
    assert (result.code, result.err.strip()) == (130, "ERROR: Interrupted. Finished steps are kept.")
    stuck.program = program
    assert_recovers(stuck)


def test_watch_builds_after_a_save_and_waits_for_its_writer(kiln):
    def until(words):
        assert any(words in line for line in watch.stdout), words

    watch = kiln.start("watch", "--settle", "0.3", TASK)
    try:
        until("Up to date")
        with kiln.unet.open("rb"):
            assert saving.writer_of([kiln.unet]) is None
        with kiln.unet.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(np.float32(0.25).tobytes())
            file.flush()
            until("is still writing")
        until(f".  {TASK}")
        until("Up to date")
    finally:
        watch.kill()
        watch.communicate()


@pytest.mark.parametrize("runtime_weights", [False, True])
def test_a_loaded_bundle_is_replaced_and_both_draw_as_diffusers_does(build, pipeline, tmp_path, runtime_weights):
    def ship(seed):
        settings = {"backend": "onnxruntime", "precision": "fp32", "runtime_weights": runtime_weights}
        build("bundle", source=pipeline("sd2", seed), out=out, **settings)
        return modelkiln.pipeline(bundle=out)

    out = tmp_path / "bündel 模型"
    pipes = [ship(0), ship(1)]
    assert set_aside(out)
    for seed, pipe in enumerate(pipes):
        expected = drawing.drawn(drawing.theirs(pipeline("sd2", seed)), "the")
        drawing.assert_same_picture(drawing.drawn(pipe, "the")[0], expected[0])
    assert modelkiln.load("tokenizer", bundle=out)("the")["input_ids"].shape == (1, 77)
    for file in (*out.rglob("*.json"), *(tmp_path / "artifacts").rglob("*.manifest.json")):
        assert b"\r" not in file.read_bytes() or file.parent.name == "tokenizer", file


def test_a_loaded_engine_is_rebuilt_and_cleaned_and_goes_on_running(kiln, monkeypatch):
    monkeypatch.chdir(kiln.folder)
    engine = modelkiln.load("unet_fp16", runtime_weights=True)
    folder = kiln.artifact("unet_fp16")
    before = engine.read_weight("conv_in.bias").copy()
    set_value(kiln.unet, "conv_in.bias", 0.5)
    kiln.run(TASK, "runtime_weights=true")
    assert set_aside(folder)
    assert np.array_equal(engine.read_weight("conv_in.bias"), before)
    engine.set_weights()
    assert engine.read_weight("conv_in.bias")[0] == 0.5
    kiln.run("clean", "--clean-all")
    assert files(folder) == [folders.LOCK, *sorted(path.name for path in set_aside(folder))]
    del engine
    gc.collect()
    kiln.run("clean", "--clean-all")
    assert files(kiln.folder / "artifacts") == []


def test_a_file_that_another_program_holds_is_named_and_nothing_is_lost(kiln):
    data = kiln.artifact("unet_fp16") / f"{ENGINE}.data"
    before = {file: file.read_bytes() for file in data.parent.glob("*.onnx*") if file.suffix != ".log"}
    set_value(kiln.unet, "conv_in.bias", 0.5)
    with data.open("rb"):
        assert f"{data}: another program has it open" in kiln.refusal(TASK)
    assert {file: file.read_bytes() for file in before} == before
    assert kiln.states()[TASK] == "stale"
    assert kiln.run(TASK).ran == [TASK]


def test_a_bundle_stays_whole_while_another_program_holds_a_file_that_changes(tmp_path):
    def write(**contents):
        with bundle_folders.claimed(tmp_path, lambda: None) as staging:
            for name, text in {BUNDLE: "{}", **contents}.items():
                (staging / name).write_text(text)
            bundle_folders.commit(tmp_path, "bundle", {}, {})

    write(held="first", other="first")
    with (tmp_path / "held").open():
        write(held="first", other="second")
        with pytest.raises(PermissionError, match="held"):
            write(held="third", other="third")
    assert bundle_folders.readable(tmp_path) == tmp_path
    assert [(tmp_path / name).read_text() for name in ("held", "other")] == ["first", "second"]


def test_a_trainer_can_delete_a_checkpoint_that_is_being_read(tmp_path):
    (file := tmp_path / "model.safetensors").write_bytes(b"weights")
    with open_files.open_shared(file) as reading:
        file.unlink()
        assert reading.read() == b"weights"
    assert not file.exists()


def test_low_vram_loads_the_file_that_it_opened_again(tmp_path):
    class Reader:
        device = "cpu"

        def __init__(self, path):
            self.data = path.read_bytes()

        def __call__(self, inputs):
            return self.data

    for name in ("held", "new"):
        (tmp_path / name).write_bytes(name.encode())
    runner = LowVramRunner(tmp_path / "held", Reader)
    runner.unload()
    open_files.replace(tmp_path / "new", tmp_path / "held")
    open_files.remove_set_aside(tmp_path)
    assert (runner({}), (tmp_path / "held").read_bytes()) == (b"held", b"new")


def test_a_read_only_file_is_replaced(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).write_text(name)
    (tmp_path / "old").chmod(0o444)
    open_files.replace(tmp_path / "new", tmp_path / "old")
    assert (files(tmp_path), (tmp_path / "old").read_text()) == (["old"], "new")


def test_a_remembered_digest_does_not_outlive_a_write_that_keeps_the_times(tmp_path):
    (file := tmp_path / "large").write_bytes(bytes(2**20))
    before = digests.of_file(file)
    flip_last_byte(file)
    assert before != digests.of_file(file) == digests.read_whole(file)


def test_a_file_keeps_a_last_byte_that_would_end_a_text_file(tmp_path):
    (file := tmp_path / "weights.pb").write_bytes(b"\0\x1a")
    folders.sync(file)
    assert file.read_bytes() == b"\0\x1a"


def test_another_programs_lock_stays(tmp_path):
    (lock := tmp_path / folders.LOCK).write_text("theirs")
    assert not folders.is_locked(lock)
    assert lock.read_text() == "theirs"


def test_paths_with_drive_letters_and_backslashes(kiln, tmp_path):
    layer = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
    width = json.loads((kiln.folder / "model/unet/config.json").read_text())["block_out_channels"][-1]
    pair = {f"unet.{layer}.lora_A.weight": torch.ones(2, width), f"unet.{layer}.lora_B.weight": torch.ones(width, 2)}
    save_file(pair, lora := tmp_path / "tinte ü.safetensors")
    shutil.copytree(kiln.folder / "model", tmp_path / "run" / "checkpoint-10")
    settings = [f"loras={lora}:0.8", f"source={tmp_path}\\run\\checkpoint-*", f"cache={tmp_path / 'shared'}"]
    assert lora.drive
    assert "stored in the shared cache" in kiln.run(TASK, *settings).out
    assert json.dumps(f"{lora} × 0.8") in kiln.run("inspect", "--json", TASK, *settings).out
    kiln.run("clean", "--clean-all")
    assert "taken from the cache" in kiln.run(TASK, *settings).out


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("[models.aux]", "'aux' is a device's name on Windows"),
        ("[models.'COM1.v2']", "'COM1.v2' is a device's name on Windows"),
        ('source = "C:\\temp\\new"', "Put a path with backslashes in 'single quotes'"),
        ('source = "C:\\Users\\me"', "a path with backslashes goes in 'single quotes'"),
    ],
)
def test_what_windows_cannot_store_is_refused(empty, settings, words):
    empty.settings(settings)
    assert words in empty.refusal(TASK)


def test_a_path_over_the_limit_is_refused_before_any_work(kiln):
    from modelkiln.util import windows

    if windows.has_long_paths():
        pytest.skip("long paths are turned on here")
    assert "LongPathsEnabled" in kiln.refusal(TASK, f"artifacts={(folder := 'a' * 120)}")
    assert not (kiln.folder / folder).exists()


def test_a_closed_pipe_ends_a_command_quietly(kiln):
    process = kiln.start("list")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)


def test_a_crash_is_named():
    crash = subprocess.run([sys.executable, "-c", "import ctypes; ctypes.windll.kernel32.ExitProcess(0xC0000005)"])
    assert launch.describe_exit(crash.returncode) == "crashed (status 0xC0000005)"
