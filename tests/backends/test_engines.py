"""Real compilers build real engines."""

import pytest

from modelkiln.runtime.engine import open_engine
from modelkiln.runtime.examples import cast_for
from support import cases, miniatures, reference
from support.matching import TOLERANCE
from support.plans import assert_is_plan_of
from support.workspace import manifest

pytestmark = pytest.mark.usefixtures("compiled_here")
SIZES = {"batch": 2, "height": 80, "width": 48, "sequence_length": 12}
QUICK = {"sd1-unet-fp16", "sd1-text_encoder-fp32", "flux_dev-transformer-bf16"}
# The same graph is 0.014 off when it is rounded to nearest, which test_numbers.py checks.
TRUNCATED = pytest.mark.xfail(strict=True, reason="MIGraphX's `ref` target truncates to bf16, and is 0.082 off here")


def every_engine(is_run):
    for name, component in cases.CASES:
        for precision in ("fp32", "fp16", "bf16"):
            label = f"{name}-{component.name}-{precision}"
            in_ci = precision == cases.usual_precision(name) and (not is_run or cases.takes_turn(name, component, 0))
            marks = [TRUNCATED] * (is_run and label == "flux_xlabs-controlnet-bf16")
            yield cases.param(name, component, precision, is_quick=label in QUICK, in_ci=in_ci, marks=marks)


@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize(("name", "component", "precision"), list(every_engine(is_run=False)))
def test_builds_a_plan(build, pipeline, tmp_path, name, component, precision):
    settings = SIZES | cases.settings(name, component, tmp_path) | {"backend": "tensorrt-rtx", "target": "sm89"}
    step = build(f"compile:{component.name}_{precision}", source=pipeline(name), **settings)
    assert step.outputs[0].parent.name == "tensorrt-rtx-sm89"
    assert_is_plan_of(step.outputs[0], step.folder)
    has_wide_heads = component.part != "vae" and not step.spec.module.network.startswith(("clip", "t5"))
    if name in miniatures.WHOLE and has_wide_heads and precision != "fp32":
        attention = manifest(step.folder / "model.opt.onnx")["stats"]["operators"]["Softmax"]
        assert manifest(step.outputs[0])["stats"]["fused_attention"] == attention


@pytest.mark.backend("migraphx")
@pytest.mark.parametrize(("name", "component", "precision"), list(every_engine(is_run=True)))
def test_builds_an_mxr_that_matches_pytorch(build, pipeline, tmp_path, name, component, precision):
    settings = SIZES | cases.settings(name, component, tmp_path) | {"backend": "migraphx", "target": "ref"}
    step = build(f"compile:{component.name}_{precision}", source=pipeline(name), **settings)
    assert step.outputs[0].stat().st_size > (step.folder / "weights.pb").stat().st_size / 2

    (step.folder / "weights.pb").unlink()
    inputs = reference.random_inputs(step.spec.module.signature, step.spec.opt_sizes)
    engine = open_engine(step.outputs[0])
    actual = engine(**cast_for(engine, inputs))
    expected = reference.outputs(component.name, reference.load(pipeline(name) / component.part), inputs, actual)
    assert reference.worst_error(actual, expected) < TOLERANCE[precision]


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
def test_one_plan_for_a_range_of_sizes_and_two_gpus(build, pipeline):
    settings = {"batch": [1, 2, 4], "height": [64, 128, 264], "width": 64, "target": "sm89+sm86"}
    step = build("compile:unet_controlled_fp16", source=pipeline("sd1"), backend="tensorrt-rtx", **settings)
    assert (
        str(step.outputs[0].relative_to(step.folder))
        == "tensorrt-rtx-sm86+sm89/model_b1-2-4_h64-128-264_w64_l77_fp16.plan"
    )
    assert manifest(step.outputs[0])["inputs"]["shapes"]["control_6"] == [[1, 32, 2, 2], [2, 32, 4, 2], [4, 32, 9, 2]]
    assert_is_plan_of(step.outputs[0], step.folder)
