"""Finds patterns in a graph, and writes other nodes in their place."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


class NoMatch(Exception):
    """Says that the graph does not have the pattern that a rewrite looks for."""


def _checked(node: Any, op_type: str, perm: tuple[int, ...] | None) -> Any:
    if node is None or node.op_type != op_type or (perm and tuple(node.attributes.get_ints("perm", ())) != perm):
        raise NoMatch
    return node


def made_by(value: Any, op_type: str, perm: tuple[int, ...] | None = None) -> Any:
    return _checked(value.producer(), op_type, perm)


def only_user(value: Any, op_type: str, perm: tuple[int, ...] | None = None) -> Any:
    """Returns the one node that reads a value, which it takes as its first input."""
    if value.is_graph_output() or [use.idx for use in value.uses()] != [0]:
        raise NoMatch
    return _checked(value.consumers()[0], op_type, perm)


def constant(value: Any) -> Any:
    """Returns the contents of a constant that is not a weight."""
    if (tensor := ir.convenience.get_const_tensor(value)) is None or isinstance(tensor, ir.ExternalTensor):
        raise NoMatch
    return tensor.numpy()


def set_perm(node: Any, perm: list[int]) -> None:
    node.attributes["perm"] = ir.AttrInt64s("perm", perm)


class Writer:
    """Adds nodes before a given one, and names them after it."""

    def __init__(self, before: Any) -> None:
        self.before = before

    def __call__(self, op_type: str, *inputs: Any, like: Any = None, dtype: Any = None, **attributes: Any) -> Any:
        """Returns a new node's result, which has the shape and type of `like`, if that is given."""
        node = ir.node(op_type, inputs, attributes, name=f"{self.before.name}/{op_type}")
        self.before.prepend(node)
        result = node.outputs[0]
        result.name = node.name
        if like is not None:
            result.shape, result.type = like.shape, ir.TensorType(dtype) if dtype else like.type
        return result

    def typed(self, value: Any, dtype: Any, shape: Any) -> Any:
        """Declares a new value's type and shape, and returns it."""
        value.type, value.shape = ir.TensorType(dtype), ir.Shape(shape)
        return value

    def like(self, node: Any, *inputs: Any, dtype: Any = None) -> Any:
        """Returns the result of a copy of a node that has other inputs."""
        return self(node.op_type, *inputs, like=node.outputs[0], dtype=dtype, **node.attributes)

    def cast(self, value: Any, dtype: ir.DataType) -> Any:
        """Returns a value in this type, through the cast that it has already, if any."""
        if value.dtype == dtype:
            return value
        for node in value.consumers():
            if node.op_type == "Cast" and node.outputs[0].dtype == dtype:
                return node.outputs[0]
        return self("Cast", value, like=value, dtype=dtype, to=dtype)

    def constant(self, values: Any, dtype: ir.DataType = ir.DataType.INT64) -> Any:
        array = np.asarray(values).astype(dtype.numpy())
        result = self("Constant", value=ir.tensor(array))
        result.shape, result.type = ir.Shape(array.shape), ir.TensorType(dtype)
        return result

    def replace(self, old: Any, new: Any) -> None:
        new.name, old.name = old.name, new.name
        new.shape, new.type = old.shape, old.type
        old.replace_all_uses_with(new, replace_graph_outputs=True)


def remove_unread(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if not any(output.uses() or output.is_graph_output() for output in node.outputs):
            graph.remove(node, safe=True)


def rewrite_each(model: ir.Model, op_type: str, rewrite: Callable[[Any], None]) -> None:
    """Tries a rewrite at each node of a type, and removes what is no longer read, such as a failed try's nodes."""
    for node in [node for node in model.graph if node.op_type == op_type]:
        with contextlib.suppress(NoMatch):
            rewrite(node)
    remove_unread(model.graph)
