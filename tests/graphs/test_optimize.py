"""The optimized graph gives the very bits that the graph before it gives."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.numpy_helper import from_array

from modelkiln.graph import optimize

LARGEST, SMALLEST = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)
CONSTANTS = [0.0, -0.0, 1.0, -1.0, 1e-8, -1e-10, 1.000005, 0.9999999, 3.0, SMALLEST, LARGEST, np.inf]
X = np.array([*CONSTANTS, -LARGEST, -np.inf, 1e-45, 0.3], np.float32).reshape(4, 4)


def before_and_after(lines, constants, outputs, x=X):
    """Returns both graphs' results, and the operators that are left."""
    declared = ", ".join(f"float[?, ?] {name}" for name in outputs)
    header = f'<ir_version: 10, opset_import: ["": 18]> g (float[height, width] x) => ({declared})'
    model = onnx.parser.parse_model(header + "{" + "\n".join(lines) + "}")
    model.graph.initializer.extend(from_array(np.asarray(value), name) for name, value in constants.items())
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    with tempfile.TemporaryDirectory() as name:
        onnx.save(model, traced := Path(name, "model.onnx"))
        stats = optimize.write_optimized(traced, False, Path(name))
        sessions = [onnxruntime.InferenceSession(path, options) for path in (traced, Path(name, "model.opt.onnx"))]
    return *([bits(result) for result in session.run(None, {"x": x})] for session in sessions), stats["operators"]


def bits(values):
    return np.where(np.isnan(values), np.nan, values).astype(np.float32).view(np.uint32).tolist()


@pytest.mark.parametrize(
    ("lines", "constant"),
    [
        (["a = Mul(x, x)", "b = Add(a, c)", "d = Sqrt(b)", "y = Reciprocal(d)"], 1e-8),
        (["a = Add(x, c)", "y = Log(a)"], 1e-10),
        (["y = Mul(x, c)"], 1.000005),
        (["y = Div(x, c)"], 0.999995),
        (["y = Sub(x, c)"], 1e-9),
        (["a = Add(x, c)", "y = Reciprocal(a)"], 0.0),
    ],
)
def test_a_small_constant_stays(lines, constant):
    before, after, _ = before_and_after(lines, {"c": np.float32(constant)}, ["y"])
    assert after == before


def test_what_changes_nothing_still_goes():
    lines = ["a = Mul(one, x)", "b = Div(a, one)", "c = Sub(b, zero)", "d = Transpose<perm = [1, 0]>(c)"]
    lines += ["e = Transpose<perm = [1, 0]>(d)", "y = Abs(e)"]
    before, after, left = before_and_after(lines, {"one": np.float32(1), "zero": np.float32(0)}, ["y"])
    assert (after, left) == (before, {"Abs": 1})


def test_a_difference_of_sizes_may_be_negative():
    lines = ["a = Shape<end = 1>(x)", "b = Add(a, c)", "d = Abs(b)", "e = Cast<to = 1>(d)", "y = Mul(x, e)"]
    before, after, _ = before_and_after(lines, {"c": np.array([-100])}, ["y"])
    assert after == before


UNARY = [
    "Neg",
    "Abs",
    "Sqrt",
    "Reciprocal",
    "Identity",
    "Floor",
    "Transpose<perm = [1, 0]>",
    "Transpose<perm = [0, 1]>",
]
BINARY = ["Add", "Sub", "Mul", "Div"]


@st.composite
def graphs(draw):
    """Arithmetic on the input, on constants and on sizes. Only operators that round exactly are used."""
    floats = st.sampled_from(CONSTANTS).map(np.float32)
    constants = {f"c{n}": np.full(draw(st.sampled_from([(), (), (1,), (4, 4)])), draw(floats)) for n in range(3)}
    whole = st.sampled_from([-9, -3, 1, 2, 7])
    constants |= {f"k{n}": np.full(draw(st.sampled_from([(), (1,)])), draw(whole)) for n in range(2)}
    lines, values, sizes, scalars = ["s = Shape<end = 1>(x)"], ["x"], ["s", "k0", "k1"], ["c0", "c1", "c2"]

    def one_of(*groups):
        return draw(st.sampled_from([member for group in groups for member in group]))

    for name in (f"v{n}" for n in range(draw(st.integers(2, 12)))):
        match one_of(["unary", "binary", "binary", "constant", "size", "size", "narrow", "reshape"]):
            case "unary":
                lines.append(f"{name} = {one_of(UNARY)}({one_of(values)})")
            case "binary":
                left, right = draw(st.permutations([one_of(values), one_of(values, scalars, scalars)]))
                lines.append(f"{name} = {one_of(BINARY)}({left}, {right})")
            case "narrow":
                lines += [f"{name}h = Cast<to = 10>({one_of(values)})", f"{name} = Cast<to = 1>({name}h)"]
            case "reshape":
                lines += [f"{name}s = Shape({one_of(values)})"]
                lines += [f"{name} = {one_of(['Reshape', 'Expand'])}({one_of(values)}, {name}s)"]
            case "constant":
                lines.append(f"{name} = {one_of(BINARY)}({one_of(scalars)}, {one_of(scalars)})")
                scalars.append(name)
                continue
            case "size":
                operator = one_of(["Add", "Sub", "Mul", "Div", "Mod", "Abs", "Abs", "Neg"])
                second = "" if operator in ("Abs", "Neg") else f", {one_of(['k0', 'k1'])}"
                lines += [f"{name}i = {operator}({one_of(sizes)}{second})", f"{name}f = Cast<to = 1>({name}i)"]
                lines += [f"{name} = Add({one_of(values)}, {name}f)"]
                sizes.append(f"{name}i")
        values.append(name)
    lines.append("y = Neg(x)")
    return lines, constants, ["y", *values[1:]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(graphs())
def test_any_graph_gives_the_same_bits(graph):
    before, after, _ = before_and_after(*graph)
    assert after == before
