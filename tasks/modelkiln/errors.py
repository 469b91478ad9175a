"""Defines the failures that a user can act on."""

import errno
import sys
from collections.abc import Callable, Iterable
from typing import TypeVar

from modelkiln.util.wording import first_few, shortened, without_secrets_in

T = TypeVar("T")
_MOST_CHOICES = 20


class KilnError(Exception):
    """Carries a message that names the cause and the cure, and is shown without a traceback."""

    def __init__(self, message: str) -> None:
        # Any word that the user has typed may be a URL, and messages end up in the logs of CI.
        super().__init__(without_secrets_in(message))


class PromptTooLong(KilnError):
    """Says that a model would not read all of a prompt."""

    excess = 0
    """The prompt has this many tokens too many, where a front has counted them."""


class Pending(Exception):
    """Says that an input cannot be known until an earlier step has run."""


class NotFetched(Pending):
    """Says that an input is not on this machine yet. `fetch` brings it, and downloads `size` bytes to do so."""

    def __init__(self, reason: str, fetch: Callable[[], None], size: int = 0) -> None:
        super().__init__(reason)
        self.fetch, self.size = fetch, size


def newer_format(file: object) -> KilnError:
    """Returns the refusal of a file that a later release has written."""
    return KilnError(f"{file} is in a newer format than this modelkiln reads. Upgrade modelkiln.")


def suggest(word: str, known: Iterable[str], otherwise: Iterable[str] | None = None) -> str:
    """Returns a sentence that offers the nearest known word, or else lists the choices (or `otherwise`)."""
    import difflib

    choices = list(known)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    listed = first_few(choices if otherwise is None else list(otherwise), _MOST_CHOICES)
    return f"Choose from: {listed}." if listed else ""


def explain(error: Exception) -> KilnError:
    """Returns any error that is not a bug as a KilnError, adding the cure to the system's own."""
    if not isinstance(error, OSError):
        return error if isinstance(error, KilnError) else KilnError(str(error))
    path = str(error.filename2 or error.filename or "the output")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return KilnError(f"The disk is full: cannot write {path}. Free some space and run again.")
    if error.errno == errno.ENAMETOOLONG:
        return KilnError(f"Cannot use {shortened(path)}: the name is too long for this system. Give a shorter one.")
    if error.errno == errno.EFBIG:
        return KilnError(f"Cannot write {path}: it is over the limit on a file's size. See `ulimit -f`.")
    if sys.platform == "win32" and error.errno == errno.EACCES:
        # Windows gives this for both causes.
        return KilnError(
            f"Cannot use {path}: another program has it open, or its permissions forbid that. Close that program or "
            "change the permissions, and run again."
        )
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return KilnError(
            f"Cannot use {path}: {error.strerror}. Change its permissions, or write elsewhere with "
            "artifacts=FOLDER and MODELKILN_CACHE_DIR."
        )
    return KilnError(f"Cannot use {path}: {error.strerror or error}. Check that path and run again.")


def once(function: Callable[[], T]) -> Callable[[], T]:
    """Returns a function that calls this one at most once, and then repeats its result or its refusal."""
    outcome: list[T | KilnError] = []

    def repeat() -> T:
        if not outcome:
            try:
                outcome.append(function())
            except (KilnError, OSError) as error:
                outcome.append(explain(error))
        if isinstance(outcome[0], KilnError):
            raise outcome[0]
        return outcome[0]

    return repeat
