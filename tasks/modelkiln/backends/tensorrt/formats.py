"""Has TensorRT read runtime weights where they lie. It would carry out a Transpose or a Reshape at every call."""

from collections.abc import Collection
from typing import Any

import onnx_ir as ir

from modelkiln.backends.base import Shapes
from modelkiln.graph.patterns import TO_CHANNELS_FIRST, NoMatch, made_by, only_user, rewrite_each, set_perm


def _format(weight: ir.Value, channels: int) -> str | None:
    if weight.dtype == ir.DataType.FLOAT:
        return "HWC"
    # This is the one that both narrow types have. It pads the channels, which weights.pb does not.
    return "HWC8" if channels % 8 == 0 else None


def take_formats(model: ir.Model, weights: Collection[str]) -> dict[str, str]:
    """Removes the Transpose of each convolution's weight, and returns the TensorFormat that the weight now has."""
    formats = {}
    for node in [node for node in model.graph if node.op_type == "Transpose"]:
        weight, (result,) = node.inputs[0], node.outputs
        if not (weight and weight.shape and weight.name in weights and len(weight.uses()) == 1):
            continue
        shape, is_kernel = weight.shape.numpy(), {user.op_type for user in result.consumers()} == {"Conv"}
        is_turned = tuple(node.attributes.get_ints("perm", ())) == TO_CHANNELS_FIRST
        if is_kernel and is_turned and (name := _format(weight, shape[-1])):
            formats[str(weight.name)], weight.shape = name, ir.Shape([shape[axis] for axis in TO_CHANNELS_FIRST])
            result.replace_all_uses_with(weight)
            model.graph.remove(node, safe=True)
    return formats


def _add_axes(weight: Any, rank: int) -> None:
    weight.shape = ir.Shape([1] * (rank - len(weight.shape)) + list(weight.shape))


def raise_ranks(model: ir.Model, weights: Collection[str], shapes: Shapes) -> None:
    """Gives a linear layer's weights the leading axes of 1 that broadcasting would add. Their bytes stay the same.

    It takes only products of two axes, or of a batch of one. TensorRT flattens the others, and then copies nothing.
    """
    graph: Any = model.graph
    ones = {1}
    for value in graph.inputs:
        if value.name in shapes and value.shape:
            ones |= {dim for dim, most in zip(value.shape, shapes[value.name][2], strict=True) if most == 1}

    def is_own(value: Any, rank: int) -> bool:
        return value.name in weights and len(value.uses()) == 1 and len(value.shape) == rank

    def raise_layer(product: Any) -> None:
        turning, shape = made_by(product.inputs[1], "Transpose", (1, 0)), list(product.outputs[0].shape or ())
        if not (len(shape) == 2 or (len(shape) == 3 and shape[0] in ones)):
            raise NoMatch
        if len(shape) == 3 and is_own(turning.inputs[0], 2) and len(turning.outputs[0].uses()) == 1:
            _add_axes(turning.inputs[0], 3)
            set_perm(turning, [0, 2, 1])
            turning.outputs[0].shape = None
        if is_own(bias := only_user(product.outputs[0], "Add").inputs[1], 1):
            _add_axes(bias, len(shape))

    rewrite_each(model, "MatMul", raise_layer)
