"""What is decided about MIGraphX without running it."""

import contextlib
import os
from types import SimpleNamespace

import pytest

from modelkiln.backends import all_backends, devices
from modelkiln.backends.base import EngineKind
from modelkiln.backends.migraphx import backend as migraphx
from modelkiln.backends.migraphx import c_api
from modelkiln.backends.migraphx import variables as migraphx_variables
from modelkiln.backends.migraphx.installation import Installation
from modelkiln.backends.placement import place
from modelkiln.errors import KilnError
from modelkiln.quantize.schemes import schemes

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
MIGRAPHX = all_backends()["migraphx"]


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    others = {name: value for name, value in os.environ.items() if not name.startswith(("MIGRAPHX_", OVERRIDE))}
    monkeypatch.setattr(os, "environ", others)


@pytest.mark.parametrize(("size_of_3", "codes"), [(4, [2, 3, 16]), (2, [3, 4, 17])], ids=["ROCm 7.0", "ROCm 7.1"])
def test_type_codes_are_asked_of_the_library(size_of_3, codes):
    def shape_bytes(result, shape):
        result._obj.value = size_of_3

    program = c_api.Program.__new__(c_api.Program)
    program._library = SimpleNamespace(
        migraphx_shape_create_scalar=lambda *_: 0, migraphx_shape_destroy=lambda _: 0, migraphx_shape_bytes=shape_bytes
    )
    with contextlib.ExitStack() as made:
        assert list(map(program._type_names(made).get, codes)) == ["float16", "float32", "bfloat16"]


def test_a_machine_with_the_gpu_is_preferred_to_one_with_a_newer_compiler():
    def machine_with(version, gpus):
        return SimpleNamespace(platform="linux", version_of=lambda _: version, amd_gpus=lambda: gpus)

    newer, equipped = machine_with("2.17", []), machine_with("2.14", [devices.Gpu("gfx942", "MI300X", "id", ())])
    assert place("auto", "gfx942", [newer, equipped]).machine is equipped
    assert place("auto", "gfx950", [newer, equipped]).machine is newer


@pytest.mark.parametrize(
    ("engine", "version"),
    [
        (EngineKind("ref", precision="bf16", operators=["Conv"]), 1),
        (EngineKind("ref", precision="bf16", scheme=schemes()["w8"], has_runtime_weights=True), 1),
        (EngineKind("gfx942", precision="fp32", operators=["Conv"]), 1),
        (EngineKind("ref", precision="fp32", has_runtime_weights=True, operators=["Conv"]), 2),
        (EngineKind("ref", precision="fp32", scheme=schemes()["w8"]), 2),
        (EngineKind("ref", precision="fp32", scheme=schemes()["int8"], has_runtime_weights=True), 2),
        (EngineKind("gfx942", precision="bf16"), 2),
        (EngineKind("gfx942"), 2),
    ],
)
def test_only_an_engine_that_a_rewrite_may_change_has_a_higher_version(engine, version):
    assert MIGRAPHX.recipe_for(engine) == version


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


def test_the_c_library_is_looked_for_beside_the_python_module(tmp_path, monkeypatch):
    (tmp_path / c_api.LIBRARY).touch()
    monkeypatch.setattr(migraphx, "find", lambda: Installation("1", None, [tmp_path / "bin", tmp_path]))
    with pytest.raises(KilnError, match=f"Cannot load MIGraphX's C library: {tmp_path}"):
        all_backends()["migraphx"].open(tmp_path / "absent", {"target": "ref", "offload_copy": True}, [])
