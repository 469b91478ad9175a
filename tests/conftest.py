import importlib
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from filelock import FileLock

import miniatures
from modelkiln import installed
from modelkiln.backends import BACKENDS
from modelkiln.checkpoints import single_file
from modelkiln.config.load import load_project
from modelkiln.stages import running, step
from modelkiln.stages.plan import make_plan
from servers import S3
from workspace import Workspace


def pytest_configure(config):
    # Test processes run side by side, and more threads would only fight over the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # A shell's background jobs ignore SIGINT, and the commands that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def require(name, is_there):
    if not is_there:
        # CI installs all of these, so there a missing one is a fault.
        (pytest.fail if os.environ.get("MODELKILN_TEST_ALL_BACKENDS") else pytest.skip)(f"{name} is not installed")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("backend"):
        require(marker.args[0], BACKENDS[marker.args[0]].version())
    if item.get_closest_marker("s3") or "s3" in item.fixturenames:
        require("SeaweedFS's weed, or s3fs,", shutil.which("weed") and installed.version("s3fs"))
    if item.get_closest_marker("ray"):
        require("Ray", installed.version("ray"))


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    server = S3(tmp_path_factory.mktemp("s3"))
    yield server
    server.kill()


@pytest.fixture(scope="session", autouse=True)
def shared_folder(tmp_path_factory):
    """Shared by all test processes, so that each graph is traced once."""
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["MODELKILN_CACHE_DIR"] = str(folder / "cache")
    return folder


@pytest.fixture(scope="session")
def made_once(shared_folder):
    def make(name, write):
        folder = shared_folder / "made" / name
        folder.parent.mkdir(exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                partial = folder.with_name(f"{name}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                write(partial)
                partial.rename(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def pipeline(made_once):
    """A miniature's folder, which a test must not change."""
    return lambda name, seed=0: made_once(f"{name}-{seed}", lambda f: miniatures.write_pipeline(f, name, seed))


@pytest.fixture(scope="session")
def flan_t5():
    """The hub id of a trained encoder of the same architecture as FLUX's."""
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download("google/flan-t5-base", "config.json")
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {type(error).__name__}")
    return "google/flan-t5-base"


@pytest.fixture
def empty(tmp_path):
    (tmp_path / "project").mkdir()
    return Workspace(tmp_path / "project")


@pytest.fixture(scope="session")
def built_project(made_once, pipeline):
    def write(folder):
        shutil.copytree(pipeline("sd2"), folder / "model")
        workspace = Workspace(folder)
        workspace.settings('source = "model"\nbackend = "onnxruntime"\n')
        workspace.run("compile:unet_fp16")

    return made_once("built", write)


@pytest.fixture
def kiln(empty, built_project):
    """A project whose checkpoint is in ./model, with compile:unet_fp16 built."""
    shutil.copytree(built_project, empty.folder, dirs_exist_ok=True)
    empty.unet = miniatures.weights_file(empty.folder / "model" / "unet")
    return empty


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Brings a task up to date and returns its last step. Most workers run in this
    process, which spares each trace the import of torch."""
    in_a_child = step.run_worker

    def run_worker(name, request, folder, log, env=None):
        if name in ("compile", "bench"):
            return in_a_child(name, request, folder, log, env)
        log.touch()
        worker = importlib.import_module(f"modelkiln.workers.{name}")
        return json.loads(json.dumps(worker.run(folder, **json.loads(json.dumps(request)))))

    for caller in (step, single_file):
        monkeypatch.setattr(caller, "run_worker", run_worker)

    def run(task, **settings):
        overrides = {key: str(value) if isinstance(value, Path) else value for key, value in settings.items()}
        plan = make_plan(load_project(tmp_path, overrides))
        chain = plan.tasks[task].chain()
        run.ran, run.reasons = [], []
        for each in chain:
            each.check()
            if reason := running.why_due(each):
                run.ran.append(each.name)
                run.reasons.append(reason)
                running.run_task(each, print)
        plan.workshop.leave()
        return chain[-1].steps[0]

    return run
