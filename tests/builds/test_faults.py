"""Kills, crashes, races and full disks, with real processes and real signals."""

import pickle
import resource
import shutil
import signal
import threading

import psutil
import pytest

from modelkiln.errors import KilnError
from modelkiln.models import registry
from modelkiln.sources.folder import network_part
from modelkiln.sources.trees import Location, Tree
from modelkiln.store import slots
from modelkiln.util import progress
from modelkiln.weights.evaluate import pieces
from modelkiln.weights.formats.index import stored_tensors
from modelkiln.weights.recipe import Read, Recipe
from support.processes import leftovers, living, start_until_compiling
from support.servers import wait_for
from support.volumes import mounted
from support.workspace import BIN, CHECKOUT, NEW_WEIGHTS, TASK, new_cache, set_value


@pytest.mark.backend("migraphx")
def test_a_compiler_dies_though_its_worker_is_killed_first(kiln, driver):
    process = start_until_compiling(kiln, driver, TASK)
    build = psutil.Process(process.pid)
    family = build.children(recursive=True)
    build.suspend()
    for each in (*build.children(), build):
        each.kill()
    kiln.finish(process)
    wait_for(lambda: not living(family))
    assert kiln.engine.read_bytes() == kiln.good_engine


@pytest.mark.backend("migraphx")
@pytest.mark.parametrize("jobs", ["0", "2"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
@pytest.mark.slow
def test_a_signal_during_the_compile(kiln, driver, number, jobs):
    process = start_until_compiling(kiln, driver, "-n", jobs, TASK)
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) >= 3
    process.send_signal(number)
    assert kiln.finish(process).code in (-number, 128 + number)
    wait_for(lambda: not living(family))
    assert kiln.engine.read_bytes() == kiln.good_engine
    assert kiln.states()[TASK] == "stale"

    assert kiln.run("checkpoint:unet").ran == []
    assert leftovers(kiln) == []
    driver.release()
    assert kiln.run(TASK).ran == [TASK]


@pytest.mark.backend("migraphx")
def test_weights_restored_after_a_killed_build_are_the_ones_compiled(kiln, driver, pipeline):
    process = start_until_compiling(kiln, driver, TASK)
    process.kill()
    kiln.finish(process)
    driver.release()
    shutil.copy(pipeline("sd2") / "unet" / kiln.unet.name, kiln.unet)
    assert kiln.run(TASK).ran == NEW_WEIGHTS[:2]
    kiln.run("-a", "-s", TASK)
    assert kiln.engine.read_bytes() == kiln.good_engine


@pytest.mark.slow
@pytest.mark.backend("migraphx")
@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [
        ("kill -SEGV $$", "crashed (SIGSEGV)"),
        ("kill -KILL $$", "out of memory"),
        ("echo '  what():  no such operator' >&2; kill -ABRT $$", "no such operator"),
        ("exit 0", "wrote no engine"),
        ("kill -KILL $PPID; sleep 100", "out of memory"),
    ],
)
def test_a_failing_compiler_fails_only_its_task(kiln, driver, behaviour, cause):
    driver.behave(behaviour)
    message = kiln.refusal("-n", "2", TASK)
    assert cause in message
    assert f"Log: {kiln.engine}.log" in message
    assert kiln.engine.read_bytes() == kiln.good_engine
    assert [task for task, state in kiln.states().items() if state == "stale"] == [TASK]
    assert leftovers(kiln) == []


def test_a_ctrl_c_that_lands_in_a_finalizer_is_not_lost(kiln):
    shutil.copy(CHECKOUT / "pyproject.toml", kiln.folder)
    (kiln.folder / "dodo.py").write_text(f"""{(CHECKOUT / "dodo.py").read_text()}
import signal, time

class Unlucky:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

def task_wait():
    def wait():
        Unlucky()
        time.sleep(20)

    return {{"actions": [wait]}}
""")
    kiln.program = [BIN / "doit"]
    assert kiln.attempt("wait").code == 130


def test_dependants_of_a_failed_step_stop_and_others_continue(kiln):
    set_value(kiln.unet, "conv_in.bias", float("nan"))
    result = kiln.attempt("-n", "2", "--continue", TASK, "checkpoint:vae_decoder")
    assert (result.code, sorted(result.ran)) == (2, ["checkpoint:unet", "checkpoint:vae_decoder", "export:unet_fp16"])
    assert result.err.count("ERROR") == 1


@pytest.mark.slow
@pytest.mark.backend("migraphx")
@pytest.mark.parametrize("what", ["weights", "config", "settings", "weights.pb"])
def test_a_change_during_the_compile_is_not_success(kiln, driver, what):
    process = start_until_compiling(kiln, driver, TASK)
    if what == "weights":
        set_value(kiln.unet, "conv_in.bias", 0.25)
    elif what == "config":
        config = kiln.unet.with_name("config.json")
        config.write_text(config.read_text().replace("{", '{"norm_eps": 0.01,'))
    elif what == "settings":
        kiln.settings((kiln.folder / "modelkiln.toml").read_text() + "opset = 19\n")
    else:
        with (kiln.artifact("unet_fp16") / "weights.pb").open("r+b") as file:
            file.write(b"\0" * 64)
    driver.release()
    result = kiln.finish(process)
    assert result.code == 1
    assert "Run again" in result.err
    assert kiln.states()[TASK] == "stale"


def test_export_refuses_bytes_other_than_those_it_was_keyed_on(kiln):
    tensor = stored_tensors(kiln.unet)["conv_in.bias"]
    set_value(kiln.unet, "conv_in.bias", 0.5)
    with pytest.raises(KilnError, match="changed while it was being read"):
        list(pieces(tensor))


def test_tensors_that_are_listed_late_must_be_those_that_were_summarized(kiln):
    part = network_part(Location(Tree(kiln.unet.parent)), None)
    tensors = Recipe(Read(part, registry().networks["unet"].architecture)).tensors()
    set_value(kiln.unet, "conv_in.bias", 0.5)
    with pytest.raises(KilnError, match="changed while it was being read"):
        pickle.dumps(tensors)


@pytest.mark.backend("migraphx")
def test_two_builds_in_one_folder_do_the_work_once(kiln, driver):
    first = start_until_compiling(kiln, driver, TASK)
    second = kiln.start(TASK)
    assert any("waiting for another build" in line for line in second.stdout)
    driver.release()
    assert [kiln.finish(first).code, kiln.finish(second).code, driver.starts] == [0, 0, 1]


@pytest.mark.slow
@pytest.mark.backend("migraphx")
def test_parallel_steps_wait_for_memory(kiln, driver, tmp_path):
    kiln.run("optimize:unet_fp16", "optimize:text_encoder_fp16")
    kiln.env["MODELKILN_CACHE_DIR"] = new_cache(tmp_path / "own cache")
    process = start_until_compiling(kiln, driver, "-n", "2", TASK, "compile:text_encoder_fp16", "memory_gb=0.7")
    assert any("of memory" in line for line in process.stdout)
    assert driver.starts == 1
    driver.release()
    assert (kiln.finish(process).code, driver.starts) == (0, 2)


def test_one_compile_at_a_time_on_each_gpu():
    events = []

    def compile_on(identity):
        with progress.sent_to(lambda message: events.append(message.text)), slots.gpu(identity):
            events.append(identity)

    with slots.gpu("first"):
        compile_on("second")
        waiter = threading.Thread(target=compile_on, args=["first"])
        waiter.start()
        wait_for(lambda: len(events) == 2)
        events.append("released")
    waiter.join()
    assert events == ["second", "waiting for another compile to leave the GPU", "released", "first"]


@pytest.mark.mounts
def test_a_full_disk_is_refused_before_the_write(kiln, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    with mounted("-t", "tmpfs", "-o", "size=1m", "tmpfs", disk):
        message = kiln.refusal(TASK, f"artifacts={disk}")
        assert "Not enough disk space: weights.pb needs" in message
        assert not list(disk.rglob(".partial-*"))


@pytest.mark.backend("migraphx")
def test_a_write_that_fails_midway_keeps_the_old_engine(kiln, driver):
    kiln.run("export:unet_fp16")
    limit = len(kiln.good_engine) // 2
    message = kiln.refusal(TASK, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    assert "Cannot write" in message
    assert kiln.engine.read_bytes() == kiln.good_engine
    assert leftovers(kiln) == []


def test_onnxruntime_cannot_leave_half_an_engine(kiln):
    (data,) = kiln.artifact("unet_fp16").glob("*/*.onnx.data")
    sound, limit = data.read_bytes(), (data.stat().st_size // 2,) * 2
    kiln.refusal("-a", "-s", TASK, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    assert data.read_bytes() == sound


@pytest.mark.mounts
def test_a_read_only_folder(kiln):
    with mounted("--bind", "-o", "ro", kiln.folder, kiln.folder):
        assert kiln.run(TASK).ran == []
        assert "Read-only file system" in kiln.refusal("compile:unet_fp32")
