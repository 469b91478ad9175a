"""Shortens what a message repeats from a library or from the user, so that it stays one short paragraph."""

import reprlib
import textwrap

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80


def one_line(cause: object) -> str:
    """Returns the start of an error's text on one line, with no full stop."""
    return textwrap.shorten(str(cause), 300, placeholder=" …").rstrip(".") or type(cause).__name__


def quoted(value: object) -> str:
    """Returns a value as `repr` does, without the middle of a long one."""
    return _SHORT.repr(value)
