"""Makes the weights that codes and scales stand for, and finds those codes again in an expression.

A weight that reaches a quantization of its own form unchanged keeps its codes. Each `form` names one arrangement of
parts, whose first is the codes. Every part is a matrix with a row for each of the weight's.
"""

import math
from collections.abc import Sequence

from modelkiln.weights import operations
from modelkiln.weights.expression import Computed, Reshaped, Rows, Tensor, columns, inputs

INT4 = (*range(8), *range(-8, 0))
FP4 = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
E8M0 = (*(2.0 ** (byte - 127) for byte in range(255)), math.nan)
"""Each of these tables has the value of every pattern of bits."""
NVFP4, MXFP8 = "nvfp4", "mxfp8"
BLOCKS = {NVFP4: 16, MXFP8: 32}


def int8_form(group: int) -> str:
    return f"int8 in groups of {group}"


def as_matrix(tensor: Tensor) -> Tensor:
    return Reshaped(tensor, [tensor.shape[0], columns(tensor)])


def in_blocks(values: Tensor, scales: Tensor) -> Computed:
    """Multiplies each block of a matrix by its own scale."""
    return operations.hadamard(values, operations.stretched(scales, values.shape))


def nibbles(packed: Tensor, table: Sequence[float] | Tensor) -> Computed:
    """Gives the two values of each byte, the first of which is in its low bits."""
    return operations.looked_up(operations.bit_fields(packed, 4), table)


def of_int8(codes: Tensor, scales: Tensor, group: int) -> Computed:
    """Takes a scale for each row. With a `group` above 1, the codes are of rows that were rotated in such groups."""
    values = operations.rotated(operations.scaled(codes, 1, scales), group)
    return operations.dequantized(values, int8_form(group), codes, scales)


def of_nvfp4(codes: Tensor, block_scales: Tensor, row_scales: Tensor) -> Computed:
    values = in_blocks(nibbles(codes, FP4), operations.scaled(block_scales, 1, row_scales))
    return operations.dequantized(values, NVFP4, codes, block_scales, row_scales)


def of_mxfp8(codes: Tensor, exponents: Tensor) -> Computed:
    values = in_blocks(codes, operations.looked_up(exponents, E8M0))
    # As a plain byte, the exponent that stands for NaN would pass for a number.
    return operations.dequantized(values, MXFP8, codes, operations.looked_up(exponents, (*range(255), math.nan)))


def form_of(weight: Tensor) -> str:
    """Returns the form of the codes that an expression has just dequantized, if it has."""
    return weight.operands[1] if isinstance(weight, Computed) and weight.operation == "dequantized" else ""


def is_padded(weight: Tensor, shape: Sequence[int]) -> bool:
    """Says whether a weight is what a file in blocks would make of one of this shape, both of whose sides it pads."""
    form = form_of(weight)
    return form in BLOCKS and list(weight.shape) == [size + -size % BLOCKS[form] for size in shape]


def without_codes(weight: Tensor) -> Tensor:
    """Returns the same values, in which `parts_of` finds nothing."""
    return inputs(weight)[0] if form_of(weight) else weight


def parts_of(weight: Tensor, form: str, past_changes: bool = False) -> list[Tensor] | None:
    """Returns the parts of a weight that is of this form, and that has since had only its rows rearranged.

    With `past_changes`, they may be those that it had before its values were changed, as by a LoRA.
    """
    sources = inputs(weight)
    operation = weight.operation if isinstance(weight, Computed) else None
    if operation == "dequantized":
        return sources[1:] if form_of(weight) == form else None
    if operation == "joined":
        pieces = [parts for piece in sources if (parts := parts_of(piece, form, past_changes))]
        if len(pieces) < len(sources):
            return None
        return [operations.joined(alike) for alike in zip(*pieces, strict=True)]
    if not sources or not (parts := parts_of(sources[0], form, past_changes)):
        return None
    if isinstance(weight, Rows):
        return [Rows(part, weight.ranges) for part in parts]
    if isinstance(weight, Computed) and operation == "regrouped":
        return [operations.regrouped(part, *weight.operands[1:]) for part in parts]
    if isinstance(weight, Reshaped) and list(weight.shape[-1:]) == list(sources[0].shape[-1:]):
        return [Reshaped(part, [*weight.shape[:-1], part.shape[-1]]) for part in parts]
    return parts if past_changes and weight.shape[0] == sources[0].shape[0] else None
