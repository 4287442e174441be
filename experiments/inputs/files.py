"""A user's file, read once, since a pipe cannot be read twice."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from ...models.errors import HeadwiseError
from . import limits

DATA = Path(__file__).parents[1] / "data"  # the packaged texts, stimuli and studies
DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, *JSON_SUFFIXES, ".xlsx", ".parquet")


@dataclass(frozen=True)
class File:
    name: str
    suffix: str  # in lower case, with its dot
    data: bytes = field(repr=False)
    sheet: str | None = None  # of a workbook, if the user has chosen one
    encoding: str | None = None  # if the user has named it
    scale: int = 1  # of the limits on bytes, rows and cells


def read_file(
    path: str | os.PathLike[str], *, sheet: str | None = None, encoding: str | None = None, scale: int = 1
) -> File:
    """The bytes of a file or pipe, within the size limit, with the user's options for reading them."""
    path, limit = Path(path), limits.FILE_BYTES.times(scale)
    name, whole = _printable(path.name), _printable(str(path))
    try:
        if path.is_dir():
            raise HeadwiseError(f"{whole}: this is a folder; name a file in it")
        with path.expanduser().open("rb") as stream:
            data = stream.read(limit.most + 1)
    except HeadwiseError:
        raise
    except FileNotFoundError:
        hint = ", or put this text in a file (in Python, in a list)" if " " in Path(whole).name else ""
        raise HeadwiseError(f"{whole}: no such file; check the path{hint}") from None
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise HeadwiseError(f"{whole}: cannot be read ({cause}); check the path and permissions") from None
    limit.check(len(data), name)
    return File(name, path.suffix.lower(), data, None if sheet is None else str(sheet), encoding, scale)


def refuse_file_options(needed: str, **options: object) -> None:
    """Refuses options such as `sheet` where no file is read. `needed` names the file that they are for."""
    for name, value in options.items():
        if value is not None:
            raise HeadwiseError(f"--{name.replace('_', '-')} needs {needed}")


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)
