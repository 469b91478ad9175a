"""gc frees what is stale or old, and nothing else."""

import os
import shutil
import time

import pytest

from support.processes import start_until_compiling
from support.workspace import ENGINE, SMALL_MXR, TASK, files, new_cache, set_value

ENGINE_FILES = [f"default/unet_fp16/{ENGINE}{suffix}" for suffix in ("", ".data", ".manifest.json")]
WEIGHTS_FILES = [f"default/unet_fp16/weights.pb{suffix}" for suffix in ("", ".manifest.json")]


@pytest.fixture(autouse=True)
def cache(kiln, tmp_path):
    kiln.env["MODELKILN_CACHE_DIR"] = new_cache(tmp_path / "cache")
    return tmp_path / "cache" / "v1"


def removed_by(kiln, *arguments):
    before = files(kiln.folder / "artifacts")
    kiln.last = kiln.run("gc", *arguments).out
    return sorted(name for name in set(before) - set(files(kiln.folder / "artifacts")) if not name.endswith(".log"))


def test_what_is_fresh_stays_under_any_budget(kiln):
    assert removed_by(kiln, "--max-size", "0") == []
    assert "That is over 0 B" in kiln.last


def test_stale_files_go_after_a_dry_run_and_the_users_stay(kiln):
    (kiln.artifact("unet_fp16") / "onnxruntime-cpu" / "mine.onnx").write_text("mine")
    set_value(kiln.unet, "conv_in.bias", 0.5)
    assert removed_by(kiln, "--dry-run") == []
    foretold = kiln.last
    assert removed_by(kiln) == ENGINE_FILES + WEIGHTS_FILES
    assert kiln.last == foretold.replace("would remove", "removed").replace("Would free", "Freed")
    assert kiln.run(TASK).ran == ["checkpoint:unet", "export:unet_fp16", TASK]


def test_a_budget_takes_the_oldest_and_no_more(kiln, cache):
    set_value(kiln.unet, "conv_in.bias", 0.5)
    assert removed_by(kiln, "--max-size", "1GB") == []
    # The user cache counts too, and has as many answers as the tests before this one have asked for.
    counted = [*(kiln.folder / "artifacts").rglob("*"), *cache.glob("answers/*/*")]
    total = sum(file.stat().st_size for file in counted if "manifest" not in file.name)
    assert removed_by(kiln, "--max-size", f"{total - 500_000}B") == WEIGHTS_FILES


def test_what_is_only_in_doubt_stays(kiln):
    shutil.move(kiln.folder / "model", kiln.folder / "unmounted")
    assert removed_by(kiln, "--max-size", "0") == []


def test_a_file_that_the_user_put_in_an_engines_place_stays(kiln):
    (kiln.artifact("unet_fp16") / ENGINE).write_text("mine")
    set_value(kiln.unet, "conv_in.bias", 0.5)
    assert removed_by(kiln) == WEIGHTS_FILES


@pytest.mark.backend("migraphx")
@pytest.mark.slow
def test_an_engine_for_other_settings_goes_only_once_it_is_stale(kiln):
    kiln.run(TASK, *SMALL_MXR)
    assert removed_by(kiln) == []
    set_value(kiln.unet, "conv_in.bias", 0.5)
    kiln.run(TASK)
    assert [name.rpartition(".")[2] for name in removed_by(kiln)] == ["mxr", "json"]


@pytest.mark.slow
def test_cache_entries_go_by_their_last_use(kiln, cache):
    def age(days):
        for file in cache.rglob("*"):
            os.utime(file, (time.time() - days * 86_400,) * 2)

    def use():
        (kiln.artifact("unet_fp16") / "model.opt.onnx").unlink()
        kiln.run(TASK)

    use()
    (entry,) = (cache / "graphs").iterdir()
    for theirs in (entry / "notes.txt", cache / "graphs" / "mine.onnx", cache / "memo" / "mine.json"):
        theirs.write_text("mine")
    age(40)
    use()
    kiln.run("gc")
    assert (entry / "model.opt.onnx").exists()
    age(40)
    kiln.run("gc")
    assert [name for name in files(cache / "graphs") if ".lock" not in name] == [f"{entry.name}/notes.txt", "mine.onnx"]
    assert (cache / "memo" / "mine.json").exists()


@pytest.mark.backend("migraphx")
def test_nothing_is_taken_from_a_running_build_but_a_killed_one_holds_nothing(kiln, driver):
    process = start_until_compiling(kiln, driver, TASK)
    assert removed_by(kiln, "--max-size", "0") == []
    assert "that a running build may need" in kiln.last
    process.kill()
    kiln.finish(process)
    assert ENGINE_FILES[0] in removed_by(kiln)


@pytest.mark.slow
def test_a_model_that_the_settings_no_longer_name_goes_only_when_asked(kiln):
    artifacts = kiln.folder / "artifacts"
    for name in ("old", "borrowed"):
        shutil.copytree(artifacts / "default", artifacts / name)
    (artifacts / "old" / "unet_fp16" / "model.opt.onnx").write_text("edited by hand")
    (artifacts / "notes").mkdir()
    (artifacts / "notes" / "mine.txt").write_text("mine")
    kiln.settings(
        "source = 'model'\nbackend = 'onnxruntime'\n[models.graph]\nsource = 'artifacts/borrowed/unet_fp16/model.onnx'"
    )
    others = [name for name in files(artifacts) if not name.startswith("old/")]
    assert removed_by(kiln, "--max-size", "0") == []
    assert "Left 1 model that the settings do not name" in kiln.last
    assert removed_by(kiln, "--unnamed", "--dry-run") == []
    kiln.run("gc", "--unnamed", "--max-size", "1TB")
    assert set(files(artifacts)) - {"old/unet_fp16/.lock"} == {*others, "old/unet_fp16/model.opt.onnx"}


def test_an_unnamed_models_folder_goes_with_its_last_file(kiln):
    kiln.settings("[models.anime]\nsource = 'model'\n")
    kiln.run("gc", "--unnamed")
    assert list((kiln.folder / "artifacts").iterdir()) == []
