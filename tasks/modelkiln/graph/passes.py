"""Lists the passes that simplify a graph. None may change a result, not even the sign of a zero."""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

# x + 0.0 turns -0.0 into 0.0, so only adding -0.0 changes nothing.
_NEUTRAL = {"Mul": 1.0, "Div": 1.0, "Add": -0.0, "Sub": 0.0}


def _is_exactly(value: ir.Value | None, number: float) -> bool:
    if value is None or (tensor := ir.convenience.get_const_tensor(value)) is None or len(tensor.shape):
        return False
    found = tensor.numpy().item()
    return bool(found == number and (isinstance(found, int) or math.copysign(1, found) == math.copysign(1, number)))


def _unchanged_operand(node: ir.Node) -> ir.Value | None:
    if node.op_type == "Max" and len(node.inputs) == 1:
        return node.inputs[0]
    if node.op_type in _NEUTRAL and _is_exactly(node.inputs[1], _NEUTRAL[node.op_type]):
        return node.inputs[0]
    if node.op_type in ("Mul", "Add") and _is_exactly(node.inputs[0], _NEUTRAL[node.op_type]):
        return node.inputs[1]
    return None


def _remove_no_ops(model: ir.Model) -> None:
    """Turns arithmetic that changes nothing into identities. onnxscript's own rules would take 1e-8 for 0."""
    for node in model.graph.all_nodes():
        if not node.domain and (operand := _unchanged_operand(node)) is not None:
            node.op_type = "Identity"
            node.resize_inputs(1)
            node.replace_input_with(0, operand)


def fold_constants(model: ir.Model) -> None:
    for node in [node for node in model.graph.all_nodes() if node.op_type == "Abs" and not node.domain]:
        # The folder takes any sum of sizes to be positive, and would drop the Abs in abs(height - 100).
        node.prepend(barrier := ir.node("Max", node.inputs))
        node.replace_input_with(0, barrier.outputs[0])
    optimizer.fold_constants(model, onnx_shape_inference=True)


PASSES: list[tuple[str, Callable[[ir.Model], Any]]] = [
    ("inline functions", common.InlinePass()),
    ("fold constants", fold_constants),
    ("remove no-ops", _remove_no_ops),
    ("merge transposes", rewriter.RewritePass([rules.transpose_transpose_rule, rules.no_op_transpose_rule])),
    ("remove identities", common.IdentityEliminationPass()),
    ("remove dead nodes", common.RemoveUnusedNodesPass()),
    ("lift constants", common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)),
    ("merge equal constants", common.DeduplicateInitializersPass()),
    ("merge equal nodes", common.CommonSubexpressionEliminationPass()),
    ("remove unused opsets", common.RemoveUnusedOpsetsPass()),
    ("separate outputs", common.OutputFixPass()),
    ("make names unique", common.NameFixPass()),
    ("infer shapes", common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)),
    ("remove notes", common.ClearMetadataAndDocStringPass()),
]
