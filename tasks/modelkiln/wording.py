"""Shortens what a message repeats from a library or from the user, so that it stays one short paragraph."""

import reprlib
import textwrap
from collections.abc import Sequence
from typing import Any

MOST_LISTED = 12
_REPR = reprlib.Repr()
_REPR.maxother = 200


def quoted(value: Any) -> str:
    """Returns a value's `repr` for a message, without its middle if it is long."""
    return _REPR.repr_instance(value, 0)


class _Unquoted(str):
    __repr__ = str.__str__


def shortened(words: str) -> str:
    """Returns some text as it is, without its middle if it is long."""
    return quoted(_Unquoted(words))


def first_few(names: Sequence[str], most: int = MOST_LISTED) -> str:
    """Lists some names for a message, and counts those that there is no room for."""
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def one_line(cause: object) -> str:
    """Returns the start of an error's text on one line, with no full stop."""
    return textwrap.shorten(str(cause), 300, placeholder=" …").rstrip(".") or type(cause).__name__
