"""list, clean and the default task."""

import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from support.workspace import CHAIN, ENGINE, TASK, files


def test_list_has_a_row_for_each_artifact(kiln):
    lines = kiln.run("list").out.splitlines()
    assert lines[0].split() == ["task", "checkpoint", "trace", "export", "optimize", "compile", "size"]
    rows = {line.split()[0]: line.split()[1:] for line in lines[1:]}
    assert rows[TASK][:5] == ["fresh"] * 5
    assert rows[TASK][6] == "MB"
    assert rows["compile:unet_bf16"] == ["fresh", *["missing"] * 4, "-"]
    assert len(rows) == 1 + 4 * 3
    assert max(map(len, lines)) <= 80


def test_list_json_and_its_filter(kiln):
    engine = kiln.artifact("unet_fp16") / ENGINE
    assert kiln.listing(TASK) == {
        TASK: {"task": TASK, "state": "fresh", "reason": "up to date", "outputs": [str(engine), f"{engine}.data"]}
    }


def test_list_shows_what_was_built_from_a_source_that_is_gone(kiln):
    shutil.rmtree(kiln.folder / "model")
    assert kiln.states() == dict.fromkeys(CHAIN, "stale")
    assert "does not exist" in kiln.refusal("list")


@pytest.mark.parametrize("command", [["list"], [TASK]])
def test_planning_imports_no_heavy_library(kiln, command):
    kiln.env["PYTHONPROFILEIMPORTTIME"] = 1
    imported = {line.rpartition("|")[2].strip() for line in kiln.run(*command).err.splitlines()}
    assert "doit" in imported
    assert not imported & {"torch", "numpy", "onnx", "onnxruntime", "diffusers", "transformers", "huggingface_hub"}


def test_clean_removes_one_tasks_files(kiln):
    before = files(kiln.folder)
    assert "would remove" in kiln.run("clean", "--dry-run", TASK).out
    assert files(kiln.folder) == before
    assert {line.split()[2] for line in kiln.run("clean", TASK).out.splitlines()} == {"removing"}
    assert files(kiln.folder) == [file for file in before if "onnxruntime-cpu" not in file]
    assert kiln.run(TASK).ran == [TASK]


@pytest.mark.parametrize("source_is_gone", [False, True])
def test_clean_removes_only_what_we_made(kiln, source_is_gone):
    theirs = ["default/unet_fp16/notes.txt", "default/unet_fp16/onnxruntime-cpu/mine.onnx"]
    for name in theirs:
        (kiln.folder / "artifacts" / name).write_text("mine")
    if source_is_gone:
        shutil.rmtree(kiln.folder / "model")
    kiln.run("clean")
    assert [file for file in files(kiln.folder / "artifacts") if not file.endswith(".lock")] == theirs


@pytest.mark.parametrize("arguments", [[], ["export:mine/model"], ["--dry-run"]], ids=str)
def test_clean_leaves_a_file_that_only_has_the_name_of_ours(empty, arguments):
    (folder := empty.folder / "models" / "mine" / "model").mkdir(parents=True)
    for name in ("model.onnx", "model.onnx.log", "weights.pb"):
        (folder / name).write_text("mine")
    empty.settings('artifacts = "models"\n[models.mine]\nsource = "models/mine/model/model.onnx"\n')
    before = files(empty.folder)
    assert "leaving models/mine/model/model.onnx," in empty.run("clean", *arguments).out
    assert files(empty.folder) == before


def test_clean_leaves_an_output_that_was_replaced(kiln):
    (graph := kiln.artifact("unet_fp16") / "model.opt.onnx").write_text("edited by hand")
    assert "leaving" in kiln.run("clean").out
    assert [file for file in files(kiln.folder / "artifacts") if not file.endswith(".lock")] == [
        "default/unet_fp16/model.opt.onnx"
    ]
    assert graph.read_text() == "edited by hand"


@pytest.mark.slow
def test_the_miniature_builds_every_component_in_an_empty_folder(empty):
    result = empty.run("-n", "2", "backend=onnxruntime")
    assert result.out.count("built-in miniature") == 1
    networks = ("text_encoder", "unet", "vae_decoder", "vae_encoder")
    assert {task for task in result.ran if task.startswith("compile")} == {f"compile:{name}_fp32" for name in networks}
    assert empty.run("compile", "backend=onnxruntime").ran == []

    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(pytest.importorskip("onnxruntime_extensions").get_library_path())
    tokenizer = onnxruntime.InferenceSession(empty.artifact("tokenizer") / "model.onnx", options)
    (ids,) = tokenizer.run(["input_ids"], {"text": np.array(["the"])})
    assert ids.tolist() == [[516, 513, *[517] * 75]]
    encoder = onnxruntime.InferenceSession(empty.artifact("text_encoder_fp32") / "onnxruntime-cpu" / "model_fp32.onnx")
    assert encoder.run(["last_hidden_state"], {"input_ids": ids})[0].shape == (1, 77, 32)


def test_a_tokenizer_is_rebuilt_for_a_new_vocabulary_but_not_for_new_line_ends(kiln):
    kiln.run("export:tokenizer")
    merges = kiln.folder / "model" / "tokenizer" / "merges.txt"
    merges.write_bytes(merges.read_bytes().replace(b"\n", b"\r\n"))
    assert kiln.run("export:tokenizer").ran == []
    assert kiln.states("padding=false")["export:tokenizer"] == "stale"
    merges.write_text("#version: 0.2\nt h\n")
    assert kiln.run("export:tokenizer").ran == ["checkpoint:tokenizer", "export:tokenizer"]


def test_a_process_that_a_worker_spawns_does_not_become_a_worker():
    """multiprocessing imports its parent's main module, and `bench` would wait for ever."""
    command = [sys.executable, "-c", "import modelkiln.worker"]
    subprocess.run(command, stdin=subprocess.DEVNULL, start_new_session=True, check=True)
