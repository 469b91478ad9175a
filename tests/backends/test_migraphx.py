"""How MIGraphX is found, told and read. A stand-in for its C library checks only our own logic."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import onnx.parser
import pytest

from modelkiln.backends import all_backends, buffers, devices
from modelkiln.backends.base import EngineKind, Job
from modelkiln.backends.migraphx import backend as migraphx
from modelkiln.backends.migraphx.attention import has_fp32_attention
from modelkiln.backends.migraphx.installation import Installation
from modelkiln.errors import KilnError
from modelkiln.live.project import planned
from support.workspace import CHECKOUT, write_script

REF = ["compile:unet_fp16", "backend=migraphx", "target=ref", "height=64", "width=64"]
FUSION = "MIGRAPHX_MLIR_USE_SPECIFIC_OPS"
OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
MIGRAPHX = all_backends()["migraphx"]


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    others = {name: value for name, value in os.environ.items() if not name.startswith(("MIGRAPHX_", OVERRIDE))}
    monkeypatch.setattr(os, "environ", others)


def test_attention_is_fused_where_there_are_matrix_instructions_unless_the_user_says_otherwise():
    variables = MIGRAPHX.variables
    for target in ("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201"):
        assert variables(target) == {FUSION: "attention"}
    for target in ("ref", "gfx900", "gfx906", "gfx90c", "gfx1012", "gfx1030", "gfx1032"):
        assert variables(target) == {}
    os.environ |= {FUSION: "~attention", "MIGRAPHX_TRACE_COMPILE": "1", "MIGRAPHX_OF_A_LATER_RELEASE": "1"}
    assert variables("gfx1100") == {FUSION: "~attention", "MIGRAPHX_OF_A_LATER_RELEASE": "1"}


ATTENTION = """
<ir_version: 10, opset_import: ["": 18]>
attention (float16[2,4,4] x, float[4,4] angles) => (float16[2,4,4] y, float[4,4] turns) {{
    turns = MatMul(angles, angles)
    q = Cast<to = {}>(x) scores = MatMul(q, q) masked = Add(scores, q)
    wide = Cast<to = {}>(masked) shares = Softmax(wide)
    narrow = Cast<to = {last}>(shares) v = Cast<to = {last}>(x) mixed = MatMul(narrow, v) y = Cast<to = 10>(mixed)
}}
"""
FP32, FP16, BF16 = 1, 10, 16


def job_for(folder, target, types=(FP16, FP16, FP16), gpu="some GPU", **options):
    onnx.save(onnx.parser.parse_model(ATTENTION.format(*types[:2], last=types[2])), folder / "graph")
    options = MIGRAPHX.resolve_options(options, "fp16")
    return Job(folder / "graph", folder / "engine", target, {}, options, gpu, variables=MIGRAPHX.variables(target))


@pytest.mark.parametrize(
    ("target", "types", "options", "is_fused"),
    [
        ("gfx1100", (FP16, FP16, FP16), {}, True),
        ("gfx1100", (BF16, FP32, BF16), {}, True),
        ("gfx1100", (FP32, FP32, FP16), {}, False),
        ("gfx1100", (FP16, FP32, FP32), {}, False),
        ("gfx1201", (FP32, FP32, FP32), {}, False),
        ("gfx1201", (FP32, FP32, FP32), {"quantize": True}, True),
        ("gfx90a", (FP32, FP32, FP32), {}, True),
    ],
)
def test_a_radeon_does_not_fuse_attention_whose_products_are_in_fp32(tmp_path, target, types, options, is_fused):
    note = migraphx._set_variables(job_for(tmp_path, target, types, **options))
    assert (os.environ.get(FUSION), note is None) == ("attention" if is_fused else None, is_fused)


def test_the_users_own_request_for_fused_attention_stands_and_has_its_own_key(tmp_path):
    default, os.environ[FUSION] = MIGRAPHX.variables("gfx1100"), "attention"
    job = job_for(tmp_path, "gfx1100", (FP32, FP32, FP32))
    before = dict(os.environ)
    assert (migraphx._set_variables(job), os.environ) == (None, before)
    assert job.variables != default


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "artifact", "is_wide"),
    [
        ("sd1", "unet_fp16", False),
        ("sd2", "unet_fp16", True),
        ("sdxl", "vae_decoder_fp32", True),
        ("flux_union", "text_encoder_2_fp16", False),
        ("flux_dev", "transformer_bf16", False),
    ],
)
def test_fp32_attention_is_found_in_our_graphs(build, pipeline, name, artifact, is_wide):
    assert has_fp32_attention(build(f"optimize:{artifact}", source=pipeline(name)).outputs[0]) == is_wide


@pytest.mark.parametrize(
    ("variables", "found"),
    [
        ({}, "gfx1032, gfx1103"),
        ({OVERRIDE: "10.3.0"}, "gfx1030"),
        ({OVERRIDE: "9.0.10"}, "gfx90a"),
        ({f"{OVERRIDE}_2": "11.0.0"}, "gfx1032, gfx1100"),
        ({f"{OVERRIDE}_0": "11.0.0"}, "gfx1032, gfx1103"),
        ({OVERRIDE: "11.0.0", f"{OVERRIDE}_1": "10.3.0"}, "gfx1030, gfx1100"),
        ({f"{OVERRIDE}_2": "11.0.0", "ROCR_VISIBLE_DEVICES": "1"}, "gfx1100"),
    ],
)
def test_a_gpu_is_what_rocms_override_says(machine, variables, found):
    machine(amd=[100302, 110003], **variables)
    assert devices.describe(devices.amd_gpus()) == found


def test_an_override_counts_only_the_nodes_that_a_container_was_given(machine, tmp_path):
    machine(amd=[100302, 110003], **{f"{OVERRIDE}_1": "11.0.0"})
    (tmp_path / "kfd" / "1" / "properties").unlink()
    assert devices.describe(devices.amd_gpus()) == "gfx1100"


@pytest.mark.parametrize("value", ["gfx1100", "11.0", ""])
def test_an_override_that_rocm_refuses_is_named(machine, value):
    machine(amd=[110003], **{OVERRIDE: value})
    with pytest.raises(KilnError, match=f"{OVERRIDE} is .* Give it three numbers"):
        devices.amd_gpus()


@pytest.fixture
def release(monkeypatch):
    """Has planning take the installed MIGraphX for another release."""
    return lambda version: monkeypatch.setattr(type(MIGRAPHX), "version", lambda _: version)


def planned_engine(source, **settings):
    """Returns the path and the key of a text encoder's engine, and builds only what comes before it."""
    with planned("compile:text_encoder_fp16", {"source": source, **settings}, True) as (plan, task):
        (step,) = task.steps
        if step.refusal:
            raise step.refusal
        plan.executor.build(task.after)
        return step.outputs[0], plan.executor.scan.action(step).inputs


def test_an_engine_for_an_absent_gpu_has_a_key_and_a_file_of_its_own(build, pipeline, machine, release):
    release("2.16.0")
    machine(amd=[110000])
    path, key = planned_engine(pipeline("sd1"), target="MI300X")
    assert (path.parent.name, path.name) == ("migraphx-gfx942", "model_b1_l77_fp16_untuned.mxr")
    machine(amd=[90402])
    tuned_path, tuned_key = planned_engine(pipeline("sd1"), target="gfx942")
    assert tuned_path == path.with_name("model_b1_l77_fp16.mxr")
    assert "tuned" not in tuned_key
    assert key == tuned_key | {"GPU": None, "tuned": False, "output": path.name}


@pytest.mark.parametrize(
    ("version", "settings", "variables", "words"),
    [
        ("2.15.0", {}, {}, "none here fits target=gfx942 .* MIGraphX 2.16 or later"),
        ("2.16.0", {"target": "gfx924"}, {}, "none here fits target=gfx924"),
        ("2.16.0", {"target": "auto"}, {}, "none here fits target=auto"),
        ("3.0.0", {"exhaustive_tune": True}, {}, "there is no gfx942 here. Build on that GPU, or remove exhaustive"),
        ("2.16.0", {}, {"MIGRAPHX_DISABLE_MLIR": "1"}, "MIGRAPHX_DISABLE_MLIR asks for kernels"),
        ("2.16.0", {}, {FUSION: "~attention,~dot"}, f"{FUSION} asks for kernels"),
    ],
)
def test_what_needs_the_gpu_is_refused_without_it(
    build, pipeline, machine, release, version, settings, variables, words
):
    release(version)
    machine(**variables)
    with pytest.raises(KilnError, match=words):
        planned_engine(pipeline("sd1"), **{"backend": "migraphx", "target": "gfx942"} | settings)


def test_the_absent_gpu_is_described_to_the_driver_and_the_module(tmp_path, monkeypatch):
    """Neither stand-in writes an engine."""
    job = job_for(tmp_path, "gfx950", gpu=None)
    driver = write_script(tmp_path / "driver", f'echo "${FUSION} $*" >{tmp_path}/told')
    monkeypatch.setattr(migraphx, "find", lambda: Installation("2.16.0", str(driver)))
    monkeypatch.setattr(subprocess, "Popen", functools.partial(subprocess.Popen, env=os.environ))
    assert "not tuned" in MIGRAPHX.compile(job)["note"]
    told = (tmp_path / "told").read_text()
    assert told.startswith("attention,convolution,convolution_backwards,dot,fused compile ")
    assert " --gpu --gpu-arch gfx950 --gpu-num-cus 256 --gpu-num-chiplets 8 " in told

    monkeypatch.setitem(sys.modules, "migraphx", module := MagicMock())
    module.save_buffer.return_value = b""
    migraphx._compile_with_module(job)
    module.get_target.assert_called_once_with("gpu", gpu_arch="gfx950", gpu_num_cu=256, gpu_num_chiplets=8)
    module.load.assert_not_called()


def test_only_a_users_graph_that_may_have_been_misread_is_built_again():
    backend, kind = all_backends()["migraphx"], EngineKind("ref", precision="fp32", operators=["Resize"])
    assert backend.recipe_for(kind) == backend.recipe_for(kind._replace(is_users_own=True, operators=["Conv"])) == 1
    assert backend.recipe_for(kind._replace(is_users_own=True)) == 3


@pytest.mark.slow
@pytest.mark.backend("migraphx")
def test_an_engine_of_another_size_is_stale_once_it_would_be_rewritten(kiln, tmp_path):
    task, settings = "compile:text_encoder_w8", ["backend=migraphx", "target=ref"]
    kiln.run(task, *settings, "batch=2")
    assert re.search(r"b2_l77_w8 +fresh", kiln.run("list", *settings).out)
    plugin = "from modelkiln.backends.migraphx.backend import MIGraphX\nMIGraphX.recipe_for = lambda *_: 99\n"
    (tmp_path / "sitecustomize.py").write_text(plugin)
    kiln.env["PYTHONPATH"] = tmp_path
    assert re.search(
        r"stale \(modelkiln's code for this stage changed\)", kiln.run("inspect", "text_encoder_w8", *settings).out
    )


@pytest.mark.slow
@pytest.mark.backend("migraphx")
def test_a_bundle_with_turned_weights_has_a_format_that_earlier_releases_refuse(kiln):
    kiln.run("bundle", *REF[1:], "runtime_weights=true", "out=bundle")
    assert json.loads((kiln.folder / "bundle" / "bundle.json").read_text())["format"] == 3


@pytest.mark.backend("migraphx")
def test_a_variable_that_changes_the_result_rebuilds_the_engine(kiln):
    kiln.run(*REF)
    kiln.env["MIGRAPHX_TRACE_EVAL"] = 0
    assert kiln.run(*REF).ran == []
    kiln.env["MIGRAPHX_DISABLE_MLIR"] = 1
    result = kiln.run(*REF)
    assert result.ran == REF[:1]
    assert "MIGRAPHX_DISABLE_MLIR" in result.out


def test_a_childs_weights_get_memory_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with os.fdopen(buffers.memory_file(), "rb") as file:
        assert Path(f"/proc/self/fd/{file.fileno()}").readlink().name.startswith("memfd:")
        assert not os.get_inheritable(file.fileno())


def test_the_setup_script_names_a_damaged_copy_and_deletes_nothing(tmp_path):
    write_script(tmp_path / "tools" / "mmdebstrap", "exit 1")
    (kept := tmp_path / "migraphx" / "root" / "usr").mkdir(parents=True)
    env = {"PATH": f"{tmp_path / 'tools'}:{os.environ['PATH']}"}
    command = [CHECKOUT / "scripts" / "setup-migraphx", tmp_path / "migraphx"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout, kept.is_dir()) == (1, "", True)
    assert f"{kept.parent} does not start" in result.stderr
    assert "delete it and run this again" in result.stderr
