"""An existing ONNX file as a source."""

import contextlib
import json

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx.numpy_helper import from_array

import modelkiln
from modelkiln.errors import KilnError
from modelkiln.graph import onnx_source
from support.foreign_files import STORAGE, X, write_model
from support.workspace import manifest


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGE)
def test_is_optimized_compiled_and_updated(empty, storage):
    folder = empty.artifact("model")
    for seed in (0, 1):
        expected = write_model(empty, seed, storage)
        ran = empty.run("compile:model").ran
        for graph in ("model.opt.onnx", "onnxruntime-cpu/model.onnx"):
            (actual,) = onnxruntime.InferenceSession(folder / graph).run(None, {"x": X})
            assert np.linalg.norm(actual - expected) < 1e-5 * np.linalg.norm(expected)
    assert ran == ["checkpoint:model"] * (storage == "inline") + ["export:model", "compile:model"]
    assert empty.run().ran == []
    graph = onnx.load(folder / "model.opt.onnx", load_external_data=False).graph
    assert [node.op_type for node in graph.node] == ["MatMul", "MatMul", "Reshape"]
    assert [tensor.external_data[0].value for tensor in graph.initializer if tensor.external_data] == ["weights.pb"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend",
    [
        pytest.param('backend = "tensorrt-rtx"\ntarget = "sm89"', marks=pytest.mark.backend("tensorrt-rtx"), id="plan"),
        pytest.param('backend = "migraphx"\ntarget = "ref"', marks=pytest.mark.backend("migraphx"), id="mxr"),
    ],
)
def test_input_shapes_come_from_the_settings(empty, backend):
    write_model(empty)
    common = f'source = "theirs/net.onnx"\n{backend}\n'
    for shapes, words in [
        ("", "size of tokens"),
        ("tokns = 5", "Did you mean 'tokens'"),
        ("x = [1, 5, 33]", "not fit"),
    ]:
        empty.settings(common + f"shapes = {{ {shapes} }}")
        assert words in empty.refusal("compile:model")
    for settings in ("batch = 3\nshapes = { tokens = 5 }", "shapes = { x = [3, 5, 32] }"):
        empty.settings(common + settings)
        assert empty.run("compile:model").ran == ["compile:model"]
        (engine,) = empty.listing()["compile:model"]["outputs"]
        assert manifest(engine)["inputs"]["shapes"] == {"x": [[3, 5, 32]] * 3}


def test_is_verified_against_itself_and_bundled(build, empty, monkeypatch):
    expected = write_model(empty, storage="scattered")
    # The hub's cache holds links.
    (link := empty.folder / "theirs" / "first").rename(empty.folder / "blob")
    link.symlink_to(empty.folder / "blob")
    settings = {"source": "project/theirs/net.onnx", "backend": "onnxruntime", "shapes": {"tokens": 5}}
    found = json.loads(build("verify:model", **settings).outputs[0].read_text())
    assert (found["onnx"]["result"], found["engine"]["result"], found["shapes"]) == (
        "passed",
        "passed",
        {"x": [1, 5, 32]},
    )
    actual = modelkiln.load("model", bundle=build("bundle", **settings).folder)(X)["y"]
    assert np.linalg.norm(actual - expected) < 1e-5 * np.linalg.norm(expected)

    write_model(empty, seed=1, storage="scattered")
    lazily = onnx_source._lazily
    monkeypatch.setattr(
        onnx_source,
        "_lazily",
        lambda file, tensor: lazily(file.with_name("second") if file.name == "first" else file, tensor),
    )
    with pytest.raises(KilnError, match="does not match the original"):
        build("verify:model", **settings)


@pytest.mark.parametrize(("factor", "words"), [(2, None), (60000, "fp16 overflows")])
def test_an_fp16_file_is_held_to_fp32(build, tmp_path, factor, words):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        theirs (float16[4, 8] x) => (float16[4, 8] y) {
            root = Sqrt(x)
            large = Mul(root, factor)
            y = Div(large, factor)
        }
    """)
    model.graph.initializer.append(from_array(np.full(1, factor, np.float16), "factor"))
    onnx.save(model, tmp_path / "net.onnx")
    with pytest.raises(KilnError, match=words) if words else contextlib.nullcontext():
        step = build("verify:model", source="net.onnx", backend="onnxruntime")
        assert json.loads(step.outputs[0].read_text())["tolerance"] == 1e-2


def test_damaged_files_are_refused(empty):
    write_model(empty, storage="single file")
    graph, data = empty.folder / "theirs" / "net.onnx", empty.folder / "theirs" / "their.data"
    data.write_bytes(data.read_bytes()[:100])
    assert "their.data is truncated" in empty.refusal()
    data.unlink()
    assert "their.data is missing" in empty.refusal()
    graph.write_bytes(graph.read_bytes().replace(b"their.data", b"../up.data"))
    assert "points outside its folder" in empty.refusal()
    graph.write_bytes(graph.read_bytes()[:50])
    assert "truncated, or not an ONNX file" in empty.refusal()
