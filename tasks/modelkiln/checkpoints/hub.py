"""Opens a repository of the Hugging Face hub, at its pinned commit."""

import contextlib
import fnmatch
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln import launch, progress
from modelkiln.checkpoints import pins
from modelkiln.checkpoints.trees import ListedTree
from modelkiln.errors import KilnError
from modelkiln.store import digests, folders
from modelkiln.store.cache import cache_folder
from modelkiln.store.files import read_own_json
from modelkiln.units import count, human_size

# What planning reads. The rest is fetched when a component needs it.
INDEX_FILES = ("model_index.json", "*config.json", "*.index.json", "*.index.*.json")


def hub_cache() -> Path:
    """Finds huggingface_hub's cache. Importing it to ask would double the time of a build with nothing to do."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(folder)).expanduser().absolute()


class HubRequest(NamedTuple):
    """Asks for a repository's listing, or for some of its files, which are given with their sizes."""

    repo: str
    revision: str
    cache: Path
    files: dict[str, int] | None


class HubTree(ListedTree):
    def __init__(self, repo: str, revision: str | None, project: Path, refresh: bool) -> None:
        self.repo, self._work = repo, cache_folder("hub") / digests.of_json(repo)
        self._in_hub_cache = hub_cache() / f"models--{repo.replace('/', '--')}"
        name = f"{repo}@{revision}" if revision else repo
        pinned = None if refresh else pins.read(project).get(name)
        listing = self._remembered_listing(pinned) or self._new_listing(pinned or revision or "main", refresh)
        self.commit: str = listing["commit"]
        self.sizes: dict[str, int] = listing["files"]
        super().__init__(self._in_hub_cache / "snapshots" / self.commit, list(self.sizes))
        if self.commit != pinned:
            pins.write(project, name, self.commit)

    def _ask(self, revision: str, files: dict[str, int] | None = None) -> dict[str, Any]:
        request = HubRequest(self.repo, revision, hub_cache(), files)
        with folders.claimed(self._work) as staging:
            return launch.run_worker("hub", request, staging, self._work / "hub.log")

    def _remembered_listing(self, commit: str | None) -> dict[str, Any] | None:
        files = read_own_json(self._work / f"{commit}.json")
        return {"commit": commit, "files": files} if isinstance(files, dict) else None

    def _new_listing(self, revision: str, refresh: bool) -> dict[str, Any]:
        answer = self._ask(revision)
        if "unreachable" not in answer:
            with folders.claimed(self._work):
                folders.replace_text(self._work / f"{answer['commit']}.json", json.dumps(answer["files"]))
            self._note_revision(revision, answer["commit"])
            return answer
        if not refresh and (listing := self._cached_listing(revision)):
            return listing
        raise KilnError(answer["unreachable"])

    def _note_revision(self, revision: str, commit: str) -> None:
        """Records a revision's commit as a download by name would have, so that the name can be resolved offline."""
        ref = self._in_hub_cache / "refs" / revision
        if revision != commit and ".." not in revision and not ref.exists():
            with contextlib.suppress(OSError):
                ref.parent.mkdir(parents=True, exist_ok=True)
                folders.replace_text(ref, commit)

    def _cached_listing(self, revision: str) -> dict[str, Any] | None:
        """Lists what any program has already downloaded, for building offline."""
        commit = revision
        with contextlib.suppress(OSError):
            commit = (self._in_hub_cache / "refs" / revision).read_text().strip()
        if not pins.COMMIT.fullmatch(commit):
            return None
        snapshot = self._in_hub_cache / "snapshots" / commit
        files = {f.relative_to(snapshot).as_posix(): f.stat().st_size for f in snapshot.rglob("*") if f.is_file()}
        return self._remembered_listing(commit) or ({"commit": commit, "files": files} if files else None)

    def label(self, relative: str) -> str:
        return f"{self.repo}/{relative}".rstrip("/")

    def version(self) -> str | None:
        return self.commit

    def _download(self, names: list[str]) -> None:
        sizes = {name: self.sizes.get(name, 0) for name in names}
        folders.require_space(self.root, sum(sizes.values()), f"downloading {self.repo}")
        answer = self._ask(self.commit, sizes)
        if "unreachable" in answer:
            raise KilnError(answer["unreachable"])

    def fetch_index(self, relative: str) -> None:
        prefix = f"{relative}/" if relative else ""
        wanted = [
            name
            for name in self.files
            if name.startswith(prefix)
            and name.removeprefix(prefix).count("/") < 2
            and any(fnmatch.fnmatch(name.rpartition("/")[2], pattern) for pattern in INDEX_FILES)
        ]
        if absent := [name for name in wanted if not (self.root / name).exists()]:
            self._download(absent)

    def _absent(self, files: Sequence[Path]) -> list[str]:
        return [file.relative_to(self.root).as_posix() for file in files if not file.exists()]

    def bytes_awaited(self, files: Sequence[Path]) -> int:
        return sum(self.sizes.get(name, 0) for name in self._absent(files))

    def fetch(self, files: Sequence[Path]) -> None:
        if absent := self._absent(files):
            # Not every mirror lists sizes.
            size = self.bytes_awaited(files)
            progress.info(f"downloading {human_size(size) if size else count(len(absent), 'file')} from {self.repo}")
            self._download(absent)
