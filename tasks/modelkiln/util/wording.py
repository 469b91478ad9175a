"""Words what messages show: sizes, times and counts, and others' text, shortened and with no secrets in its URLs."""

import re
import reprlib
import textwrap
from collections.abc import Sequence
from typing import Any

MOST_LISTED = 12
_REPR = reprlib.Repr()
_REPR.maxother = 200
# A URL that has been made into a path has one slash left.
_AFTER_SCHEME = r"(?<=[A-Za-z0-9]{2}:/)/?"
_HOST_AND_PATH = r"[^:@/]+(:[0-9]+)?/[^@]*"


def is_url(text: str) -> bool:
    return "://" in text


def _host_and_path(address: str) -> str:
    """Returns what follows a URL's scheme, without the user, the password, the query and the fragment."""
    start, *query = re.split(r"[?#]", address, maxsplit=1)
    if query and "@" in query[0] and not re.fullmatch(_HOST_AND_PATH, start):
        # The @ may end a password that has a ? in it, or lie in the query, so either side of it may be secret.
        return "…"
    return start.rpartition("@")[2]


def without_secrets(url: str) -> str:
    """Returns a URL as a message may show it, and any other text as it is."""
    scheme, separator, address = url.partition("://")
    return scheme + separator + _host_and_path(address)


def without_secrets_in(text: str) -> str:
    """Takes the secrets out of each URL in some text."""

    def cleaned(match: re.Match[str]) -> str:
        address = match[2].rstrip("'\".,;:)]}")
        return match[1] + _host_and_path(address) + match[2].removeprefix(address)

    return re.sub(rf"({_AFTER_SCHEME})(\S+)", cleaned, text)


class _Unquoted(str):
    __repr__ = str.__str__


def quoted(value: Any) -> str:
    """Returns a value's `repr` for a message, without its middle if it is long."""
    try:
        return shortened(repr(without_secrets(value) if isinstance(value, str) else value))
    except (ValueError, RecursionError):
        return f"<{type(value).__name__}>"


def shortened(words: str) -> str:
    """Returns some text as it is, without its middle if it is long."""
    return _REPR.repr_instance(_Unquoted(without_secrets_in(words)), 0)


def first_few(names: Sequence[str], most: int = MOST_LISTED) -> str:
    """Lists some names for a message, and counts those that there is no room for."""
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def one_line(cause: object) -> str:
    """Returns the start of an error's text on one line, with no full stop."""
    text = textwrap.shorten(without_secrets_in(str(cause)), 300, placeholder=" …")
    return text.rstrip(".") or type(cause).__name__


def human_time(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def human_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.0f} {unit}" if unit == "B" or size >= 100 else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def gigabytes_up(size: int) -> str:
    """Writes a size in GB with two digits, and never as less than it is."""
    from decimal import ROUND_UP, Context

    return f"{Context(2, ROUND_UP).divide(size, 10**9):f}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
