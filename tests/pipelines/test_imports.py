"""A process imports only the side of the package that it needs."""

import json
import re
import subprocess
import sys

import pytest

import modelkiln
from support.quantizing import few_prompts

BUILD_SIDE = re.compile(r"doit\b|modelkiln\.(builder|plan|stages|sources|graph|verify|cli|config|weights\.loras)\b")
LOAD = """
import modelkiln, numpy
engine = modelkiln.load("unet", bundle="served", height=64, target="cpu")
sample, text = numpy.ones((1, 4, 8, 8), "f"), numpy.ones((1, 7, 32), "f")
assert numpy.isfinite(engine(sample, numpy.ones(1, "f"), text)["out_sample"]).all()
"""
DRAW = """
import modelkiln
pipe = modelkiln.pipeline(bundle="served", scheduler="ddim")
pipe("the", height=64, width=64, num_inference_steps=1)
"""


def build_side_after(code, folder):
    """Returns the modules of the build side that a fresh process has imported once it has run some code."""
    code += "\nimport json, sys; print(json.dumps(list(sys.modules)))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True)
    return sorted(filter(BUILD_SIDE.match, json.loads(output.splitlines()[-1])))


@pytest.fixture
def bundle(build, pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda **more: modelkiln.build("bundle", source=pipeline("sd2"), backend="onnxruntime", out="served", **more)


@pytest.mark.parametrize("runtime_weights", [False, True])
@pytest.mark.parametrize("quantization", [None, pytest.param("int8", marks=pytest.mark.slow)])
def test_an_engine_of_a_bundle_imports_nothing_that_builds(bundle, tmp_path, runtime_weights, quantization):
    quantizing = {"quantization": quantization, "calibration_prompts": few_prompts(tmp_path)["calibration_prompts"]}
    bundle(runtime_weights=runtime_weights, **quantizing if quantization else {})
    # Only an engine that holds int8 weights looks for the CPU's quicker product, which its manifest must lead to.
    is_signed = bool(quantization) and not runtime_weights
    check = f"import sys; assert ('modelkiln.backends.onnxruntime.vnni' in sys.modules) == {is_signed}"
    assert build_side_after(LOAD + check, tmp_path) == []
    if runtime_weights:
        assert "modelkiln.weights.loras" in build_side_after(LOAD + "engine.set_loras([])", tmp_path)


@pytest.mark.slow
def test_a_pipeline_of_a_bundle_imports_nothing_that_builds(bundle, tmp_path):
    bundle(runtime_weights=True)
    assert build_side_after(DRAW, tmp_path) == []


def test_the_worker_of_export_imports_no_planning_code(kiln, tmp_path):
    kiln.artifact("unet_fp16").joinpath("weights.pb").unlink()
    kiln.env["PYTHONPROFILEIMPORTTIME"] = 1
    kiln.run("export:unet_fp16")
    (log,) = kiln.artifact("unet_fp16").glob("*weights*.log")
    imported = re.findall(r"\| +(\S+)$", log.read_text(), re.MULTILINE)
    assert "modelkiln.weights.evaluate" in imported
    assert [name for name in imported if BUILD_SIDE.match(name) or name in ("onnx", "modelkiln.models")] == []
