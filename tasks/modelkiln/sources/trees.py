"""Describes a tree of a checkpoint's files, which may not all be on disk yet."""

import errno
import os
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.errors import KilnError, NotFetched
from modelkiln.store.files import read_json


class Unavailable(KilnError):
    """Says that a file may exist and cannot be had now, so that nothing may go on as if there were none."""


class Tree:
    """Stands for a folder on disk. Subclasses know what they hold before they have fetched it."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def label(self, relative: str) -> str:
        return str(self.root / relative)

    def names(self, relative: str) -> list[str]:
        """Lists what a folder holds, or nothing if it is not one."""
        try:
            return sorted(os.listdir(self.root / relative))  # noqa: PTH208 (several times quicker)
        except OSError as error:
            # Wine calls a file's name invalid, where Windows says that it is no folder.
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL):
                return []
            raise

    def child(self, relative: str, name: str) -> "Location":
        return Location(self, posixpath.join(relative, name))

    def is_file(self, relative: str) -> bool:
        return not (self.root / relative).is_dir()

    def fetch(self, files: Sequence[Path]) -> None:
        """Brings these files onto the disk."""

    def awaits(self, files: Sequence[Path]) -> bool:
        """Says whether `fetch` has anything to do."""
        return False

    def bytes_awaited(self, files: Sequence[Path]) -> int:
        """Returns the bytes that `fetch` would download."""
        return 0

    def require(self, files: Sequence[Path], what: object) -> None:
        """Raises NotFetched unless these files are on the disk."""
        if self.awaits(files):
            raise NotFetched(f"{what} has not been fetched yet", lambda: self.fetch(files), self.bytes_awaited(files))

    def require_whole_list(self, question: str, instead: str) -> None:
        """Refuses a choice that a file missing from `names` could change, unless `names` misses none."""

    def version(self) -> str | None:
        """Returns the version of a tree that has versions."""
        return None


class ListedTree(Tree):
    """Stands for a folder whose files are known from a list, and are fetched when they are needed."""

    def __init__(self, root: Path, files: Sequence[str]) -> None:
        super().__init__(root)
        self.files = files

    def names(self, relative: str) -> list[str]:
        prefix = f"{relative}/" if relative else ""
        return sorted({file.removeprefix(prefix).partition("/")[0] for file in self.files if file.startswith(prefix)})

    def is_file(self, relative: str) -> bool:
        return relative in self.files

    def awaits(self, files: Sequence[Path]) -> bool:
        return not all(file.exists() for file in files)


class LinkedTree(Tree):
    """Stands for a folder that holds only these entries, each of which may lie anywhere under another name."""

    def __init__(self, root: Path, entries: Mapping[str, "Location"]) -> None:
        super().__init__(root)
        self._entries = entries

    def names(self, relative: str) -> list[str]:
        return [] if relative else sorted(self._entries)

    def child(self, relative: str, name: str) -> "Location":
        return self._entries.get(name) or super().child(relative, name)


class Location(NamedTuple):
    """Names a file or folder of a tree."""

    tree: Tree
    relative: str = ""

    def __truediv__(self, name: str) -> "Location":
        return self.tree.child(self.relative, name)

    def __str__(self) -> str:
        return self.tree.label(self.relative)

    @property
    def path(self) -> Path:
        return self.tree.root / self.relative

    @property
    def parent(self) -> "Location":
        return Location(self.tree, self.relative.rpartition("/")[0])

    @property
    def enclosing(self) -> "Location":
        """Returns the folder that holds this location, which on disk may lie above the tree."""
        if self.relative or isinstance(self.tree, ListedTree):
            return self.parent
        return Location(Tree(self.path.resolve().parent))

    def fetched(self) -> Path:
        """Brings a small file that planning needs onto the disk, and returns its path."""
        if self.tree.awaits([self.path]):
            self.tree.fetch([self.path])
        return self.path

    def json(self, name: str) -> dict[str, Any] | None:
        """Reads a JSON file of this folder, or returns None if the folder has no such file."""
        return read_json((self / name).fetched()) if name in self.names() else None

    def names(self) -> list[str]:
        return self.tree.names(self.relative)

    def is_file(self) -> bool:
        return self.tree.is_file(self.relative)
