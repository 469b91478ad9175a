"""What MIGraphX's GPU passes, which `ref` skips, leave of our graphs: 8-bit products, narrow weights, right numbers."""

import json
import re
import subprocess

import numpy as np
import onnx.parser
import onnx_ir as ir
import psutil
import pytest
import torch

from modelkiln.backends import all_backends
from modelkiln.backends.base import Job
from modelkiln.backends.migraphx import backend as migraphx
from modelkiln.backends.migraphx import c_api, lowering, passes
from modelkiln.backends.migraphx import constants as migraphx_constants
from modelkiln.checking.comparison import TOLERANCES
from modelkiln.errors import KilnError
from modelkiln.quantize.schemes import schemes
from modelkiln.runtime.rounding import RoundingRunner
from modelkiln.stages.compile import _without_weights
from modelkiln.store.layout import lay_out, parse_layout
from support import cases, gpu_passes, quantized_layers, reference
from support.matching import TOLERANCE
from support.quantized_layers import INPUTS, LAYERS, SHAPES, simulated, write_artifact
from support.quantizing import few_prompts, layers
from support.reference import relative_error
from support.workspace import manifest

pytestmark = pytest.mark.backend("migraphx")
MIGRAPHX = all_backends()["migraphx"]
REF = {"backend": "migraphx", "target": "ref"}
TYPES = {"fp32": ir.DataType.FLOAT, "fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
EXHAUSTIVE = pytest.mark.exhaustive


def job_for(graph, folder, inputs, at_run_time=False, quantization=None):
    (folder := folder / "engine").mkdir()
    shapes = {name: [list(values.shape)] * 3 for name, values in inputs.items()}
    job = Job(graph, folder / "model.mxr", "ref", shapes, MIGRAPHX.resolve_options({}, "fp32"), is_traced=True)
    job = job._replace(scheme=schemes().get(quantization))
    return _without_weights(job, folder, MIGRAPHX) if at_run_time else job


def for_a_gpu(job):
    """Returns the job for the graph that a GPU target is given, and its figures."""
    (folder := job.engine.parent / "lowered").mkdir()
    return migraphx._lowered(job._replace(target="gfx942"), folder)


def bytes_of_codes(quantization):
    return sum(np.prod(shape) // (2 if (quantization, len(shape)) == ("w4", 2) else 1) for shape in SHAPES.values())


@pytest.mark.parametrize("at_run_time", [False, True], ids=["embedded", "runtime"])
@pytest.mark.parametrize(
    ("quantization", "precision", "has_mlir"),
    [
        *(("int8", precision, True) for precision in TYPES),
        ("int8", "fp16", False),
        ("w8", "fp16", True),
        ("w8", "fp32", False),
        ("w4", "fp32", True),
        ("w4", "bf16", False),
        *(pytest.param("w8a8", precision, precision != "bf16", marks=pytest.mark.comfy) for precision in TYPES),
    ],
)
def test_each_kind_of_layer_stays_quantized_and_right(tmp_path, quantization, precision, has_mlir, at_run_time):
    slots = write_artifact(tmp_path, quantization, at_run_time, TYPES[precision])
    inputs = {name: values.numpy().astype(TYPES[precision].numpy()) for name, values in INPUTS.items()}
    job, figures = for_a_gpu(job_for(tmp_path / "model.onnx", tmp_path, inputs, at_run_time, quantization=quantization))
    int8 = {"int8": len(LAYERS), "w8a8": 2}.get(quantization, 0)
    expected = {
        "int8_products": int8,
        # Each rotation is a float product.
        "float_products": len(LAYERS) - int8 + 2 * (quantization == "w8a8"),
        "quantized_bytes": bytes_of_codes(quantization),
    }
    # The few passes of a build count what all of them leave.
    assert passes.figures(gpu_passes.passed(job, has_mlir)) == figures == expected
    results = gpu_passes.run(job, inputs, slots if at_run_time else (), (tmp_path / "weights.pb").read_bytes())
    # In fewer digits, a gain may round a few activations to other codes than PyTorch's, so the graph is the measure.
    due = simulated(quantization) if precision == "fp32" else RoundingRunner(tmp_path / "model.onnx")(inputs)
    for name, actual, wanted in zip(LAYERS, results, due, strict=True):
        actual, wanted = actual.astype(np.float32), wanted.astype(np.float32)
        if quantization == "w8a8" and precision != "fp32" and len(SHAPES[name]) == 2:
            # The last bit of a narrow rotation moves some codes, so here the float layer is the measure.
            weight, bias = (quantized_layers.WEIGHTS.get(f"{name}.{role}") for role in ("weight", "bias"))
            exact = torch.nn.functional.linear(INPUTS[LAYERS[name][0]], weight, bias).numpy()
            assert relative_error(actual, exact) < relative_error(wanted, exact) + TOLERANCES[precision] / 4, name
        else:
            assert relative_error(actual, wanted) < (1e-5 if precision == "fp32" else TOLERANCES[precision] / 4), name


@pytest.mark.parametrize("at_run_time", [False, True], ids=["embedded", "runtime"])
@pytest.mark.parametrize("precision", TYPES)
def test_sums_of_the_largest_codes_do_not_overflow(tmp_path, monkeypatch, precision, at_run_time):
    """Every product is 127 × 127, so each sum is 12 to 32 times the largest fp16."""
    for tensors in (INPUTS, quantized_layers.WEIGHTS):
        for name, values in tensors.items():
            monkeypatch.setitem(tensors, name, torch.ones_like(values))
    slots = write_artifact(tmp_path, "int8", at_run_time, TYPES[precision])
    inputs = {name: values.numpy().astype(TYPES[precision].numpy()) for name, values in INPUTS.items()}
    job, _ = for_a_gpu(job_for(tmp_path / "model.onnx", tmp_path, inputs, at_run_time, quantization="int8"))
    gpu_passes.passed(job)
    results = gpu_passes.run(job, inputs, slots if at_run_time else (), (tmp_path / "weights.pb").read_bytes())
    for name, actual, wanted in zip(LAYERS, results, simulated("int8"), strict=True):
        assert relative_error(actual.astype(np.float32), wanted) < TOLERANCES[precision] / 2, name


@pytest.mark.parametrize("at_run_time", [False, True], ids=["embedded", "runtime"])
def test_a_w4_layer_of_one_block(tmp_path, monkeypatch, at_run_time):
    monkeypatch.setattr(quantized_layers, "GRAPH", quantized_layers.GRAPH.replace("128", "64"))
    for tensors, names in ((INPUTS, ("tokens", "rows")), (quantized_layers.WEIGHTS, ("linear.weight", "gemm.weight"))):
        for name in names:
            monkeypatch.setitem(tensors, name, tensors[name][..., :64].contiguous())
    slots, inputs = write_artifact(tmp_path, "w4", at_run_time), {name: x.numpy() for name, x in INPUTS.items()}
    job, _ = for_a_gpu(job_for(tmp_path / "model.onnx", tmp_path, inputs, at_run_time, quantization="w4"))
    gpu_passes.passed(job)
    weights = slots if at_run_time else (), (tmp_path / "weights.pb").read_bytes()
    quantized_layers.assert_simulated(lambda given: gpu_passes.run(job, given, *weights), "w4")


def test_reading_the_factors_leaves_no_file_open(tmp_path):
    write_artifact(tmp_path, "w8", dtype=ir.DataType.BFLOAT16)
    model = ir.load(tmp_path / "model.onnx")
    migraphx_constants.hide_factors_near_one(model.graph, None)
    assert str(tmp_path / "weights.pb") not in [file.path for file in psutil.Process().open_files()]


def test_nan_in_one_input_spoils_no_other_layer(tmp_path):
    write_artifact(tmp_path, "w8")
    inputs = {name: values.numpy().copy() for name, values in INPUTS.items()}
    inputs["picture"][0] = np.nan
    job, _ = for_a_gpu(job_for(tmp_path / "model.onnx", tmp_path, inputs, quantization="w8"))
    gpu_passes.passed(job)
    for actual, wanted in zip(gpu_passes.run(job, inputs), simulated("w8"), strict=True):
        assert relative_error(actual[1], wanted[1]) < 1e-5


@pytest.mark.parametrize(
    ("quantization", "name", "value", "words"),
    [
        ("int8", "_multiply_codes", lambda _: None, "would compute the int8 layer \\w+ in float"),
        (
            "w8",
            "hide_codes",
            lambda _: None,
            "would store 2.7 kB of this engine's quantized weights in float",
        ),
    ],
)
def test_a_compile_that_would_be_in_float_fails(tmp_path, monkeypatch, quantization, name, value, words):
    monkeypatch.setattr(lowering, name, value)
    write_artifact(tmp_path, quantization)
    job = job_for(tmp_path / "model.onnx", tmp_path, INPUTS, quantization=quantization)
    with pytest.raises(KilnError, match=words):
        MIGRAPHX.compile(job)
    assert list(job.engine.parent.iterdir()) == []


def test_a_product_that_the_passes_turn_into_float_is_noticed(tmp_path):
    write_artifact(tmp_path, "int8")
    job, _ = for_a_gpu(job_for(tmp_path / "model.onnx", tmp_path, INPUTS, quantization="int8"))
    program = [step._replace(operator=step.operator.replace("quant_dot", "dot")) for step in gpu_passes.passed(job)]
    with pytest.raises(KilnError, match="only 4 of this engine's 6 int8 layers"):
        passes.require_quantized(program, ir.load(job.graph).graph)


FACTORS = """
<ir_version: 10, opset_import: ["": 18]>
factors (T[2,8] x)
=> (T[2,8] norm, T[2,8] product, T[2,8] quotient, T[2,8] negative, float[2,8] wide, T[2,8] computed) {
    norm = LayerNormalization(x, near)
    product = Mul(scalar, x)
    quotient = Div(x, near)
    negative = Mul(x, minus)
    x32 = Cast<to = 1>(x)
    near32 = Cast<to = 1>(near)
    wide = Mul(x32, near32)
    sum = Add(small, one)
    computed = Mul(x, sum)
}
"""


@pytest.mark.parametrize(("precision", "distance"), [("fp16", 2**-6), ("bf16", 2**-3)])
@pytest.mark.parametrize("is_traced", [True, False])
def test_a_factor_near_one_is_not_dropped(tmp_path, precision, distance, is_traced):
    dtype = TYPES[precision]
    model = onnx.parser.parse_model(FACTORS.replace("T[", f"{dtype.name.lower()}["))
    constants = {"near": [1 + distance] * 8, "scalar": 1 - distance, "minus": [distance - 1] * 8}
    for name, values in (constants | {"small": [distance] * 8, "one": 1}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(values, dtype.numpy()), name))
    # An ONNX source need not state the types of its inner values.
    onnx.save(onnx.shape_inference.infer_shapes(model) if is_traced else model, graph := tmp_path / "model.onnx")
    inputs = {"x": np.random.default_rng(0).normal(size=(2, 8)).astype(dtype.numpy())}

    def errors(job):
        gpu_passes.passed(job)
        pairs = zip(gpu_passes.run(job, inputs), RoundingRunner(graph)(inputs), strict=True)
        return [relative_error(actual.astype(np.float32), wanted.astype(np.float32)) for actual, wanted in pairs]

    job = job_for(graph, tmp_path, inputs)._replace(is_traced=is_traced)
    assert max(errors(for_a_gpu(job)[0])) < distance / 8
    if migraphx.release(MIGRAPHX.version())[:2] == (2, 14):
        assert min(errors(job)) > distance / 2


CONVOLUTIONS = """
<ir_version: 10, opset_import: ["": 18]>
convolutions (float[1,3,4,5] x, float[1,3,2,4,5] video,
              float[2,3,3,3] plain, float[3,2,2,1] grouped, float[2,1,2,3,3] deep)
=> (float[1,2,2,3] a, float[1,3,3,4] b, float[1,2,2,3,3] c) {
    plain_t = Transpose<perm = [0, 3, 1, 2]>(plain)
    a = Conv(x, plain_t)
    grouped_t = Transpose<perm = [0, 3, 1, 2]>(grouped)
    b = Conv<group = 3>(x, grouped_t)
    deep_t = Transpose<perm = [0, 4, 1, 2, 3]>(deep)
    c = Conv(video, deep_t)
}
"""


@pytest.mark.parametrize(("has_nhwc", "turned"), [(False, ["deep", "grouped", "plain"]), (True, ["deep", "grouped"])])
def test_a_convolution_reads_its_runtime_weight_where_it_lies(tmp_path, has_nhwc, turned):
    onnx.save(model := onnx.parser.parse_model(CONVOLUTIONS), tmp_path / "model.onnx")
    random = np.random.default_rng(0)
    values = {
        each.name: random.normal(size=each.shape).astype(np.float32) for each in ir.from_proto(model).graph.inputs
    }
    inputs = {name: values[name] for name in ("x", "video")}
    slots = lay_out((name, "F32", values[name].shape) for name in values.keys() - inputs.keys())
    job = job_for(tmp_path / "model.onnx", tmp_path, inputs)._replace(weights={slot.name for slot in slots})
    MIGRAPHX.compile(job._replace(variables={"MIGRAPHX_ENABLE_NHWC": "1"} if has_nhwc else {}))

    text = subprocess.check_output([migraphx.find_driver().driver, "read", job.engine], text=True)
    assert sorted(re.findall(rf"@param:(\w+){c_api.CHANNELS_FIRST}", text)) == turned
    assert text.count("transpose") == 3 - len(turned)
    runner = MIGRAPHX.open(job.engine, job.options | {"target": "ref"}, ["a", "b", "c"])
    for name, array in runner.bind(slots).items():
        array[...] = values[name]
    for actual, wanted in zip(runner(inputs), RoundingRunner(tmp_path / "model.onnx")(values), strict=True):
        assert relative_error(actual, wanted) < 1e-6


def test_a_tensor_is_written_with_its_channels_first_too():
    memory, values = torch.zeros(2, 3, 4, 5), np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)
    view = c_api._Weights({"kernel": memory}, ["kernel"])["kernel"]
    c_api.buffers.fill(view, values)
    assert view.data_ptr() == memory.data_ptr()
    assert memory.flatten().tolist() == values.transpose(0, 3, 1, 2).flatten().tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "artifact", "at_run_time"),
    [
        ("sd1", "text_encoder_w8", False),
        ("flux_union", "transformer_int8", False),
        pytest.param("flux_union", "transformer_w8a8", True, marks=EXHAUSTIVE),
        pytest.param("flux_union", "transformer_int8", True, marks=EXHAUSTIVE),
        pytest.param("flux_union", "transformer_w4", False, marks=EXHAUSTIVE),
        pytest.param("sd2", "unet_int8", False, marks=EXHAUSTIVE),
        pytest.param("sd2", "unet_int8", True, marks=EXHAUSTIVE),
        pytest.param("sd2", "unet_w4", False, marks=EXHAUSTIVE),
    ],
)
def test_a_miniature_stays_quantized_and_right(build, pipeline, tmp_path, name, artifact, at_run_time):
    settings = few_prompts(tmp_path, name) | {"precision": "fp16", "runtime_weights": at_run_time}
    step = build(f"optimize:{artifact}", source=pipeline(name), **settings)
    sizes = {"batch": 1, "height": 64, "width": 64, "sequence_length": 7}
    floats, graph = reference.random_inputs(step.spec.module.signature, sizes), ir.load(step.outputs[0]).graph
    inputs = {value.name: floats[value.name].astype(value.dtype.numpy()) for value in graph.inputs}
    job, figures = for_a_gpu(
        job_for(step.outputs[0], tmp_path, inputs, at_run_time, quantization=artifact.rpartition("_")[2])
    )
    is_int8, slots = (
        artifact.endswith(("int8", "w8a8")),
        parse_layout(json.loads((step.folder / "layout.json").read_text())),
    )
    codes = sum(slot.length for slot in slots if slot.dtype in ("I8", "U8"))
    assert (figures["int8_products"], figures["quantized_bytes"]) == (len(layers(step.folder)) * is_int8, codes)

    # The other passes merge products that read the same input.
    print(figures, after := passes.figures(gpu_passes.passed(job)))
    assert (after["quantized_bytes"], after["int8_products"] > 0) == (codes, is_int8)
    assert after["float_products"] <= figures["float_products"]
    results = gpu_passes.run(job, inputs, slots if at_run_time else (), (step.folder / "weights.pb").read_bytes())
    actual = dict(zip((value.name for value in graph.outputs), results, strict=True))
    own = dict(zip(actual, RoundingRunner(step.outputs[0])(inputs), strict=True))
    # In a row of int8 layers, two right runs differ by nearly as much as quantizing does, so PyTorch is the measure.
    module = reference.load(pipeline(name) / step.spec.part)
    expected = reference.outputs(artifact.rpartition("_")[0], module, floats, actual)
    print(errors := [reference.worst_error(outputs, expected) for outputs in (actual, own)])
    assert errors[0] < 1.5 * errors[1] if is_int8 else reference.worst_error(actual, own) < TOLERANCES["fp16"]


# The passes take up to minutes on one graph, so only these miniatures go through them.
FLOAT_CASES = """flux_dev-transformer flux_schnell-vae_decoder flux2_dev-transformer qwen_image-transformer
sd1-text_encoder sd3-transformer wan-transformer wan-vae_encoder z_image-text_encoder z_image-transformer"""


@pytest.mark.parametrize(
    ("name", "component"),
    [
        cases.param(name, component, in_ci=name == "flux_dev")
        for name, component in cases.CASES
        if f"{name}-{component.name}" in FLOAT_CASES.split()
    ],
)
def test_a_float_miniature_matches_pytorch_after_the_passes(build, pipeline, tmp_path, name, component):
    sizes = {"batch": 1, "height": 64, "width": 64, "sequence_length": 12}
    precision, settings = cases.usual_precision(name), sizes | cases.settings(name, component, tmp_path)
    step = build(f"optimize:{component.name}_{precision}", source=pipeline(name), **settings)
    inputs, graph = (
        reference.random_inputs(step.spec.module.signature, step.spec.opt_sizes),
        ir.load(step.outputs[0]).graph,
    )
    job, _ = for_a_gpu(job_for(step.outputs[0], tmp_path, inputs))
    gpu_passes.passed(job)
    results = gpu_passes.run(
        job, {value.name: inputs[value.name].astype(value.dtype.numpy()) for value in graph.inputs}
    )
    actual = dict(zip((value.name for value in graph.outputs), results, strict=True))
    expected = reference.outputs(component.name, reference.load(pipeline(name) / component.part), inputs, actual)
    print(error := reference.worst_error(actual, expected))
    assert error < TOLERANCE[precision]


@pytest.mark.slow
def test_the_counts_are_recorded_and_shown(kiln):
    settings = ["backend=migraphx", "target=ref"]
    kiln.run("compile:text_encoder_w8", *settings)
    (engine,) = (folder := kiln.artifact("text_encoder_w8")).glob("*/*.mxr")
    codes = sum(np.prod(layer["shape"]) for layer in layers(folder).values())
    assert manifest(engine)["stats"]["quantized_bytes"] == codes
    shown = kiln.run("inspect", "text_encoder_w8", *settings).out
    assert re.search(r"\n    0 products in int8, \d+ in float, [\d.]+ kB of weights in 8 or 4 bits\n", shown)
