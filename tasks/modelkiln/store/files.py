"""Reads JSON and YAML files within limits, and tells what a user's bad file really is."""

import json
from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.store.open_files import open_unbuffered
from modelkiln.util.wording import human_size

MAX_JSON_BYTES, MAX_JSON_VALUES, MAX_DEPTH = 100_000_000, 4_000_000, 32
MAX_YAML_BYTES = 100_000
TOO_DEEP = f"is nested over the limit of {MAX_DEPTH} deep"
# Not 64, as transformers writes 1e30 as a whole number.
TOO_LONG = "has a number over the limit of 128 bits"


def read_small(path: Path) -> bytes:
    """Reads a file without a buffer, the making of which takes longer than reading a manifest."""
    with open_unbuffered(path) as file:
        return file.readall()


def link_on_the_way(folder: Path, name: str | Path) -> bool:
    """Says whether a path inside a folder is a symbolic link or goes through one."""
    return any((folder / inner).is_symlink() for inner in (name, *Path(name).parents[:-1]))


def is_plain_file(folder: Path, name: str | Path) -> bool:
    """Says whether an ordinary file really lies at a path inside a folder. modelkiln makes no symbolic links."""
    return (folder / name).is_file() and not link_on_the_way(folder, name)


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


def why_too_large(value: Any, depth: int = 0) -> str | None:
    """Says which limit a parsed JSON or TOML document is over, if any."""
    if not isinstance(value, dict | list):
        return TOO_LONG if type(value) is int and value.bit_length() > 128 else None
    if depth >= MAX_DEPTH:
        return TOO_DEEP
    for item in value.values() if isinstance(value, dict) else value:
        if type(item) is not str and (why := why_too_large(item, depth + 1)):
            return why
    return None


def read_json(path: Path) -> dict[str, Any]:
    """Reads a user's JSON object, or says what is wrong with the file."""
    if (size := require_file(path)) > MAX_JSON_BYTES:
        raise KilnError(
            f"{path} is {human_size(size)}; the limit for JSON is {human_size(MAX_JSON_BYTES)}. Restore the original."
        )
    data = read_small(path)
    refuse_impostor(path, data[:256])
    if len(data) > MAX_JSON_VALUES and sum(map(data.count, b"[{,")) > MAX_JSON_VALUES:
        raise KilnError(f"{path} is over the limit of {MAX_JSON_VALUES:,} values. Restore the original.")
    try:
        document = json.loads(data)
    except UnicodeDecodeError:
        raise KilnError(f"{path} is not UTF-8 text. Save it as UTF-8 or download it again.") from None
    except json.JSONDecodeError as error:
        raise KilnError(f"{path} is not valid JSON: {error}. Correct it or download it again.") from None
    except (ValueError, RecursionError) as error:
        why = TOO_LONG if isinstance(error, ValueError) else TOO_DEEP
        raise KilnError(f"{path} {why}. Restore the original.") from None
    if not isinstance(document, dict):
        raise KilnError(f"{path} does not hold a JSON object. Correct it or download it again.")
    if excess := why_too_large(document):
        raise KilnError(f"{path} {excess}. Restore the original.")
    return document


def read_own_json(path: Path) -> Any:
    """Reads a file that modelkiln can make again. Returns None if it is absent or damaged."""
    try:
        return json.loads(read_small(path))
    except (OSError, ValueError, RecursionError):
        return None


def read_yaml(path: Path) -> dict[str, Any]:
    """Reads a user's YAML file as JSON data."""
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_node(self, parent: Any, index: Any) -> Any:
            # Aliases can multiply, so each counts as all that it stands for.
            node = super().compose_node(parent, index)
            items = node.value if isinstance(node, yaml.CollectionNode) else ()
            inside = [child for item in items for child in (item if isinstance(item, tuple) else [item])]
            sizes[id(node)] = 1 + sum(sizes.get(id(child), MAX_YAML_BYTES) for child in inside)
            if sizes[id(node)] > MAX_YAML_BYTES:
                raise ValueError(f"it is over the limit of {MAX_YAML_BYTES:,} values")
            return node

    sizes: dict[int, int] = {}
    if require_file(path) > MAX_YAML_BYTES:
        raise KilnError(f"{path} is over the limit of {human_size(MAX_YAML_BYTES)} for YAML. Restore the original.")
    if data := read_small(path):
        refuse_impostor(path, data[:256])
    try:
        document = json.loads(json.dumps(yaml.load(data, Loader), default=str, skipkeys=True))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise KilnError(f"{path} is not valid YAML: {' '.join(str(error).split())[:200]}. Correct it.") from None
    return document if isinstance(document, dict) else {}
