"""Rewrites the forms that MIGraphX reads wrongly, on every target, into others that mean the same."""

from typing import Any

import onnx_ir as ir

from modelkiln.graph.patterns import NoMatch, Writer, constant, rewrite_each


def _resize_in_order(resize: Any) -> None:
    """Gives a resize its input in plain order. MIGraphX picks the wrong values of one that is transposed or sliced."""
    write, source = Writer(resize), resize.inputs[0]
    flat = write("Reshape", source, write.constant([-1]))
    resize.replace_input_with(0, write("Reshape", flat, write("Shape", source), like=source))


def _compare_exactly(equal: Any) -> None:
    """Spells out whether two floats are equal. To MIGraphX, neighbours are equal and infinities are not."""
    if not any(value.dtype and value.dtype.is_floating_point() for value in equal.inputs):
        raise NoMatch
    write, (left, right) = Writer(equal), equal.inputs
    is_apart = write("Or", write("Less", left, right), write("Greater", left, right))
    has_nan = write("Or", write("IsNaN", left), write("IsNaN", right))
    write.replace(equal.outputs[0], write("Not", write("Or", is_apart, has_nan)))


def _compare_with_zero(cast: Any) -> None:
    """Spells out a cast to bool. MIGraphX's own truncates, so that 0.5 and -1 are false, and 2 stays 2."""
    if cast.attributes.get_int("to") != ir.DataType.BOOL or cast.inputs[0].dtype == ir.DataType.BOOL:
        raise NoMatch
    write = Writer(cast)
    is_zero = write("Equal", write("Cast", cast.inputs[0], to=ir.DataType.FLOAT), write.constant(0, ir.DataType.FLOAT))
    write.replace(cast.outputs[0], write("Not", is_zero))


def _crop_less(convolution: Any) -> None:
    """Has a transposed convolution crop less in place of its output padding, which MIGraphX fills with zeros."""
    more, pads = (list(convolution.attributes.get_ints(name, ())) for name in ("output_padding", "pads"))
    if not (more and pads):
        raise NoMatch
    for axis, count in enumerate(more):
        kept = min(count, pads[len(more) + axis])
        more[axis] -= kept
        pads[len(more) + axis] -= kept
    convolution.attributes.add(ir.AttrInt64s("output_padding", more))
    convolution.attributes.add(ir.AttrInt64s("pads", pads))


def _crop_by_slicing(pad: Any) -> None:
    """Takes the negative amounts out of a pad, which MIGraphX would let spill into the next row."""
    if len(pad.inputs) not in (2, 3):
        raise NoMatch
    source, amounts = pad.inputs[:2]
    if ir.convenience.get_const_tensor(amounts) is not None and (constant(amounts) >= 0).all():
        raise NoMatch
    write = Writer(pad)
    zero = write.constant(0)
    cuts = write("Reshape", write("Max", write("Neg", amounts), zero), write.constant([2, -1]))
    starts, at_ends = (write("Gather", cuts, write.constant(side)) for side in (0, 1))
    padded = write("Pad", source, write("Max", amounts, zero), *pad.inputs[2:], **pad.attributes)
    write.replace(pad.outputs[0], write("Slice", padded, starts, write("Sub", write("Shape", padded), at_ends)))


def _squeeze_to_scalar(reshape: Any) -> None:
    """Squeezes where a reshape has an empty shape, which MIGraphX cannot read."""
    if len(reshape.inputs) != 2 or constant(reshape.inputs[1]).size:
        raise NoMatch
    write = Writer(reshape)
    write.replace(reshape.outputs[0], write("Squeeze", reshape.inputs[0]))


# A cast becomes a comparison that needs no further rewriting, so it comes later.
_REWRITES = {
    "Resize": _resize_in_order,
    "Upsample": _resize_in_order,
    "Equal": _compare_exactly,
    "Cast": _compare_with_zero,
    "ConvTranspose": _crop_less,
    "Pad": _crop_by_slicing,
    "Reshape": _squeeze_to_scalar,
}


def rewrite(model: ir.Model) -> None:
    for op_type, function in _REWRITES.items():
        rewrite_each(model, op_type, function)
