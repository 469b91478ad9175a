"""Builds ONNX graphs, to which Python's operators add nodes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

EXTENSIONS_DOMAIN = "ai.onnx.contrib"
ML_DOMAIN = "ai.onnx.ml"
# StringSplit and StringConcat need opset 20.
OPSETS = {"": 20, ML_DOMAIN: 4, EXTENSIONS_DOMAIN: 1}
IR_VERSION = 9

Operand: TypeAlias = "Value | int | float | str | Sequence[int] | Sequence[str] | NDArray[Any]"


def _binary(op_type: str) -> Callable[[Value, Operand], Value]:
    return lambda left, right: left.graph.op(op_type, left, right)


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for a tensor in a graph. Indexing gathers along the first axis."""

    graph: GraphBuilder
    name: str

    __add__ = _binary("Add")
    __sub__ = _binary("Sub")
    __mul__ = _binary("Mul")
    __floordiv__ = _binary("Div")
    __mod__ = _binary("Mod")
    __and__ = _binary("And")
    __or__ = _binary("Or")
    __lt__ = _binary("Less")
    __le__ = _binary("LessOrEqual")
    __gt__ = _binary("Greater")
    __ge__ = _binary("GreaterOrEqual")
    __getitem__ = _binary("Gather")
    equals = _binary("Equal")

    def __invert__(self) -> Value:
        return self.op("Not")

    def op(self, op_type: str, *others: Operand, **attributes: Any) -> Value:
        return self.graph.op(op_type, self, *others, **attributes)

    def choose(self, if_true: Operand, if_false: Operand) -> Value:
        return self.op("Where", if_true, if_false)

    def as_int(self) -> Value:
        return self.op("Cast", to=TensorProto.INT64)

    def as_column(self) -> Value:
        return self.op("Unsqueeze", [-1])


class GraphBuilder:
    """Collects a graph's nodes in order. Python integers become int64 constants, floats float64."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[bytes, TensorProto] = {}
        self._serial_numbers = itertools.count()

    def constant(self, data: Operand) -> Value:
        if isinstance(data, Value):
            return data
        array = np.asarray(data)
        if array.dtype.kind == "U":
            # NumPy's own strings lose a trailing NUL.
            array = np.asarray(data, dtype=object)
        tensor = numpy_helper.from_array(array)
        tensor = self._constants.setdefault(tensor.SerializeToString(), tensor)
        tensor.name = tensor.name or self._new_value("constant").name
        return Value(self, tensor.name)

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> Value:
        return self.multi_op(op_type, 1, *inputs, **attributes)[0]

    def multi_op(self, op_type: str, output_count: int, *inputs: Operand, **attributes: Any) -> list[Value]:
        input_names = [self.constant(operand).name for operand in inputs]
        outputs = [self._new_value(op_type) for _ in range(output_count)]
        self._nodes.append(helper.make_node(op_type, input_names, [value.name for value in outputs], **attributes))
        return outputs

    def loop(
        self,
        body: Callable[..., tuple[Value, Sequence[Value]]],
        state: Sequence[Operand],
        *,
        max_steps: Operand = 2**62,
        state_type: int = TensorProto.INT64,
    ) -> list[Value]:
        """Repeats `body(step, *state)`, which returns whether to go on and the next state.

        Any int64 values that `body` returns after the state come back stacked, one row a step.
        """
        step, going, *carried = (self._new_value("loop_input") for _ in range(len(state) + 2))
        outer_nodes, self._nodes = self._nodes, []
        go_on, results = body(step, *carried)
        outputs = [value.op("Identity") for value in (go_on, *results)]
        body_nodes, self._nodes = self._nodes, outer_nodes
        carried_types = [TensorProto.BOOL] + [state_type] * len(state)
        stacked_types = [TensorProto.INT64] * (len(results) - len(state))
        inputs = [
            helper.make_tensor_value_info(step.name, TensorProto.INT64, []),
            helper.make_tensor_value_info(going.name, TensorProto.BOOL, []),
            *_shapeless(carried, carried_types[1:]),
        ]
        name = self._new_value("loop_body").name
        subgraph = helper.make_graph(body_nodes, name, inputs, _shapeless(outputs, carried_types + stacked_types))
        return self.multi_op("Loop", len(results), max_steps, True, *state, body=subgraph)

    def to_model(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[tuple[onnx.ValueInfoProto, Value]]
    ) -> onnx.ModelProto:
        """Returns the model that computes `outputs`, without the nodes and constants that they do not need."""
        for info, value in outputs:
            cast = helper.make_node("Cast", [value.name], [info.name], to=info.type.tensor_type.elem_type)
            self._nodes.append(cast)
        needed = {info.name for info, _ in outputs}
        nodes = []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(_names_read_by(node))
                nodes.append(node)
        constants = [tensor for tensor in self._constants.values() if tensor.name in needed]
        return helper.make_model(
            helper.make_graph(nodes[::-1], "tokenizer", inputs, [info for info, _ in outputs], constants),
            opset_imports=[helper.make_opsetid(domain, version) for domain, version in OPSETS.items()],
            ir_version=IR_VERSION,
            producer_name="modelkiln",
        )

    def _new_value(self, stem: str) -> Value:
        return Value(self, f"{stem}_{next(self._serial_numbers)}")


def _shapeless(values: Sequence[Value], types: Sequence[int]) -> list[onnx.ValueInfoProto]:
    return [helper.make_tensor_value_info(value.name, dtype, None) for value, dtype in zip(values, types, strict=True)]


def _names_read_by(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner_node in attribute.g.node:
            yield from _names_read_by(inner_node)
