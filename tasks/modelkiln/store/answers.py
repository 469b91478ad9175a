"""Keeps in the user cache what a worker found out, so that the same question is not asked again."""

import contextlib
import json
from pathlib import Path
from typing import Any

from modelkiln.store import digests, folders
from modelkiln.store.cache import cache_folder
from modelkiln.store.files import read_own_json

FILE_NAME = "answer.json"


def path_of(key: str) -> Path:
    return cache_folder("answers") / key / FILE_NAME


def recall(key: str) -> Any:
    """Returns the answer, or None if it is absent or damaged."""
    match read_own_json(path_of(key)):
        case [digest, answer] if digest == digests.of_json(answer):
            return answer
    return None


def keep(key: str, answer: Any) -> None:
    with contextlib.suppress(OSError), folders.claimed((path := path_of(key)).parent):
        folders.replace_text(path, json.dumps([digests.of_json(answer), answer]))
