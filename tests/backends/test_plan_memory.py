"""Real TensorRT-RTX plans at large sizes: who allocates their activations, and what is refused."""

import numpy as np
import onnx
import onnx.parser
import pytest

from modelkiln.backends import all_backends
from modelkiln.backends.base import Job
from modelkiln.errors import KilnError

pytestmark = pytest.mark.backend("tensorrt-rtx")

CONVOLUTIONS = """(float16[n, 8, 1024, 1024] x) => (float16[n, 8, 1024, 1024] y) {
    first = Conv(x, widening) second = Conv<pads = [1, 1, 1, 1]>(first, square) y = Conv(second, narrowing)
}"""
WEIGHTS = {"widening": (128, 8, 1, 1), "square": (128, 128, 3, 3), "narrowing": (8, 128, 1, 1)}
BYTES_OF_ONE_PICTURE = 2 * 128 * 1024 * 1024 * 2
"""The two wide tensors are alive at once, in fp16."""
RTX = all_backends()["tensorrt-rtx"]


@pytest.fixture
def compile_plan(tmp_path):
    """Returns a plan's figures and its bytes."""

    def run(graph, smallest, largest, **options):
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> net {graph}')
        for name, shape in WEIGHTS.items():
            values = np.random.default_rng(0).normal(size=shape).astype(np.float16)
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        onnx.save(model, tmp_path / "net.onnx")
        shapes, options = {"x": [smallest, smallest, largest]}, RTX.resolve_options(options, "fp16")
        stats = RTX.compile(Job(tmp_path / "net.onnx", tmp_path / "net.plan", "sm89", shapes, options))
        return stats, (tmp_path / "net.plan").read_bytes()

    return run


def pictures(count):
    return [count, 8, 1024, 1024]


@pytest.mark.parametrize(("smallest", "largest"), [(1, 2), (1, 32), (32, 32)])
def test_the_figure_is_that_of_the_largest_shapes(compile_plan, smallest, largest):
    """At 32 pictures a tensor has 2³² elements."""
    stats, _ = compile_plan(CONVOLUTIONS, pictures(smallest), pictures(largest))
    assert stats["activation_bytes"] == pytest.approx(largest * BYTES_OF_ONE_PICTURE, rel=0.1)
    assert stats["note"] is None


def test_a_plan_for_one_size_would_differ_only_in_its_record_of_the_flag(compile_plan, monkeypatch):
    stats, plan = compile_plan(CONVOLUTIONS, pictures(32), pictures(32))
    monkeypatch.setattr(type(RTX), "sizes_activations", lambda *_: True)
    flagged_stats, flagged = compile_plan(CONVOLUTIONS, pictures(32), pictures(32))
    assert flagged_stats == stats
    assert sum(ours != other for ours, other in zip(plan, flagged, strict=True)) == 1


def test_a_plan_that_streams_its_weights_gives_no_figure_that_is_too_small(compile_plan):
    small, _ = compile_plan(CONVOLUTIONS, pictures(1), pictures(2), weight_streaming=True)
    large, _ = compile_plan(CONVOLUTIONS, pictures(1), pictures(32), weight_streaming=True)
    assert small["activation_bytes"] >= 2 * BYTES_OF_ONE_PICTURE
    assert "activation_bytes" not in large and "allocates its own activations" in large["note"]
    assert large["kernels"] == small["kernels"]


def test_a_shape_that_depends_on_values_is_left_to_the_plan(compile_plan):
    graph = """(float[n, 8] x) => (float y) <float zero = {0}, float one = {1}> {
        total = ReduceSum<keepdims = 0>(x) steps = Range(zero, total, one) y = ReduceSum<keepdims = 0>(steps)
    }"""
    stats, _ = compile_plan(graph, [1, 8], [3, 8])
    assert "activation_bytes" not in stats and "allocates its own activations" in stats["note"]


def test_a_range_that_needs_more_memory_than_the_limit_is_refused_with_its_cure(compile_plan):
    with pytest.raises(KilnError, match=r"needs 107 GB for activations, and its limit is 68\.7 GB.*raise workspace_gb"):
        compile_plan(CONVOLUTIONS, pictures(1), pictures(200))
    stats, _ = compile_plan(CONVOLUTIONS, pictures(1), pictures(200), workspace_gb=120)
    assert stats["activation_bytes"] >= 200 * BYTES_OF_ONE_PICTURE


def test_a_tensor_of_too_many_elements_is_refused_with_its_cure(compile_plan):
    graph = """(float16[2097152, 1] x) => (float16[2097152, 1] y) {
        turned = Transpose(x) scores = MatMul(x, turned) shares = Softmax(scores) y = MatMul(shares, x)
    }"""
    with pytest.raises(KilnError, match=r"scores has 4398046511104 elements.* Lower the batch or the sizes"):
        compile_plan(graph, [2097152, 1], [2097152, 1])
