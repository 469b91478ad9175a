"""Keeps a LoRA at its strength when it is merged into a quantized weight, which is then quantized again.

Such a weight has only a few different values. They lie alike between the new codes, and so rounding to the nearest
would take all of a small change away, or would magnify it. Seeded noise spreads them out.
"""

from collections.abc import Iterator

from modelkiln.weights import coded, operations
from modelkiln.weights.expression import Computed, Reshaped, Rows, Stored, Tensor, Transposed, inputs, origin

# GGUF's other types have an offset for each block, or so many levels that their values are spread out already.
_FEW_LEVELS = ("Q3_K", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS")


def _lineage(weight: Tensor) -> Iterator[Tensor]:
    """Yields a weight, and each tensor that it was made from, back to the stored one."""
    yield weight
    while inputs(weight):
        weight = inputs(weight)[0]
        yield weight


def _is_merged(weight: Tensor) -> bool:
    return any(isinstance(tensor, Computed) and tensor.operation == "added" for tensor in _lineage(weight))


def needs_dither(weight: Tensor, form: str, is_coarse: bool) -> bool:
    """Says whether a weight's codes in some form must be rounded by chance. A coarse form is any but int8."""
    if not _is_merged(weight):
        return False
    forms = set(map(coded.form_of, _lineage(weight)))
    has_few_levels = coded.NVFP4 in forms or origin(weight).dtype in _FEW_LEVELS
    return form in forms or (is_coarse and has_few_levels)


def _jittered(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Stored):
        return operations.jittered(tensor) if tensor.dtype.startswith("F8") else tensor
    if isinstance(tensor, Rows):
        return Rows(_jittered(tensor.source), tensor.ranges)
    if isinstance(tensor, Reshaped):
        return Reshaped(_jittered(tensor.source), tensor.shape)
    if isinstance(tensor, Transposed):
        return Transposed(_jittered(tensor.source))
    if not isinstance(tensor, Computed):
        return tensor
    changed = len(tensor.operands) if tensor.operation == "joined" else 1
    return operations.with_operands(tensor, *map(_jittered, tensor.operands[:changed]), *tensor.operands[changed:])


def spread_out(weight: Tensor) -> Tensor:
    """Returns a merged weight with any fp8 that it was made from spread over the values that each code stands for.

    That adds only as much noise as the file has, which is far less than dithering four bits would.
    """
    return _jittered(weight) if origin(weight).dtype.startswith("F8") and _is_merged(weight) else weight
