"""Failures that a user can act on."""

import difflib
from collections.abc import Iterable


class KilnError(Exception):
    """The message names the cause and the cure, and is shown without a traceback."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists them when none is near."""
    choices = list(known)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}."
