"""Turns what the user wrote into a location on disk or on the hub."""

import re
from pathlib import PurePosixPath

from modelkiln.checkpoints.trees import Location, Tree
from modelkiln.config.settings import Project, Source
from modelkiln.config.table import expand
from modelkiln.errors import KilnError, suggest

WEIGHT_SUFFIXES = (".safetensors", ".sft", ".ckpt", ".pth", ".pt", ".bin", ".gguf", ".onnx")
_HUB_ID = re.compile(r"(?P<repo>[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*)(/(?P<inside>.*))?", re.ASCII)


class NotDownloaded(KilnError):
    """Says that a single file is still on the hub. Only a command that builds nothing meets this."""


def _descend(location: Location, relative: str) -> Location:
    for name in PurePosixPath(relative).parts:
        if name not in (names := location.names()):
            raise KilnError(f"{location} has no {name!r}. {suggest(name, names[:200]) if names else 'Check the path.'}")
        location = location / name
    return location


class Locator:
    """Opens each hub repository once."""

    def __init__(self, project: Project, may_download: bool) -> None:
        self._project, self._may_download = project, may_download
        self._hub_trees: dict[tuple[str, str | None], Tree] = {}

    def locate(self, source: Source) -> Location:
        path = expand(source.text, source.base)
        if path.exists():
            if source.revision:
                raise KilnError(f"{path} is local, and only a hub id has a revision. Remove `revision`.")
            location = Location(Tree(path)) if path.is_dir() else Location(Tree(path.parent), path.name)
            return _descend(location, source.subfolder or "")
        hub_id = _HUB_ID.fullmatch(source.text)
        if hub_id and not path.is_symlink() and not hub_id["repo"].endswith(WEIGHT_SUFFIXES):
            try:
                return self._on_hub(hub_id["repo"], f"{hub_id['inside'] or '.'}/{source.subfolder or ''}", source)
            except KilnError as error:
                if not (source.base / source.text.partition("/")[0]).is_dir():
                    raise
                raise KilnError(f"{path} does not exist. As a hub id: {error}") from None
        if "://" in source.text:
            raise KilnError("A source cannot be a URL. Give the hub id, as owner/name, or download the file first.")
        siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggest(path.name, siblings, otherwise=())
        raise KilnError(f"{path} does not exist. {hint or 'Name a checkpoint, or a hub id as owner/name.'}")

    def _on_hub(self, repo: str, inside: str, source: Source) -> Location:
        from modelkiln.checkpoints.hub import HubTree

        key = (repo, source.revision)
        if key not in self._hub_trees:
            self._hub_trees[key] = HubTree(repo, source.revision, self._project.folder, self._project.refresh)
        tree = self._hub_trees[key]
        assert isinstance(tree, HubTree)
        location = _descend(Location(tree), inside)
        tree.fetch_index(location.parent.relative if location.is_file() else location.relative)
        return location

    def on_disk(self, file: Location) -> Location:
        """Fetches a single file, of which nothing is known until it is here."""
        if file.tree.awaits([file.path]):
            if not self._may_download:
                raise NotDownloaded(
                    f"{file} has not been downloaded, so its parts are unknown. Run `checkpoint` first."
                )
            file.tree.fetch([file.path])
        return file
