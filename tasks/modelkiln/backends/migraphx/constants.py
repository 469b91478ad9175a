"""Hides from MIGraphX's GPU passes the constants that they would spoil.

Each has a zero subtracted from it that is worked out from an input, so that the passes cannot know the result.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.graph.patterns import Writer

# MIGraphX takes a constant for 1 if all its values are within 20 epsilons of 1, and drops the multiplication.
_TAKEN_FOR_ONE = {ir.DataType.FLOAT16: 20 * 2.0**-10, ir.DataType.BFLOAT16: 20 * 2.0**-7}
_NORMS = ("GroupNormalization", "InstanceNormalization", "LayerNormalization")
_FACTORS = {"Mul": (0, 1), **dict.fromkeys(("Div", "DequantizeLinear", *_NORMS), (1,))}
_SAME_VALUES = ("Cast", "Expand", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


class _Hider:
    def __init__(self, graph: Any) -> None:
        self._write, self._input = Writer(graph[0]), graph.inputs[0]
        self._zeros: dict[ir.DataType, Any] = {}

    def _zero(self, dtype: ir.DataType) -> Any:
        """Returns a scalar that is 0 even if the input is NaN."""
        if dtype not in self._zeros:
            write = self._write
            first = write("Gather", write("Reshape", self._input, write.constant([-1])), write.constant(0))
            is_number = write("Cast", write("Equal", first, first), to=dtype)
            self._zeros[dtype] = write("Min", is_number, write.constant(0, dtype))
        return self._zeros[dtype]

    def hide(self, node: Any, index: int, dtype: ir.DataType) -> None:
        value = node.inputs[index]
        node.replace_input_with(index, Writer(node)("Sub", value, self._zero(dtype), like=value, dtype=dtype))


def hide_codes(graph: Any) -> None:
    """Has embedded weights of 8 or 4 bits widened at each call. MIGraphX would widen them once, and store that."""
    hider = _Hider(graph)
    for node in [node for node in graph if node.op_type == "DequantizeLinear" and node.inputs[0].is_initializer()]:
        hider.hide(node, 0, ir.DataType.INT8)


def _known_before_a_call(graph: Any) -> set[ir.Value]:
    known = set(graph.initializers.values())
    for node in graph:
        if node.op_type in ("Shape", "Size") or all(value in known for value in node.inputs if value is not None):
            known.update(node.outputs)
    return known


def _may_be_taken_for_one(factor: Any, is_folded: bool, narrowed_to: ir.DataType | None) -> bool:
    if factor.dtype is None or not factor.dtype.is_floating_point():
        return False
    types = {narrowed_to, factor.dtype}
    while (node := factor.producer()) and node.op_type in _SAME_VALUES:
        factor = node.inputs[0]
        types.add(factor.dtype)
    distances = [distance for dtype, distance in _TAKEN_FOR_ONE.items() if dtype in types]
    if not distances:
        return False
    if (tensor := ir.convenience.get_const_tensor(factor)) is None:
        # Its values are not known here. MIGraphX learns them only when it folds constants.
        return not is_folded
    values = tensor.numpy().astype(np.float32)
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()  # Each would hold weights.pb open, and a process may have only so many files open.
    return any(0 < np.abs(values - one).max(initial=0) <= max(distances) for one in (1, -1))


def hide_factors_near_one(graph: Any, narrowed_to: ir.DataType | None) -> None:
    """Keeps each multiplication by a constant near 1, such as a norm's weights. In bf16, 0.85 to 1.15 is near.

    `narrowed_to` is the type to which MIGraphX's own quantizer will convert the graph, if any.
    """
    known, hider = _known_before_a_call(graph), _Hider(graph)
    for node in list(graph):
        for index in _FACTORS.get(node.op_type, ()):
            factor = node.inputs[index]
            if factor in known and _may_be_taken_for_one(factor, node.outputs[0] in known, narrowed_to):
                hider.hide(node, index, factor.dtype)
