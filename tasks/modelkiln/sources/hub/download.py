"""Talks to the Hugging Face hub: lists a repository, or downloads some of its files."""

import contextlib
import logging
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants, errors, hf_raise_for_status, utils
from huggingface_hub.utils import build_hf_headers, http_backoff, httpx, validate_repo_id  # type: ignore[attr-defined]
from tqdm import tqdm

from modelkiln.sources.hub.failures import WrongAnswer, explained, raised_in
from modelkiln.sources.hub.pins import COMMIT
from modelkiln.sources.hub.repository import HubRequest
from modelkiln.util import progress

_STATUS = re.compile(r"HTTP Error (\d+) thrown")
_WAIT = re.compile(r"(?:Rate limited\. Waiting|Retrying in) ([\d.]+)s")
_RESUMING = "Trying to resume download"


class Waits(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        # The threads that download have no listener of their own.
        self._listener = progress.listener()
        self._lock = threading.Lock()
        self._statuses: dict[int | None, str] = {}
        self._announced_until = 0.0

    def announce(self, what_the_hub_did: str, seconds: float) -> None:
        """Shows a wait, unless another thread's wait that ends at about the same time has been shown."""
        with self._lock:
            if (end := time.monotonic() + seconds) > self._announced_until + 0.5:
                self._announced_until = end
                self._listener(progress.Message(f"the hub {what_the_hub_did}; trying again in {seconds:.0f} s"))

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if status := _STATUS.match(text):
            self._statuses[record.thread] = f"answered HTTP {status[1]}"
        elif wait := _WAIT.match(text):
            self.announce(self._statuses.pop(record.thread, "did not answer"), float(wait[1]))
        elif _RESUMING in text:
            self.announce("broke off a download", 1)

    @contextlib.contextmanager
    def shown(self) -> Iterator["Waits"]:
        """Replaces the library's own handler, which would write signed URLs to the log."""
        logger = utils.logging.get_logger()
        handlers, level = logger.handlers, logger.level
        logger.handlers = [self]
        logger.setLevel(logging.WARNING)
        try:
            yield self
        finally:
            logger.handlers = handlers
            logger.setLevel(level)


_PAUSES = (1, 3, 9)


def _resolve(repo: str, revision: str) -> str:
    """Returns a revision's commit. The library's `resolve_revision` neither waits for a busy hub nor times out."""
    validate_repo_id(repo)
    response = http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/models/{repo}/revision/{quote(revision, safe='')}",
        headers=build_hf_headers(),
        timeout=constants.HF_HUB_ETAG_TIMEOUT,
        retry_on_exceptions=(),  # With no network, the cache is used at once.
    )
    hf_raise_for_status(response)
    commit = str(response.json()["sha"])
    if not COMMIT.fullmatch(commit):
        raise WrongAnswer("it names no commit")
    if COMMIT.fullmatch(revision) and commit != revision:
        raise WrongAnswer(f"it offers another commit than {revision}")
    return commit


def _limit_time(request: Any) -> None:
    request.extensions["timeout"] = httpx.Timeout(constants.HF_HUB_ETAG_TIMEOUT).as_dict()


def _list(repo: str, revision: str, cache: Path) -> dict[str, Any]:
    commit = _resolve(repo, revision)
    # The library would wait for a page for ever.
    huggingface_hub.get_session().event_hooks["request"].append(_limit_time)
    entries = huggingface_hub.list_repo_tree(repo, revision=commit, recursive=True)
    files = {entry.path: entry.size for entry in entries if isinstance(entry, huggingface_hub.RepoFile)}
    if not files:
        raise WrongAnswer("it lists no files")
    # This downloads nothing. It has the library keep the list in its own cache, which may be copied without ours.
    with contextlib.suppress(OSError):
        huggingface_hub.snapshot_download(repo, revision=commit, cache_dir=cache, allow_patterns=[])
    return {"commit": commit, "files": files}


def _cached(repo: str, revision: str, cache: Path) -> dict[str, Any]:
    """Returns the commit and the list of files, as far as the library's cache has them."""
    found: dict[str, Any] = {}
    with contextlib.suppress(errors.RevisionResolutionError, errors.CachedRepoTreeNotFoundError, OSError, ValueError):
        resolved = huggingface_hub.resolve_revision(repo, revision=revision, cache_dir=cache, local_files_only=True)
        if COMMIT.fullmatch(commit := resolved.resolved):
            found["commit"] = commit
            files = huggingface_hub.get_cached_repo_tree(repo, revision=commit, cache_dir=cache)
            found["files"] = {file.path: file.size for file in files}
    return found


def _download(repo: str, commit: str, cache: Path, files: dict[str, int], waits: Waits) -> dict[str, Any]:
    meter = progress.Meter("downloading", sum(files.values()))

    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(disable=True)
            # Xet has a second bar for the same bytes, with no `total` that is the file's.
            self.counts = not options.get("desc", "").lower().endswith("downloading bytes")
            meter.advance(options.get("initial", 0))

        def update(self, n: int = 1) -> None:
            meter.advance(n if self.counts else 0)

    def download(name: str) -> None:
        for pause in (*_PAUSES, None):
            try:
                path = huggingface_hub.hf_hub_download(repo, name, revision=commit, cache_dir=cache, tqdm_class=Bar)
                break
            except errors.HfHubHTTPError as error:
                # The library retries every request but a transfer that the server fails to start.
                if pause is None or error.response.status_code < 500 or not raised_in(error, "http_get"):
                    raise
                waits.announce(f"answered HTTP {error.response.status_code}", pause)
                time.sleep(pause)
        if commit not in Path(path).parts:
            raise WrongAnswer(f"it sends {name} of another commit than {commit}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(download, files))
    return {}


def run(request: HubRequest, folder: Path) -> dict[str, Any]:
    repo, revision, cache, files = request
    with Waits().shown() as waits:
        try:
            return _list(repo, revision, cache) if files is None else _download(repo, revision, cache, files, waits)
        except Exception as error:
            if (failure := explained(error, repo, revision)) is None:
                raise
            return {"failure": failure, **_cached(repo, revision, cache)}
