"""A bundle for Triton has a config for each engine, which Triton's own schema reads and the engine's tensors fit."""

import importlib.metadata
import runpy

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from google.protobuf import text_format

import modelkiln
from modelkiln import KilnError
from support import reference
from support.foreign_files import write_model
from support.workspace import manifest

TYPES = {"float32": "TYPE_FP32", "float16": "TYPE_FP16", "int32": "TYPE_INT32", "string": "TYPE_STRING"}


@pytest.fixture(scope="module")
def schema():
    # Importing its package would ask for gRPC.
    return runpy.run_path(
        str(importlib.metadata.distribution("tritonclient").locate_file("tritonclient/grpc/model_config_pb2.py"))
    )


def models_in(folder, schema):
    """Reads a repository by Triton's rules: each folder is a model of that name, with its file in a version."""
    found = {}
    for model in filter(type(folder).is_dir, folder.iterdir()):
        config = text_format.Parse((model / "config.pbtxt").read_text(), schema["ModelConfig"]())
        assert (config.name, config.max_batch_size) == (model.name, 0)
        assert (model / "1" / config.default_model_filename).is_file()
        for tensor in (*config.input, *config.output):
            # These are the server's rules for a model with no batching.
            assert tensor.dims and all(dim >= 1 or dim == -1 for dim in tensor.dims)
            assert not tensor.HasField("reshape") or tensor.reshape.shape
        found[model.name] = config
    return found


def tensors(listed, schema):
    return {each.name: (schema["DataType"].Name(each.data_type), list(each.dims)) for each in listed}


def test_onnx_runtimes_engines_and_the_tokenizer(build, pipeline, compiled_here, schema):
    folder = build("bundle", source=pipeline("sd2"), backend="onnxruntime", layout="triton").folder
    configs = models_in(folder, schema)
    assert set(configs) == {"tokenizer", "text_encoder", "unet", "vae_decoder", "vae_encoder"}
    tokenizer = configs.pop("tokenizer")
    assert tensors(tokenizer.input, schema) == {"text": ("TYPE_STRING", [-1])}
    assert list(tokenizer.model_operations.op_library_filename) == ["libortextensions.so"]
    for name, config in configs.items():
        session = onnxruntime.InferenceSession(folder / name / "1" / config.default_model_filename)
        for listed, real in ((config.input, session.get_inputs()), (config.output, session.get_outputs())):
            kinds = {each.name: each.type[7:-1].replace("float", "float32") for each in real}
            shapes = {each.name: [dim if isinstance(dim, int) else -1 for dim in each.shape] for each in real}
            assert tensors(listed, schema) == {key: (TYPES[kinds[key]], shapes[key]) for key in kinds}
        assert (config.backend, config.instance_group[0].kind) == ("onnxruntime", config.instance_group[0].KIND_CPU)
    assert (folder / "scheduler_config.json").is_file()
    pytest.importorskip("onnxruntime_extensions")
    assert modelkiln.load("tokenizer", bundle=folder)("the")["input_ids"].shape == (1, 77)
    with pytest.raises(KilnError, match="laid out for Triton"):
        modelkiln.pipeline(bundle=folder)


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize(("part", "batch"), [("controlnet", "2"), ("vae", "1,2,3")])
def test_a_plans_sizes_are_those_of_its_profile(build, pipeline, compiled_here, schema, part, batch):
    settings = {part: pipeline("sd1") / part, "backend": "tensorrt-rtx", "target": "sm89", "batch": batch}
    step = build("bundle", layout="triton", sizes="40x64,64x24"[: None if part == "controlnet" else 5], **settings)
    assert "not TensorRT-RTX's" in manifest(step.outputs[0])["stats"]["warning"]
    configs, module = models_in(step.folder, schema), reference.load(settings[part])
    assert set(configs) == (
        {"controlnet_40x64", "controlnet_64x24"} if part == "controlnet" else {"vae_decoder", "vae_encoder"}
    )
    for name, config in configs.items():
        shapes = manifest(step.folder / name / "1" / config.default_model_filename)["inputs"]["shapes"]
        ends = []
        for corner in (0, 2):
            inputs = {key: np.ones(each[corner], np.float32) for key, each in shapes.items()}
            ends.append(inputs | reference.outputs("controlnet" if part == "controlnet" else name, module, inputs))
        expected = {
            key: [a if a == b else -1 for a, b in zip(ends[0][key].shape, ends[1][key].shape, strict=True)]
            for key in ends[0]
        }
        assert {key: dims for key, (_, dims) in tensors([*config.input, *config.output], schema).items()} == expected
        assert (config.backend, config.instance_group[0].kind) == ("tensorrt", config.instance_group[0].KIND_GPU)


@pytest.mark.slow
def test_files_that_are_no_model_stay_out_of_the_top(build, pipeline, compiled_here, schema):
    folder = build("bundle", source=pipeline("z_image"), backend="onnxruntime", layout="triton").folder
    assert set(models_in(folder, schema)) == {"text_encoder", "transformer", "vae_decoder", "vae_encoder"}
    assert (folder / "text_encoder" / "tokenizer" / "tokenizer.json").is_file()


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
def test_an_onnx_source(build, empty, compiled_here, schema):
    write_model(empty)
    settings = {"source": "project/theirs/net.onnx", "backend": "tensorrt-rtx", "shapes": {"tokens": 5}}
    (config,) = models_in(build("bundle", layout="triton", **settings).folder, schema).values()
    assert [list(each.dims) for each in (*config.input, *config.output)] == [[1, 5, 32], [1, 5 * 32]]


def bundle_of(build, folder, graph, backend):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> net {graph}'), folder / "net.onnx")
    return build("bundle", source="net.onnx", backend=backend, layout="triton").folder


SCALAR_INPUT = "(float[batch, 4] x, float gain) => (float[batch, 4] y) { y = Mul(x, gain) }"
SCALAR_OUTPUT = "(float[batch, 4] x) => (float total) { total = ReduceSum<keepdims = 0>(x) }"
DOUBLES = "(double[2] x) => (double[2] y) { y = Neg(x) }"
RTX = pytest.mark.backend("tensorrt-rtx")


@pytest.mark.parametrize(
    ("graph", "backend", "expected"),
    [
        (SCALAR_INPUT, "onnxruntime", {"gain": ("TYPE_FP32", [1])}),
        (SCALAR_OUTPUT, "onnxruntime", {"total": ("TYPE_FP32", [1])}),
        (DOUBLES, "onnxruntime", {"x": ("TYPE_FP64", [2]), "y": ("TYPE_FP64", [2])}),
        pytest.param(DOUBLES, "tensorrt-rtx", {"x": ("TYPE_FP32", [2]), "y": ("TYPE_FP32", [2])}, marks=RTX),
    ],
)
def test_scalars_and_doubles_are_written_as_tritons_backend_sees_them(
    build, tmp_path, compiled_here, schema, graph, backend, expected
):
    (config,) = models_in(bundle_of(build, tmp_path, graph, backend), schema).values()
    assert expected.items() <= tensors([*config.input, *config.output], schema).items()


@pytest.mark.parametrize(
    ("graph", "backend", "words"),
    [
        pytest.param(SCALAR_INPUT, "tensorrt-rtx", r"input 'gain': .* no scalars. Give it the shape \[1\]", marks=RTX),
        pytest.param(SCALAR_OUTPUT, "tensorrt-rtx", "output 'total': .* or use backend=onnxruntime", marks=RTX),
        ("(float[] x) => (float[] y) { y = Neg(x) }", "onnxruntime", "input 'x': .* how many axes"),
        ("(float[0, 4] x) => (float[0, 4] y) { y = Neg(x) }", "onnxruntime", "input 'x': it is empty"),
        ("(float[4] x) => (seq(float[4]) y) { y = SequenceConstruct(x, x) }", "onnxruntime", "'y': it has no type"),
    ],
)
def test_a_tensor_that_triton_cannot_serve_is_refused(build, tmp_path, compiled_here, graph, backend, words):
    with pytest.raises(KilnError, match=words):
        bundle_of(build, tmp_path, graph, backend)
    assert not list(tmp_path.rglob("config.pbtxt"))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"backend": "migraphx", "target": "ref"}, "Triton has no backend for migraphx"),
        ({"backend": "onnxruntime", "runtime_weights": True}, "cannot give an engine its weights"),
        ({"backend": "tensorrt-rtx", "cuda_graphs": True}, "cuda_graphs can have no effect under Triton"),
    ],
)
def test_what_triton_cannot_serve_is_refused(build, pipeline, settings, words):
    with pytest.raises(KilnError, match=words):
        build("bundle", source=pipeline("ddpm"), layout="triton", **settings)
