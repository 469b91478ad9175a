"""Turns what the user wrote into a location on disk or on the hub."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterable
from itertools import pairwise
from pathlib import PurePath, PurePosixPath

from modelkiln.config.settings import Project, Source
from modelkiln.config.table import expand
from modelkiln.errors import KilnError, suggest
from modelkiln.sources.folder import WEIGHT_SUFFIXES
from modelkiln.sources.training.newest import NewestSave, newest
from modelkiln.sources.trees import Location, Tree
from modelkiln.util.wording import first_few, quoted

_HUB_ID = re.compile(r"(?P<repo>[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*)(/(?P<inside>.*))?", re.ASCII)


class NotDownloaded(KilnError):
    """Says that a single file is still on the hub. Only a command that builds nothing meets this."""


def split_pattern(text: str) -> tuple[str, str]:
    """Splits a path before the first name that has a star in it."""
    parts = PurePath(text).parts
    first = next((index for index, name in enumerate(parts) if "*" in name), len(parts))
    return str(PurePath(*parts[:first])), "/".join(parts[first:])


class Locator:
    """Opens each hub repository once, and gives a pattern one meaning, so that no plan mixes two saves."""

    def __init__(self, project: Project, may_download: bool) -> None:
        self._project, self._may_download = project, may_download
        self._hub_trees: dict[tuple[str, str | None], Tree] = {}
        self._newest: dict[tuple[str, str], NewestSave] = {}

    def _descend(self, location: Location, relative: str) -> Location:
        for name, below in pairwise([*PurePosixPath(relative).parts, ""]):
            if name in (names := location.names()):
                location = location / name
            elif "*" in name:
                location.tree.require_whole_list(f"which match of {quoted(name)} is the newest", "name one checkpoint")
                key = (os.path.realpath(location.path), name)
                if key not in self._newest:
                    self._newest[key] = newest(location, name)
                location, checkpoint = self._newest[key].location, self._newest[key].checkpoint
                if checkpoint and below not in location.names() and below in checkpoint.names():
                    location = checkpoint  # A final save has only the trained weights.
            else:
                location.tree.require_whole_list(f"whether {location} has {quoted(name)}", "name what is cached")
                hint = suggest(name, names, otherwise=[first_few(names)])
                raise KilnError(f"{location} has no {quoted(name)}. {hint or 'Check the path.'}")
        return location

    def notices(self, sources: Iterable[Source]) -> list[str]:
        """Says which checkpoint each pattern among these sources stands for."""
        found = []
        for source in sources:
            if "*" in source.text + (source.subfolder or ""):
                with contextlib.suppress(KilnError, OSError):
                    path = self.locate(source).path
                    found += [save.notice for save in self._newest.values() if path.is_relative_to(save.location.path)]
        return found

    def locate(self, source: Source) -> Location:
        path, pattern = expand(source.text, source.base), ""
        subfolder = PurePath(source.subfolder or "").as_posix()
        if "*" in source.text and not path.exists():
            start, pattern = split_pattern(source.text)
            path = expand(start, source.base)
        if path.exists():
            if source.revision:
                raise KilnError(f"{path} is local, and only a hub id has a revision. Remove `revision`.")
            location = Location(Tree(path)) if path.is_dir() else Location(Tree(path.parent), path.name)
            return self._descend(location, posixpath.join(pattern, subfolder))
        hub_id = _HUB_ID.fullmatch(source.text)
        if hub_id and not path.is_symlink() and not hub_id["repo"].endswith(WEIGHT_SUFFIXES):
            try:
                return self._on_hub(hub_id["repo"], f"{hub_id['inside'] or '.'}/{subfolder}", source)
            except KilnError as error:
                if not (source.base / source.text.partition("/")[0]).is_dir():
                    raise
                raise KilnError(f"{path} does not exist. As a hub id: {error}") from None
        siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggest(path.name, siblings, otherwise=())
        raise KilnError(f"{path} does not exist. {hint or 'Name a checkpoint, or a hub id as owner/name.'}")

    def _on_hub(self, repo: str, inside: str, source: Source) -> Location:
        from modelkiln.sources.hub.tree import HubTree, is_index_file

        key = (repo, source.revision)
        if key not in self._hub_trees:
            self._hub_trees[key] = HubTree(repo, source.revision, self._project.folder, self._project.refresh)
        tree = self._hub_trees[key]
        assert isinstance(tree, HubTree)
        location = self._descend(Location(tree), inside)
        if not location.is_file() and not any(map(is_index_file, location.names())):
            tree.require_whole_list(f"what {location} holds", "name each file or part that you want from it")
        if location.path.stem == "adapter_model" and "adapter_config.json" not in location.parent.names():
            tree.require_whole_list(f"whether {location} has a config", f"name the file {location.path}")
        tree.fetch_index(location.parent.relative if location.is_file() else location.relative)
        return location

    def can_read(self, file: Location) -> bool:
        """Says whether a file is on the disk, or may be fetched."""
        return self._may_download or not file.tree.awaits([file.path])

    def on_disk(self, file: Location) -> Location:
        """Fetches a single file, of which nothing is known until it is on the disk."""
        if not self.can_read(file):
            raise NotDownloaded(
                f"{file} has not been downloaded, so its parts are unknown. Run `modelkiln checkpoint` first, "
                "with the same settings."
            )
        file.fetched()
        return file
