"""Reads and writes modelkiln.lock, which gives the commit that each hub id stands for."""

import json
import re
from pathlib import Path

from modelkiln.errors import KilnError, newer_format
from modelkiln.store import digests, folders
from modelkiln.store.cache import cache_folder
from modelkiln.store.files import read_json

FILE_NAME = "modelkiln.lock"
FORMAT = 1
COMMIT = re.compile(r"[0-9a-f]{40}")


def read(folder: Path) -> dict[str, str]:
    path = folder / FILE_NAME
    if not path.exists():
        return {}
    cure = f"Restore {path}, or delete it to pin every hub model afresh."
    try:
        document = read_json(path)
    except KilnError:
        raise KilnError(f"The lock file is not valid JSON. {cure}") from None
    if isinstance(document.get("format"), int) and document["format"] > FORMAT:
        raise newer_format(path)
    pins = document.get("pins")
    if not isinstance(pins, dict) or not all(COMMIT.fullmatch(str(commit)) for commit in pins.values()):
        raise KilnError(f"The lock file does not map hub ids to commits. {cure}")
    return pins


def write(folder: Path, name: str, commit: str) -> None:
    guard = cache_folder("locks") / digests.of_json(str(folder.resolve()))
    guard.parent.mkdir(parents=True, exist_ok=True)
    with folders.locked(guard):
        pins = read(folder)
        if pins.get(name) != commit:
            document = {"format": FORMAT, "pins": {**pins, name: commit}}
            folders.replace_text(folder / FILE_NAME, json.dumps(document, indent=2, sort_keys=True) + "\n")
