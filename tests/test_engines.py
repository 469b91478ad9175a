"""Real compilers build real engines."""

import pytest

import reference
from modelkiln.runtime.engine import open_engine
from modelkiln.runtime.examples import cast_for
from test_numbers import TOLERANCE, cases
from workspace import manifest

pytestmark = pytest.mark.usefixtures("compiled_here")
SIZES = {"batch": 2, "height": 80, "width": 48, "sequence_length": 12}
QUICK = {"sd1-unet-fp16", "sd1-text_encoder-fp32", "flux_dev-transformer-bf16"}


def every_engine():
    for name, component in cases():
        for precision in ("fp32", "fp16", "bf16"):
            label = f"{name}-{component.name}-{precision}"
            yield pytest.param(name, component, precision, id=label, marks=() if label in QUICK else pytest.mark.slow)


@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize(("name", "component", "precision"), list(every_engine()))
def test_builds_a_plan(build, pipeline, name, component, precision):
    step = build(
        f"compile:{component.name}_{precision}", source=pipeline(name), backend="tensorrt-rtx", target="sm89", **SIZES
    )
    assert step.outputs[0].parent.name == "tensorrt-rtx-sm89"
    # With no GPU a plan cannot be loaded. This is TensorRT-RTX's own signature.
    assert step.outputs[0].read_bytes()[:4] == b"vtrt"


@pytest.mark.backend("migraphx")
@pytest.mark.parametrize(("name", "component", "precision"), list(every_engine()))
def test_builds_an_mxr_that_matches_pytorch(build, pipeline, name, component, precision):
    step = build(
        f"compile:{component.name}_{precision}", source=pipeline(name), backend="migraphx", target="ref", **SIZES
    )
    assert step.outputs[0].stat().st_size > (step.folder / "weights.pb").stat().st_size / 2
    (step.folder / "weights.pb").unlink()
    signature = step.spec.module.signature
    inputs = reference.random_inputs(signature, step.spec.opt_sizes)
    engine = open_engine(step.outputs[0])
    actual = engine(**cast_for(engine, inputs))
    expected = reference.outputs(component.name, reference.load(pipeline(name) / component.part), inputs)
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
