"""Talks to the Hugging Face hub: lists a repository, or downloads some of its files."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import errors
from tqdm import tqdm

from modelkiln import progress
from modelkiln.checkpoints.hub import HubRequest
from modelkiln.errors import KilnError
from modelkiln.wording import quoted

_SIGN_IN = "sign in with `hf auth login` or set HF_TOKEN"
_PAUSES, _LONGEST_PAUSE = (1, 3, 9), 60
T = TypeVar("T")


def _causes(error: BaseException | None) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error else []


def _busy_response(error: Exception) -> Any:
    """Returns the hub's answer, if that says that it is overloaded or failing."""
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next(
        (each for each in responses if each is not None and (each.status_code == 429 or each.status_code >= 500)), None
    )


def _patiently(call: Callable[[], T]) -> T:
    for pause in _PAUSES:
        try:
            return call()
        except Exception as error:
            if (response := _busy_response(error)) is None:
                raise
            asked = response.headers.get("Retry-After", "")
            seconds = min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else pause
            progress.phase(f"the hub answered {response.status_code}; trying again in {seconds} s")
            time.sleep(seconds)
    return call()


def _refusal(error: Exception, repo: str, revision: str) -> str | None:
    # The library's own messages are left out: they may quote a URL or a header with a token in it.
    for cause in _causes(error):
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.GatedRepoError):
            return f"{repo} is gated. Accept its licence on its hub page, then {_SIGN_IN}."
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"{repo} has no revision {quoted(revision)}. Correct `revision`, or move the pin with refresh=true."
        if isinstance(cause, errors.HFValidationError):
            return f"{repo} is neither a path here nor a valid hub id. Check its spelling."
        if isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 403, 404):
            return (
                f"{repo} is neither a path here nor a model that the hub lets you read. "
                f"Check its spelling; if it is private, {_SIGN_IN}."
            )
    return None


def _list(repo: str, revision: str) -> dict[str, Any]:
    info = huggingface_hub.model_info(repo, revision=revision, files_metadata=True, timeout=20)
    return {"commit": info.sha, "files": {file.rfilename: file.size or 0 for file in info.siblings or []}}


def _download(repo: str, revision: str, cache: Path, files: dict[str, int]) -> dict[str, Any]:
    meter = progress.Meter("downloading", sum(files.values()))

    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(disable=True)
            # Xet has a second bar for the same bytes, with no `total` that is the file's.
            self.counts = not options.get("desc", "").lower().endswith("downloading bytes")
            meter.advance(options.get("initial", 0))

        def update(self, n: int = 1) -> None:
            meter.advance(n * self.counts)

    def download(name: str) -> None:
        huggingface_hub.hf_hub_download(repo, name, revision=revision, cache_dir=cache, tqdm_class=Bar)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(download, files))
    return {}


def run(request: HubRequest, folder: Path) -> dict[str, Any]:
    repo, revision, cache, files = request
    huggingface_hub.logging.set_verbosity_error()
    try:
        return _patiently(lambda: _list(repo, revision) if files is None else _download(repo, revision, cache, files))
    except Exception as error:
        if refusal := _refusal(error, repo, revision):
            raise KilnError(refusal) from None
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise
        if (response := _busy_response(error)) is not None:
            is_limit = response.status_code == 429
            state, cure = (
                ("limits your requests", f", {_SIGN_IN} for a higher limit") if is_limit else ("is failing", "")
            )
            return {
                "unreachable": f"The hub {state} (HTTP {response.status_code} for {repo}, {len(_PAUSES) + 1} times), "
                f"and the cache lacks what is needed. Try again later{cure}, or name a local folder as the source."
            }
        offline = huggingface_hub.constants.HF_HUB_OFFLINE
        why, cure = ("HF_HUB_OFFLINE is set", "Unset it") if offline else (type(error).__name__, "Check the network")
        return {
            "unreachable": f"Cannot reach the hub for {repo} ({why}), and the cache lacks what is needed. "
            f"{cure}, or name a local folder as the source."
        }
