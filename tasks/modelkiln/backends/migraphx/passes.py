"""Counts what is left of a quantized graph after MIGraphX's own passes, and refuses one that they have widened."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from modelkiln.backends.base import Stats
from modelkiln.errors import KilnError
from modelkiln.util.wording import human_size

PASSES = ("normalize_ops", "simplify_qdq", "rewrite_quantization", "propagate_constant", "dead_code_elimination")
"""Of the GPU target's passes, in its order, these decide what stays quantized. The others take most of its time."""
_INSTRUCTION = re.compile(r"\S+ = (?P<operator>@?\w+).* -> (?P<type>\w+)_type, \{(?P<shape>[\d, ]*)\}")
_FLOAT_BYTES = {"half": 2, "bf16": 2, "float": 4}
_CODES = ("int8", "uint8")
_CURE = "Build it in float, and please report this with your MIGraphX's version."


class Instruction(NamedTuple):
    operator: str
    type: str
    elements: int


def parse(lines: Iterable[str]) -> list[Instruction]:
    """Reads the program that migraphx-driver prints."""
    program = []
    for match in filter(None, map(_INSTRUCTION.match, lines)):
        elements = math.prod(int(size) for size in re.findall(r"\d+", match["shape"]))
        program.append(Instruction(match["operator"], match["type"], elements))
    return program


def figures(program: list[Instruction]) -> Stats:
    operators = [instruction.operator for instruction in program]
    tensors = [tensor for tensor in program if tensor.operator in ("@literal", "@param")]
    return {
        "int8_products": operators.count("quant_dot") + operators.count("quant_convolution"),
        "float_products": operators.count("dot") + operators.count("convolution"),
        # A single value is a zero point, or some other constant of the graph.
        "quantized_bytes": sum(tensor.elements for tensor in tensors if tensor.type in _CODES and tensor.elements > 1),
    }


def _require_narrow_weights(program: list[Instruction], graph: ir.Graph) -> None:
    codes = floats = 0
    for value in graph.initializers.values():
        if (tensor := value.const_value) is not None:
            codes += tensor.nbytes if tensor.dtype in (ir.DataType.INT8, ir.DataType.INT4) and tensor.size > 1 else 0
            floats += tensor.nbytes if tensor.dtype.is_floating_point() else 0
    literals = [literal for literal in program if literal.operator == "@literal"]
    lost = codes - figures(literals)["quantized_bytes"]
    gained = sum(literal.elements * _FLOAT_BYTES.get(literal.type, 0) for literal in literals) - floats
    # Codes may also go because nothing needs them, and then no floats take their place.
    if 0 < lost <= gained:
        raise KilnError(f"MIGraphX would store {human_size(lost)} of this engine's quantized weights in float. {_CURE}")


def require_quantized(program: list[Instruction], graph: ir.Graph) -> None:
    """Fails if the passes have turned any of a graph's quantized products or weights into float ones."""
    if not program:
        raise KilnError(f"migraphx-driver printed no program, so its quantized layers cannot be checked. {_CURE}")
    layers = sum(node.op_type in ("MatMulInteger", "ConvInteger") for node in graph)
    if (kept := figures(program)["int8_products"]) < layers:
        raise KilnError(f"MIGraphX would compute only {kept} of this engine's {layers} int8 layers in int8. {_CURE}")
    _require_narrow_weights(program, graph)
