"""Builds on a real Ray cluster, whose nodes share nothing with the project but an S3 server."""

import os
import shutil
import signal
import tempfile
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from modelkiln import KilnError, installed
from modelkiln.builder.cluster import client
from modelkiln.builder.cluster.nodes import ClusterNode, our_code
from modelkiln.config.settings import ClusterSettings
from modelkiln.runtime.engine import open_engine
from support import reference
from support.matching import TOLERANCE
from support.processes import Driver, living
from support.servers import SECRET, Cluster, free_ports, wait_for
from support.workspace import Workspace, manifest, new_cache, set_value, write_script

TASK = "compile:unet_fp16"
SETTINGS = "source = 'model'\nheight = 64\nwidth = 64\nexecutor = 'ray'\n"


def on_a_cluster(test):
    for mark in (pytest.mark.slow, pytest.mark.ray, *map(pytest.mark.backend, ("migraphx", "tensorrt-rtx"))):
        test = mark(test)
    return test


@pytest.fixture
def cluster(kiln, s3, tmp_path):
    """`rtx` builds plans and `amd` builds .mxr files. The project's own machine has no MIGraphX."""
    sockets = tempfile.mkdtemp()  # The path of a socket must be short.
    cluster = Cluster(tmp_path / "nodes", sockets, kiln.folder, s3.environment())
    (older := Workspace(tmp_path / "older")).pretend_version("tensorrt-rtx", "0.1")

    def add_amd(name):
        driver = Driver(tmp_path / f"{name}-driver")
        cluster.add(
            name,
            MODELKILN_MIGRAPHX_DRIVER=driver.path,
            PYTHONPATH=f"{older.env['PYTHONPATH']}:{os.environ.get('PYTHONPATH', '')}",
        )
        return driver

    try:
        cluster.add("rtx")
        cluster.add_amd, cluster.driver = add_amd, add_amd("amd")
        kiln.env |= s3.environment() | cluster.driver_environment() | {"MODELKILN_MIGRAPHX_DRIVER": ""}
        kiln.settings(f"{SETTINGS}ray_address = '{cluster.address}'\ncache = 's3://bucket/{os.urandom(4).hex()}'\n")
        yield cluster
    finally:
        cluster.close()
        shutil.rmtree(sockets, ignore_errors=True)


def engine_file(kiln, suffix):
    (file,) = kiln.artifact("unet_fp16").glob(f"*/*.{suffix}")
    return file


def assert_matches_pytorch(kiln):
    random = np.random.default_rng(0)
    shapes = {"sample": (2, 4, 8, 8), "encoder_hidden_states": (2, 77, 32)}
    inputs = {name: random.standard_normal(shape).astype(np.float16) for name, shape in shapes.items()}
    inputs["timestep"] = np.array([999, 20], np.float32)
    wide = {name: value.astype(np.float32) for name, value in inputs.items()}
    expected = reference.outputs("unet", reference.load(kiln.unet.parent), wide)
    assert reference.worst_error(open_engine(engine_file(kiln, "mxr"))(**inputs), expected) < TOLERANCE["fp16"]


@on_a_cluster
def test_the_matrix_builds_once(kiln, cluster, tmp_path):
    shutil.rmtree(kiln.folder / "artifacts")
    kiln.env["MODELKILN_CACHE_DIR"] = new_cache(tmp_path / "own cache")
    arguments = [TASK, "target=sm89,ref", "fast_math=false"]
    result = kiln.run(*arguments)
    for line in ("trace built on", "optimize built on", "tensorrt-rtx-sm89 built on rtx", "migraphx-ref built on amd"):
        assert line in result.out
    assert (result.err, "waiting for another" in result.out) == ("", False)
    assert manifest(engine_file(kiln, "plan"))["inputs"]["compiler version"] == installed.version("tensorrt-rtx")
    assert_matches_pytorch(kiln)
    assert kiln.run(*arguments).ran == []
    assert "migraphx 2." in kiln.run("doctor").out
    assert not [file for file in tmp_path.rglob("*log") if SECRET.encode() in file.read_bytes()]

    message = kiln.refusal(TASK, "target=sm89,gfx942")
    assert "No node of the cluster" in message
    assert "amd: GPUs: none; tensorrt-rtx 0.1, migraphx" in message

    cluster.close()
    assert kiln.states(*arguments[1:])[TASK] == "fresh"


@pytest.mark.exhaustive
@on_a_cluster
def test_a_node_is_sent_no_runtime_weights(kiln, cluster, tmp_path):
    shutil.rmtree(kiln.folder / "artifacts")
    arguments = [TASK, "target=ref", "runtime_weights=true", f"cache={tmp_path / 'shared'}"]
    assert "migraphx-ref built on amd" in kiln.run(*arguments).out
    assert not (tmp_path / "shared" / "v1" / "export").exists()
    assert_matches_pytorch(kiln)


@on_a_cluster
def test_a_lost_nodes_step_goes_to_another_and_with_none_left_is_an_error(kiln, cluster):
    cluster.driver.hold()
    process = kiln.start(TASK, "target=sm89,ref")
    wait_for(lambda: cluster.driver.starts)
    spare = cluster.add_amd("spare")
    cluster.kill("amd")
    result = kiln.finish(process)
    assert result.code == 0, result.err
    assert "its node was lost" in result.out
    assert "migraphx-ref built on spare" in result.out
    assert_matches_pytorch(kiln)

    set_value(kiln.unet, "conv_in.bias", 0.5)
    spare.hold()
    process = kiln.start(TASK, "target=ref")
    wait_for(lambda: spare.starts)
    cluster.kill("spare")
    result = kiln.finish(process)
    assert (result.code, "can build migraphx-ref any more" in result.err) == (1, True)


@on_a_cluster
def test_ctrl_c_stops_the_nodes_work_and_a_failure_brings_its_log(kiln, cluster):
    for address in (cluster.address, cluster.client_address):
        cluster.driver.hold()
        process = kiln.start(TASK, "target=ref", f"ray_address={address}")
        wait_for(lambda: cluster.driver.starts or process.poll() is not None)  # noqa: B023
        assert process.poll() is None, kiln.finish(process).err
        family = psutil.Process(cluster.nodes["amd"].pid).children(recursive=True)
        compilers = [each for each in family if is_our_worker(each)]
        process.send_signal(signal.SIGINT)
        assert (kiln.finish(process).code, bool(compilers)) == (130, True)
        wait_for(lambda: not living(compilers))  # noqa: B023

    cluster.driver.release()
    cluster.driver.behave("echo '  what():  no such operator' >&2; kill -ABRT $$")
    message = kiln.refusal(TASK, "target=ref", f"ray_address={address}")
    assert "no such operator" in message
    assert "what():" in (kiln.folder / message.rpartition("Log: ")[2].strip()).read_text()


def is_our_worker(process):
    try:
        return "modelkiln.worker" in process.cmdline()
    except psutil.Error:
        return False


@pytest.mark.exhaustive
@on_a_cluster
@pytest.mark.mounts
def test_a_cache_that_the_nodes_do_not_share_is_named(kiln, cluster):
    if not cluster.hides:
        pytest.skip("this user cannot mount")
    assert "the same place on every node" in kiln.refusal(TASK, "target=ref", "cache=./store")


@on_a_cluster
def test_a_compile_gets_the_gpu_that_ray_reserves_and_a_node_without_modelkiln_is_named(kiln, cluster, tmp_path):
    """Stand-ins for nvidia-smi and TensorRT show what the compiler would be given. They build nothing."""
    write_script(tmp_path / "bin" / "nvidia-smi", "printf 'GPU-aaa, 9.0, H100\\nGPU-bbb, 9.0, H100\\n'")
    (stand_in := Workspace(tmp_path / "h100")).pretend_version("tensorrt", "10.9")
    site = stand_in.env["PYTHONPATH"]
    (site / "tensorrt.py").write_text("import os\nraise RuntimeError('sees ' + os.environ['CUDA_VISIBLE_DEVICES'])")
    path, python_path = f"{tmp_path / 'bin'}:{os.environ['PATH']}", f"{site}:{os.environ.get('PYTHONPATH', '')}"
    cluster.add("h100", "--num-gpus=1", PATH=path, PYTHONPATH=python_path, CUDA_VISIBLE_DEVICES="1")
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare" / "modelkiln.py").write_text("raise ImportError")
    cluster.add("bare", PYTHONPATH=tmp_path / "bare")

    assert "sees GPU-bbb" in kiln.refusal(TASK, "target=sm90")
    assert "bare: modelkiln does not run there" in kiln.refusal(TASK, "target=sm100")


@pytest.mark.slow
@pytest.mark.ray
def test_a_cluster_that_is_not_there(kiln):
    kiln.settings(f"{SETTINGS}ray_address = '{Cluster.HEAD}:{free_ports(1)[0]}'\ncache = 'store'\nray_timeout = 3\n")
    kiln.env |= Cluster.driver_environment()
    message = kiln.refusal(TASK, "target=sm89")
    assert "Cannot reach the Ray cluster" in message
    assert "Start it, correct ray_address" in message


def node(name, compilers, nvidia=(), amd=(), cpus=4, code=None):
    """A node's report, to test the choice among nodes. No compiler is involved."""

    def gpus(kinds):
        return [{"architecture": kind, "model": model, "identity": model, "selector": []} for kind, model in kinds]

    software = {"code": code or our_code(), "platform": "linux-x86_64", "compilers": compilers, "libraries": {}}
    resources = {"CPU": cpus, "GPU": len(nvidia) + len(amd)}
    return ClusterNode(
        {
            "id": name,
            "name": name,
            "resources": resources,
            "software": software,
            "nvidia": gpus(nvidia),
            "amd": gpus(amd),
        }
    )


def test_a_compile_goes_where_its_accelerator_and_compiler_are():
    fleet = client.Cluster(ClusterSettings("nowhere", 1), may_remember=False)
    fleet._surveyed = [
        node("head", {"tensorrt-rtx": "9.0"}, cpus=0),
        node("stranger", {"tensorrt": "12.0"}, [("sm89", "L4")], code="other"),
        node("old", {"tensorrt": "10.9"}, [("sm89", "L4")] * 2),
        node("new", {"tensorrt": "10.13", "tensorrt-rtx": "1.7"}, [("sm89", "L4"), ("sm90", "H100")]),
        node("no compiler", {}, amd=[("gfx90a", "MI250")]),
        node("mi300", {"migraphx": "2.14"}, amd=[("gfx942", "MI300X")]),
    ]

    def chosen(target):
        placement = fleet.place("auto", target)
        assert placement.refusal is None
        return placement.machine.name, *list(placement.toolchain().values())[:2], placement.toolchain()["GPU"]

    assert chosen("sm89") == ("new", "tensorrt", "10.13", "L4")
    assert chosen("sm86") == ("new", "tensorrt-rtx", "1.7", None)
    assert chosen("gfx942") == ("mi300", "migraphx", "2.14", "MI300X")
    assert [each.gpus_to_reserve for each in fleet.nodes()[2:4]] == [1, 2]
    refusal = str(fleet.place("auto", "gfx90a").refusal)
    assert "stranger: it has another version of modelkiln" in refusal
    assert "head: it offers Ray no CPU" in refusal


def test_only_lost_nodes_are_counted_as_lost(tmp_path, monkeypatch):
    fleet = client.Cluster(ClusterSettings("nowhere", 1), may_remember=False)
    fleet._surveyed, failures = [node("only", {})], iter(["lost", "missing", "lost", "lost"])

    def ask(log, job=None, *_):
        return {"failure": next(failures)} if job else {"nodes": [each._report for each in fleet.nodes()]}

    monkeypatch.setattr(fleet, "_ask", ask)
    with pytest.raises(KilnError, match="trace lost its node 3 times"):
        fleet.run(SimpleNamespace(needs_gpu=False), "trace", lambda _: True, lambda: None, tmp_path / "log")


@pytest.mark.ray
def test_a_client_server_that_fails_to_start_is_asked_for_once_more(monkeypatch):
    import ray

    from modelkiln.builder.cluster.ray import _connect

    outcomes = [False, True, False, False, True]

    def init(*_, **__):
        if not outcomes.pop(0):
            raise ConnectionAbortedError("Initialization failure from server")

    monkeypatch.setattr(ray, "init", init)
    assert _connect("ray://127.0.0.2:1", 30) is ray
    with pytest.raises(KilnError, match=r"Initialization failure.*GRPC_ENABLE_FORK_SUPPORT=0"):
        _connect("ray://127.0.0.2:1", 30)
    assert outcomes == [True]
