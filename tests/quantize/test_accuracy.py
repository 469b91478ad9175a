"""`verify` judges every token, and four bits are refused where they would spoil a text encoder."""

import re

import numpy as np
import pytest

from modelkiln import KilnError
from modelkiln.checking.compare import error_in, judged
from support import observed_families
from support.quantizing import SMALL, findings

pytestmark = pytest.mark.usefixtures("in_the_project")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


@pytest.mark.parametrize(
    ("shape", "large"),
    [
        ((1, 17, 64), np.s_[:, 0]),
        ((17, 64), np.s_[0]),
        ((1, 17, 3, 64), np.s_[:, 0]),
        ((2, 16, 8, 8), np.s_[..., 0, :, 0]),
    ],
)
def test_one_large_token_does_not_hide_the_others_errors(shape, large):
    expected = noise(*shape)
    expected[large] *= 26_000
    verdict = judged([{"y": expected + 0.15 * noise(*shape, seed=1)}], [{"y": expected}], 0.05)
    assert verdict["outputs"]["y"]["relative_l2"] < 1e-3
    assert (verdict["result"], error_in(verdict)) == ("failed", pytest.approx(0.14, abs=0.02))
    assert "in the tokens of y" in verdict["why"]


@pytest.mark.parametrize("shape", [(), (0, 4), (500,), (500, 1), (2, 300, 8), (1, 3, 32, 32), (1, 1, 5, 16, 16)])
def test_tokens_that_are_small_or_zero_add_no_error_of_their_own(shape):
    expected = noise(*shape)
    if len(shape) == 3:
        expected[:, 20:] = 0
    actual = expected + 0.01 * noise(*shape, seed=1) * (expected != 0)
    verdict = judged([{"y": np.asarray(actual)}], [{"y": np.asarray(expected)}], 1)
    assert error_in(verdict) <= 1.3 * verdict["outputs"]["y"]["relative_l2"]


def test_four_bits_are_measured_again_for_new_weights_or_another_tolerance(build, pipeline):
    task, settings = "export:text_encoder_w4", {"source": pipeline("z_image"), "sequence_length": 16, **SMALL}
    with pytest.raises(KilnError, match="In w4, text_encoder would be too far from its float model"):
        build(task, tolerance=1e-3, **settings)
    weights = build(task, **settings).outputs[0]
    written = weights.stat().st_mtime_ns
    for more in ({}, {"source": pipeline("z_image", 1)}):
        with pytest.raises(KilnError, match=r"against a tolerance of 0\.001"):
            build(task, tolerance=1e-3, **settings | more)
    build(task, tolerance=0.9, **settings)
    assert weights.stat().st_mtime_ns == written


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen_image21", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("ltx2", "flux3"))]
)
def test_an_observed_text_encoder_is_measured_too(build, observed_family, name):
    settings = observed_families.settings(name, source=str(observed_family(name)), height=32, width=64)
    with pytest.raises(KilnError, match="In nvfp4, text_encoder would be too far"):
        build("export:text_encoder_nvfp4", tolerance=0.01, **settings)
    assert build("export:text_encoder_nvfp4", tolerance=0.9, **settings).outputs[0].exists()


@pytest.mark.slow
def test_the_trained_t5_is_refused_in_w4_until_a_tolerance_admits_it(build, flan_t5):
    settings = {"text_encoder_2": flan_t5, "sequence_length": 16, "backend": "onnxruntime"}
    with pytest.raises(KilnError, match="Build text_encoder_2_w8 or text_encoder_2_w8a8") as refusal:
        build("compile:text_encoder_2_w4", **settings)
    error, enough = map(float, re.search(r"error (\S+) in .* tolerance = (\S+) ", str(refusal.value)).groups())
    found = findings(build("verify:text_encoder_2_w4", tolerance=enough, **settings))
    assert error_in(found["onnx"]) == pytest.approx(error, rel=0.03)
