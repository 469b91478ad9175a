"""Failures that a user can act on."""

import errno
from collections.abc import Iterable


class KilnError(Exception):
    """The message names the cause and the cure, and is shown without a traceback."""


def suggest(word: str, known: Iterable[str], otherwise: Iterable[str] | None = None) -> str:
    """A sentence that offers the nearest known word, or else lists the choices (or `otherwise`)."""
    import difflib

    choices = list(known)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    listed = ", ".join(choices if otherwise is None else otherwise)
    return f"Choose from: {listed}." if listed else ""


def explain(error: OSError) -> KilnError:
    """The system's complaint, with its cure."""
    place = str(error.filename2 or error.filename or "the output")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return KilnError(f"The disk is full: cannot write {place}. Free some space and run again.")
    if error.errno == errno.EFBIG:
        return KilnError(f"Cannot write {place}: it is over the limit on a file's size. See `ulimit -f`.")
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return KilnError(
            f"Cannot use {place}: {error.strerror}. Change its permissions, or write elsewhere with "
            "artifacts=FOLDER and MODELKILN_CACHE_DIR."
        )
    return KilnError(f"Cannot use {place}: {error.strerror or error}. Check that path and run again.")
