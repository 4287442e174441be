"""Plain text files of any size, read a document at a time."""

import codecs
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from ...models.errors import HeadwiseError
from .decoding import (
    broken_encoding,
    check_characters,
    encoding_notes,
    encoding_of,
    refuse_documents,
    without_marks,
)
from .files import TABLE_SUFFIXES, File
from .remarks import excerpt

_OPTION = "data.encoding"
_PAGE, _SAMPLE, _LONGEST_PIECE = 2**12, 2**20, 2**16
# `</s>` also closes an HTML tag, so it must stand alone.
_MARKER = re.compile(r"<\|end_?of_?text\|>|^[ \t]*(?:</s>|<eos>)[ \t]*$", re.MULTILINE)
_TRAILING_SPACE = re.compile(r"(?<![ \t])[ \t]++(?=\n)")
_LONGEST_MARKER = len("<|end_of_text|>")

Piece = tuple[str, bool]  # some text, and whether its document ends there


def text_files(paths: Sequence[str], base: Path) -> list[Path]:
    """The files named, and the `.txt` files in the folders named."""
    files = []
    for path in (base / os.path.expanduser(each) for each in paths):
        named = _folder_texts(path) if os.path.isdir(path) else [path]
        if not named or not os.path.isfile(named[0]):
            raise HeadwiseError(f"{str(path)!r:.200} is neither a file nor a folder with .txt files in it")
        files += named
    for path in files:
        if path.suffix.lower() in TABLE_SUFFIXES:
            raise HeadwiseError(
                f"{path.name}: training reads plain text, a document a line; save the texts so"
            )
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


def _sample(path: Path) -> bytes:
    """A stretch from where the file first goes beyond ASCII, since only that can show its encoding."""
    with path.open("rb") as stream:
        pages = enumerate(iter(partial(stream.read, _PAGE), b""))
        stream.seek(_PAGE * next((at for at, page in pages if not page.isascii() or b"\0" in page), 0))
        return stream.read(_SAMPLE)


class TextFile:
    """A file's documents: its lines, or if it has end-of-text markers, what stands between those.

    Opening it reads it through once, so that a fault in it is refused before any training.
    """

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, sample = path, _sample(path)
        self.encoding = encoding_of(File(path.name, path.suffix, sample, encoding=encoding), _OPTION)
        self.marker, special, unusual_spaces = None, "", 0
        for block in self._blocks():
            if self.marker is None and ("<|" in block or "s>" in block) and (marker := _MARKER.search(block)):
                self.marker = marker[0].strip()
            if not special and not block.isascii():
                special = block
            unusual_spaces += block.count("\xa0")
        self.first = next(self.pieces(), ("", True))[0]
        if not self.first:
            raise HeadwiseError(f"{path.name}: the file is empty; add one text a line")
        refuse_documents(self.first, path.name)
        self.notes = encoding_notes(path.name, self.encoding, special, _OPTION)
        # Release 0.1.0 knew no markers, and took any other encoding than a UTF for Windows-1252.
        codec = codecs.lookup(self.encoding).name
        is_usual = not special or codec.startswith(("utf", "cp1252"))
        self.reading = None if is_usual and not self.marker else [codec, self.marker]
        if unusual_spaces:
            self.notes.append(
                f"{path.name} has no-break spaces ({unusual_spaces:,}), which change the tokens."
            )

    def _blocks(self) -> Iterator[str]:
        """Yields the text in blocks of whole lines. A very long line is cut where it has no marker."""
        row, rest = 1, ""
        try:
            with self.path.open(encoding=self.encoding) as stream:
                while read := stream.read(_LONGEST_PIECE):
                    text = rest + without_marks(read)
                    cut = text.rfind("\n") + 1 or max(text.rfind("<", -_LONGEST_MARKER), 0) or len(text)
                    block, rest = text[:cut], text[cut:]
                    check_characters(text, self.path.name, row)
                    row += block.count("\n")
                    yield block
        except UnicodeError:
            raise broken_encoding(
                f"{self.path.name}, row {row} or soon after", self.encoding, _OPTION
            ) from None
        yield rest

    def pieces(self) -> Iterator[Piece]:
        """Yields the documents that are not blank, without the space around them; a long one in pieces."""
        separator, pending, started = _MARKER if self.marker else re.compile("\n"), "", False
        for block in self._blocks():
            *ended, unfinished = separator.split(_TRAILING_SPACE.sub("", block) if self.marker else block)
            for end in ended:
                text = pending + end
                if text.strip() or started:
                    yield text.rstrip() if started else text.strip(), True
                pending, started = "", False
            pending = pending + unfinished if started else (pending + unfinished).lstrip()
            if len(pending) > _LONGEST_PIECE // 2:  # cut before a word's space, which changes no token
                word = re.search(r"\s+\S*\s*\Z", pending[-_PAGE:])
                cut = len(pending) - len(word[0]) if word else len(pending)
                yield pending[:cut], False
                pending, started = pending[cut:], True
        if pending.strip() or started:
            yield pending.rstrip(), True


def file_notes(files: Sequence[TextFile], use: str) -> list[str]:
    """Says what was read as the text for a `use`, such as "training"."""
    first, marked = files[0], [file for file in files if file.marker]
    names = first.path.name + (f" and {len(files) - 1:,} more files" if files[1:] else "")
    ends = "Each line is a document."
    if marked:
        ends = f"{marked[0].marker} ends a document, and becomes the EOS token"
        ends += "." if len(marked) == len(files) else "; in files without it, each line does."
    by_encoding = {file.encoding: file.notes for file in reversed(files) if file.notes}
    read = f"Read the {use} text from {names}. {ends} The first is {excerpt(first.first)}."
    return [read, *(note for notes in by_encoding.values() for note in notes)]
