"""Each change rebuilds what it affects, and nothing else. These run the real command."""

import json
import os
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from modelkiln.builder.scan import Scan
from modelkiln.config.load import load_project
from modelkiln.plan import Plan
from support import miniatures
from support.workspace import (
    BIN,
    CHAIN,
    CHECKOUT,
    DAMAGE,
    ENGINE,
    NEW_WEIGHTS,
    TASK,
    edit_json,
    edit_tensors,
    flip_last_byte,
    manifest,
    new_cache,
    set_value,
    write_script,
)


def test_nothing_changed(kiln):
    assert kiln.run(TASK).ran == []
    assert {kiln.states()[task] for task in CHAIN} == {"fresh"}


def test_files_touched(kiln):
    kiln.run(TASK)
    for file in kiln.folder.rglob("*"):
        os.utime(file)
    assert kiln.run(TASK).ran == []


def test_project_moved_and_cache_lost(kiln, tmp_path):
    kiln.folder = kiln.folder.rename(tmp_path / "déplacé ici")
    kiln.env["MODELKILN_CACHE_DIR"] = tmp_path / "new cache"
    assert kiln.run(TASK).ran == []


def test_one_value_changed_among_several_components(kiln):
    tasks = [TASK, "compile:text_encoder_fp32"]
    kiln.run(*tasks)
    set_value(kiln.unet, "conv_in.bias", 0.5)

    rows = kiln.listing()
    assert [task for task, row in rows.items() if row["state"] == "stale"] == NEW_WEIGHTS
    assert rows["export:unet_fp16"]["reason"].startswith("1 of ")
    info = kiln.attempt("info", TASK)
    assert (info.code, info.out.splitlines()[0]) == (1, f"{TASK} is stale: weights changed")

    assert kiln.run(*tasks).ran == NEW_WEIGHTS
    assert kiln.run(*tasks).ran == []
    assert kiln.run("info", TASK).out.startswith(f"{TASK} is fresh")


def test_value_changed_with_size_and_mtime_kept(kiln):
    kiln.run(TASK)
    before = kiln.unet.stat()
    with kiln.unet.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\0\0\0\x3f")
    os.utime(kiln.unet, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert kiln.run(TASK).ran == NEW_WEIGHTS


def test_older_checkpoint_restored(kiln, tmp_path):
    weights = kiln.artifact("unet_fp16") / "weights.pb"
    first, backup = weights.read_bytes(), shutil.copy2(kiln.unet, tmp_path)
    set_value(kiln.unet, "conv_in.bias", 0.5)
    kiln.run(TASK)
    assert weights.read_bytes() != first
    shutil.copy2(backup, kiln.unet)
    assert kiln.run(TASK).ran == NEW_WEIGHTS
    assert weights.read_bytes() == first


def test_symlink_repointed(kiln, tmp_path):
    old, new = kiln.unet.rename(tmp_path / "old"), shutil.copy(tmp_path / "old", tmp_path / "new")
    set_value(new, "conv_in.bias", 0.5)
    kiln.unet.symlink_to(old)
    assert kiln.run(TASK).ran == []
    kiln.unet.unlink()
    kiln.unet.symlink_to(new)
    assert kiln.run(TASK).ran == NEW_WEIGHTS


def shard(folder, tensors, count):
    for file in folder.glob("diffusion_pytorch_model*"):
        file.unlink()
    weight_map = {name: f"diffusion_pytorch_model-{index % count}.safetensors" for index, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def test_shards_added_and_removed(kiln):
    tensors, folder = load_file(kiln.unet), kiln.unet.parent
    shard(folder, tensors, 2)
    assert kiln.run(TASK).ran == []
    tensors["conv_in.bias"][0] = 0.5
    shard(folder, tensors, 3)
    assert kiln.run(TASK).ran == NEW_WEIGHTS
    (folder / "diffusion_pytorch_model-1.safetensors").unlink()
    assert kiln.states()[TASK] == "stale"
    assert "diffusion_pytorch_model-1.safetensors is missing" in kiln.refusal(TASK)


def test_a_tensor_that_the_graph_does_not_use_rebuilds_no_weights(kiln):
    edit_tensors(kiln.unet, lambda tensors: tensors.update(alphas_cumprod=tensors["conv_in.bias"].copy()))
    assert kiln.run(TASK).ran == ["checkpoint:unet"]


def test_config_reformatted_or_respelt(kiln):
    file = kiln.unet.with_name("config.json")
    config = json.loads(file.read_text()) | {"_name_or_path": "/elsewhere", "act_fn": "silu", "torch_dtype": "half"}
    text = json.dumps(dict(reversed(config.items())), indent=4).replace("\n", "\r\n")
    file.write_bytes(text.encode("utf-8-sig"))
    assert kiln.run(TASK).ran == []


@pytest.mark.slow
def test_config_edited(kiln):
    edit_json(kiln.unet.with_name("config.json"), norm_eps=1e-3)
    assert kiln.listing()["trace:unet_fp16"]["reason"] == "config.norm_eps default → 0.001"
    assert kiln.run(TASK).ran == ["checkpoint:unet", "trace:unet_fp16", "optimize:unet_fp16", TASK]


@pytest.mark.slow
def test_a_new_layout_removes_the_old_weights_before_its_graph_appears(kiln):
    assert kiln.run("trace:unet_fp16", "keep_fp32=conv_in").ran == ["trace:unet_fp16"]
    folder = kiln.artifact("unet_fp16")
    assert not (folder / "weights.pb").exists()
    assert not (folder / "model.opt.onnx").exists()
    assert kiln.run(TASK, "keep_fp32=conv_in").ran == CHAIN[2:]


@pytest.mark.parametrize(
    ("setting", "not_fresh"),
    [
        ("opset=19", CHAIN[1:]),
        ("keep_fp32=conv_out", CHAIN[1:]),
        ("clip_skip=1", []),
        ("opset=18", []),
        ("height=768", []),  # ONNX Runtime's engine takes any size.
        ("memory_gb=4", []),
    ],
)
def test_one_setting_changed(kiln, setting, not_fresh):
    states = kiln.states(setting)
    assert [task for task in CHAIN if states[task] != "fresh"] == not_fresh


@pytest.mark.slow
@pytest.mark.backend("migraphx")
def test_new_backend_size_or_option_compiles_only_and_engines_stand_side_by_side(kiln):
    variants = [[], ["height=72"], ["batch=1"], ["sequence_length=20"], ["exhaustive_tune=true"]]
    kiln.settings('source = "model"\nbackend = "migraphx"\ntarget = "ref"\nheight = 64\nwidth = 64\n')
    for settings in variants:
        assert kiln.run(TASK, *settings).ran == [TASK]
    for settings in variants:
        assert kiln.run(TASK, *settings).ran == []
    assert sorted(file.name for file in kiln.artifact("unet_fp16").glob("migraphx-ref/*.mxr")) == [
        "model_b1_h64_w64_l77_fp16.mxr",
        "model_b2_h64_w64_l20_fp16.mxr",
        "model_b2_h64_w64_l77_fp16.mxr",
        "model_b2_h64_w64_l77_fp16_exh.mxr",
        "model_b2_h72_w64_l77_fp16.mxr",
    ]


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
def test_another_gpu_compiles_only(kiln, tmp_path):
    def put_in(capability):
        write_script(tmp_path / "bin" / "nvidia-smi", f"echo 'GPU-1234, {capability}, NVIDIA GeForce'")

    kiln.env["PATH"] = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
    task, backend = "compile:text_encoder_fp32", "backend=tensorrt-rtx"
    put_in("8.9")
    kiln.run(task, backend)
    put_in("8.6")
    assert kiln.run(task, backend).ran == [task]
    assert kiln.run(task, backend, "target=sm86,sm89").ran == []
    assert kiln.run(task, backend, "target=sm86,sm120").out.count(".plan") == 2


def test_compiler_version_changed(kiln):
    kiln.pretend_version("onnxruntime", "99.0")
    result = kiln.run(TASK)
    assert result.ran == [TASK]
    assert "→ 99.0" in result.out


@pytest.mark.parametrize("library", ["torch", "diffusers"])
def test_library_version_changed(kiln, library):
    kiln.pretend_version(library, "99.0")
    assert kiln.listing()["trace:unet_fp16"]["reason"].startswith(library)


def test_the_safety_checkers_graph_depends_on_both_libraries(pipeline, tmp_path):
    (trace,) = Plan(load_project(tmp_path, {"source": pipeline("sd1")})).tasks["trace:safety_checker_fp16"].steps
    assert {"diffusers", "transformers"} <= set(Scan().action(trace).inputs)


def test_transformers_version_leaves_the_unet_alone(kiln):
    kiln.pretend_version("transformers", "99.0")
    assert kiln.run(TASK).ran == []


def test_null_in_a_config_is_not_its_default(kiln):
    edit_json(kiln.unet.with_name("config.json"), mid_block_type=None)
    assert kiln.listing()["trace:unet_fp16"]["reason"] == "config.mid_block_type default → null"


def test_tensors_that_come_and_go_are_not_counted_as_changed(kiln):
    count = len(load_file(kiln.unet))
    save_file({"other": load_file(kiln.unet)["conv_in.bias"]}, kiln.unet)
    assert kiln.listing()["checkpoint:unet"]["reason"].startswith(f"1 tensor added, {count} tensors removed")


@pytest.mark.slow
def test_new_layout_of_the_same_weights_is_not_called_new_weights(kiln):
    kiln.run("optimize:unet_fp16", "keep_fp32=conv_in")
    assert kiln.listing("keep_fp32=conv_in")[TASK]["reason"] == "graph changed"


@pytest.mark.parametrize(
    "damage", ["edited", *(pytest.param(d, marks=pytest.mark.slow) for d in ("truncated", "deleted"))]
)
@pytest.mark.parametrize(
    ("file", "task"),
    [
        ("../unet/checkpoint.json", "checkpoint:unet"),
        ("model.onnx", "trace:unet_fp16"),
        ("layout.json", "trace:unet_fp16"),
        ("weights.pb", "export:unet_fp16"),
        ("weights.pb.manifest.json", "export:unet_fp16"),
        ("model.opt.onnx", "optimize:unet_fp16"),
        (ENGINE + ".data", TASK),
    ],
)
def test_output_damaged(kiln, file, task, damage):
    kiln.run(TASK)
    path = kiln.artifact("unet_fp16") / file
    sound = path.read_bytes()
    DAMAGE[damage](path)
    assert kiln.run(TASK).ran == [task]
    assert file.endswith("manifest.json") or path.read_bytes() == sound


def test_second_checkpoint_of_one_architecture_is_not_traced(kiln, pipeline):
    shutil.copytree(pipeline("sd2", seed=1), kiln.folder / "anime")
    kiln.settings('source = "model"\nbackend = "onnxruntime"\n[models.anime]\nsource = "anime"\n')
    kiln.run("compile:anime/unet_fp16")
    first, second = kiln.artifact("unet_fp16"), kiln.artifact("unet_fp16", "anime")
    for graph in ("model.onnx", "model.opt.onnx"):
        assert manifest(second / graph)["stats"]["cached"]
        assert (second / graph).read_bytes() == (first / graph).read_bytes()
    assert (second / "weights.pb").read_bytes() != (first / "weights.pb").read_bytes()
    assert kiln.run(TASK).ran == []


def test_a_damaged_cache_entry_is_made_again(kiln, tmp_path):
    kiln.env["MODELKILN_CACHE_DIR"] = new_cache(tmp_path / "cache")
    graph = kiln.artifact("unet_fp16") / "model.opt.onnx"
    sound = graph.read_bytes()
    graph.unlink()
    kiln.run(TASK)
    (cached,) = (tmp_path / "cache").rglob("model.opt.onnx")
    flip_last_byte(cached)
    graph.unlink()
    kiln.run(TASK)
    assert graph.read_bytes() == cached.read_bytes() == sound


def test_swapping_the_controlnet_rebuilds_only_the_controlnet(build, pipeline):
    def ran(seed):
        names = []
        for component in ("controlnet", "unet_controlled"):
            build(f"optimize:{component}_fp32", source=pipeline("sd1"), controlnet=pipeline("sd1", seed) / "controlnet")
            names += build.ran
        return names

    ran(seed=0)
    assert ran(seed=1) == ["checkpoint:controlnet", "export:controlnet_fp32"]


def test_a_change_in_the_vaes_encoder_leaves_its_decoder_alone(build, pipeline, tmp_path):
    vae = shutil.copytree(pipeline("sd1") / "vae", tmp_path / "vae")
    build("optimize:vae_decoder_fp32", vae=vae)
    set_value(miniatures.weights_file(vae), "encoder.conv_in.bias", 0.5)
    build("optimize:vae_decoder_fp32", vae=vae)
    assert build.ran == ["checkpoint:vae_decoder"]


@pytest.mark.parametrize("own_commands", [True, False], ids=["as in the checkout", "a user's dodo.py"])
def test_under_doit_itself_its_database_does_not_matter(kiln, own_commands):
    kiln.program = [BIN / "doit"]
    for name in ["dodo.py", *["pyproject.toml"] * own_commands]:
        shutil.copy(CHECKOUT / name, kiln.folder)
    assert kiln.run(TASK).ran == []
    set_value(kiln.unet, "conv_in.bias", 0.5)
    assert kiln.run(TASK).ran == NEW_WEIGHTS
    (database,) = kiln.folder.glob(".doit.db*")
    database.write_bytes(b"not a database" * 100)
    assert kiln.run(TASK).ran == []
    database.unlink()
    assert kiln.run(TASK).ran == []


def test_always_execute(kiln):
    engine = kiln.artifact("unet_fp16") / ENGINE
    before = engine.stat().st_mtime_ns
    assert kiln.run("-a", "-s", TASK).ran == [TASK]
    assert engine.stat().st_mtime_ns > before
