"""Declares each quantization."""

from typing import NamedTuple


class Scheme(NamedTuple):
    dtype: str
    """A quantized weight is stored as this. Two values of four bits share a byte."""
    limits: tuple[int, int]
    has_activations: bool = False
    """Layers' inputs are quantized too, which takes a calibration."""
    block: int | None = None
    """So many values of a row share a scale. With None, a whole row does."""


_BUILT_IN = {
    "w8": Scheme("I8", (-127, 127)),
    "w4": Scheme("U8", (-8, 7), block=64),
    "int8": Scheme("I8", (-127, 127), has_activations=True),
    "fp8": Scheme("F8_E4M3", (-448, 448), has_activations=True),
}


def schemes() -> dict[str, Scheme]:
    """Returns every quantization by its name."""
    return _BUILT_IN
