"""Gives the ONNX nodes for complex numbers, which the graph has as a last axis of two reals."""

import math
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.graph.recorder.indexing import paired
from modelkiln.graph.recorder.recording import (
    COMPLEX_DECOMPOSITIONS,
    COMPLEX_TRANSLATIONS,
    DECOMPOSITIONS,
    Function,
    Recording,
)
from modelkiln.graph.recorder.traced import Traced, mapped
from modelkiln.graph.recorder.translating import decomposes, recording_of, require

_LINEAR = """add sub neg getitem cat concat stack view reshape flatten unflatten squeeze expand expand_as repeat permute
    transpose repeat_interleave index_select gather split split_with_sizes chunk unbind pad_sequence zeros_like"""
_METHOD_NAMES = {"getitem": "__getitem__", "view": "reshape"}


def _polar(r: Recording, result: Traced, length: Any, angle: Traced) -> ir.Value:
    return paired(r, *(r.op("Mul", length, r.op(part, angle)) for part in ("Cos", "Sin")))


def _product(r: Recording, result: Traced, left: Any, right: Any) -> ir.Value:
    sides = [side if side.is_complex() else side.to(torch.complex64) for side in (left, right)]
    (a, b), (c, d) = ([r.op("Gather", side, index, axis=-1) for index in (0, 1)] for side in sides)
    real = r.op("Sub", r.op("Mul", a, c), r.op("Mul", b, d))
    return paired(r, real, r.op("Add", r.op("Mul", a, d), r.op("Mul", b, c)))


def _convert(r: Recording, result: Traced, x: Traced, *_: Any, **__: Any) -> ir.Value:
    if x.is_complex() == result.is_complex():
        return r.op("Identity", x)
    if x.is_complex():
        return r.tensor(x.real, result.dtype)
    return paired(r, r.tensor(x, torch.float32), r.tensor(torch.zeros_like(x), torch.float32))


COMPLEX_TRANSLATIONS |= {
    "polar": _polar,
    "mul": _product,
    "complex": lambda r, result, real, imag: paired(r, *(r.tensor(part, torch.float32) for part in (real, imag))),
    "unsqueeze": lambda r, result, x, dim: r.op("Unsqueeze", x, r.ints([dim % result.ndim])),
    "view_as_complex": lambda r, result, x: r.op("Identity", r.tensor(x, torch.float32)),
    "view_as_real": lambda r, result, x: r.op("Identity", x),
    "copy": lambda r, result, x, value: r.op("Expand", value, r.ints([*result.shape, 2])),
    **dict.fromkeys(("to", "type", "type_as", "contiguous", "clone", "float"), _convert),
}


def _part_by_part(name: str) -> Function:
    """Makes a function that does to the real parts what it does to the imaginary ones."""
    method = _METHOD_NAMES.get(name, name)
    function = getattr(torch.Tensor, method, None) or getattr(torch, method, torch.nn.utils.rnn.pad_sequence)

    def decompose(*args: Any, **kwargs: Any) -> Any:
        require(name not in ("add", "sub") or all(side.is_complex() for side in args), "a sum with a real number")

        def results(part: str) -> Any:
            def of(item: Any) -> Any:
                return getattr(item, part) if isinstance(item, torch.Tensor) and item.is_complex() else item

            return function(*mapped(of, args), **mapped(of, kwargs))

        real, imaginary = results("real"), results("imag")
        return tuple(map(torch.complex, real, imaginary)) if isinstance(real, tuple) else torch.complex(real, imaginary)

    return decompose


def _write(x: Any, index: Any, value: Any) -> None:
    parts = [x.real.clone(), x.imag.clone()]
    parts[0][index], parts[1][index] = value.real, value.imag
    x.copy_(torch.complex(*parts))


COMPLEX_DECOMPOSITIONS |= {name: _part_by_part(name) for name in _LINEAR.split()}
COMPLEX_DECOMPOSITIONS |= {
    "setitem": _write,
    "detach": lambda x: x,
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "conj": lambda x: torch.complex(x.real, -x.imag),
    "abs": lambda x: (x.real * x.real + x.imag * x.imag).sqrt(),
}


@decomposes("stft")
def _stft(x: Any, n_fft: int, hop_length: int, win_length: int, window: Any, center: bool, **options: Any) -> Any:
    """Multiplies each window by the matrix of the transform, which every compiler can do."""
    is_plain = options["return_complex"] and not options["normalized"] and options["onesided"] is not False
    require(is_plain and win_length in (None, n_fft), "such an stft")
    if center:
        x = torch.nn.functional.pad(x[..., None, :], (n_fft // 2,) * 2, options["pad_mode"])[..., 0, :]
    frames = recording_of(x, window).traced(x).unfold(-1, n_fft, hop_length or n_fft // 4).float()
    frames = frames if window is None else frames * window
    angles = torch.outer(torch.arange(n_fft).double(), torch.arange(n_fft // 2 + 1)) * (-2 * math.pi / n_fft)
    return torch.complex(*((frames @ wave.float()).mT for wave in (angles.cos(), angles.sin())))


DECOMPOSITIONS["real"] = lambda x: x
