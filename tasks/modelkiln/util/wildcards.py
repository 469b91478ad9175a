"""Matches the names of models, tasks, layers and tensors against a pattern."""

import fnmatch
from collections.abc import Iterable


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """Returns the names that a pattern matches. Unlike in `fnmatch.filter`, case counts on Windows too."""
    return [name for name in names if fnmatch.fnmatchcase(name, pattern)]
