"""Gives the ONNX nodes for the torch functions that sum along axes, or choose along them."""

import math
import string
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.graph.recorder.recording import DECOMPOSITIONS, Function, Recording
from modelkiln.graph.recorder.traced import Traced
from modelkiln.graph.recorder.translating import decomposes, narrow, per_axis, require, translates


def _reduce(r: Recording, op_type: str, value: ir.Value, dim: Any, keepdim: bool) -> ir.Value:
    axes = [] if dim is None else [r.ints([dim] if isinstance(dim, int) else dim)]
    return r.op(op_type, value, *axes, keepdims=int(keepdim))


@translates("mean")
def _mean(
    r: Recording, result: Traced, x: Traced, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> ir.Value:
    return narrow(r, _reduce(r, "ReduceMean", r.tensor(x, torch.float32), dim, keepdim), result.dtype)


def _accumulating(op_type: str) -> Function:
    def translate(
        r: Recording, result: Traced, x: Traced, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> ir.Value:
        if result.is_floating_point():
            return narrow(r, _reduce(r, op_type, r.tensor(x, torch.float32), dim, keepdim), result.dtype)
        return r.cast(_reduce(r, op_type, r.tensor(x, torch.int32), dim, keepdim), result.dtype)

    return translate


def _choosing(op_type: str) -> Function:
    def translate(r: Recording, result: Traced, x: Traced, dim: Any = None, keepdim: bool = False) -> ir.Value:
        if x.dtype == torch.bool:
            return r.cast(_reduce(r, op_type, r.tensor(x, torch.int32), dim, keepdim), torch.bool)
        return _reduce(r, op_type, x.value, dim, keepdim)

    return translate


translates("sum")(_accumulating("ReduceSum"))
translates("prod")(_accumulating("ReduceProd"))
translates("amax")(_choosing("ReduceMax"))
translates("amin")(_choosing("ReduceMin"))


@translates("any")
def _any(r: Recording, result: Traced, x: Any, dim: Any = None, keepdim: bool = False) -> ir.Value:
    x = x if x.dtype == torch.bool else x != 0
    if not x.ndim:
        return r.tensor(x)
    dim = list(range(x.ndim)) if dim is None else dim
    return r.op("Greater", _reduce(r, "ReduceMax", r.tensor(x, torch.float32), dim, keepdim), 0.0)


@translates("argmax")
def _argmax(r: Recording, result: Traced, x: Traced, dim: int | None = None, keepdim: bool = False) -> ir.Value:
    # TensorRT's ArgMax takes floats, and which of several equal values it names is not defined. PyTorch
    # names the first, which is how CLIP finds the end token among padding made of end tokens.
    if dim is None:
        x, dim, keepdim = x.flatten(), 0, False
    values, length = r.tensor(x, torch.float32), x.shape[dim]
    is_largest = r.op("Equal", values, _reduce(r, "ReduceMax", values, dim, True))
    indices = r.cast(r.op("Range", 0, length, 1), torch.float32)
    if later := x.ndim - 1 - dim % x.ndim:
        indices = r.op("Reshape", indices, r.ints([-1] + [1] * later))
    candidates = r.op("Where", is_largest, indices, r.tensor(length, torch.float32))
    return r.cast(_reduce(r, "ReduceMin", candidates, dim, keepdim), torch.int64)


@translates("cumsum")
def _cumsum(r: Recording, result: Traced, x: Traced, dim: int, *, dtype: Any = None) -> ir.Value:
    wide = torch.float32 if result.is_floating_point() else torch.int32
    return r.cast(r.op("CumSum", r.tensor(x, wide), dim % x.ndim), result.dtype)


@translates("softmax")
def _softmax(r: Recording, result: Traced, x: Traced, dim: int, dtype: Any = None, _stacklevel: int = 3) -> ir.Value:
    return r.op("Softmax", r.tensor(x, result.dtype), axis=dim)


@translates("log_softmax")
def _log_softmax(r: Recording, result: Traced, x: Any, dim: int, dtype: Any = None, _stacklevel: int = 3) -> ir.Value:
    return r.op("LogSoftmax", r.tensor(x, result.dtype), axis=dim)


@translates("topk")
def _top(
    r: Recording, pieces: list[Traced], x: Traced, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[ir.Value]:
    require(isinstance(k, int), "topk of a dynamic count")
    node: Any = r.op("TopK", r.tensor(x, torch.float32), r.ints([k]), axis=dim, largest=int(largest)).producer()
    node.resize_outputs(2)
    node.outputs[1].name = f"{node.name}:1"
    return [narrow(r, node.outputs[0], x.dtype), node.outputs[1]]


def _extreme(name: str) -> Function:
    """Makes `max` or `min`, which may compare two tensors, or reduce one with or without the indices."""

    def decompose(x: Any, dim: Any = None, keepdim: bool = False, other: Any = None) -> Any:
        if isinstance(other := dim if other is None else other, torch.Tensor):
            return getattr(torch, f"{name}imum")(x, other)
        if dim is None:
            return getattr(x, f"a{name}")() if x.ndim else x
        found = (getattr(x, f"{kind}{name}")(dim, keepdim) for kind in ("a", "arg"))
        return getattr(torch.return_types, name)(tuple(found))

    return decompose


@decomposes("var")
def _variance(x: Any, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None) -> Any:
    if isinstance(dim, bool):  # With no axes, `unbiased` may come first.
        dim, unbiased = None, dim
    axes = list(range(x.ndim)) if dim is None else per_axis(dim, 1)
    spread = x.float() - x.float().mean(axes, keepdim=True)
    freedom = math.prod(x.shape[axis] for axis in axes) - (int(unbiased) if correction is None else correction)
    return ((spread * spread).sum(axes, keepdim=keepdim) / freedom).to(x.dtype)


@decomposes("norm")
def _norm(x: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, out: None = None, dtype: Any = None) -> Any:
    wide = x.float()
    if p in (2, "fro", None):
        length = (wide * wide).sum(dim, keepdim).sqrt()
    else:
        require(not isinstance(p, str) and 0 < p < math.inf, f"the norm {p}")
        length = wide.abs().pow(p).sum(dim, keepdim).pow(1 / p)
    return length.to(dtype or x.dtype)


@decomposes("cdist")
def _distances(x: Any, other: Any, p: float = 2, compute_mode: str = "") -> Any:
    require(p == 2, f"the distance {p}")
    x, other = x.float(), other.float()
    squares = (x * x).sum(-1, keepdim=True) + (other * other).sum(-1)[..., None, :] - 2 * x @ other.mT
    return squares.clamp(min=0).sqrt()


@decomposes("argsort")
def _argsort(x: Any, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    """Ranks each value by counting those before it, which keeps equal ones in order as TopK need not."""
    values = x.movedim(dim, -1).float() * (-1 if descending else 1)
    places = torch.arange(values.shape[-1])
    one, other = values[..., None], values[..., None, :]
    ranks = ((other < one) | ((other == one) & (places < places[:, None]))).sum(-1)
    return ((ranks[..., None, :] == places[:, None]) * places).sum(-1).movedim(-1, dim)


@decomposes("linalg_qr")
def _qr(x: Any, mode: str = "reduced") -> Any:
    """Reflects one column at a time, with the signs that LAPACK chooses."""
    rows, columns = x.shape[-2:]
    require(
        mode == "reduced" and isinstance(columns, int) and columns <= 64 and columns < rows, "such a QR decomposition"
    )
    upper, mirrors, places = x, [], torch.arange(rows)[:, None]
    for at in range(columns):
        column = upper[..., at : at + 1] * (places >= at)
        length = column.norm(dim=-2, keepdim=True)
        normal = column + (places == at) * torch.where(column[..., at : at + 1, :] < 0, -length, length)
        mirrors.append(normal := normal / normal.norm(dim=-2, keepdim=True))
        upper = upper - 2 * normal * (normal * upper).sum(-2, keepdim=True)
    basis = torch.eye(rows, columns)
    for normal in reversed(mirrors):
        basis = basis - 2 * normal * (normal * basis).sum(-2, keepdim=True)
    return torch.return_types.linalg_qr((basis, upper[..., :columns, :].triu()))


@decomposes("einsum")
def _einsum_of_a_list(equation: str, *tensors: Any) -> Any:
    return torch.einsum(equation, *tensors[0]) if isinstance(tensors[0], list | tuple) else NotImplemented


@translates("einsum")
def _einsum(r: Recording, result: Traced, equation: str, *tensors: Any) -> ir.Value:
    before, arrow, after = equation.replace(" ", "").partition("->")
    require(arrow, "an einsum with no ->")
    if len(tensors) == 1 and before.isalpha() and sorted(set(before)) == sorted(before) == sorted(after):
        return r.op("Transpose", tensors[0], perm=[before.index(axis) for axis in after])
    # TensorRT takes only lower-case letters, and no ellipsis.
    letters = dict(zip(dict.fromkeys(filter(str.isalpha, before)), string.ascii_lowercase, strict=False))
    spare = string.ascii_lowercase[len(letters) :][::-1]

    def spelt(term: str, tensor: Any) -> str:
        hidden = spare[: tensor.ndim - len(term.replace("...", ""))][::-1]
        return "".join(letters.get(letter, letter) for letter in term).replace("...", hidden)

    terms = ",".join(map(spelt, before.split(","), tensors))
    sides = (r.tensor(tensor, result.dtype) for tensor in tensors)
    return r.op("Einsum", *sides, equation=f"{terms}->{spelt(after, result)}")


DECOMPOSITIONS |= {
    "max": _extreme("max"),
    "min": _extreme("min"),
    "argmin": lambda x, dim=None, keepdim=False: (-x.float()).argmax(dim, keepdim),
    "all": lambda x, *args, **options: ~(~x.bool()).any(*args, **options),
    "count_nonzero": lambda x, dim=None: (x != 0).sum(dim),
    "std": lambda x, *args, **options: x.var(*args, **options).sqrt(),
    "linalg_vector_norm": lambda x, ord=2, dim=None, keepdim=False, dtype=None: _norm(
        x, ord, dim, keepdim, None, dtype
    ),
}
