"""Finds a model's files: in a folder, or on the Hugging Face hub and in its cache."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id  # pyright: ignore[reportPrivateImportUsage]

from ..models.errors import HeadwiseError

_TIMEOUT_SECONDS = 15
_MAX_JSON_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Source:
    """A model's files. Those on the hub are downloaded when first asked for."""

    name: str
    folder: Path
    commit: str | None = None  # None for a user's folder
    remote: frozenset[str] = frozenset()  # empty if the hub was not reached

    def has(self, file: str) -> bool:
        return file in self.remote or (self.folder / file).is_file()

    def path(self, file: str) -> Path:
        if (self.folder / file).is_file():
            return self.folder / file
        if file in self.remote:
            return _download(self.name, file, self.commit)
        raise self.missing(file)

    def missing(self, what: str) -> HeadwiseError:
        if self.commit and not self.remote:
            return HeadwiseError(f"{self.name}: {what} is not in the cache, and the hub cannot be reached")
        return HeadwiseError(f"{self.name}: {what} is missing")

    def json(self, file: str) -> dict[str, Any]:
        path = self.path(file)
        try:
            if path.stat().st_size > _MAX_JSON_BYTES:
                raise ValueError(f"larger than {_MAX_JSON_BYTES >> 20} MiB")
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise HeadwiseError(f"{self.name}: {file} cannot be read as JSON ({error})") from None
        if not isinstance(content, dict):
            raise HeadwiseError(f"{self.name}: {file} must hold a JSON object")
        return content

    def digest(self, files: list[str]) -> str:
        """Identifies the content of a folder, as a commit does on the hub."""
        joined = "".join(file_digest(self.path(file)) for file in sorted(files))
        return f"sha256:{hashlib.sha256(joined.encode()).hexdigest()}"


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Source:
    name = os.fspath(model)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        if revision is not None:
            raise HeadwiseError(f"{name} is a folder; a revision applies only to models on the hub")
        return Source(name, path)
    if os.path.isfile(path):
        raise HeadwiseError(f"{name} is a file; give the folder that holds the model")
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        raise HeadwiseError(f"unknown model {name!r}: no such folder, and not a hub name") from None
    try:
        info = huggingface_hub.model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
    # The hub client's transport, and so the type of its connection errors, differs between releases.
    except Exception as error:
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(cached, str):
            raise _explain(error, name, revision) from None
        return Source(name, Path(cached).parent, Path(cached).parent.name)
    remote = frozenset(sibling.rfilename for sibling in info.siblings or ())
    if "config.json" not in remote:
        raise HeadwiseError(f"{name}: config.json is missing")
    # Asking by revision, not by commit, records the revision in the cache for offline use.
    folder = _download(name, "config.json", revision).parent
    return Source(name, folder, folder.name, remote)


def _download(name: str, file: str, revision: str | None) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:
        raise _explain(error, name, revision) from None


def _explain(error: BaseException, name: str, revision: str | None) -> HeadwiseError:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return HeadwiseError(
            f"{name} is gated: accept its licence at huggingface.co/{name}, then run `hf auth login`"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return HeadwiseError(f"{name} has no revision {revision!r}")
    if status in (401, 403, 404):
        at = f" at revision {revision!r}" if revision else ""
        return HeadwiseError(
            f"unknown model {name!r}{at}: no such folder, and the hub does not serve it "
            "(if it is private, run `hf auth login`)"
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return HeadwiseError(f"{name} could not be downloaded: {error}")
    cause = f"HTTP {status}" if status else type(error).__name__
    return HeadwiseError(
        f"the hub cannot be reached ({cause}), and {name!r} is neither a folder nor wholly in the cache"
    )
