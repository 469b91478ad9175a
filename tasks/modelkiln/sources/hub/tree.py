"""Opens a repository of the Hugging Face hub, at its pinned commit."""

import fnmatch
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from modelkiln.errors import KilnError
from modelkiln.sources.folder import has_usual_name
from modelkiln.sources.hub import pins
from modelkiln.sources.hub.repository import Failure, Repository
from modelkiln.sources.trees import ListedTree, Unavailable
from modelkiln.store import folders
from modelkiln.util import progress
from modelkiln.util.wording import count, first_few, human_size

# Planning reads these files. The rest is fetched when a component needs it.
INDEX_FILES = ("*model_index.json", "*config.json", "*.index.json", "*.index.*.json")


def is_index_file(name: str) -> bool:
    return any(fnmatch.fnmatchcase(posixpath.basename(name), pattern) for pattern in INDEX_FILES)


def _unsharded(name: str) -> str:
    return re.sub(r"-\d+-of-\d+", "", name)


def _is_variant(name: str) -> bool:
    return has_usual_name(posixpath.basename(name)) and not is_index_file(name)


class HubTree(ListedTree):
    def __init__(self, repo: str, revision: str | None, project: Path, refresh: bool) -> None:
        self.repo = repo
        self._repository = Repository(repo)
        name = f"{repo}@{revision}" if revision else repo
        pinned = None if refresh else pins.read(project).get(name)
        if pinned:
            listing = self._repository.pinned_listing(pinned)
        else:
            listing = self._repository.current_listing(revision or "main", may_use_cache=not refresh)
        self.commit, self.sizes, self._extent, self._failure = listing
        self._has_warned = False
        super().__init__(self._repository.folder / "snapshots" / self.commit, list(self.sizes))
        if self._extent == "downloaded":
            progress.warn(f"The hub cannot list {repo} now, so a config or .yaml that is not cached goes unseen.")
        if not pinned:
            pins.write(project, name, self.commit)

    def label(self, relative: str) -> str:
        return f"{self.repo}/{relative}".rstrip("/")

    def version(self) -> str | None:
        return self.commit

    def require_whole_list(self, question: str, instead: str) -> None:
        if self._extent == "downloaded" and self._failure:
            raise Unavailable(
                f"{self._failure.cause}, and the cache has no list of its files, so it is unknown {question}. "
                f"Run once where the hub can be reached, or {instead}."
            )
        if self._extent == "unconfirmed" and not self._has_warned:
            self._has_warned = True
            progress.warn(
                f"An earlier modelkiln listed the files of {self.repo}, and its list may be incomplete. "
                "The list is checked when the hub can be reached."
            )

    def _cached_variants(self, absent: list[str]) -> list[str]:
        """Lists the cached weights that lie beside the absent ones, and are of another variant or format."""
        wanted = {name for name in map(_unsharded, absent) if _is_variant(name)}
        parents = set(map(posixpath.dirname, wanted))
        cached = {_unsharded(name) for name in self.files if (self.root / name).exists()}
        return sorted(name for name in cached - wanted if _is_variant(name) and posixpath.dirname(name) in parents)

    def _unavailable(self, failure: Failure, absent: list[str]) -> Unavailable:
        message = failure.message(first_few(absent, 3))
        if failure.is_unreachable and (others := self._cached_variants(absent)):
            message += f" The cache has {first_few(others, 3)}, which may hold other weights: see `variant`."
        return Unavailable(message)

    def _download(self, names: list[str]) -> None:
        sizes = {name: self.sizes.get(name, 0) for name in names}
        folders.require_space(self.root, sum(sizes.values()), f"downloading {self.repo}")
        _, failure = self._repository.ask(self.commit, sizes)
        if failure:
            raise self._unavailable(failure, self._absent([self.root / name for name in names]) or names)

    def fetch_index(self, relative: str) -> None:
        """Downloads the configs in and just below a folder. With no hub, only one that is read has to be cached."""
        prefix = f"{relative}/" if relative else ""
        nearby = (name for name in self.files if name.startswith(prefix) and name.removeprefix(prefix).count("/") < 2)
        wanted = [self.root / name for name in nearby if is_index_file(name)]
        if not self._failure and (absent := self._absent(wanted)):
            self._download(absent)

    def _absent(self, files: Sequence[Path]) -> list[str]:
        return [file.relative_to(self.root).as_posix() for file in files if not file.exists()]

    def bytes_awaited(self, files: Sequence[Path]) -> int:
        return sum(self.sizes.get(name, 0) for name in self._absent(files))

    def fetch(self, files: Sequence[Path]) -> None:
        if not (absent := self._absent(files)):
            return
        if self._failure and all(map(is_index_file, absent)):
            # Planning would otherwise wait out the library's retries for each config.
            raise self._unavailable(self._failure, absent)
        if self._extent == "whole" and (unlisted := [name for name in absent if name not in self.sizes]):
            raise KilnError(
                f"{self.repo} has no {first_few(unlisted, 3)} at commit {self.commit}, though another of its files "
                "needs that. If its owner has uploaded the rest since, move the pin with refresh=true."
            )
        # Not every mirror lists sizes.
        size = self.bytes_awaited(files)
        progress.info(f"downloading {human_size(size) if size else count(len(absent), 'file')} from {self.repo}")
        self._download(absent)
