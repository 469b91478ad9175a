"""Programs written for the released commits keep working, and the files that they made stay known.

The files are made by those very commits, taken from the repository's history, with the libraries installed now.
"""

import json
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import modelkiln
from modelkiln.config.load import command_line_keys
from modelkiln.models.spec import SampleSettings
from modelkiln.runtime.bundled_model import BundledModel
from modelkiln.runtime.bundles import Bundle, Choice
from modelkiln.store.layout import BUNDLE_FORMAT
from support import drawing, originals, reference
from support.adapters import in_blocks, kohya, pairs
from support.history import FIRST_RELEASE, SECOND_RELEASE, at, checked_out
from support.hub_server import Hub
from support.kills import killed_at
from support.matching import INPUTS
from support.ownership import UserFiles, assert_every_flipped_bit_shows, denoised, run_on_noise
from support.reference import psnr
from support.workspace import BIN, CHAIN, ENGINE, TASK, edit_tensors, files

pytestmark = pytest.mark.slow
SETTINGS = """\
format = 1
source = "model"
backend = "onnxruntime"
height = 64
width = 64
prompt = "the lighthouse"
steps = 2
cache = "shared"

[models.single]
source = "single.ckpt"
base = "model"
loras = [{ source = "ink.safetensors", scale = 0.8 }]
"""
BUILT = [TASK, "verify:unet_fp32", "sample", "bundle", "export:single/unet_fp16"]


@pytest.fixture(scope="session")
def release(made_once):
    return checked_out(made_once, FIRST_RELEASE)


@pytest.fixture(scope="session")
def made_by_release(made_once, release, pipeline):
    def write(folder):
        shutil.copytree(pipeline("sd2"), folder / "model")
        torch.save(originals.of_miniature("sd2", pipeline("sd2", seed=1)), folder / "single.ckpt")
        layers = pairs(reference.load(folder / "model" / "unet"), in_blocks)
        save_file(kohya("lora_unet_", layers), folder / "ink.safetensors")
        (old := at(folder, release)).settings(SETTINGS)
        old.run("-n", "2", *BUILT)
        assert "recipe" in (old.artifact("unet_fp16") / "weights.pb.manifest.json").read_text()

    return made_once("by-release", write)


@pytest.fixture
def upgraded(made_by_release, tmp_path):
    return at(shutil.copytree(made_by_release, tmp_path / "upgraded"))


def test_its_bundle_loads(made_by_release):
    bundle, model = made_by_release / "artifacts" / "default" / "bundle", made_by_release / "model"
    ids = modelkiln.load("tokenizer", bundle=bundle)(["the lighthouse"])["input_ids"]
    wide = {name: value.astype("float32") for name, value in INPUTS.items()}
    for name, inputs in [("text_encoder", {"input_ids": ids}), ("unet", wide)]:
        engine, expected = (
            modelkiln.load(name, bundle=bundle),
            reference.outputs(name, reference.load(model / name), inputs),
        )
        assert reference.worst_error(engine(**inputs), expected) < 1e-4
    accepted = engine.inputs["sample"]
    assert (accepted.dtype, accepted.min, accepted.max) == ("float32", [None, 4, None, None], [None, 4, None, None])


def test_its_bundle_gives_a_pipeline(made_by_release, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    drawing.write_pictures()
    bundle, model = made_by_release / "artifacts" / "default" / "bundle", made_by_release / "model"
    ours, picture = modelkiln.pipeline(bundle=bundle), {"image": "c.png", "height": None, "width": None}
    drawing.assert_same_picture(drawing.drawn(ours, "the"), drawing.drawn(drawing.theirs(model), "the"))
    editors = modelkiln.pipeline(bundle=bundle, task="img2img"), drawing.theirs(model, "StableDiffusionImg2ImgPipeline")
    drawing.assert_same_picture(*(drawing.drawn(each, "the", **picture) for each in editors))
    assert "did not record clip_skip" in caplog.text
    with pytest.raises(modelkiln.KilnError, match="Bundle the model again"):
        drawing.drawn(ours, "the", clip_skip=1)


def test_its_bundle_migrates_to_the_record_that_is_written_today(upgraded):
    def record():
        bundle = Bundle(upgraded.artifact("bundle"))
        BundledModel(bundle, SampleSettings(), Choice())
        fields = ("is_tokenizer", "part", "engines", "network", "options", "attached")
        components = {name: [entry.get(field) for field in fields] for name, entry in bundle.components.items()}
        return [bundle.document[field] for field in ("model", "layout", "family")], components

    migrated = record()
    upgraded.run("-n", "2", "bundle")
    assert record() == migrated


def test_a_flipped_bit_in_its_bundles_names_is_refused(upgraded):
    assert_every_flipped_bit_shows(upgraded.artifact("bundle"), names_only=True)


def test_its_bundle_is_replaced_around_the_users_files(upgraded):
    mine, bundle = UserFiles(), upgraded.artifact("bundle")
    for name in ("upscaler/model.onnx", "models/loras/ink.safetensors", "tokenizer/tokenizer.json"):
        mine.file(bundle / name)
    upgraded.run("-n", "2", "bundle", "engines_only=true")
    assert not (bundle / "unet" / "weights.pb").exists()
    upgraded.run("clean", "bundle")
    assert mine.harmed() == []
    assert {path.name for path in bundle.glob("[!.]*")} == {"upscaler", "models", "tokenizer"}


@pytest.fixture(scope="session")
def made_by_second_release(made_once, pipeline):
    """It has a bundle of format 1 in `plain`, and one of format 2 in `served`."""

    def write(folder):
        old = at(folder, checked_out(made_once, SECOND_RELEASE))
        old.settings(
            f"source = '{pipeline('ddpm')}'\nbackend = 'onnxruntime'\n"
            f"[models.tuned]\nsource = '{pipeline('ddpm', 1)}'\n"
        )
        old.run("bundle", "out=plain")
        old.run("bundle", "out=served", "runtime_weights=true", "include=tuned")

    return made_once("by-second-release", write)


@pytest.mark.parametrize(
    ("out", "settings"), [("plain", []), ("served", ["runtime_weights=true", "include=tuned"])], ids=["1", "2"]
)
def test_the_second_releases_bundles_load_and_are_replaced_and_cleaned(made_by_second_release, tmp_path, out, settings):
    project, mine = at(shutil.copytree(made_by_second_release, tmp_path / "upgraded")), UserFiles()
    before = denoised(bundle := project.folder / out)
    assert_every_flipped_bit_shows(bundle, names_only=True)
    assert not [task for task in project.run("bundle", f"out={out}", *settings).ran if task.startswith("compile")]
    project.run("clean", "bundle", f"out={shutil.copytree(bundle, tmp_path / 'copy')}")
    assert list((tmp_path / "copy").iterdir()) == []

    mine.file(bundle / "upscaler" / "model.onnx")
    project.run("bundle", f"out={out}", "engines_only=true", "runtime_weights=true")
    assert {path.name for path in bundle.glob("[!.]*/")} == {"scheduler", "unet", "upscaler"}
    outputs = [np.frombuffer(result, np.float32) for result in (before, denoised(bundle))]
    assert reference.relative_error(*outputs) < 1e-4
    project.run("clean", f"out={out}")
    assert (mine.harmed(), [path.name for path in bundle.glob("[!.]*")]) == ([], ["upscaler"])


@pytest.mark.parametrize(("out", "model", "seed"), [("plain", "default", 0), ("served", "tuned", 1)], ids=["1", "2"])
def test_the_second_releases_bundles_give_pipelines(made_by_second_release, pipeline, out, model, seed):
    ours = modelkiln.pipeline(model, bundle=made_by_second_release / out, scheduler="ddim")
    pipes = ours, drawing.theirs(pipeline("ddpm", seed), "DDIMPipeline")
    pictures = (pipe(num_inference_steps=3, generator=torch.Generator().manual_seed(0)).images[0] for pipe in pipes)
    drawing.assert_same_picture(*map(np.array, pictures))


def test_the_releases_bundles_have_no_answers_and_a_broken_customer_of_one_is_kept(
    made_by_second_release, upgraded, tmp_path
):
    project = at(shutil.copytree(made_by_second_release, tmp_path / "second"))
    for bundle in (upgraded.artifact("bundle"), project.folder / "served"):
        assert "has no answers for it" in project.refusal("verify", f"bundle={bundle}")
    before = run_on_noise(modelkiln.load("tuned/unet", bundle=project.folder / "served"))
    with (project.folder / "modelkiln.toml").open("a") as settings:
        settings.write("unet = './gone'\n")
    result = project.attempt("--continue", "bundle", "out=served", "runtime_weights=true", "include=tuned")
    assert "Model 'tuned' keeps its last good weights" in result.err
    assert json.loads((project.folder / "served" / "bundle.json").read_text())["format"] == 3
    assert run_on_noise(modelkiln.load("tuned/unet", bundle=project.folder / "served")) == before


def test_the_second_releases_engines_are_not_compiled_again(made_once, pipeline, tmp_path):
    old = at(tmp_path, checked_out(made_once, SECOND_RELEASE))
    (tmp_path / "few.toml").write_text("prompts = ['the', '" + "the " * 80 + "']\nsteps = 2\nheight = 64\nwidth = 64\n")
    old.settings(f"source = '{pipeline('sd2')}'\nbackend = 'onnxruntime'\ncalibration_prompts = 'few.toml'\n")
    tasks = ["compile:unet_int8", "compile:text_encoder_fp32", "compile:vae_decoder_fp32"]
    old.run("-n", "2", *tasks)
    assert {task.partition(":")[0] for task in at(tmp_path).run("-n", "2", *tasks).ran} <= {
        "trace",
        "calibrate",
        "optimize",
    }


def test_the_second_releases_video_decoder_runs_and_refuses_tiles_that_it_would_clamp(made_once, pipeline, tmp_path):
    def brighten(tensors):
        tensors["decoder.conv_out.weight"] *= 3

    source = shutil.copytree(pipeline("wan"), tmp_path / "model")
    edit_tensors(source / "vae" / "diffusion_pytorch_model.safetensors", brighten)
    old = at(tmp_path, checked_out(made_once, SECOND_RELEASE))
    old.run(
        "-n", "2", "bundle", "source=model", "backend=onnxruntime", "height=64", "width=96", "frames=5", "out=served"
    )
    ours = modelkiln.pipeline(bundle=tmp_path / "served")
    drawing.assert_same_picture(drawing.drawn(ours, "the"), drawing.drawn(drawing.theirs(source), "the", num_frames=5))
    ours.vae.enable_tiling(48, 48, 32, 32)
    with pytest.raises(modelkiln.KilnError, match="Bundle the model again, or turn tiling off"):
        drawing.drawn(ours, "the")


def test_what_the_second_release_left_when_it_was_killed_is_removed(made_by_second_release, made_once, tmp_path):
    folder = shutil.copytree(made_by_second_release, tmp_path / "upgraded")
    old = at(folder, checked_out(made_once, SECOND_RELEASE))
    old.program, bundle = killed_at("subprocess.Popen", 1, ".partial"), ["bundle", "out=served", "include=tuned"]
    for arguments in (bundle, ["export:unet_fp32"]):
        assert old.attempt("-a", "-s", *arguments, "runtime_weights=true").code == -signal.SIGKILL
    assert len(list(folder.rglob("*.partial*"))) == 2
    at(folder).run(*bundle, "runtime_weights=true")
    assert list(folder.rglob("*.partial*")) == []


def test_list_and_inspect_know_its_artifacts_and_give_the_true_reason(upgraded):
    rows = upgraded.listing()
    # Nothing shows which weights its picture is of, so that keeps its name and a new one is drawn.
    assert rows["sample"]["state"] == "missing"
    for task in {*CHAIN, *BUILT} - {"sample"}:
        assert (rows[task]["state"], "an earlier version of modelkiln" in rows[task]["reason"]) == ("stale", True)
    (other,) = upgraded.listing("backend=tensorrt-rtx")[TASK]["other_engines"]
    assert (other["path"].endswith(ENGINE), "an earlier version" in other["reason"]) == (True, True)
    assert "verify, engine: passed" in upgraded.run("inspect", "unet_fp32").out
    assert "the lighthouse" in upgraded.run("graph", "--format", "html").out


def test_gc_and_clean_know_its_artifacts_and_cache_entries(upgraded):
    def left(folder):
        return [name for name in files(upgraded.folder / folder) if not re.search(r"\.lock$|^slots|\.running-", name)]

    cached = set(left("cache/v1"))
    assert {"graphs", "conversions", "memo"} <= {name.partition("/")[0] for name in cached}
    upgraded.run("gc", "--days", "0")
    assert [
        name for name in left("artifacts") if re.search(r"weights\.pb|onnxruntime-cpu", name) and "bundle" not in name
    ] == []
    assert cached & set(left("cache/v1")) == set()
    upgraded.run("clean")
    assert left("artifacts") == []


ADDED_KEYS = {"stats", "runtime_weights", "by_token", "median_token"}
ADDED_TABLES = {("answers",), ("engines", 0, "memory"), ("engines", 0, "weights")}


def outline(value, path=()):
    """The paths to a JSON value's keys, at every depth."""
    items = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    return {path}.union(*(outline(each, (*path, key)) for key, each in items))


def assert_only_adds(our_json, released_json):
    ours, released = outline(json.loads(our_json)), outline(json.loads(released_json))
    assert released <= ours
    assert {path[-1] for path in ours - released if ADDED_TABLES.isdisjoint([path[:1], path[:3]])} <= ADDED_KEYS


def test_building_over_its_files_gives_the_same_files_tensors_and_json(upgraded, made_by_release, release):
    assert set(CHAIN) <= set(upgraded.run("-n", "2", *BUILT).ran)
    assert upgraded.run(*BUILT).ran == []
    old, new = made_by_release / "artifacts", upgraded.folder / "artifacts"
    names = [name for name in files(old) if not name.endswith(".log")]
    added = [name for name in files(new) if name not in names]
    assert set(names) <= set(files(new))
    answers = [name for name in added if name.startswith("default/bundle/unet/answers/")]
    assert len(answers) == 2
    # A picture's name now has its weights in it.
    picture, _ = (name for name in added if not name.endswith((".log", "host.pb", ".modelkiln-bundle.json", *answers)))
    for name in names:
        if name.endswith(("weights.pb", "layout.json", "model_index.json", "scheduler_config.json")):
            assert (new / name).read_bytes() == (old / name).read_bytes(), name
        elif name.endswith("bundle.json"):
            first, second = (json.loads((each / name).read_text()) for each in (old, new))
            assert (first["format"], second["format"]) == (1, BUNDLE_FORMAT)
            assert all(each.items() <= second["components"][key].items() for key, each in first["components"].items())
        elif name.endswith(".onnx"):
            first, second = (onnx.load(each / name, load_external_data=False).graph for each in (old, new))
            assert (list(first.input), list(first.output)) == (list(second.input), list(second.output)), name
        elif name.endswith(("checkpoint.json", ".verify.json")):
            assert_only_adds(*((folder / name).read_text() for folder in (new, old)))
        elif name.endswith(".png"):
            assert psnr(Image.open(new / picture), Image.open(old / name)) >= 60

    theirs = at(shutil.copytree(made_by_release, upgraded.folder.with_name("theirs")), release)
    for command in (
        ["inspect", "--json", "unet_fp32"],
        ["plan", "--json", "compile:text_encoder_fp16"],
        ["list", "--json"],
    ):
        assert_only_adds(*(each.run(*command).out for each in (upgraded, theirs)))


@pytest.mark.parametrize(
    "settings",
    [
        "backend=tensorrt-rtx target=sm89,sm86+sm120 batch=1,2,4 exhaustive_tune=true workspace_gb=2",
        "backend=migraphx target=ref quantize=true fast_math=false sequence_length=90 opset=19",
        "backend=tensorrt-rtx precision=bf16 height=128 optimization_level=1",
    ],
)
@pytest.mark.parametrize("name", ["sd1", "sdxl", "flux_schnell"])
def test_tasks_and_their_paths_are_the_same(empty, release, pipeline, name, settings):
    def paths(workspace):
        rows = workspace.listing(f"source={pipeline(name)}", *settings.split())
        return [(task, row["outputs"]) for task, row in rows.items()]

    assert paths(empty) == paths(at(empty.folder, release)) != []


def test_its_settings_and_functions_are_all_there(release):
    code = "import modelkiln, modelkiln.config.load as c; print(*c.COMMAND_LINE_KEYS); print(*modelkiln.__all__)"
    printed = subprocess.check_output([sys.executable, "-c", code], env={"PYTHONPATH": release / "tasks"}, text=True)
    settings, functions = map(str.split, printed.splitlines())
    assert set(settings) <= set(command_line_keys())
    assert all(callable(getattr(modelkiln, name)) for name in functions)


def test_its_dodo_files_and_table_of_commands_work(kiln, release):
    kiln.program = [BIN / "doit"]
    shutil.copy(release / "pyproject.toml", kiln.folder)
    shutil.copy(release / "examples" / "deploy" / "dodo.py", kiln.folder)
    assert kiln.run("deploy").ran == ["deploy"]
    assert kiln.run("plan", "deploy").out.startswith("Nothing to do: 5 tasks")
    # A dodo.py sees every task, and may change one.
    (kiln.folder / "dodo.py").write_text(
        (release / "dodo.py").read_text().replace("yield from modelkiln.tasks()", f"""for task in modelkiln.tasks():
        yield task | ({{"task_dep": ["train"]}} if task["basename"] == {CHAIN[0]!r} else {{}})
    yield {{"basename": "train", "actions": ["true"]}}""")
    )  # fmt: skip
    assert kiln.run(TASK).ran == ["train"]


def test_its_lock_file_keeps_its_pins(empty, release, pipeline, tmp_path):
    with Hub() as hub:
        pinned = hub.publish("acme/tiny", pipeline("sd2"))
        environment = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "hub", "NO_PROXY": "127.0.0.1"}
        old = at(empty.folder, release)
        for workspace in (old, empty):
            workspace.env |= environment | {"HF_HUB_OFFLINE": 0}
        old.run("checkpoint:unet", "source=acme/tiny")
        lock = (empty.folder / "modelkiln.lock").read_bytes()
        hub.publish("acme/tiny", pipeline("sd2", seed=1))
        empty.run("export:unet_fp16", "source=acme/tiny")
        report = json.loads(empty.run("inspect", "--json", "unet_fp16", "source=acme/tiny").out)
        hub.shutdown()
    assert (report["provenance"]["commit"], (empty.folder / "modelkiln.lock").read_bytes()) == (pinned, lock)


def test_inspect_reads_the_bundles_and_engines_of_both_releases(upgraded, made_by_second_release):
    for project in (upgraded.folder, made_by_second_release):
        bundle = next(project.rglob("bundle.json")).parent
        assert "did not record its version" in upgraded.run("inspect", str(bundle)).out
        assert "earlier release" in upgraded.refusal("bundle", f"merge={bundle},other", "out=merged")
        engine = next(project.glob("artifacts/default/unet_*/onnxruntime-cpu/*.onnx"))
        assert json.loads(upgraded.run("inspect", "--json", str(engine)).out)["versions"]["onnxruntime"]
        assert "not recorded" in upgraded.run("inspect", str(engine)).out
