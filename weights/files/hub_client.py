"""Requests to the Hugging Face hub, and what their failures mean to a user."""

import time
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from ...models.errors import HeadwiseError

_TIMEOUT_SECONDS = 15
_SECONDS_BEFORE_RETRIES = (1, 2, 4, 8)
_LONGEST_WAIT_SECONDS = 30
_TOO_MANY_REQUESTS = 429


def _status(error: BaseException) -> int | None:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    return getattr(getattr(error, "response", None), "status_code", None)


def model_info(name: str, revision: str | None) -> huggingface_hub.ModelInfo:
    """Waits and asks again if the hub limits requests, which its client does for files alone."""
    waits = list(_SECONDS_BEFORE_RETRIES)
    while True:
        try:
            return huggingface_hub.model_info(
                name, revision=revision, timeout=_TIMEOUT_SECONDS, files_metadata=True
            )
        except errors.HfHubHTTPError as error:
            if _status(error) != _TOO_MANY_REQUESTS or not waits:
                raise
            asked, default = error.response.headers.get("Retry-After", ""), waits.pop(0)
            time.sleep(min(int(asked), _LONGEST_WAIT_SECONDS) if asked.isdecimal() else default)


def download(name: str, file: str, revision: str | None) -> Path:
    """For a file that the hub has listed."""
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    # The hub client's transport, and so the type of its connection errors, differs between releases.
    except Exception as error:
        if (status := _status(error)) in (401, 403, 404) and not isinstance(error, errors.GatedRepoError):
            raise HeadwiseError(
                f"{name} exists, but the hub refuses its file {file} (HTTP {status}); check that your token "
                "may read it (`hf auth login`), and that no proxy blocks downloads"
            ) from None
        raise explain(error, name, revision) from None


def why_unreached(error: BaseException) -> str:
    """A clause on a request that got no usable answer."""
    if (status := _status(error)) == _TOO_MANY_REQUESTS:
        return "the hub is limiting requests (HTTP 429; wait a few minutes, or run `hf auth login`)"
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    return f"the hub cannot be reached ({f'HTTP {status}' if status else type(error).__name__})"


def explain(error: BaseException, name: str, revision: str | None) -> HeadwiseError:
    if isinstance(error, errors.GatedRepoError):
        return HeadwiseError(
            f"{name} is gated: accept its licence at huggingface.co/{name}, then run `hf auth login`"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return HeadwiseError(f"{name} has no revision {revision!r}")
    if _status(error) in (401, 403, 404):
        at = f" at revision {revision!r}" if revision else ""
        return HeadwiseError(
            f"unknown model {name!r}{at}: no such folder, and the hub does not serve it "
            "(if it is private, run `hf auth login`)"
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return HeadwiseError(f"{name} could not be downloaded: {error}")
    return HeadwiseError(f"{why_unreached(error)}, and {name!r} is neither a folder nor wholly in the cache")
