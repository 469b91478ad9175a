"""Helps to work a config out from the names and shapes of a single file's tensors."""

import itertools
from collections.abc import Sequence

from modelkiln.models.files import Shapes


def count(shapes: Shapes, pattern: str) -> int:
    """Counts the tensors whose names are the pattern with 0, 1, 2 and so on in it."""
    return next(index for index in itertools.count() if pattern.format(index) not in shapes)


def shape_of(shapes: Shapes, *endings: str) -> Sequence[int]:
    """Returns the shape of the first tensor that has either name: the original one or diffusers'."""
    if not (found := [shape for name, shape in shapes.items() if name.endswith(endings)]):
        raise KeyError(endings[0])
    return found[0]
