"""Derives what a step is keyed on from the request that its worker reads, so that no field can be left out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from modelkiln.store.manifest import Inputs

T = TypeVar("T")


class File(NamedTuple):
    """Names a file that a worker reads. Its digest goes into the key, and its path does not."""

    path: Path
    digest: str


class Flat(dict[str, T]):
    """Holds entries that each stand in the key under their own name, as a request's fields do."""


class Unkeyed(NamedTuple, Generic[T]):
    """Holds a way to reach data that other fields of the request already identify."""

    value: T


def _plain(value: Any, files: list[Path]) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, File):
        files.append(value.path)
        return value.digest
    if hasattr(value, "key"):
        return value.key()
    if isinstance(value, Mapping):
        return {name: _plain(item, files) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, files) for item in value]
    raise TypeError(f"A {type(value).__name__} cannot be part of a key.")


def inputs_of(request: Any, files: list[Path]) -> Inputs:
    """Returns a request as JSON data with no path in it, and adds the path of each of its `File`s to `files`.

    A named tuple inside the request is flattened into it. An object with a `key()` method stands for what that returns.
    """
    inputs: Inputs = {}
    for name, value in zip(request._fields, request, strict=True):
        if isinstance(value, Unkeyed):
            continue
        if hasattr(value, "_fields") and not isinstance(value, File) and not hasattr(value, "key"):
            entries = inputs_of(value, files)
        else:
            entries = _plain(value if isinstance(value, Flat) else {name: value}, files)
        if clash := entries.keys() & inputs.keys():
            raise TypeError(f"A request has two fields called {clash.pop()!r}.")
        inputs |= entries
    return inputs
