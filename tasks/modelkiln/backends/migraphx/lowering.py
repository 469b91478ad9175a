"""Rewrites a copy of a graph into forms that MIGraphX's GPU passes neither widen, copy nor drop."""

import contextlib
from collections.abc import Collection
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from modelkiln.backends.base import Job
from modelkiln.backends.migraphx import misreadings, variables
from modelkiln.backends.migraphx.c_api import CHANNELS_FIRST
from modelkiln.backends.migraphx.constants import hide_codes, hide_factors_near_one
from modelkiln.errors import KilnError
from modelkiln.graph.patterns import NoMatch, Writer, constant, made_by, rewrite_each

_NARROWED_TO = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}


def _unit(widening: Any) -> float:
    """Returns the one scale of a DequantizeLinear that reads int8 and has no offset."""
    codes, scale, *zero = widening.inputs
    if codes.dtype != ir.DataType.INT8 or constant(scale).size != 1 or any(constant(value).any() for value in zero):
        raise NoMatch
    return float(constant(scale).item())


def _multiply_codes(product: Any) -> None:
    """Has an int8 layer multiply the codes themselves, and scale its int32 sums in fp32.

    Left to MIGraphX, the layer is computed in float. Given zero points, its sums are cast to fp16 and overflow.
    """
    activations, matrix = made_by(product.inputs[0], "DequantizeLinear"), product.inputs[1]
    if product.op_type == "MatMul":
        matrix = made_by(matrix, "Transpose", (1, 0)).inputs[0]
    weight = made_by(matrix, "DequantizeLinear")
    if len(product.inputs) > 2:
        raise NoMatch
    unit, write, codes = _unit(activations) * _unit(weight), Writer(product), weight.inputs[0]
    if product.op_type == "MatMul":
        codes = write("Transpose", codes, perm=[1, 0])
    sums = write(f"{product.op_type}Integer", activations.inputs[0], codes, **product.attributes)
    scaled = write("DequantizeLinear", sums, write.constant(unit, ir.DataType.FLOAT))
    write.replace(product.outputs[0], write("Cast", scaled, to=weight.inputs[1].dtype))


def _require_integer_products(graph: Any) -> None:
    for product in (node for node in graph if node.op_type in ("MatMul", "Conv")):
        with contextlib.suppress(NoMatch):
            made_by(made_by(product.inputs[0], "DequantizeLinear").inputs[0], "QuantizeLinear")
            codes = product.inputs[1]
            while codes.producer():
                codes = codes.producer().inputs[0]
            raise KilnError(
                f"MIGraphX would compute the int8 layer {codes.name.removesuffix('.weight')} in float. Add it to "
                "keep_float, and please report this."
            )


def _put_blocks_in_rows(widening: Any) -> None:
    """Gives each block of a weight a row of its own. MIGraphX's reader divides by zero on a layer of one block."""
    if not (block := widening.attributes.get_int("block_size", 0)):
        raise NoMatch
    write, (codes, scale) = Writer(widening), widening.inputs
    rows, blocks = scale.shape
    codes = write("Reshape", codes, write.constant([rows * blocks, block]))
    widened = write("DequantizeLinear", codes, write("Reshape", scale, write.constant([rows * blocks])), axis=0)
    write.replace(widening.outputs[0], write("Reshape", widened, write.constant([rows, blocks * block])))


def _take_channels_first(convolution: Any, weights: Collection[str], has_nhwc: bool) -> None:
    """Has a convolution take its runtime weight in the order that it reads. MIGraphX would copy it at each call."""
    turning = made_by(convolution.inputs[1], "Transpose")
    weight = turning.inputs[0]
    if weight.name not in weights or len(weight.uses()) > 1 or len(turning.outputs[0].uses()) > 1:
        raise NoMatch
    rank = len(weight.shape)
    order = [0, rank - 1, *range(1, rank - 1)]
    reads_channels_last = has_nhwc and rank == 4 and convolution.attributes.get_int("group", 1) == 1
    if reads_channels_last or list(turning.attributes.get_ints("perm", ())) != order:
        raise NoMatch
    weight.name, weight.shape = weight.name + CHANNELS_FIRST, ir.Shape([weight.shape[axis] for axis in order])
    convolution.replace_input_with(1, weight)


def lower(model: ir.Model, job: Job) -> None:
    """Rewrites a job's model in place."""
    if job.scheme:
        for op_type in ("MatMul", "Conv"):
            rewrite_each(model, op_type, _multiply_codes)
        _require_integer_products(model.graph)
    if not job.is_traced:
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    if job.target != "ref" and model.graph.inputs:
        hide_factors_near_one(model.graph, _NARROWED_TO.get(job.options["quantize"]))
    if job.scheme:
        hide_codes(model.graph)
        rewrite_each(model, "DequantizeLinear", _put_blocks_in_rows)
    has_nhwc = variables.is_enabled(job.variables, "MIGRAPHX_ENABLE_NHWC")
    if not job.is_piece:
        rewrite_each(model, "Conv", lambda node: _take_channels_first(node, job.weights, has_nhwc))
    misreadings.rewrite(model)
    common.NameFixPass()(model)


def multiply_in_int32(model: ir.Model) -> None:
    """Gives `ref` the same sums without `quant_dot`, which MIGraphX 2.14 can save for that target and cannot load."""

    def widen(product: Any) -> None:
        write = Writer(product)
        operands = [write("Cast", codes, to=ir.DataType.INT32) for codes in product.inputs]
        write.replace(product.outputs[0], write("MatMul", *operands))

    rewrite_each(model, "MatMulInteger", widen)
    common.NameFixPass()(model)
