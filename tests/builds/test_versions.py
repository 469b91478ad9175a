"""An upgrade keeps what it can: keys follow what the code does, not how it is written."""

import ast
import itertools
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import pytest
import torch
from safetensors.torch import save_file

import modelkiln
from modelkiln.backends import all_backends
from modelkiln.backends.base import EngineKind, Job
from modelkiln.backends.migraphx import backend as migraphx
from modelkiln.backends.migraphx import lowering
from modelkiln.backends.migraphx.installation import Installation
from modelkiln.backends.onnxruntime import lowering as onnxruntime_lowering
from modelkiln.graph.optimize import hide_weights
from modelkiln.quantize.layout import QuantizedLayer
from modelkiln.quantize.schemes import schemes
from modelkiln.stages import export
from modelkiln.store import digests, layout
from modelkiln.weights import arrange
from modelkiln.weights import operations as op
from modelkiln.weights.evaluate import whole
from modelkiln.weights.export import write_weights
from modelkiln.weights.expression import Held, Reshaped, Rows, Tensor, Transposed
from modelkiln.weights.formats.index import stored_tensors
from support import originals, quantized_layers
from support.foreign_files import write_gguf
from support.workspace import TASK

# If one of these tests fails, the code makes something else than it did, and users' old files are wrong for it.
# Raise the version number that the message names, and add a line here. Never change a line that was released.
FINGERPRINTS = {
    ("digests", 1): "45e77926b3b969bec545c3fad05111fc",
    ("export", 1): "996dd09d100081a1901a9261c6698714",
    ("export's operations", 1): "cbda214a3a9db4bcb46daccc4224d163",
    ("export's quantizing", 1): "6065b06b4bb25445a6a5b6bc57c1ec9d",
    ("export's quantizing with no calibration", 1): "07d39a0b251aaab10ba7ccbcccb4976e",
    ("export's jitter", 1): "652edbe04129b57e4cf1f1ec6fe409bd",
    ("onnxruntime's int8", 1): "84ca713141837730c78670602deb5ce4",
    ("tensorrt's w4", 2): "3829b940b07578bdc010d0b9f24c53fd",
    ("tensorrt", 1): "7737a6180f39adcc514643fb8393d1bb",
    ("tensorrt-rtx", 1): "fd4f9ab01dfc99ce3aa9d8d148d7da16",
    ("tensorrt", 2): "df6e1640ec1bc1ef185e7871d12760d1",
    ("tensorrt-rtx", 2): "8d13fad6ab468a3f32e82125f9405ec5",
    ("tensorrt", 3): "478c08a5f33cf0b36a28f493469bc6b8",
    ("tensorrt-rtx", 3): "27bfbaba39398afd187a614206ab0fa3",
    ("tensorrt at one size", 2): "27e026ef079af0231a7f0210c0fda7db",
    ("tensorrt-rtx at one size", 2): "c9a6091bbb403cedfcc67a0479afbd70",
    ("migraphx", 1): "6be5e5959c0dd2a684beeef44394c8e2",
    ("migraphx's lowering", 2): "5e28f382244b0121f1d7a6fa7886b8f5",
    ("onnxruntime", 1): "63ec68c50fabfda69cc0be6f7af9f67d",
}


def exported_bytes(folder):
    """Of every kind of expression, from every type to every type. The values need rounding, and add up exactly."""
    values = (torch.arange(70_000 * 4) * 7919 % 2**17 - 2**16).reshape(70_000, 4) / 2**10
    types = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
    tensors = {str(dtype): values.to(dtype) for dtype in types} | {"strided": values[:8].T, "small": values[:8].clone()}
    tensors |= {
        "up": torch.arange(16.0).reshape(8, 2),
        "down": torch.arange(8.0).reshape(2, 4),
        "alpha": torch.tensor(2),
    }
    torch.save(tensors, folder / "tensors.pt")
    found = stored_tensors(folder / "tensors.pt")
    small, alpha, up, down = found["small"], found.pop("alpha"), found["up"], found["down"]
    found |= {"rows": Rows(small, [[4, 8], [0, 2]]), "transposed": Transposed(small), "flat": Reshaped(small, [32])}
    once = op.added(small, op.product(op.scaled(up, 0.25, alpha), down))
    found["adapted"] = op.added(once, op.product(op.scaled(up, -1), down))
    assert {type(each) for each in found.values()} == set(Tensor.__args__) - {Held}

    return written(found, folder)


def computed_bytes(folder):
    """Of every operation, on values for which no order of adding could change a result."""
    tensors = {
        "a": torch.arange(16.0).reshape(4, 4),
        "b": torch.arange(4.0) + 1,
        "core": torch.arange(48.0).reshape(4, 4, 3),
    }
    torch.save(tensors | {"diagonal": torch.diag(tensors["b"])}, folder / "tensors.pt")
    write_gguf(folder / "blocks.gguf", {"blocks": torch.arange(128.0).reshape(4, 32)})
    a, b, core, diagonal = map(stored_tensors(folder / "tensors.pt").get, [*tensors, "diagonal"])
    found = [op.unpacked(stored_tensors(folder / "blocks.gguf")["blocks"]), op.scaled(a, 3, b), op.added(a, b)]
    found += [op.joined([a, diagonal]), op.product(a, a), op.tucker(core, a), op.hadamard(a, a), op.kronecker(a, core)]
    found += [op.normalized(a, b, 0), op.normalized(core, b, 1), op.normalized(a, b, 0, diagonal)]
    # Adding to them hides the sign of a zero.
    found += [op.added(a, op.projected(diagonal, 2, onto)) for onto in ("singular vectors", "first columns")]
    exact = {
        "shifted": (op.shifted(a, -1), tensors["a"] - 1),
        "regrouped": (op.regrouped(a, 2, 2), tensors["a"][[0, 2, 1, 3]]),
        "bit_fields": (op.bit_fields(b, 2), torch.tensor([[1, 0, 0, 0], [2, 0, 0, 0], [3, 0, 0, 0], [0, 1, 0, 0]])),
        "looked_up": (op.looked_up(b, (9, 7, 5, 3, 1)), 9 - 2 * tensors["b"]),
        "stretched": (op.stretched(b, [4, 2]), tensors["b"][:, None].expand(4, 2)),
        "sliced": (op.sliced(a, 3, 1, 3), tensors["a"][:3, 1:3]),
        "rounded": (op.rounded(op.scaled(b, 2.5), 7), torch.tensor([2, 5, 7, 7])),
        "rotated": (op.rotated(a, 4), tensors["a"].sum(1, True) / 2 - tensors["a"].flip(1)),
        "dequantized": (op.dequantized(a, "a form", b), tensors["a"]),
        "untiled": (
            op.untiled(op.stretched(Reshaped(b, [1, 4]), [32, 16]), 97, 1),
            torch.arange(97)[:, None] // 32 + 1,
        ),
        "finite": (op.finite(op.scaled(a, float("inf"))), torch.zeros(4, 4)),
    }
    with np.errstate(invalid="ignore"):
        assert all(whole(tensor).tolist() == expected.tolist() for tensor, expected in exact.values())
    declared = {name for name, each in vars(op).items() if getattr(each, "__module__", "") == op.__name__}
    assert {each.operation for each in found} | exact.keys() == declared - {
        "computed",
        "projected",
        "Grid",
        "versioned",
        "with_operands",
        *QUANTIZING,
    }
    return written(dict(enumerate(found)), folder)


QUANTIZING = ("reciprocal", "scales", "row_scales", "codes", "jittered")


def quantized_bytes(folder):
    values = (torch.arange(4 * 64 * 9) * 7919 % 2**11 - 2**10).reshape(4, 64, 3, 3) / 2**10
    tensors = {"kernel": values, "matrix": values.reshape(36, 64).clone(), "ranges": torch.arange(64.0) / 7 + 1}
    torch.save(tensors | {"one": torch.tensor([0.003])}, folder / "tensors.pt")
    kernel, matrix, ranges, one = map(stored_tensors(folder / "tensors.pt").get, [*tensors, "one"])
    found = [op.reciprocal(ranges, 0.9, dtype, power) for dtype in ("F16", "BF16") for power in (False, True)]
    cases = [(matrix, "w4", None, None), (kernel, "w8", None, None), (kernel, "int8", found[0], None)]
    cases += [(kernel, "fp8", op.reciprocal(one, 0.002, "F16", True), stored) for stored in (None, one)]
    for weight, quantization, gain, stored in cases:
        grid = op.Grid(quantization, "BF16", 2**-7 if gain else 1)
        block = 64 if quantization == "w4" else None
        found += [op.scales(weight, grid, gain, stored, block), op.codes(weight, grid, gain, stored, bool(block))]
    return written(dict(enumerate(found)), folder)


def dynamic_bytes(folder):
    """Of the quantizations with no calibration, on weights that are new, and on weights that lay on their grids."""
    torch.save(
        {"matrix": (torch.arange(8 * 256) * 7919 % 2**11 - 2**10).reshape(8, 256) / 2**10}, folder / "tensors.pt"
    )
    (matrix,), found = stored_tensors(folder / "tensors.pt").values(), []
    for name in ("w8", "w4", "w8a8", "nvfp4", "mxfp8"):
        scheme, layer = schemes()[name], QuantizedLayer("a", name, "F32", matrix.shape)
        slots = scheme.slots(layer, {layer.weight: matrix})
        found += slots.values()
        # A rotation of such values would depend on the order of adding.
        if name != "w8a8":
            changed = op.added(scheme.dequantized(layer, slots), op.scaled(matrix, 2**-8))
            found += scheme.slots(layer, {layer.weight: changed}).values()
    return written(dict(enumerate(found)), folder)


def jittered_bytes(folder):
    values = (torch.arange(8 * 256) * 7919 % 2**11 - 2**10).reshape(8, 256) / 2**5
    save_file({"matrix": values.to(torch.float8_e4m3fn)}, folder / "fp8.safetensors")
    return written({"matrix": op.jittered(stored_tensors(folder / "fp8.safetensors")["matrix"])}, folder)


def written(found, folder):
    found = {f"{name} as {dtype}": found[name] for name in sorted(found) for dtype in ("F32", "F16", "BF16")}
    slots = layout.lay_out((name, name.split()[-1], tensor.shape) for name, tensor in found.items())
    (folder / "layout.json").write_text(json.dumps(layout.layout_json(slots)))
    write_weights(folder / "layout.json", found, folder)
    return (folder / "weights.pb").read_bytes()


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("export", exported_bytes),
        ("export's operations", computed_bytes),
        ("export's quantizing", quantized_bytes),
        ("export's quantizing with no calibration", dynamic_bytes),
        ("export's jitter", jittered_bytes),
    ],
)
def test_export_makes_what_its_version_made(tmp_path, name, make):
    found = digests.of_bytes(make(tmp_path))
    assert found == FINGERPRINTS.get((name, export.VERSION)), "Raise VERSION in stages/export.py."


def test_a_file_has_the_digest_that_its_version_gave(tmp_path):
    (tmp_path / "file").write_bytes(bytes(range(251)) * 10_000)
    found = digests.read_whole(tmp_path / "file")
    assert found == FINGERPRINTS.get(("digests", digests.VERSION)), "Raise VERSION in store/digests.py."


@pytest.mark.parametrize(
    ("name", "source", "target"), [("F16_to_F32", "float16", "float"), ("F32_to_F16", "float", "float16")]
)
def test_the_files_that_convert_weights_hold_one_cast(name, source, target):
    code = onnx.TensorProto.DataType.Value(target.upper())
    text = '<ir_version: 10, opset_import: ["": 18]> '
    text += f"cast ({source}[] x) => ({target}[] y) {{ y = Cast<to = {code}>(x) }}"
    assert onnx.load(Path(arrange.__file__).with_name(f"cast_{name}.onnx")) == onnx.parser.parse_model(text)


def test_other_rounding_would_be_noticed(tmp_path, monkeypatch):
    cast = arrange.cast

    def truncating(values, source, target):
        if (source, target) == ("F32", "BF16"):
            values = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
        return cast(values, source, target)

    monkeypatch.setattr(arrange, "cast", truncating)
    assert digests.of_bytes(exported_bytes(tmp_path)) not in FINGERPRINTS.values()


ATTENTION = """
<ir_version: 10, opset_import: ["": 18]>
attention (float[1,5,2,4] q, float[1,5,2,4] k, float[1,5,2,4] v) => (float[1,2,5,4] y) <float root = {0.5}> {
    queries = Transpose<perm = [0, 2, 1, 3]>(q)
    keys = Transpose<perm = [0, 2, 3, 1]>(k)
    values = Transpose<perm = [0, 2, 1, 3]>(v)
    left = Mul(queries, root)
    right = Mul(keys, root)
    scores = MatMul(left, right)
    shares = Softmax<axis = -1>(scores)
    y = MatMul(shares, values)
}
"""
# It has a form for each of TensorRT's rewrites.
TRANSFORMER = """
<ir_version: 10, opset_import: ["": 18]>
block (float16[1,16,2,2] x, float16[1,5,16] text, float16[16,16] matrix)
=> (float16[1,4,16] y, float16[1,5,96] others) <
    int64[3] groups = {0, 2, -1}, int64[4] picture = {1, 16, 2, 2}, int64[3] channels = {16, 1, 1},
    int64[3] tokens = {0, -1, 16}, int64[4] heads = {0, 0, 1, 16}, int64[3] joined = {0, 0, 16},
    float[2] ones = {1, 1}, float[2] zeros = {0, 0}, float root = {0.5}
> {
    x32 = Cast<to = 1>(x) grouped = Reshape(x32, groups)
    normal = InstanceNormalization<epsilon = 0.5>(grouped, ones, zeros) restored = Reshape(normal, picture)
    bias32 = Cast<to = 1>(bias) gamma = Reshape(bias32, channels)
    scaled = Mul(restored, gamma) shifted = Add(scaled, gamma) x16 = Cast<to = 10>(shifted)
    projected = Conv(x16, kernel, bias) last = Transpose<perm = [0, 2, 3, 1]>(projected) t = Reshape(last, tokens)
    q0 = MatMul(t, square) q1 = Reshape(q0, heads) q2 = Cast<to = 1>(q1) q = Transpose<perm = [0, 2, 1, 3]>(q2)
    k0 = MatMul(text, square) k1 = Reshape(k0, heads) k2 = Cast<to = 1>(k1) k = Transpose<perm = [0, 2, 3, 1]>(k2)
    v = Transpose<perm = [0, 2, 1, 3]>(k2)
    left = Mul(q, root) right = Mul(k, root) scores = MatMul(left, right) shares = Softmax<axis = -1>(scores)
    mixed = MatMul(shares, v) narrow = Cast<to = 10>(mixed) back = Transpose<perm = [0, 2, 1, 3]>(narrow)
    flat = Reshape(back, joined) y = MatMul(flat, square)
    a = MatMul(text, square) b = MatMul(text, square) c = MatMul(text, oblong) d = MatMul(text, oblong)
    a32 = Cast<to = 1>(a) squares = Mul(a32, a32) mean = ReduceMean(squares) a16 = Cast<to = 10>(mean)
    turned = Transpose<perm = [1, 0]>(matrix) e = MatMul(text, turned) f = Mul(e, a16)
    others = Concat<axis = 2>(f, b, c, d)
}
"""
TURNED_AND_NEAR_ONE = """
<ir_version: 10, opset_import: ["": 18]>
layer (float16[1,2,4,4] x, float16[2,3,3,2] kernel) => (float16[1,2,2,2] y) <float near = {1.01}> {
    turned = Transpose<perm = [0, 3, 1, 2]>(kernel) product = Conv(x, turned)
    factor = Cast<to = 10>(near) y = Mul(product, factor)
}
"""
TRANSFORMERS_WEIGHTS = {"bias": [16], "kernel": [16, 16, 1, 1], "square": [16, 16], "oblong": [16, 32]}
OTHER_VALUES = {"optimization_level": 2, "workspace_gb": 1.5, "hardware_compatibility": "ampere-plus"}
TARGETS = {"tensorrt": ["sm90"], "tensorrt-rtx": ["portable", "sm86+sm89"], "migraphx": ["ref", "gfx942"]}


class Recorder(MagicMock):
    """Stands in for a vendor's library, and notes the attributes that are set as it notes calls."""

    def __setattr__(self, name, value):
        if name.startswith(("_", "mock_", "call", "method_")) or name in ("return_value", "side_effect"):
            super().__setattr__(name, value)
        else:
            getattr(self, f"set_{name}")(value)


RANGE, ONE_SIZE = {"q": [[1, 4], [2, 4], [3, 4]]}, {"q": [[2, 4]] * 3}


def builder_calls(backend, folder, monkeypatch, shapes=RANGE):
    """All that the backend tells its compiler, by default and with each option changed. No engine is built."""
    library = Recorder(name="library")
    builder = library.Builder.return_value
    network, config = builder.create_network.return_value, builder.create_builder_config.return_value
    vars(library).update(dict.fromkeys(("ILogger", "IProgressMonitor", "IStreamWriter"), object))
    vars(network)["num_inputs"] = 1
    vars(network.get_input.return_value).update(name="q", shape=(-1, 4))
    config.create_timing_cache.return_value.serialize.return_value = b""
    vars(library.Popen.return_value.__enter__.return_value).update(returncode=0, stdout=())
    for name in ("tensorrt", "tensorrt_rtx", "migraphx", "onnxruntime"):
        monkeypatch.setitem(sys.modules, name, library)
    monkeypatch.setattr(subprocess, "Popen", lambda command, **_: library.Popen(command[:-1]))
    monkeypatch.setattr("modelkiln.backends.onnxruntime.backend._require_whole", lambda *_: None)
    monkeypatch.setenv("MODELKILN_CACHE_DIR", str(folder))
    onnx.save(onnx.parser.parse_model(ATTENTION), folder / "graph")

    model = onnx.parser.parse_model(TRANSFORMER)
    weights = (onnx.numpy_helper.from_array(np.ones(s, np.float16), name) for name, s in TRANSFORMERS_WEIGHTS.items())
    model.graph.initializer.extend(weights)
    onnx.save(onnx.shape_inference.infer_shapes(model, strict_mode=True), folder / "traced")

    changes = [{}, *({each.name: OTHER_VALUES.get(each.name, not each.default)} for each in backend.options)]
    for driver in (None, "driver") if backend.name == "migraphx" else (None,):
        monkeypatch.setattr(migraphx, "find", lambda driver=driver: Installation("1", driver))
        for target in TARGETS.get(backend.name, ["any"]):
            for change in changes:
                options, gpu = backend.resolve_options(change, "fp16"), "MI300X" if target == "gfx942" else None
                backend.compile(Job(folder / "graph", folder / "out", target, shapes, options, gpu))
            if backend.name.startswith("tensorrt"):
                options = backend.resolve_options({}, "fp16")
                job = Job(folder / "traced", folder / "out", target, shapes, options, weights={"matrix"})
                backend.compile(job._replace(is_traced=True))

    def shown(argument):
        if isinstance(argument, bytes) and argument:
            nodes = onnx.load_from_string(argument).graph.node
            return [
                (node.op_type, [(a.name, onnx.helper.get_attribute_value(a)) for a in node.attribute]) for node in nodes
            ]
        return argument

    calls = [(name, [shown(each) for each in args], kwargs) for name, args, kwargs in library.mock_calls]
    text = "\n".join(str(call) for call in calls if not call[0].endswith(("__bool__", "__str__")))
    # MIGraphX reads a rewritten graph from a temporary folder.
    text = re.sub(rf"{re.escape(str(folder))}/tmp\w+", "", text)
    return re.sub(
        r" id='\d+'|<modelkiln[^ ]* object at 0x\w+>|<modelkiln.*? at 0x\w+>", "", text.replace(str(folder), "")
    )


@pytest.mark.parametrize("name", all_backends())
def test_a_backend_asks_its_compiler_what_its_version_asked(name, tmp_path, monkeypatch):
    backend = all_backends()[name]
    print(calls := builder_calls(backend, tmp_path, monkeypatch))
    version = backend.recipe_for(EngineKind("ref", backend.version(), shapes=RANGE))
    assert digests.of_json(calls) == FINGERPRINTS.get((name, version)), f"Raise {name}'s recipe_version."


@pytest.mark.parametrize(
    ("name", "release", "shapes", "label"),
    [
        ("tensorrt", "10.9.0", RANGE, "tensorrt"),
        ("tensorrt", "10.10.0", RANGE, "tensorrt"),
        ("tensorrt", "10.10.0", ONE_SIZE, "tensorrt at one size"),
        ("tensorrt-rtx", "1.7", ONE_SIZE, "tensorrt-rtx at one size"),
    ],
)
def test_a_plan_has_a_higher_version_only_if_it_is_built_differently(
    name, release, shapes, label, tmp_path, monkeypatch
):
    monkeypatch.setattr(backend := all_backends()[name], "version", lambda: release)
    found = digests.of_json(builder_calls(backend, tmp_path, monkeypatch, shapes))
    version = backend.recipe_for(EngineKind("sm89", release, shapes=shapes))
    assert found == FINGERPRINTS.get((label, version)), f"Raise {name}'s recipe_version."


def test_onnxruntime_lowers_int8_as_its_version_did(tmp_path):
    quantized_layers.write_artifact(tmp_path, "int8")
    onnxruntime_lowering.lower(model := ir.load(tmp_path / "model.onnx"))
    found = digests.of_json([str([node.op_type, *node.attributes.values()]) for node in model.graph])
    version = all_backends()["onnxruntime"].recipe_version
    assert found == FINGERPRINTS.get(("onnxruntime's int8", version)), "Raise onnxruntime's recipe_version."


def test_tensorrt_lowers_quantized_weights_as_its_version_did(tmp_path):
    quantized_layers.write_artifact(tmp_path, "w4")
    graph = ir.load(quantized_layers.lowered_for_tensorrt(tmp_path / "model.onnx", at_run_time=True)).graph
    found, version = digests.of_json([node.op_type for node in graph]), all_backends()["tensorrt"].recipe_version
    assert found == FINGERPRINTS.get(("tensorrt's w4", version)), "Raise both TensorRTs' recipe_version."


def test_migraphx_lowers_as_its_version_did(tmp_path):
    backend, found = all_backends()["migraphx"], []
    for quantization, at_run_time in itertools.product(("w8", "w4", "int8"), (False, True)):
        (folder := tmp_path / f"{quantization}-{at_run_time}").mkdir()
        quantized_layers.write_artifact(folder, quantization, dtype=ir.DataType.BFLOAT16)
        found.append(ir.load(folder / "model.onnx"))
        if at_run_time:
            hide_weights(found[-1].graph)
    found.append(ir.from_proto(onnx.shape_inference.infer_shapes(onnx.parser.parse_model(TURNED_AND_NEAR_ONE))))
    for model in found:
        options = backend.resolve_options({}, "bf16")
        job = Job(tmp_path, tmp_path, "gfx942", {}, options, weights={"kernel"}, is_traced=True)
        lowering.lower(model, job._replace(scheme=schemes()["int8"]))
    digest = digests.of_json([[node.op_type for node in model.graph] for model in found])
    version = backend.recipe_for(EngineKind("gfx942", precision="bf16"))
    assert digest == FINGERPRINTS.get(("migraphx's lowering", version)), "Raise migraphx's recipe_version."


def test_another_builder_setting_would_be_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("modelkiln.backends.tensorrt.backend._HIGHEST_OPTIMIZATION_LEVEL", 4)
    calls = builder_calls(all_backends()["tensorrt-rtx"], tmp_path, monkeypatch)
    assert digests.of_json(calls) not in FINGERPRINTS.values()


@pytest.mark.parametrize(
    "rewrite",
    [
        "_narrow_group_norm",
        "_bf16_attention",
        "_project_tokens",
        "_widen_twice",
        "put_tokens_first",
        "_separate_widths",
    ],
)
def test_another_lowering_would_be_noticed(tmp_path, monkeypatch, rewrite):
    monkeypatch.setattr(f"modelkiln.backends.tensorrt.lowering.{rewrite}", lambda _: None)
    calls = builder_calls(all_backends()["tensorrt-rtx"], tmp_path, monkeypatch)
    assert digests.of_json(calls) not in FINGERPRINTS.values()


@pytest.fixture
def upgrade(kiln, tmp_path):
    """Has the project use a copy of the package from now on, and returns that."""

    def copy():
        ignored = shutil.ignore_patterns("__pycache__")
        package = shutil.copytree(Path(modelkiln.__file__).parent, tmp_path / "site" / "modelkiln", ignore=ignored)
        kiln.env["PYTHONPATH"] = package.parent
        return package

    return copy


def reword(files):
    """Drops every comment, changes or adds every docstring, and lays the code out afresh."""
    for file in files:
        tree = ast.parse(file.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                node.body[: ast.get_docstring(node) is not None] = [ast.Expr(ast.Constant("Other words."))]
        file.write_text(f"{ast.unparse(tree)}\n# Another comment.\n")


def test_other_comments_and_docstrings_leave_the_chain_fresh(kiln, upgrade):
    reword(upgrade().rglob("*.py"))
    assert kiln.run(TASK).ran == []
    assert "unet_fp16" not in kiln.run("gc", "--dry-run").out


@pytest.mark.slow
def test_other_comments_and_docstrings_leave_every_stage_and_kind_of_source_fresh(kiln, upgrade, pipeline):
    from support.foreign_files import write_model
    from support.workspace import EXAMPLES

    write_model(kiln)
    torch.save(originals.of_miniature("sd2", pipeline("sd2")), kiln.folder / "single.ckpt")
    own = Path(shutil.copy(EXAMPLES / "custom_module" / "upscaler.py", kiln.folder))
    subprocess.run([sys.executable, own], cwd=kiln.folder, check=True)
    module = (EXAMPLES / "custom_module" / "modelkiln.toml").read_text().partition("[modules.upscaler]")[2]
    kiln.settings(
        'source = "model"\nbackend = "onnxruntime"\nheight = 64\nwidth = 64\nprompt = "the"\nsteps = 1\n'
        '[models.single]\nsource = "single.ckpt"\nbase = "model"\n[models.theirs]\nsource = "theirs/net.onnx"\n'
        f"[models.miniature]\n[models.own.modules.upscaler]{module.partition('[components')[0]}"
    )
    tasks = ["verify:unet_fp32", "sample", "bundle", "export:single/unet_fp32", "compile:theirs/model"]
    tasks += ["checkpoint:miniature/unet", "trace:own/upscaler_fp32"]
    kiln.run("-n", "2", *tasks)
    reword([own, *upgrade().rglob("*.py")])
    assert kiln.run(*tasks).ran == []


FAULTY_READER = """
read_rightly = read_header


def read_header(path):
    header = read_rightly(path)
    first, second = header.tensors["conv_in.bias"], header.tensors["conv_norm_out.bias"]
    header.tensors.update({"conv_in.bias": second, "conv_norm_out.bias": first})
    return header
"""


def test_a_fix_to_a_reader_reaches_a_file_that_was_read_before(kiln, upgrade):
    weights, reader = kiln.artifact("unet_fp16") / "weights.pb", upgrade() / "weights" / "formats" / "safetensors.py"
    right, fixed = weights.read_bytes(), reader.read_text()
    reader.write_text(fixed + FAULTY_READER)
    time.sleep(2)  # Nothing is remembered of a file that is younger.
    kiln.run("export:unet_fp16")
    assert weights.read_bytes() != right
    reader.write_text(fixed)
    assert kiln.run("export:unet_fp16").ran == ["checkpoint:unet", "export:unet_fp16"]
    assert weights.read_bytes() == right


CODE = "modelkiln's code for this stage changed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "addition", "reasons"),
    [
        # The graph comes out the same, which ends the rebuild.
        ("graph/recorder/layers.py", "CHANGED = True", {"trace:unet_fp16": CODE}),
        ("models/networks/autoencoder_kl.py", "CHANGED = True", {"trace:unet_fp16": CODE}),
        ("graph/passes.py", "CHANGED = True", {"optimize:unet_fp16": CODE}),
        ("models/families/flux/__init__.py", "CHANGED = True", {}),
        ("weights/casts.py", "CHANGED = True", {}),
        ("backends/onnxruntime/backend.py", "CHANGED = True", {}),
        ("backends/onnxruntime/backend.py", "OnnxRuntime.recipe_version = 99", {TASK: CODE}),
        ("stages/export.py", "VERSION = 99", {"export:unet_fp16": CODE, TASK: f"export_version {export.VERSION} → 99"}),
    ],
)
def test_other_code_rebuilds_only_its_stage_and_says_so(kiln, upgrade, file, addition, reasons):
    with (upgrade() / file).open("a") as source:
        source.write(f"\n{addition}\n")
    assert dict(re.findall(r"^\.  (.+)\n +(.+)", kiln.run(TASK).out, re.MULTILINE)) == reasons
