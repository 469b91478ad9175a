"""Gives the ONNX nodes for the ways in which rotary position embeddings (RoPE) rotate pairs of channels.

Neither compiler has complex numbers, and neither fuses a write into part of a tensor.
"""

from typing import Any

import onnx_ir as ir
import torch

from modelkiln.graph.recorder.operators import require, translates
from modelkiln.graph.recorder.recording import COMPLEX_TRANSLATIONS, Recording, Traced


def _paired(r: Recording, *halves: Any) -> ir.Value:
    return r.op("Concat", *(r.op("Unsqueeze", half, r.ints([-1])) for half in halves), axis=-1)


def _polar(r: Recording, result: Traced, length: Any, angle: Traced) -> ir.Value:
    require(result.dtype == torch.complex64, "a complex number of doubles")
    return _paired(r, *(r.op("Mul", length, r.op(part, angle)) for part in ("Cos", "Sin")))


def _product(r: Recording, result: Traced, left: Any, right: Any) -> ir.Value:
    is_plain = all(isinstance(side, Traced) and side.dtype == torch.complex64 for side in (left, right))
    require(is_plain, "a product of a complex number and another kind")
    (a, b), (c, d) = ([r.op("Gather", side, index, axis=-1) for index in (0, 1)] for side in (left, right))
    real = r.op("Sub", r.op("Mul", a, c), r.op("Mul", b, d))
    return _paired(r, real, r.op("Add", r.op("Mul", a, d), r.op("Mul", b, c)))


COMPLEX_TRANSLATIONS |= {
    "polar": _polar,
    "mul": _product,
    "unsqueeze": lambda r, result, x, dim: r.op("Unsqueeze", x, r.ints([dim % result.ndim])),
    "view_as_complex": lambda r, result, x: r.op("Identity", x),
    "view_as_real": lambda r, result, x: r.op("Identity", x),
}


@translates("empty_like")
def _empty(r: Recording, result: Traced, x: Traced) -> None:
    result.lanes = [None, None]


@translates("setitem")
def _fill_lane(r: Recording, _: None, x: Traced, index: Any, value: Any) -> None:
    lanes = [(Ellipsis, slice(start, None, 2)) for start in (0, 1)]
    is_lane = isinstance(index, tuple) and not any(isinstance(item, torch.Tensor) for item in index) and index in lanes
    require(x.lanes and is_lane and isinstance(value, Traced), "an assignment to part of a tensor")
    require(value.shape == (*x.shape[:-1], x.shape[-1] / 2), "an assignment that broadcasts")
    assert x.lanes
    x.lanes[lanes.index(index)] = r.tensor(value, x.dtype)
    if None not in x.lanes:
        x.bind(r.op("Reshape", _paired(r, *x.lanes), r.ints([0] * (x.ndim - 1) + [x.shape[-1]])))
        x.lanes = None
