"""Reads JSON files, and tells what a user's bad file really is."""

import io
import json
from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.units import human_size

MAX_JSON_BYTES = 100_000_000


def read_small(path: Path) -> bytes:
    """Reads a file without a buffer, the making of which takes longer than reading a manifest."""
    with io.FileIO(path) as file:
        return file.readall()


def refuse_impostor(path: Path, start: bytes) -> None:
    """Names the things that a failed download leaves in a file's place."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        raise KilnError(f"{path} is empty. Download or save it again.")
    if text.startswith(b"version https://git-lfs"):
        raise KilnError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<?xml", b"<!--")):
        raise KilnError(
            f"{path} is an HTML page, such as a site's sign-in page. Download the file itself, from its direct link."
        )


def require_file(path: Path) -> int:
    """Returns an ordinary file's size. Anything else is refused: a pipe would block whoever opened it."""
    if path.is_file():
        return path.stat().st_size
    if path.is_symlink() and not path.exists():
        raise KilnError(f"{path} links to {path.readlink()}, which does not exist. Mend the link or download again.")
    state = "is not an ordinary file" if path.exists() else "is missing"
    raise KilnError(f"{path} {state}. Download or save the checkpoint again.")


def read_json(path: Path) -> dict[str, Any]:
    """Reads a user's JSON object, or says what is wrong with the file."""
    if (size := require_file(path)) > MAX_JSON_BYTES:
        raise KilnError(
            f"{path} is {human_size(size)}; the limit for JSON is {human_size(MAX_JSON_BYTES)}. Restore the original."
        )
    data = read_small(path)
    refuse_impostor(path, data[:256])
    try:
        document = json.loads(data)
    except UnicodeDecodeError:
        raise KilnError(f"{path} is not UTF-8 text. Save it as UTF-8 or download it again.") from None
    except (ValueError, RecursionError) as error:
        raise KilnError(f"{path} is not valid JSON: {error}. Correct it or download it again.") from None
    if not isinstance(document, dict):
        raise KilnError(f"{path} does not hold a JSON object. Correct it or download it again.")
    return document


def read_own_json(path: Path) -> Any:
    """Reads a file that modelkiln can make again. Returns None if it is absent or damaged."""
    try:
        return json.loads(read_small(path))
    except (OSError, ValueError, RecursionError):
        return None
