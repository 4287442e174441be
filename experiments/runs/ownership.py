"""Decides which files in a run's folder headwise may replace or remove, and refuses the rest.

A record's `files` are those that were written, and `sha256` says what they held. So a file of the
user's is recognised even if it has taken the name of one of headwise's.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from ...models.errors import HeadwiseError
from ...weights.files.hub import file_digest
from ...weights.files.orbax_store import RECORD as MODEL_RECORD
from .record import Record

# What is in these folders is checked when it is read back, and is then made again or refused.
_STATE = ("data/", "checkpoints/")
# By command, how the table that is written first begins.
_FIRST_HEADERS = {
    "redundancy": b"site,text,layer,",
    "routing": b"text,layer,length,",
    "surprisal": b"text,position,word,",
    "garden-path": b"item,type,cost,",
    "curvature": b"text,plane,layer,",
    "compare": b"claim,statement,",
    "train": b"step,tokens,",
    "study": b"arm,seed,",
}


def _is_output(name: str) -> bool:
    return "/" not in name or name.startswith("figures/")


def _reached_its_tables(path: Path, record: Record) -> bool:
    if record.get("complete"):
        return True
    if not record["files"] or not (first := path / record["files"][0]).is_file():
        return False
    header = _FIRST_HEADERS.get(record["command"], b"")
    with first.open("rb") as stream:
        return stream.read(len(header)) == header


def with_checksums(path: Path, record: Record) -> Record:
    """Brings a record of release 0.1.0 up to date: it listed its tables before they were written."""
    if "sha256" in record:
        return record
    written = _reached_its_tables(path, record)
    files = [
        name for name in record["files"] if (path / name).is_file() and (written or not _is_output(name))
    ]
    digests = {name: file_digest(path / name) for name in files if _is_output(name)}
    return record | {"files": files, "sha256": digests}


def holds_weights(path: Path, record: Record) -> bool:
    return any(Path(name).name == MODEL_RECORD and (path / name).exists() for name in record["files"])


def refuse_foreign(path: Path, names: Iterable[str]) -> None:
    """Refuses if any of `names`, which the record does not list, exists."""
    for name in names:
        if os.path.lexists(path / name):
            raise HeadwiseError(
                f"{path / name} was not written by headwise; move it, or choose another --out"
            )


def refuse_changed(path: Path, record: Record, names: Iterable[str]) -> None:
    """Refuses if any of `names`, which the record lists, no longer holds what headwise wrote."""
    for name in names:
        file, digest = path / name, record["sha256"].get(name)
        if digest is None or name.startswith(_STATE) or not os.path.lexists(file):
            continue
        if not file.is_file() or file_digest(file) != digest:
            raise HeadwiseError(
                f"{file} was changed, damaged or replaced after headwise wrote it; move or delete it, or "
                "choose another --out"
            )


def refuse_loss(path: Path, earlier: Record, command: str, reads: Iterable[Path]) -> None:
    """Refuses to let `command` take over a run whose files it `reads`, or another command's weights."""
    written = {os.path.realpath(path / name) for name in earlier["files"]}
    for file in reads:
        if os.path.realpath(file) in written:
            raise HeadwiseError(
                f"this run reads {file}, which belongs to the run in {path} and would be deleted with it; "
                "choose another --out"
            )
    if earlier["command"] != command and holds_weights(path, earlier):
        raise HeadwiseError(
            f"{path} holds the weights that `headwise {earlier['command']}` trained, and no other command "
            "removes them; choose another --out"
        )
    refuse_changed(path, earlier, earlier["files"])
