"""Plain text files of any size, read a line at a time."""

import codecs
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...models.errors import HeadwiseError
from .decoding import check_characters, decode, unicode_encoding
from .files import DELIMITED_SUFFIXES, JSON_SUFFIXES, File

_BLOCK = 2**20
_LONGEST_PIECE = 2**16


def text_files(paths: Sequence[str], base: Path) -> list[Path]:
    """The files named, and the `.txt` files in the folders named. Each is checked by its beginning."""
    files = []
    for path in (base / os.path.expanduser(each) for each in paths):
        named = _folder_texts(path) if os.path.isdir(path) else [path]
        if not named or not os.path.isfile(named[0]):
            raise HeadwiseError(f"{str(path)!r:.200} is neither a file nor a folder with .txt files in it")
        files += named
    for path in files:
        if path.suffix.lower() in (*DELIMITED_SUFFIXES, *JSON_SUFFIXES, ".xlsx"):
            raise HeadwiseError(
                f"{path.name}: training reads plain text, a document a line; save the texts so"
            )
        with path.open("rb") as stream:
            head = stream.read(_BLOCK)
        if len(head) == _BLOCK:  # the cut may fall inside a character
            head = head.decode(unicode_encoding(head), "ignore").encode()
        decode(File(path.name, path.suffix, head))
    return files


def _folder_texts(root: Path) -> list[Path]:
    """Leaves out hidden folders, and the runs and models that headwise wrote."""
    files = []
    for folder, inner, names in os.walk(root):
        if "run.json" in names or "headwise.json" in names:
            inner[:], names = [], []
        inner[:] = [name for name in inner if not name.startswith(".")]
        files += [Path(folder, name) for name in names if name.endswith(".txt")]
    return sorted(files)


def _encoding(path: Path) -> str:
    with path.open("rb") as stream:
        block = stream.read(_BLOCK)
        if (encoding := unicode_encoding(block)) != "utf-8":
            return encoding
        decoder, plain = codecs.getincrementaldecoder(encoding)(), True
        while block:
            try:
                decoder.decode(block)
            except UnicodeDecodeError as error:
                if plain and block[: error.start].isascii():
                    return "cp1252"
                raise HeadwiseError(
                    f"{path.name}: the encoding is mixed or broken; save the file as UTF-8"
                ) from None
            plain, block = plain and block.isascii(), stream.read(_BLOCK)
    return encoding


def read_lines(path: Path) -> Iterator[tuple[str, bool]]:
    """Yields the lines that are not blank, a long one in pieces, and whether each piece ends its line."""
    row, rest, started = 1, "", False
    try:
        with path.open(encoding=_encoding(path)) as stream:
            while True:
                read = stream.readline(_LONGEST_PIECE)
                text = rest + read.replace("\ufeff", "").removesuffix("\x1a")
                check_characters(text, f"{path.name}, row {row}")
                ended = len(read) < _LONGEST_PIECE or read.endswith("\n")
                cut = len(text) if ended or text.rfind(" ") <= 0 else text.rfind(" ")
                text, rest = text[:cut] if started else text[:cut].lstrip(), text[cut:]
                if text or started:
                    yield text.rstrip() if ended else text, ended
                row, started = row + ended, not ended and (started or bool(text))
                if not read:
                    return
    except UnicodeDecodeError:
        raise HeadwiseError(
            f"{path.name}, after row {row}: the encoding is broken; save the file as UTF-8"
        ) from None
