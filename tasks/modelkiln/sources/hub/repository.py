"""Finds which files a commit of a hub repository has: from the hub, or else from what the caches hold."""

import contextlib
import json
import os
import time
from pathlib import Path, PurePath
from typing import Any, Literal, NamedTuple

from modelkiln import launch
from modelkiln.errors import KilnError
from modelkiln.sources.folder import is_weights
from modelkiln.store import digests, folders
from modelkiln.store.cache import cache_folder
from modelkiln.store.files import read_own_json
from modelkiln.util import progress

# The seconds for which an unconfirmed list is used before the hub is asked again.
_QUIET_TIME = 3600


class Failure(NamedTuple):
    cause: str
    cure: str
    is_unreachable: bool = False
    """The hub has given no answer of its own, as opposed to a refusal."""

    def message(self, lacking: str | None = None) -> str:
        also = f", and the cache lacks {lacking}" if lacking and self.is_unreachable else ""
        return f"{self.cause}{also}. {self.cure}"


class Listing(NamedTuple):
    commit: str
    sizes: dict[str, int]
    extent: Literal["whole", "unconfirmed", "downloaded"] = "whole"
    """An earlier release's list may be cut short, and a snapshot has only what some program has downloaded."""
    failure: Failure | None = None
    """The failure is why the hub has not given the list just now."""


def hub_cache() -> Path:
    """Finds huggingface_hub's cache. Importing it to ask would double the time of a build with nothing to do."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(folder)).expanduser().absolute()


def _is_offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")


def is_storable(name: str, system: type[PurePath] = PurePath) -> bool:
    """Says whether a name from the hub, which is a POSIX path, means the same file of a snapshot on this system."""
    steps = tuple(name.split("/"))
    return system(name).parts == steps and not any(step == ".." or system(step).anchor for step in steps)


class HubRequest(NamedTuple):
    """Asks for a repository's listing, or for some of its files, which are given with their sizes."""

    repo: str
    revision: str
    cache: Path
    files: dict[str, int] | None


class Repository:
    """Asks the hub about one repository, and remembers its lists of files."""

    def __init__(self, repo: str) -> None:
        self.repo = repo
        self.folder = hub_cache() / f"models--{repo.replace('/', '--')}"
        self._work = cache_folder("hub") / digests.of_json([repo, "tree"])
        self._work_of_releases = cache_folder("hub") / digests.of_json(repo)

    def ask(self, revision: str, files: dict[str, int] | None = None) -> tuple[dict[str, Any], Failure | None]:
        request = HubRequest(self.repo, revision, hub_cache(), files)
        with folders.claimed(self._work) as staging:
            answer = launch.run_worker("modelkiln.sources.hub.download", request, staging, self._work / "hub.log")
        return answer, Failure(*answer["failure"]) if "failure" in answer else None

    def _remembered_listing(self, commit: str) -> Listing | None:
        """Returns a commit's whole list, or an unconfirmed one if the hub is unlikely to do better than last time."""
        match read_own_json(self._work / f"{commit}.json"):
            case {"files": dict(sizes), "asked": int(asked) | float(asked), "offline": was_offline}:
                if _is_offline() or (not was_offline and 0 <= time.time() - asked < _QUIET_TIME):
                    return Listing(commit, sizes, "unconfirmed")
            case {"files": dict(sizes)}:
                return Listing(commit, sizes)
        return None

    def pinned_listing(self, commit: str) -> Listing:
        if listing := self._remembered_listing(commit):
            return listing
        answer, failure = self.ask(commit)
        if not failure:
            return self._remember(commit, answer["files"])
        return self._cached_listing(commit, answer.get("files"), failure)

    def current_listing(self, revision: str, may_use_cache: bool) -> Listing:
        answer, failure = self.ask(revision)
        if not failure:
            listing = self._remember(answer["commit"], answer["files"])
            self._note_revision(revision, listing.commit)
            return listing
        if not (may_use_cache and failure.is_unreachable and "commit" in answer):
            raise KilnError(failure.message("that model" if may_use_cache else None))
        listing = self._cached_listing(answer["commit"], answer.get("files"), failure)
        if revision != listing.commit:
            progress.warn(f"{failure.cause}, so it is pinned to {listing.commit}, which the cache has for {revision}.")
        return listing

    def _write_record(self, commit: str, record: dict[str, Any]) -> None:
        with folders.claimed(self._work):
            folders.replace_text(self._work / f"{commit}.json", json.dumps(record))

    def _remember(self, commit: str, sizes: dict[str, int]) -> Listing:
        storable = _storable(sizes)
        self._write_record(commit, {"files": storable})
        return Listing(commit, storable)

    def _note_revision(self, revision: str, commit: str) -> None:
        """Records a revision's commit as a download by name would have, so that the name can be resolved offline."""
        if revision != commit and is_storable(revision):
            ref = self.folder / "refs" / revision
            # The hub's cache may be read-only.
            with folders.claimed(self._work), contextlib.suppress(OSError):
                ref.parent.mkdir(parents=True, exist_ok=True)
                folders.replace_text(ref, commit)

    def _list_of_releases(self, commit: str) -> dict[str, int]:
        sizes = read_own_json(self._work_of_releases / f"{commit}.json")
        return _storable(sizes) if isinstance(sizes, dict) else {}

    def _cached_listing(self, commit: str, of_the_library: dict[str, int] | None, failure: Failure) -> Listing:
        """Returns the best list that a cache has. If a release had listed the commit, the next build does not ask."""
        if listing := self._remembered_listing(commit):
            return listing._replace(failure=failure)
        was_listed = bool(self._list_of_releases(commit))
        if of_the_library:
            # With a remembered list, planning wants every config, and only a release has downloaded them all.
            if was_listed:
                self._remember(commit, of_the_library)
            return Listing(commit, _storable(of_the_library), failure=failure)
        if not (listing := self._partial_listing(commit, failure)):
            raise KilnError(failure.message(f"its commit {commit}"))
        if listing.extent == "unconfirmed":
            self._write_record(commit, {"files": listing.sizes, "asked": time.time(), "offline": _is_offline()})
        return listing

    def _partial_listing(self, commit: str, failure: Failure) -> Listing | None:
        listed = self._list_of_releases(commit)
        snapshot = self.folder / "snapshots" / commit
        files = filter(Path.is_file, snapshot.rglob("*"))
        downloaded = {file.relative_to(snapshot).as_posix(): file.stat().st_size for file in files}
        if listed and not any(map(is_weights, downloaded.keys() - listed.keys())):
            return Listing(commit, listed, "unconfirmed", failure)
        return Listing(commit, listed | downloaded, "downloaded", failure) if downloaded else None


def _storable(sizes: dict[str, int]) -> dict[str, int]:
    return {name: size for name, size in sizes.items() if is_storable(name)}
