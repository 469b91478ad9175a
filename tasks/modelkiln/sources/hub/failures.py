"""Finds the cause and the cure of each way in which huggingface_hub fails."""

import json
import re
import traceback
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from modelkiln.sources.hub.repository import Failure
from modelkiln.util.wording import one_line, quoted

_SIGN_IN = "sign in with `hf auth login` or set HF_TOKEN"
_OR_LOCAL = "or name a local folder as the source."
_CHECK_MIRROR = f"Check HF_ENDPOINT and any proxy, as a mirror may not serve all that the hub does, {_OR_LOCAL}"
_SECRETS = re.compile(r"\w+://[^\s'\")]+|Bearer\s+\S+|\bhf_[A-Za-z0-9]{20,}")


class WrongAnswer(Exception):
    """Says what is wrong with an answer that the library has accepted."""


def raised_in(error: BaseException, function: str) -> bool:
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_tb(error.__traceback__))


def _causes(error: BaseException | None) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error else []


def _cleaned(words: object) -> str:
    """Returns the words of a server or a library on one line, without URLs and tokens."""
    text = _SECRETS.sub("…", str(words))
    if token := huggingface_hub.get_token():
        text = text.replace(token, "…")
    return one_line("".join(letter if letter.isprintable() else " " for letter in text))


def _named(error: BaseException) -> str:
    return _cleaned(f"{type(error).__name__}: {error}").removesuffix(":")


def _of_response(error: errors.HfHubHTTPError, repo: str, revision: str) -> Failure:
    status, url = error.response.status_code, urlsplit(str(error.response.url))
    # The body is left out: a file server repeats the URL's signature there.
    said = error.response.headers.get("X-Error-Message", "")
    answer = f"HTTP {status}: {_cleaned(said)}" if said else f"HTTP {status}"
    if status == 429:
        cure = f"Try again later, {_SIGN_IN} for a higher limit, {_OR_LOCAL}"
        return Failure(f"The hub limits your requests ({answer}) for {repo}", cure, is_unreachable=True)
    if status == 408 or status >= 500:
        cure = f"Try again later, {_OR_LOCAL}"
        return Failure(f"The hub is failing ({answer}) for {repo}", cure, is_unreachable=True)
    if status == 402:
        return Failure(
            f"The hub's limit on your account stops the download of {repo} ({answer})",
            f"Check the account's allowance and billing on the hub, {_OR_LOCAL}",
        )
    if raised_in(error, "http_get") and url.netloc != urlsplit(constants.ENDPOINT).netloc:
        return Failure(
            f"The hub's file server {url.hostname} refused a file of {repo} ({answer})",
            "Run again, as its links expire. If that fails too, have your proxy or firewall allow that host.",
        )
    if isinstance(error, errors.GatedRepoError):
        also = f" The hub says: {_cleaned(said)}." if said else ""
        return Failure(f"{repo} is gated", f"Accept its licence on its hub page, then {_SIGN_IN}.{also}")
    if isinstance(error, errors.DisabledRepoError):
        return Failure(f"{repo} has been disabled on the hub", f"Use another copy of the model, {_OR_LOCAL}")
    if isinstance(error, errors.RevisionNotFoundError):
        cure = "Correct `revision`, or move the pin with refresh=true."
        return Failure(f"{repo} has no revision {quoted(revision)}", cure)
    is_unknown = isinstance(error, errors.RepositoryNotFoundError)
    if status == 401 and (not is_unknown or "token" in said.lower()):
        return Failure(f"The hub rejects your token for {repo} ({answer})", f"Make a new one, then {_SIGN_IN}.")
    if is_unknown or (status == 404 and raised_in(error, "_resolve")):
        return Failure(
            f"{repo} is neither a path here nor a model that the hub lets you read",
            f"Check its spelling; if it is private, {_SIGN_IN}.",
        )
    if status == 403:
        return Failure(
            f"The hub refuses access to {repo} ({answer})",
            "Check your token's permissions on the hub: a fine-grained token must be allowed to read gated "
            "repositories. If you use a mirror or a proxy, check that it allows this model.",
        )
    _, is_file, name = unquote(url.path).partition(f"/resolve/{revision}/")
    what = name if is_file else "the list of files"
    return Failure(f"The hub does not serve {what} of {repo} ({answer})", _CHECK_MIRROR)


def explained(error: Exception, repo: str, revision: str) -> Failure | None:
    """Returns an error's cause and cure, or None for a failure of the disk, which needs no word about the hub."""
    for cause in _causes(error):
        if isinstance(cause, errors.HfHubHTTPError):
            return _of_response(cause, repo, revision)
        if isinstance(cause, errors.HFValidationError):
            return Failure(f"{repo} is neither a path here nor a valid hub id", "Check its spelling.")
        if isinstance(cause, errors.OfflineModeIsEnabled):
            why = f"Cannot reach the hub for {repo} (HF_HUB_OFFLINE is set)"
            return Failure(why, f"Unset it, {_OR_LOCAL}", is_unreachable=True)
        if isinstance(cause, httpx.TransportError):
            why = f"Cannot reach the hub for {repo} ({_named(cause)})"
            return Failure(why, f"Check the network, {_OR_LOCAL}", is_unreachable=True)
        if isinstance(cause, errors.FileMetadataError | WrongAnswer | json.JSONDecodeError | KeyError):
            what = _cleaned(cause) if isinstance(cause, errors.FileMetadataError | WrongAnswer) else _named(cause)
            # The library goes on to give its own advice.
            why = f"The server does not answer for {repo} as the hub does ({what.partition(', so it ')[0]})"
            return Failure(why, _CHECK_MIRROR, is_unreachable=True)
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return None
    # hf_xet raises only Python's own exceptions.
    if raised_in(error, "xet_get"):
        return Failure(
            f"Xet, the hub's storage, failed to deliver a file of {repo} ({_named(error)})",
            "Run again, or set HF_HUB_DISABLE_XET=1 to download over plain HTTP.",
        )
    why = f"huggingface_hub failed on {repo} ({_named(error)})"
    return Failure(why, f"Run again, {_OR_LOCAL}", is_unreachable=True)
