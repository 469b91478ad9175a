"""Evaluates the conditions on sizes that a graph relies on. They are JSON, so that a manifest can hold them."""

import operator
from collections.abc import Mapping
from typing import Any

Formula = Any
"""A formula is a number, the name of a dimension, or a list of an operator's name and its two operands."""
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "truediv": "/", "mod": "%", "pow": "**"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SIGNS = _ARITHMETIC | _COMPARISONS
_FUNCTIONS = {name: getattr(operator, name) for name in _SIGNS}
OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}


def evaluate(formula: Formula, dimensions: Mapping[str, int]) -> Any:
    if isinstance(formula, str):
        return dimensions[formula]
    if isinstance(formula, int | float):
        return formula
    name, left, right = formula
    return _FUNCTIONS[name](evaluate(left, dimensions), evaluate(right, dimensions))


def spelt(formula: Formula) -> str:
    """Returns a formula as Python would have it."""
    if isinstance(formula, str | int | float):
        return str(formula)
    name, left, right = formula
    text = f"{spelt(left)} {_SIGNS[name]} {spelt(right)}"
    return text if name in _COMPARISONS else f"({text})"
