"""Defines the sizes that differ between a recording's examples, and does Python's arithmetic on them."""

import operator
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn

import onnx_ir as ir
import torch

from modelkiln.util.formulas import OPPOSITES, Formula

_OP_TYPES = {"add": "Add", "sub": "Sub", "mul": "Mul", "floordiv": "Div", "truediv": "Div", "mod": "Mod", "pow": "Pow"}


class NotRecordable(Exception):
    """Says that the module did something that the recorder cannot follow."""


def formula_of(name: str, *operands: Any) -> Formula | None:
    """Returns an operation on sizes in terms of the inputs' dimensions, if each operand is known in those terms."""
    formulas = tuple(operand.formula if isinstance(operand, Size) else operand for operand in operands)
    return None if None in formulas else (name, *formulas)


def _nodes(recording: Any, name: str, pair: tuple[Any, Any], is_fraction: bool) -> Any:
    if is_fraction:
        if name in ("floordiv", "mod"):
            raise NotRecordable("a fraction of a size is rounded, which a graph would not do as Python does")
        return recording.op(_OP_TYPES[name], *map(recording.fraction, pair))
    left, right = (recording.ints([side]) for side in pair)
    if name == "floordiv" and min(min(recording.examples_of(side)) for side in pair) < 0:
        # ONNX rounds towards zero, and Python down.
        left = recording.op("Sub", left, recording.op("Mod", left, right))
    return recording.op(_OP_TYPES[name], left, right)


def _arithmetic(name: str, swap: bool = False) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, int | float | Size):
            return NotImplemented
        recording, pair = self.recording, (other, self) if swap else (self, other)
        left, right = (recording.examples_of(side) for side in pair)
        examples, formula = tuple(map(getattr(operator, name), left, right)), formula_of(name, *pair)
        is_guarded = recording.is_guarded and formula
        if _OP_TYPES[name] == "Div" and len(set(right)) == len(set(examples)) == 1 and not is_guarded:
            raise NotRecordable("a size is rounded so coarsely that the examples cannot show how it varies")
        if name == "mod" and len(set(examples)) == 1:
            # The remainder becomes a plain number, and no later comparison of it would be seen.
            recording.on_comparison(sys._getframe(1))
        is_fraction = isinstance(examples[0], float)
        result = recording.size(examples, lambda: _nodes(recording, name, pair, is_fraction), formula)
        if name == "truediv" and isinstance(result, Size):
            result.ratio = pair
        return result

    return method


def _comparison(name: str) -> Any:
    def method(self: "Size", other: Any, depth: int = 1) -> Any:
        if not isinstance(other, int | float | Size):
            return NotImplemented
        if other is self:
            return getattr(operator, name)(0, 0)
        answers = tuple(map(getattr(operator, name), self.examples, self.recording.examples_of(other)))
        caller = sys._getframe(depth)
        if len(set(answers)) > 1:
            return self.recording.choose(f"{caller.f_code.co_qualname}:{caller.f_lasti}", answers)
        answer = answers[0]
        self.recording.on_comparison(caller)
        self.recording.assume(formula_of(name if answer else OPPOSITES[name], self, other))
        return answer

    return method


_is_unequal = _comparison("ne")


class Size(torch.SymInt):
    """Stands for a dynamic size, with its value in each example. As a SymInt, it passes PyTorch's checks of types."""

    def __init__(
        self, recording: Any, examples: tuple[Any, ...], emit: Callable[[], ir.Value], name: str, formula: Formula
    ) -> None:
        self.recording, self.examples, self.name, self.formula = recording, examples, name, formula
        self.ratio: tuple[Any, Any] | None = None
        """A fraction that is the quotient of these two can be rounded exactly."""
        self._emit = emit

    @property
    def is_fraction(self) -> bool:
        return isinstance(self.examples[0], float)

    @cached_property
    def value(self) -> ir.Value:
        """Returns a tensor of one int64, or for a fraction of one float32, added to the graph when first needed."""
        value = self._emit()
        self.recording.measured[value] = self
        return value

    def __index__(self) -> NoReturn:
        raise NotRecordable("a dynamic size was read as a Python number")

    def __bool__(self) -> bool:
        return bool(_is_unequal(self, 0, depth=2))

    def __hash__(self) -> int:
        return hash(self.examples)

    def __repr__(self) -> str:
        return self.name

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        examples = tuple(map(abs, self.examples))
        if examples == self.examples or examples == (-self).examples:
            raise NotRecordable("the examples cannot show whether a size changes its sign")
        return self.recording.size(examples, lambda: self.recording.op("Abs", self.value))

    def __floor__(self) -> Any:
        if not self.is_fraction:
            return self
        return self.ratio[0] // self.ratio[1] if self.ratio else self.__index__()

    def __ceil__(self) -> Any:
        if not self.is_fraction:
            return self
        return (self.ratio[0] + self.ratio[1] - 1) // self.ratio[1] if self.ratio else self.__index__()

    def __round__(self, digits: int | None = None) -> Any:
        return self.__index__() if self.is_fraction else self

    # What SymInt does for its own kind of size begins by reading this.
    node = property(__index__)
    __int__ = __float__ = __index__
    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swap=True)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv"), _arithmetic("floordiv", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("truediv"), _arithmetic("truediv", swap=True)
    __mod__, __rmod__ = _arithmetic("mod"), _arithmetic("mod", swap=True)
    __pow__ = _arithmetic("pow")
    __eq__, __ne__ = _comparison("eq"), _is_unequal
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")


def explained(examples: tuple[int, ...], known: list[Size]) -> Formula | None:
    """Returns the sum or the product that gives these sizes, as joining and flattening axes do, if there is one."""
    known = [size for size in known if size.formula is not None and not size.is_fraction and 0 not in size.examples]
    by_examples: dict[tuple[int, ...], Any] = {size.examples: size for size in known}
    for size in known:
        for name, inverse in (("add", operator.sub), ("mul", operator.floordiv)):
            rest = tuple(map(inverse, examples, size.examples))
            other = rest[0] if len(set(rest)) == 1 else by_examples.get(rest)
            if other is not None and tuple(map(getattr(operator, name), size.examples, rest)) == examples:
                return formula_of(name, size, other)
    return None
