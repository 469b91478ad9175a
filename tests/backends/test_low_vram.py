"""With low_vram, engines take turns. MIGraphX's CPU target shows the logic, and nothing about a GPU's memory."""

import json
import shutil

import pytest

import modelkiln
from modelkiln import KilnError
from support import reference
from support.matching import TOLERANCE

pytestmark = pytest.mark.backend("migraphx")
SETTINGS = {"backend": "migraphx", "target": "ref", "sequence_length": 12, "low_vram": True}


@pytest.fixture
def check(build, pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = build("optimize:text_encoder_fp32", source=pipeline("sd2"), sequence_length=12).spec
    inputs = reference.random_inputs(spec.module.signature, spec.opt_sizes)

    def matches(engine, seed):
        expected = reference.outputs("text_encoder", reference.load(pipeline("sd2", seed) / "text_encoder"), inputs)
        return reference.worst_error(engine(**inputs), expected) < TOLERANCE["fp32"]

    return matches


@pytest.mark.parametrize("runtime_weights", [False, True])
def test_one_engine_is_loaded_at_a_time_and_each_keeps_its_weights(check, pipeline, tmp_path, runtime_weights):
    engines = [
        modelkiln.load("text_encoder_fp32", source=pipeline("sd2", seed), runtime_weights=runtime_weights, **SETTINGS)
        for seed in (0, 1)
    ]
    shutil.rmtree(tmp_path / "artifacts")
    for seed in (0, 1):
        assert check(engines[seed], seed)
        assert [each._runners[0]._runner is not None for each in engines] == [seed == 0, seed == 1]
    if runtime_weights:
        engines[0].set_weights(source=pipeline("sd2", 1))
        assert check(engines[0], 1)


def test_an_engine_that_was_overwritten_in_its_turn_off_is_refused(check, pipeline):
    first, _ = (modelkiln.load("text_encoder_fp32", source=pipeline("sd2"), **SETTINGS) for _ in range(2))
    first.path.write_bytes(b"")
    with pytest.raises(KilnError, match="was overwritten"):
        check(first, 0)


@pytest.mark.slow
def test_a_bundle_keeps_its_run_options_and_a_caller_may_change_them(check, pipeline):
    settings = SETTINGS | {"source": pipeline("sd2"), "height": 64, "width": 64, "precision": "fp32"}
    del settings["sequence_length"]
    bundle = modelkiln.build("bundle", **settings)[0].parent
    assert '"run_options": {"low_vram": true}' in json.dumps(json.loads((bundle / "bundle.json").read_text()))
    kinds = [
        type(modelkiln.load("unet", bundle=bundle, **each)._runners[0]).__name__ for each in ({}, {"low_vram": False})
    ]
    assert kinds[0] == "LowVramRunner" != kinds[1]
    with pytest.raises(KilnError, match="cuda_graphs"):
        modelkiln.load("unet", bundle=bundle, cuda_graphs=True)
