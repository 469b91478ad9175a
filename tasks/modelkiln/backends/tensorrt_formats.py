"""Has TensorRT read a convolution's runtime weights where they lie. It would carry out a Transpose at every call."""

from collections.abc import Collection

import onnx_ir as ir

_TO_CHANNELS_FIRST = (0, 3, 1, 2)


def _format(weight: ir.Value, channels: int) -> str | None:
    if weight.dtype == ir.DataType.FLOAT:
        return "HWC"
    # This is the one that both narrow types have. It pads the channels, which weights.pb does not.
    return "HWC8" if channels % 8 == 0 else None


def take_formats(model: ir.Model, weights: Collection[str]) -> dict[str, str]:
    """Removes those nodes, and returns the name of the TensorFormat that each of their inputs now has."""
    formats = {}
    for node in [node for node in model.graph if node.op_type == "Transpose"]:
        weight, (result,) = node.inputs[0], node.outputs
        if not (weight and weight.shape and weight.name in weights and len(weight.uses()) == 1):
            continue
        shape, is_kernel = weight.shape.numpy(), {each.op_type for each in result.consumers()} == {"Conv"}
        is_turned = tuple(node.attributes.get_ints("perm", ())) == _TO_CHANNELS_FIRST
        if is_kernel and is_turned and (name := _format(weight, shape[-1])):
            formats[str(weight.name)], weight.shape = name, ir.Shape([shape[axis] for axis in _TO_CHANNELS_FIRST])
            result.replace_all_uses_with(weight)
            model.graph.remove(node, safe=True)
    return formats
