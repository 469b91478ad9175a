"""Gives the ONNX nodes for the torch functions that work element by element."""

import math
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.graph.recorder.recording import DECOMPOSITIONS, TRANSLATIONS, Function, Recording
from modelkiln.graph.recorder.sizes import Size
from modelkiln.graph.recorder.traced import Traced
from modelkiln.graph.recorder.translating import decomposes, narrow, require, translates

_FOR_BOOLEANS = {"Add": "Or", "Mul": "And", "Max": "Or", "Min": "And"}


def _unary(op_type: str) -> Function:
    return lambda r, result, x: r.op(op_type, r.tensor(x, result.dtype))


def _rounding(op_type: str) -> Function:
    def translate(r: Recording, result: Traced, x: Traced) -> ir.Value:
        return narrow(r, r.op(op_type, r.tensor(x, torch.float32)), x.dtype) if x.is_floating_point() else x.value

    return translate


def _binary(op_type: str, swap: bool = False) -> Function:
    def translate(r: Recording, result: Traced, left: Any, other: Any) -> ir.Value:
        pair = (other, left) if swap else (left, other)
        chosen = _FOR_BOOLEANS[op_type] if result.dtype == torch.bool else op_type
        return r.op(chosen, *(r.tensor(side, result.dtype) for side in pair))

    return translate


def _comparison(op_type: str) -> Function:
    def translate(r: Recording, result: Traced, *pair: Any) -> ir.Value:
        dtype = torch.result_type(*(s.examples[0] if isinstance(s, Size | Traced) else s for s in pair))
        # Few runtimes compare booleans.
        return r.op(op_type, *(r.tensor(side, torch.int32 if dtype == torch.bool else dtype) for side in pair))

    return translate


def _logical(op_type: str) -> Function:
    def translate(r: Recording, result: Traced, *sides: Any) -> ir.Value:
        require(result.dtype == torch.bool, f"a bitwise {op_type.lower()} of numbers")
        return r.op(op_type, *(r.tensor(side, torch.bool) for side in sides))

    return translate


TRANSLATIONS |= {
    name.lower(): _unary(name)
    for name in ("Abs", "Cos", "Erf", "Exp", "Log", "Neg", "Reciprocal", "Sigmoid", "Sign", "Sin", "Sqrt", "Tanh")
}
TRANSLATIONS |= {name.lower(): _rounding(name) for name in ("Ceil", "Floor", "Round")}
TRANSLATIONS |= {name.lower(): _binary(name) for name in ("Add", "Sub", "Mul", "Div", "MatMul")}
TRANSLATIONS |= {"radd": _binary("Add"), "rmul": _binary("Mul"), "rsub": _binary("Sub", swap=True)}
TRANSLATIONS |= {"truediv": _binary("Div"), "true_divide": _binary("Div"), "multiply": _binary("Mul")}
TRANSLATIONS |= {"rtruediv": _binary("Div", swap=True), "rdiv": _binary("Div", swap=True)}
TRANSLATIONS |= {"mm": _binary("MatMul"), "bmm": _binary("MatMul"), "rmatmul": _binary("MatMul", swap=True)}
TRANSLATIONS |= {"maximum": _binary("Max"), "minimum": _binary("Min")}
TRANSLATIONS |= {"eq": _comparison("Equal"), "gt": _comparison("Greater"), "lt": _comparison("Less")}
TRANSLATIONS |= {"ge": _comparison("GreaterOrEqual"), "le": _comparison("LessOrEqual")}
TRANSLATIONS |= {
    prefix + name.lower(): _logical(name)
    for name in ("And", "Or", "Not")
    for prefix in ("", "r", "logical_", "bitwise_")
}
TRANSLATIONS["invert"] = _logical("Not")

DECOMPOSITIONS |= {
    "detach": lambda x: x,
    "cpu": lambda x: x,
    "pos": lambda x: x,
    "requires_grad": lambda x, requires_grad=True: x,
    "ne": lambda x, other: ~(x == other),
    "xor": lambda x, other: x != other if x.dtype == torch.bool else NotImplemented,
    "logical_xor": lambda x, other: x.bool() != other.bool(),
    "isnan": lambda x: x != x,
    "isfinite": lambda x: x.abs() < math.inf,
    "square": lambda x: x * x,
    "log1p": lambda x: torch.log(x.float() + 1).to(x.dtype),
    "expm1": lambda x: (torch.exp(x.float()) - 1).to(x.dtype),
    "log2": lambda x: torch.log(x) / math.log(2),
    "log10": lambda x: torch.log(x) / math.log(10),
    "atanh": lambda x: (torch.log((1 + x.float()) / (1 - x.float())) / 2).to(x.dtype),
    "tan": lambda x: torch.sin(x) / torch.cos(x),
    "trunc": lambda x: torch.sign(x) * x.abs().floor(),
    "clamp_min": lambda x, min: x.clamp(min=min),
    "clamp_max": lambda x, max: x.clamp(max=max),
    "rpow": lambda x, base: torch.pow(base, x),
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "addcmul": lambda x, tensor1, tensor2, value=1: x + value * (tensor1 * tensor2),
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x).to(x.dtype),
}


@decomposes("add")
def _add(x: Any, other: Any, alpha: Any = None) -> Any:
    return NotImplemented if alpha is None else x + other * alpha


@decomposes("div")
def _divide(x: Any, other: Any, **options: Any) -> Any:
    if not options:
        return NotImplemented
    if options["rounding_mode"] == "trunc":
        return torch.sign(x) * torch.sign(torch.as_tensor(other)) * (abs(x) // abs(other))
    return x // other if options["rounding_mode"] else x / other


@decomposes("mod", "remainder")
def _remainder(x: Any, other: Any) -> Any:
    return x - x // other * other


@decomposes("nan_to_num")
def _nan_to_num(x: Any, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Any:
    limits = torch.finfo(x.dtype)
    x = torch.where(x.isnan(), nan or 0.0, x)
    x = torch.where(x == math.inf, limits.max if posinf is None else posinf, x)
    return torch.where(x == -math.inf, limits.min if neginf is None else neginf, x)


@decomposes("addmm", "baddbmm")
def _add_product(x: Any, left: Any, right: Any, beta: float = 1, alpha: float = 1) -> Any:
    product = (left if alpha == 1 else left * alpha) @ right
    # With a beta of 0, the first operand may hold anything.
    return product + x * beta if beta else product


@decomposes("item")
def _item(x: Traced) -> Any:
    return x.recording.reader.number(x)


@decomposes("tolist")
def _to_list(x: Traced) -> Any:
    if x.ndim and not x.is_floating_point() and isinstance(count := x.numel(), int) and count <= 8:
        return [row.tolist() for row in x]  # Each may be a size.
    return x.recording.reader.read(x).tolist() if x.ndim else x.item()


@translates("floordiv", "floor_divide")
def _floor_divide(r: Recording, result: Traced, left: Any, right: Any) -> ir.Value:
    if result.is_floating_point():
        quotient = r.op("Div", r.tensor(left, torch.float32), r.tensor(right, torch.float32))
        return narrow(r, r.op("Floor", quotient), result.dtype)
    dividend, divisor = (r.tensor(side, result.dtype) for side in (left, right))
    # ONNX rounds towards zero, and Python down.
    quotient = r.op("Div", dividend, divisor)
    rest = r.op("Sub", dividend, r.op("Mul", quotient, divisor))
    is_above = r.op("Less", r.op("Mul", rest, divisor), r.tensor(0, result.dtype))
    return r.op("Sub", quotient, r.cast(is_above, result.dtype))


@translates("pow")
def _pow(r: Recording, result: Traced, x: Any, exponent: Any) -> ir.Value:
    # MIGraphX has no Pow for bf16.
    power = r.op("Pow", r.tensor(x, torch.float32), r.tensor(exponent, torch.float32))
    return narrow(r, power if result.is_floating_point() else r.op("Round", power), result.dtype)


@translates("atan2", "arctan2")
def _angle(r: Recording, result: Traced, y: Any, x: Any) -> ir.Value:
    y, x = (r.tensor(side, torch.float32) for side in (y, x))
    # Measured from the nearer half of the x axis, the angle's tangent needs no sign of x, and is 0 at the origin.
    tangent = r.op("Div", y, r.op("Max", r.op("Abs", x), torch.finfo(torch.float32).tiny))
    angle, half_turn = r.op("Atan", tangent), r.op("Where", r.op("Less", y, 0.0), -math.pi, math.pi)
    return narrow(r, r.op("Where", r.op("Less", x, 0.0), r.op("Sub", half_turn, angle), angle), result.dtype)


@translates("rsqrt")
def _rsqrt(r: Recording, result: Traced, x: Traced) -> ir.Value:
    return r.op("Reciprocal", r.op("Sqrt", r.tensor(x, result.dtype)))


@translates(
    "to", "type", "type_as", "float", "double", "half", "bfloat16", "int", "long", "bool", "contiguous", "clone"
)
def _convert(r: Recording, result: Traced, x: Traced, *_: Any, **__: Any) -> ir.Value:
    return r.tensor(x, result.dtype)


@translates("clamp", "clip")
def _clamp(r: Recording, result: Traced, x: Traced, min: Any = None, max: Any = None) -> ir.Value:
    value = r.tensor(x, result.dtype)
    for op_type, bound in (("Max", min), ("Min", max)):
        if bound is not None:
            value = r.op(op_type, value, r.tensor(bound, result.dtype))
    return value


@decomposes("Tensor.where")
def _where_method(x: Any, condition: Any, other: Any) -> Any:
    return torch.where(condition, x, other)


@decomposes("where")
def _where_true(condition: Any, *others: Any, **named: Any) -> Any:
    return NotImplemented if others or named else condition.nonzero(as_tuple=True)


@translates("where")
def _where(r: Recording, result: Traced, condition: Traced, input: Any, other: Any) -> ir.Value:
    yes, no = r.tensor(input, result.dtype), r.tensor(other, result.dtype)
    if result.dtype == torch.bool:  # ONNX Runtime has no Where for booleans.
        return r.op("Or", r.op("And", condition, yes), r.op("And", r.op("Not", condition), no))
    return r.op("Where", condition, yes, no)


@translates("isinf")
def _isinf(r: Recording, result: Traced, x: Traced) -> ir.Value:
    # IsInf takes fp16 only from opset 20.
    dtype = torch.float32 if x.dtype == torch.float64 else x.dtype
    return r.op("Greater", r.op("Abs", x), r.tensor(torch.finfo(dtype).max, dtype))


@translates("outer")
def _outer(r: Recording, result: Traced, left: Any, right: Any) -> ir.Value:
    column = r.op("Unsqueeze", r.tensor(left, result.dtype), r.ints([1]))
    return r.op("Mul", column, r.tensor(right, result.dtype))
