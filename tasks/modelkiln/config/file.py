"""Reads the text of a settings file, within limits."""

import re
import tomllib
from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.store.files import MAX_DEPTH, TOO_DEEP, TOO_LONG, why_too_large
from modelkiln.util.wording import human_size, shortened

MAX_BYTES = 1_000_000
_STRING_OR_COMMENT = r"""(?sx)
    "{3} (?:\\.|[^\\])*? (?:"{3,5}|\\?\Z) | '{3} .*? (?:'{3,5}|\Z) | " (?:\\.|[^"\\\n])* "? | '[^'\n]*'? | \#[^\n]*
"""


def _has_a_deep_key(text: str) -> bool:
    """Looks before parsing, as tomllib's time and memory grow with the square of a key's depth."""
    if all(line.count(".") < MAX_DEPTH for line in text.split("\n")):
        return False
    return any(word.count(".") >= MAX_DEPTH for word in re.split(r"[=,\n]", re.sub(_STRING_OR_COMMENT, "", text)))


def read_text_file(path: Path, what: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise KilnError(
                f"{path} is over the limit of {human_size(MAX_BYTES)} for {what}. Shorten it, or check its path."
            )
        # Windows PowerShell's `>` writes UTF-16.
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise KilnError(f"Cannot read the {what} file {path}: {error.strerror}. Check its path.") from None
    except UnicodeDecodeError:
        raise KilnError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_settings_file(path: Path) -> dict[str, Any]:
    text = read_text_file(path, "settings")
    try:
        why = TOO_DEEP if _has_a_deep_key(text) else why_too_large(document := tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        reason = shortened(str(error))
        cure = "Correct that line" + ("; a path with backslashes goes in 'single quotes'." if "\\" in text else ".")
        raise KilnError(f"{path} is not valid TOML: {reason}. {cure}") from None
    except (ValueError, RecursionError) as error:
        why = TOO_LONG if isinstance(error, ValueError) else TOO_DEEP
    if why:
        raise KilnError(f"{path} {why}. No setting needs that: remove it from the file.")
    return document
