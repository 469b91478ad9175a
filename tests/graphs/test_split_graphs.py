"""A graph of any form is cut into a chain that gives its very bits, with the true shapes in each profile."""

import random

import numpy as np
import onnx.parser
import onnx_ir as ir
import onnxruntime
import pytest

from modelkiln.errors import KilnError
from modelkiln.graph.optimize import hide_weights
from modelkiln.graph.passes import PASSES
from modelkiln.graph.split import split
from modelkiln.graph.split.blocks import find_blocks
from modelkiln.stages.compile import SPLIT_VERSION
from modelkiln.store import digests

WIDTH = 4
CORNERS = [(1, 2, 3), (2, 5, 4), (3, 9, 7)]
"""Each has a batch, and the numbers of the latents' and the prompt's tokens."""


class Builder:
    """Writes a graph as the recorder does, with each node named after its module."""

    def __init__(self):
        shapes = {"x": ["b", "n", WIDTH], "prompt": ["b", "l", WIDTH + 1], "time": ["b", WIDTH]}
        self.inputs = [ir.val(name, ir.DataType.FLOAT, ir.Shape(shape)) for name, shape in shapes.items()]
        self.graph = ir.Graph(self.inputs, [], nodes=[], opset_imports={"": 20}, name="graph")
        self.scope, self.weights = "", {}

    def __call__(self, op_type, *operands, layer="", **attributes):
        values = [operand if isinstance(operand, ir.Value) else self.constant(operand) for operand in operands]
        node = ir.node(op_type, values, attributes, name=f"{self.scope}{layer}/{op_type}_{len(self.graph)}")
        self.graph.append(node)
        node.outputs[0].name = f"{node.name}:0"
        return node.outputs[0]

    def constant(self, values):
        if (name := f"constant {values}") not in self.graph.initializers:
            self.graph.register_initializer(ir.val(name, const_value=ir.tensor(np.array(values), name=name)))
        return self.graph.initializers[name]

    def weight(self, name, *shape):
        self.weights[name] = np.random.default_rng(len(self.weights)).standard_normal(shape, np.float32) / 2
        tensor = ir.ExternalTensor("weights.pb", 0, None, ir.DataType.FLOAT, shape=ir.Shape(shape), name=name)
        self.graph.register_initializer(value := ir.val(name, ir.DataType.FLOAT, ir.Shape(shape), const_value=tensor))
        return value

    def linear(self, name, x, width=WIDTH):
        path, layer = f"{self.scope}.{name}", f".{name}"
        matrix = self("Transpose", self.weight(f"{path}.weight", WIDTH, width), layer=layer, perm=[1, 0])
        return self("Add", self("MatMul", x, matrix, layer=layer), self.weight(f"{path}.bias", WIDTH), layer=layer)

    def size(self, x, axis):
        return self("Gather", self("Shape", x), [axis])

    def model(self, *outputs):
        self.graph.outputs.extend(outputs)
        model, tensors = ir.Model(self.graph, ir_version=10), hide_weights(self.graph)
        for name, run in PASSES:
            if name in ("remove dead nodes", "merge equal nodes", "infer shapes"):
                run(model)
        self.whole = ir.to_proto(model)
        for value, tensor in tensors.items():
            self.graph.inputs.remove(value)
            value.const_value = tensor
            self.graph.register_initializer(value)
        return model


def _modulate(op, x, given):
    return op("Mul", x, op("Unsqueeze", op.linear("modulation", op("Sigmoid", given["time"])), [1]))


def _attend_to_the_prompt(op, x, given):
    keys = op.linear("keys", given["prompt"])
    return op("MatMul", op("Softmax", op("MatMul", x, op("Transpose", keys, perm=[0, 2, 1]))), keys)


def _join_the_prompt(op, x, given):
    joined = op("Tanh", op.linear("joint", op("Concat", given["prompt"], x, axis=1)))
    return op("Slice", joined, op.size(given["prompt"], 1), op.size(joined, 1), [1])


def _add_positions(op, x, given):
    positions = op("Range", 0, op("Squeeze", op.size(given["first"], 1)), 1)
    return op("Add", x, op("Unsqueeze", op("Sin", op("Cast", positions, to=1)), [1]))


def _spread_the_time(op, x, given):
    return op("Add", x, op.linear("spread", op("Expand", op("Unsqueeze", given["time"], [1]), op("Shape", x))))


def _fold(op, x, given):
    return op("Reshape", op.linear("flat", op("Reshape", x, [-1, WIDTH])), op("Shape", x))


def _double(op, x, given):
    return op("Concat", x, op.linear("more", x), axis=1)


def _add_a_learned_token(op, x, given):
    return op("Add", x, op.linear("of_token", op.weight(f"{op.scope}.token", 1, WIDTH)))


PARTS = [_modulate, _attend_to_the_prompt, _join_the_prompt, _add_positions, _spread_the_time, _fold]
PARTS += [_add_a_learned_token]


def random_graph(seed):
    chance, op = random.Random(seed), Builder()
    (x, prompt, time), op.scope, results = op.inputs, "embedders", []
    given = {"time": op.linear("time", time), "prompt": op.linear("prompt", prompt, WIDTH + 1)}
    for name in ("early", "late")[: chance.randint(1, 2)]:
        op.scope = f"before_{name}"
        given["first"] = x = _double(op, x, given) if chance.random() < 0.4 else x
        parts = chance.sample(PARTS, chance.randint(1, 4))
        for number in range(chance.randint(2, 4)):
            op.scope = f"{name}.{number}"
            for part in parts if chance.random() < 0.8 or number < 2 else parts[1:]:
                x = op("Add", x, op("Tanh", part(op, x, given)))
            x = op.linear("out", op("Tanh", op.linear("inner", x)))
            results += [x] if chance.random() < 0.2 else []
    op.scope = "end"
    # This one has the latents' declared shape, by which they are known.
    results += [op("Identity", x), op("Neg", op.inputs[0]), *([given["time"]] if chance.random() < 0.3 else [])]
    return op, op.model(*results)


def shapes_at(batch, tokens, words):
    return {"x": [batch, tokens, WIDTH], "prompt": [batch, words, WIDTH + 1], "time": [batch, WIDTH]}


PROFILES = {name: [shapes_at(*corner)[name] for corner in CORNERS] for name in ("x", "prompt", "time")}


def session(proto):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def inputs_at(corner, seed):
    noise = np.random.default_rng(seed)
    return {name: noise.standard_normal(shape, np.float32) for name, shape in shapes_at(*corner).items()}


@pytest.mark.parametrize("is_sized", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_a_random_graph_gives_the_same_bits_and_kept_links_depend_on_what_they_say(seed, is_sized):
    op, model = random_graph(seed)
    for number, node in enumerate(model.graph if seed % 3 == 0 else ()):
        node.name = f"node_{number}"  # As torch.onnx.export names it.
    chain, graphs, _ = split(model, PROFILES if is_sized else {}, ".onnx")
    whole, pieces = session(op.whole), [session(ir.to_proto(graph)) for graph in graphs]

    def run(inputs, corner=None):
        tensors = inputs | op.weights
        for link in chain.links:
            piece = chain.pieces[link.piece]
            names = zip([*piece.inputs, *piece.weights], [*link.inputs, *link.weights], strict=True)
            given = {own: tensors[name] for own, name in names}
            if is_sized and corner is not None:
                assert all(list(given[name].shape) == piece.shapes[name][corner] for name in piece.inputs)
            tensors |= zip(link.outputs, pieces[link.piece].run(piece.outputs, given), strict=True)
        return tensors

    for index, corner in enumerate(CORNERS):
        tensors = run(inputs := inputs_at(corner, 0), index)
        expected = whole.run(None, inputs | op.weights)
        assert [tensors[name].tobytes() for name in chain.outputs] == [result.tobytes() for result in expected]
    for link in filter(lambda link: link.kept_for, chain.links):
        values, fixed = link.kept_for["values"], {*link.kept_for["values"], *link.kept_for["shapes"]}
        assert "x" not in values
        batch, tokens, words = CORNERS[-1]
        other = inputs_at((batch if fixed else 1, tokens - ("x" not in fixed), words - ("prompt" not in fixed)), 1)
        again = run(other | {name: inputs[name] for name in values})
        assert all(np.array_equal(again[name], tensors[name]) for name in link.outputs)


def test_what_the_first_block_prepares_for_the_others_does_not_set_it_apart():
    op = Builder()
    x, prompt, time = op.inputs
    for number in range(4):
        op.scope = f"blocks.{number}"
        x = op.linear("out", _add_positions(op, _modulate(op, x, {"time": time}), {"first": op.inputs[0]}))
    op.scope = "end"
    chain, *_ = split(op.model(op("Neg", x), op("Neg", prompt)), PROFILES, ".plan")
    assert [link.piece for link in chain.links] == [0, 1, 1, 1, 1, 2, 3, 3, 3, 3, 4]


def test_blocks_that_differ_only_in_a_constant_or_an_attribute_are_not_taken_for_equal():
    op = Builder()
    x = op.inputs[0]
    for number, (axis, slope) in enumerate([(1, 0.5), (2, 0.5), (1, 0.25), (1, 0.5)]):
        op.scope = f"blocks.{number}"
        x = op.linear("b", op("LeakyRelu", op("CumSum", op.linear("a", x), axis), alpha=slope))
    assert [link.piece for link in split(op.model(x), {}, ".onnx").chain.links] == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([f"layers.{n}.{layer}.weight" for n in range(2) for layer in "ab"], {"layers.0", "layers.1"}),
        ([f"to_k_ip.{n}.weight" for n in range(2)], set()),
        (
            [f"attentions.{m}.blocks.{n}.{layer}.weight" for m in range(2) for n in range(3) for layer in "ab"],
            {f"attentions.{m}.blocks.{n}" for m in range(2) for n in range(3)},
        ),
        (
            [f"blocks.{m}.experts.{n}.{layer}.weight" for m in range(3) for n in range(2) for layer in "ab"],
            {f"blocks.{m}" for m in range(3)},
        ),
    ],
)
def test_the_blocks_are_the_longest_lists_of_equal_modules(names, expected):
    assert find_blocks([ir.val(name, shape=ir.Shape([2, 2])) for name in names]) == expected


def test_a_shape_that_depends_on_values_is_refused_where_a_profile_needs_it():
    op = Builder()
    x = op("Slice", op.inputs[0], [0], op("Cast", op("Gather", op("Reshape", op.inputs[2], [-1]), [0]), to=7), [1])
    for number in range(2):
        op.scope = f"blocks.{number}"
        x = op.linear("b", op.linear("a", x))
    with pytest.raises(KilnError, match=r"depends on an input's values\. Remove split"):
        split(op.model(x), PROFILES, ".plan")


def test_a_graph_with_a_branch_is_refused():
    branch = "then_branch = a () => (float y) { y = Neg(x) }, else_branch = b () => (float y) { y = Abs(x) }"
    text = f'<opset_import: ["" : 20]> g (bool c, float x) => (float z) {{ z = If<{branch}>(c) }}'
    with pytest.raises(KilnError, match="operator If cannot be split"):
        split(ir.from_proto(onnx.parser.parse_model(text)), {}, ".onnx")


# If this fails, graphs are cut otherwise than they were. Raise SPLIT_VERSION, and add a line here.
FINGERPRINTS = {1: "b983a1dd4239db58f03d74b1617cd0e4"}


def test_graphs_are_cut_as_their_version_cut_them():
    found = []
    for seed in range(30):
        chain, graphs, _ = split(random_graph(seed)[1], PROFILES, ".plan")
        found += [chain.document(), [[node.op_type for node in graph.graph] for graph in graphs]]
    assert digests.of_json(found) == FINGERPRINTS.get(SPLIT_VERSION)
