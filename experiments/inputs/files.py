"""A user's file, read once, since a pipe cannot be read twice."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from ...models.errors import HeadwiseError
from . import limits

DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


@dataclass(frozen=True)
class File:
    name: str
    suffix: str  # in lower case, with its dot
    data: bytes = field(repr=False)


def read_file(path: str | os.PathLike[str]) -> File:
    """The bytes of a file or pipe, within the size limit."""
    path = Path(path)
    name, whole = _printable(path.name), _printable(str(path))
    try:
        if path.is_dir():
            raise HeadwiseError(f"{whole}: this is a folder; name a file in it")
        with path.expanduser().open("rb") as stream:
            data = stream.read(limits.FILE_BYTES.most + 1)
    except HeadwiseError:
        raise
    except FileNotFoundError:
        raise HeadwiseError(f"{whole}: no such file; check the path") from None
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise HeadwiseError(f"{whole}: cannot be read ({cause}); check the path and permissions") from None
    limits.FILE_BYTES.check(len(data), name)
    return File(name, path.suffix.lower(), data)


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)
