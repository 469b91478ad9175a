import compileall
import gc
import importlib
import json
import os
import pickle
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from modelkiln import installed, launch
from modelkiln.backends import all_backends, devices
from modelkiln.backends.onnxruntime.backend import OnnxRuntime
from modelkiln.config.load import load_project
from modelkiln.plan import Plan
from modelkiln.store import code
from support import forks, miniatures, needs
from support.hub_server import TOKEN, Hub
from support.processes import Driver
from support.servers import S3
from support.workspace import TASK, Workspace, new_cache, set_value, write_script


def pytest_configure(config):
    # Test processes run side by side, and more threads would only fight over the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("ORT_INTRA_OP_NUM_THREADS", "1")
    # It would add most of a minute to each `bench`. One test turns it on.
    os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")
    # A user's module is traced again if PYTHONPATH changes, so every process has this folder, whether it forks or not.
    os.environ["PYTHONPATH"] = forks.with_site(os.environ.get("PYTHONPATH", ""))
    config.pluginmanager.register(needs.LeftOut())
    # Where PYTHONDONTWRITEBYTECODE is set, every command would spend half its time on this.
    compileall.compile_dir(Path(launch.__file__).parent, quiet=2)
    # With torch and diffusers loaded, each full collection is long, and the usual threshold starts many.
    gc.set_threshold(50_000)
    # A shell's background jobs ignore SIGINT, and the commands that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    # What the tests have imported stays to the end, so the collector need never look at it again.
    gc.freeze()


def require(name, is_there):
    if is_there:
        return
    if needs.is_ci():
        pytest.fail(f"{name} is not here")
    pytest.skip(f"{name} is not here")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("backend"):
        require(marker.args[0], all_backends()[marker.args[0]].version())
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
    """Shared by all test processes, and in CI by both runs, so that each graph is traced once."""
    base = tmp_path_factory.getbasetemp()
    own = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = Path(os.environ.get("MODELKILN_TEST_FOLDER", own))
    os.environ["MODELKILN_CACHE_DIR"] = str(folder / "cache")
    return folder


@pytest.fixture(scope="session", autouse=True)
def fork_servers():
    """Each server imports its libraries only when the first worker asks for them."""
    with forks.ForkServers() as servers:
        Workspace.fork_environment = servers.environment
        yield servers


@pytest.fixture(scope="session")
def made_once(shared_folder):
    def make(name, write):
        folder = shared_folder / "made" / name
        folder.parent.mkdir(parents=True, exist_ok=True)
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
def any_pipeline(made_once):
    """The folder of a miniature that has no family, which a test must not change."""
    from support import any_pipelines

    return lambda name, seed=0: made_once(f"any-{name}-{seed}", lambda f: any_pipelines.write(f, name, seed))


@pytest.fixture(scope="session")
def observed_family(made_once):
    """The folder of a miniature whose family is built by observing, which a test must not change."""
    from support import observed_families

    return lambda name: made_once(f"observed-{name}", lambda folder: observed_families.write(folder, name))


@pytest.fixture
def profiles(sized_engines, monkeypatch):
    """Has ONNX Runtime's engines take only the range that they were built for, as TensorRT's do."""
    from modelkiln.backends.onnxruntime.backend import OnnxRuntime

    monkeypatch.setattr(OnnxRuntime, "has_profiles", True)


def on_the_hub(repo):
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(repo, "config.json")
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {type(error).__name__}")
    return repo


@pytest.fixture(scope="session")
def flan_t5():
    """The hub id of a trained encoder of the same architecture as FLUX's."""
    return on_the_hub("google/flan-t5-base")


@pytest.fixture(scope="session")
def cifar():
    """The hub id of a trained diffusion model."""
    return on_the_hub("google/ddpm-cifar10-32")


@pytest.fixture
def hub(kiln, tmp_path):
    server = Hub()
    server.first_commit = server.publish("acme/tiny", kiln.folder / "model")
    kiln.env |= {"HF_ENDPOINT": server.url, "HF_HOME": tmp_path / "hf", "HF_HUB_CACHE": tmp_path / "hf" / "hub"}
    kiln.env |= {"HF_TOKEN": TOKEN, "NO_PROXY": "127.0.0.1", "HF_HUB_OFFLINE": 0, "HF_HUB_DISABLE_XET": 1}
    kiln.env["MODELKILN_CACHE_DIR"] = new_cache(tmp_path / "cache")
    kiln.settings('source = "acme/tiny"\nbackend = "onnxruntime"\n')
    yield server
    server.shutdown()
    server.server_close()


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

    return made_once(f"built-{code.digest('**/*.py')}", write)


@pytest.fixture
def kiln(empty, built_project):
    """A project whose checkpoint is in ./model, with compile:unet_fp16 built."""
    shutil.copytree(built_project, empty.folder, dirs_exist_ok=True)
    empty.unet = miniatures.weights_file(empty.folder / "model" / "unet")
    return empty


@pytest.fixture(autouse=True)
def configs_resolved_here(monkeypatch, fork_servers):
    """Has the builds in a test's own process resolve configs there, and fork their other workers."""
    otherwise = launch.run_worker

    def run_worker(module, request, folder, log, env=None):
        return otherwise(module, request, folder, log, {**fork_servers.environment, **(env or {})})

    monkeypatch.setattr(launch, "run_worker", run_worker)
    run_here(monkeypatch, lambda name: name == "defaults")


def run_here(monkeypatch, is_wanted):
    otherwise = launch.run_worker

    def run_worker(module, request, folder, log, env=None):
        if not is_wanted(module.rpartition(".")[2]):
            return otherwise(module, request, folder, log, env)
        log.touch()
        worker = importlib.import_module(module)
        return json.loads(json.dumps(worker.run(pickle.loads(pickle.dumps(request)), folder)))

    monkeypatch.setattr(launch, "run_worker", run_worker)


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Brings a task up to date. Most workers run in this process, which spares each trace the import of torch."""
    run_here(monkeypatch, lambda name: name not in ("compile", "bench", "download"))

    def run(name, **settings):
        overrides = {key: str(value) if isinstance(value, Path) else value for key, value in settings.items()}
        plan = Plan(load_project(tmp_path, overrides), words=[name])
        task, model = plan.tasks[name], plan.models["default"]
        reasons = plan.executor.build([task])
        run.ran, run.reasons = list(reasons), list(reasons.values())
        artifact = model.artifacts.get(task.artifact)
        spec = artifact.spec if artifact and artifact.precision else None
        return SimpleNamespace(step=task.steps[0], outputs=task.steps[0].outputs, folder=task.folder, spec=spec)

    return run


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Gives this process and its children an nvidia-smi that prints `nvidia`, or with -L `listed`."""

    def equip(nvidia="", amd=(), listed="", **environment):
        write_script(tmp_path / "bin" / "nvidia-smi", f"[ $1 = -L ] && printf '{listed}' || printf '{nvidia}'")
        monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
        for index, version in enumerate([0, *amd]):  # The first node is the CPU.
            (tmp_path / "kfd" / str(index)).mkdir(parents=True, exist_ok=True)
            (tmp_path / "kfd" / str(index) / "properties").write_text(f"gfx_target_version {version}\n")
        monkeypatch.setattr(devices, "KFD_NODES", tmp_path / "kfd")
        for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        forget()

    def forget():
        for finder in (devices.all_nvidia_gpus, devices.nvidia_gpus, devices.amd_gpus):
            finder.cache_clear()

    yield equip
    forget()


@pytest.fixture
def compiled_here(build, monkeypatch):
    """Has `build` compile in this process too, which spares each engine the compiler's start."""
    run_here(monkeypatch, lambda name: name == "compile")


@pytest.fixture
def in_the_project(compiled_here, tmp_path, monkeypatch):
    """Lets a test name its files as a user in the project's folder does."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sized_engines(compiled_here, monkeypatch, tmp_path):
    """Has ONNX Runtime's engines take only the sizes that they were built for, as the GPUs' do."""
    from support import drawing

    monkeypatch.setattr(OnnxRuntime, "sized", True)
    monkeypatch.chdir(tmp_path)
    drawing.write_pictures()


@pytest.fixture
def small_references(monkeypatch):
    """The pipelines would scale a reference to a million pixels."""
    from diffusers.pipelines import flux, qwenimage

    def module(package, name):
        return importlib.import_module(f"{package.__name__}.pipeline_{name}")

    for name in ("flux_kontext", "flux_kontext_inpaint"):
        monkeypatch.setattr(module(flux, name), "PREFERRED_KONTEXT_RESOLUTIONS", [(128, 64)])
    for name in ("qwenimage_edit", "qwenimage_edit_inpaint"):
        monkeypatch.setattr(module(qwenimage, name), "calculate_dimensions", lambda *_: (128, 64, None))
    monkeypatch.setattr(module(qwenimage, "qwenimage_edit_plus"), "VAE_IMAGE_SIZE", 128 * 64)


@pytest.fixture
def driver(kiln, tmp_path):
    """Leaves a good engine in place, and new weights to be built."""
    script = Driver(tmp_path / "driver")
    # These tests hold, crash and kill compilers.
    kiln.fork_environment = None
    kiln.env["MODELKILN_MIGRAPHX_DRIVER"] = script.path
    kiln.settings('source = "model"\nbackend = "migraphx"\ntarget = "ref"\nheight = 64\nwidth = 64\n')
    kiln.run(TASK)
    (kiln.engine,) = kiln.artifact("unet_fp16").glob("*/*.mxr")
    kiln.good_engine = kiln.engine.read_bytes()
    set_value(kiln.unet, "conv_in.bias", 0.5)
    yield script
    script.release()
