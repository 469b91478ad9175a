"""How MIGraphX is found, told and read. A stand-in for its C library checks only our own logic."""

import contextlib
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from modelkiln.backends import all_backends, buffers, migraphx, migraphx_c, migraphx_variables
from modelkiln.errors import KilnError
from workspace import CHECKOUT, write_script

REF = ["compile:unet_fp16", "backend=migraphx", "target=ref", "height=64", "width=64"]
FUSION = "MIGRAPHX_MLIR_USE_SPECIFIC_OPS"


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.startswith("MIGRAPHX_")})


@pytest.mark.parametrize(("size_of_3", "codes"), [(4, [2, 3, 16]), (2, [3, 4, 17])], ids=["ROCm 7.0", "ROCm 7.1"])
def test_type_codes_are_asked_of_the_library(size_of_3, codes):
    def shape_bytes(result, shape):
        result._obj.value = size_of_3

    program = migraphx_c.Program.__new__(migraphx_c.Program)
    program._library = SimpleNamespace(
        migraphx_shape_create_scalar=lambda *_: 0, migraphx_shape_destroy=lambda _: 0, migraphx_shape_bytes=shape_bytes
    )
    with contextlib.ExitStack() as made:
        assert list(map(program._type_names(made).get, codes)) == ["float16", "float32", "bfloat16"]


def test_attention_is_fused_on_every_gpu_unless_the_user_says_otherwise():
    variables = all_backends()["migraphx"].variables
    assert (variables("gfx1100"), variables("ref")) == ({FUSION: "attention"}, {})
    os.environ |= {FUSION: "~attention", "MIGRAPHX_TRACE_COMPILE": "1", "MIGRAPHX_OF_A_LATER_RELEASE": "1"}
    assert variables("gfx1100") == {FUSION: "~attention", "MIGRAPHX_OF_A_LATER_RELEASE": "1"}


def test_a_node_compiles_with_the_variables_of_the_key_alone(tmp_path):
    (tuning := tmp_path / "tuning.tsv").write_text("first")
    os.environ["MIGRAPHX_MLIR_TUNING_DB"] = str(tuning)
    asked = migraphx_variables.wanted("gfx942")
    os.environ["MIGRAPHX_DISABLE_MLIR"] = "1"
    migraphx_variables.apply(asked)
    assert migraphx_variables.wanted("ref") == asked
    assert os.environ["MIGRAPHX_MLIR_TUNING_DB"] == str(tuning)
    tuning.write_text("second")
    with pytest.raises(KilnError, match="names another file"):
        migraphx_variables.apply(asked)


@pytest.mark.backend("migraphx")
def test_a_variable_that_changes_the_result_rebuilds_the_engine(kiln):
    kiln.run(*REF)
    kiln.env["MIGRAPHX_TRACE_EVAL"] = 0
    assert kiln.run(*REF).ran == []
    kiln.env["MIGRAPHX_DISABLE_MLIR"] = 1
    result = kiln.run(*REF)
    assert result.ran == REF[:1]
    assert "MIGRAPHX_DISABLE_MLIR" in result.out


def test_the_c_library_is_looked_for_beside_the_python_module(tmp_path, monkeypatch):
    (tmp_path / migraphx_c.LIBRARY).touch()
    monkeypatch.setattr(migraphx, "_find", lambda: migraphx._Installation("1", None, [tmp_path / "bin", tmp_path]))
    with pytest.raises(KilnError, match=f"Cannot load MIGraphX's C library: {tmp_path}"):
        all_backends()["migraphx"].open(tmp_path / "absent", {"target": "ref", "offload_copy": True}, [])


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
