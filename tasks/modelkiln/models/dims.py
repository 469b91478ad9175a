"""Describes a graph's inputs and outputs, with dimensions that are expressions over the axes that users set."""

import operator
from collections.abc import Mapping
from typing import NamedTuple

from modelkiln.errors import KilnError
from modelkiln.store import digests

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv}
Sizes = Mapping[str, int]


class Dim:
    """Computes a dimension from axes and whole numbers, as in `((FRAMES - 1) // 4 + 1).named("latent_frames")`."""

    def __init__(self, left: "Dim", symbol: str, right: "Dim | int", name: str | None = None) -> None:
        self._left, self._symbol, self._right = left, symbol, right
        self.formula: str = f"({left.formula} {symbol} {right.formula if isinstance(right, Dim) else right})"
        self.axes: tuple[Axis, ...] = (*left.axes, *(right.axes if isinstance(right, Dim) else ()))
        self.name = name or self.formula

    def size(self, sizes: Sizes) -> int:
        right = self._right.size(sizes) if isinstance(self._right, Dim) else self._right
        return int(_OPERATORS[self._symbol](self._left.size(sizes), right))

    def named(self, name: str) -> "Dim":
        """Returns the same dimension under the name that the graph is to give it."""
        return Dim(self._left, self._symbol, self._right, name)

    def __add__(self, other: "Dim | int") -> "Dim":
        return Dim(self, "+", other)

    def __sub__(self, other: "Dim | int") -> "Dim":
        return Dim(self, "-", other)

    def __mul__(self, other: "Dim | int") -> "Dim":
        return Dim(self, "*", other)

    def __floordiv__(self, other: "Dim | int") -> "Dim":
        return Dim(self, "//", other)

    def __repr__(self) -> str:
        return f"{self.name}={self.formula}"


class Axis(Dim):
    """Declares a size that the setting of the same name chooses. `letter` stands for it in an engine's file name."""

    def __init__(self, name: str, letter: str, lowest: int = 1, trial_steps: int = 3) -> None:
        self.name = self.formula = name
        self.letter, self.lowest, self.axes = letter, lowest, (self,)
        self.trial_steps = trial_steps
        """A network's patches are compared with the library at this many of the axis's steps."""

    def size(self, sizes: Sizes) -> int:
        return sizes[self.name]

    def named(self, name: str) -> Dim:
        return (self * 1).named(name)


BATCH, HEIGHT, WIDTH = Axis("batch", "b"), Axis("height", "h", trial_steps=5), Axis("width", "w", trial_steps=6)
SEQUENCE = Axis("sequence_length", "l", trial_steps=40)
SIDES = (HEIGHT.name, WIDTH.name)
COMMON_AXES = {axis.name: axis for axis in (BATCH, HEIGHT, WIDTH, SEQUENCE)}


class Limit(NamedTuple):
    """Allows an axis the sizes `offset + n * step`, up to `max`."""

    step: int = 1
    offset: int = 0
    max: int | None = None

    def check(self, owner: str, axis: str, value: int) -> None:
        if excess := (value - self.offset) % self.step:
            below, plus = value - excess, f" plus {self.offset}" if self.offset else ""
            raise KilnError(
                f"{axis} = {value} is not a multiple of {self.step}{plus}, as {owner} needs. "
                f"Use {f'{below} or ' if below > 0 else ''}{below + self.step}."
            )
        if self.max and value > self.max:
            raise KilnError(f"{axis} = {value}, but {owner} takes at most {self.max}. Set {axis}={self.max} or less.")


def pixel_step(step: int, sides: tuple[Axis, Axis] = (HEIGHT, WIDTH), most: int | None = None) -> dict[str, Limit]:
    """Returns the limits of a network whose heights and widths are multiples of `step`."""
    return {side.name: Limit(step, max=most) for side in sides}


class Input(NamedTuple):
    """Declares an input of a graph. With no `dtype` it has the artifact's precision."""

    name: str
    shape: tuple[int | Dim, ...]
    dtype: str | None = None

    def sized(self, sizes: Sizes) -> list[int]:
        return [dim.size(sizes) if isinstance(dim, Dim) else dim for dim in self.shape]


class Signature(NamedTuple):
    """Declares a graph's inputs and outputs, and the sizes that its axes may have."""

    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]
    limits: Mapping[str, Limit] = {}

    @property
    def axes(self) -> list[str]:
        """Returns the names of the axes that the inputs depend on, with the common ones first."""
        dims = [dim for tensor in self.inputs for dim in tensor.shape if isinstance(dim, Dim)]
        used = {axis.name for dim in dims for axis in dim.axes}
        return [name for name in COMMON_AXES if name in used] + sorted(used - COMMON_AXES.keys())

    def limit(self, axis: str) -> Limit:
        return self.limits.get(axis, Limit())

    def key(self) -> str:
        return digests.of_bytes(repr(self).encode())
