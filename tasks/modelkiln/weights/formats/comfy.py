"""Reads the layers that ComfyUI's files have in integers or in blocks, as comfy-kitchen defines them.

In a file's header, such a weight gets its true shape, and a type that names its format and the size of its rotation.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from modelkiln.util.dtypes import FLOATS
from modelkiln.weights import coded, operations
from modelkiln.weights.expression import Entry, Reshaped, Stored, Tensor, Transposed

_USUAL_GROUP = 256
_SMOOTHING = "pre_quant_scale"
_SWAPPED_NIBBLES = tuple(byte >> 4 | byte % 16 << 4 for byte in range(256))


class Layer(NamedTuple):
    """Holds the stored tensors of one layer."""

    codes: Stored
    shape: list[int]
    group: int
    beside: Mapping[str, Stored]

    def floats(self, role: str) -> Stored:
        if self.beside[role].dtype not in FLOATS:
            raise ValueError(f"its {role} is {self.beside[role].dtype}")
        return self.beside[role]

    def typed(self, role: str, dtype: str) -> Stored:
        """Returns a tensor of one byte for each value, which some writers store as plain bytes."""
        stored, own = self.beside[role], "F8_E8M0" if dtype == "U8" else dtype
        if stored.dtype not in ("U8", own) or stored.length != math.prod(stored.shape):
            raise ValueError(f"its {role} is {stored.dtype}")
        return stored._replace(dtype=dtype)

    def by_row(self, role: str) -> Tensor:
        scales, rows = self.floats(role), self.shape[0]
        if list(scales.shape) in ([rows], [rows, 1]):
            return Reshaped(scales, [rows, 1])
        if list(scales.shape) not in ([], [1]):
            raise ValueError(f"its {role} has shape {scales.shape}")
        return operations.stretched(Reshaped(scales, [1, 1]), [rows, 1])

    def tiled(self, dtype: str, form: str) -> Tensor:
        rows, width = self.shape
        return operations.untiled(self.typed("weight_scale", dtype), rows, width // coded.BLOCKS[form])

    def by_group(self, role: str) -> Tensor:
        """Returns a table that has a row for each group of inputs, with a value for each of the weight's."""
        return operations.stretched(Transposed(self.floats(role)), self.shape)


def _int8(layer: Layer) -> Tensor:
    return coded.of_int8(layer.codes, layer.by_row("weight_scale"), layer.group)


def _nvfp4(layer: Layer) -> Tensor:
    # The first value of a byte is in its high bits here, and in its low bits in ONNX.
    codes = operations.looked_up(layer.codes, _SWAPPED_NIBBLES)
    return coded.of_nvfp4(codes, layer.tiled("F8_E4M3", coded.NVFP4), layer.by_row("weight_scale_2"))


def _mxfp8(layer: Layer) -> Tensor:
    return coded.of_mxfp8(layer.codes, layer.tiled("U8", coded.MXFP8))


def _awq(layer: Layer) -> Tensor:
    values = operations.hadamard(coded.nibbles(layer.codes, tuple(range(-8, 8))), layer.by_group("weight_scale"))
    return operations.added(values, layer.by_group("weight_zero"))


def _rotated_int4(layer: Layer) -> Tensor:
    values = operations.scaled(coded.nibbles(layer.codes, coded.INT4), 1, layer.by_row("weight_scale"))
    return operations.rotated(values, layer.group)


def _on_int8s_grid(layer: Layer, levels: Tensor) -> Tensor:
    """Finishes a format whose levels, scaled in groups, are rounded to the int8 that its kernels multiply."""
    role = "weight_s_rel"
    relative = layer.floats(role) if layer.beside[role].dtype != "U8" else layer.typed(role, "F8_E4M3")
    codes, scales = operations.rounded(coded.in_blocks(levels, relative), 127), layer.by_row("weight_s_channel")
    if "weight_correction" not in layer.beside:
        return coded.of_int8(codes, scales, layer.group)
    values = operations.added(operations.scaled(codes, 1, scales), layer.by_group("weight_correction"))
    return operations.rotated(values, layer.group)


def _grouped_int4(layer: Layer) -> Tensor:
    levels = layer.floats("weight_codebook") if "weight_codebook" in layer.beside else tuple(range(-8, 8))
    return _on_int8s_grid(layer, coded.nibbles(layer.codes, levels))


def _grouped_int6(layer: Layer) -> Tensor:
    # Each row has the low four bits of all its values, and then their high two.
    rows, width = layer.shape
    low = operations.bit_fields(operations.sliced(layer.codes, rows, 0, width // 2), 4)
    high = operations.bit_fields(operations.sliced(layer.codes, rows, width // 2, width * 3 // 4), 2)
    return _on_int8s_grid(layer, operations.added(low, operations.looked_up(high, (-32, -16, 0, 16))))


class Format(NamedTuple):
    read: Callable[[Layer], Tensor]
    dtype: str
    bits: int
    needs: tuple[str, ...] = ("weight_scale",)
    may_have: tuple[str, ...] = ()
    is_rotated: bool | None = False
    """With None, each layer says."""


_GROUPED = ("weight_s_rel", "weight_s_channel")
FORMATS = {
    "int8_tensorwise": Format(_int8, "I8", 8, is_rotated=None),
    "nvfp4": Format(_nvfp4, "U8", 4, ("weight_scale", "weight_scale_2")),
    "mxfp8": Format(_mxfp8, "F8_E4M3", 8),
    "awq_w4a16": Format(_awq, "I8", 4, ("weight_scale", "weight_zero")),
    "convrot_w4a4": Format(_rotated_int4, "I8", 4, is_rotated=True),
    "asym_w4a8_int8": Format(_grouped_int4, "I8", 4, _GROUPED, ("weight_codebook", "weight_correction"), True),
    "w6a8_int8": Format(_grouped_int6, "I8", 6, _GROUPED, is_rotated=True),
}
OPTIONS = {"convrot", "convrot_groupsize", "group_size", "quant_group_size", "linear_dtype", "per_row"}
"""Besides the rotation, these restate the shapes of the scales, or say how ComfyUI is to round activations."""


def described(weight: Entry, declared: Mapping[str, Any]) -> Entry:
    """Returns a weight's entry under its true shape. A ValueError says why it cannot be of the declared format."""
    kind = FORMATS[declared["format"]]
    if weight.dtype != kind.dtype or len(weight.shape) != 2 or weight.strides or weight.shape[1] * 8 % kind.bits:
        raise ValueError(f"its weight is {weight.dtype} of shape {weight.shape}")
    is_rotated, width = declared.get("convrot", bool(kind.is_rotated)), weight.shape[1] * 8 // kind.bits
    if not isinstance(is_rotated, bool) or kind.is_rotated not in (None, is_rotated):
        raise ValueError(f"it says convrot = {is_rotated!r}")
    group = declared.get("convrot_groupsize", _USUAL_GROUP) if is_rotated else 1
    if group not in [4**power for power in range(8)] or width % group:
        raise ValueError(f"its {width} inputs are not in whole groups, or {group!r} is no power of 4")
    return weight._replace(dtype=f"{declared['format']}/{int(group)}", shape=[weight.shape[0], width])


def format_of(dtype: str) -> Format | None:
    return FORMATS.get(dtype.partition("/")[0])


def roles_of(kind: Format) -> tuple[str, ...]:
    """Names what a layer may have besides its weight and bias, and that goes into the weight."""
    return (*kind.needs, *kind.may_have, _SMOOTHING)


def dequantized(weight: Stored, beside: Mapping[str, Stored]) -> Tensor:
    """Returns the values of a weight that `described` has typed. A ValueError says what does not fit."""
    name, _, group = weight.dtype.partition("/")
    kind, (rows, width) = FORMATS[name], weight.shape
    if absent := [role for role in kind.needs if role not in beside]:
        raise ValueError(f"it has no {absent[0]}")
    codes = weight._replace(dtype=kind.dtype if kind.bits == 8 else "U8", shape=[rows, width * kind.bits // 8])
    layer = Layer(codes, [rows, width], int(group), beside)
    values = kind.read(layer)
    if _SMOOTHING not in beside:
        return values
    # The layer multiplies its inputs by these. With that in the weight, the codes no longer stand for it.
    factors = layer.floats(_SMOOTHING)
    if list(factors.shape) != [width]:
        raise ValueError(f"its {_SMOOTHING} has shape {factors.shape}")
    return coded.in_blocks(coded.without_codes(values), Reshaped(factors, [1, width]))
