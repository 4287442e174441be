"""Bytes to text. chardet finds the encoding, unless the user has named it."""

import io
import re

import chardet

from ...models.errors import HeadwiseError
from . import limits
from .files import File

SAVE_AS = "save the texts as plain text, CSV or xlsx"

_OPTION = "--encoding"
_UTFS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_CODE_PAGES = ("gb18030", "big5", "mac-roman", *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))))
_ENCODINGS = ("ascii", *_UTFS, *_CODE_PAGES)
# French à and Italian è are Cyrillic words too, and as such earn a confidence of up to 0.31.
_CONFIDENCE, _CYRILLIC_CONFIDENCE = 0.2, 0.35
_UNFIT = re.compile(r"[\x00-\x08\x0e-\x1f\ud800-\udfff]")
_DOCUMENT = re.compile(r"\{\\rtf|<\?xml|<!DOCTYPE html|<html")
_FENCED = re.compile(r"(\s*+)```\w*+(\n.*\n)```\s*+", re.DOTALL)


def encoding_of(file: File, option: str) -> str:
    """The encoding that the user gave with `option`, or else the one that the file's bytes suggest."""
    if file.encoding is not None:
        try:
            return io.TextIOWrapper(io.BytesIO(), file.encoding).encoding
        except (LookupError, ValueError):
            raise HeadwiseError(
                f"{file.name}: {option} {file.encoding!r:.40} is unknown; give a name such as utf-8, cp1250 "
                "or mac-roman"
            ) from None
    data = file.data.removesuffix(b"\x1a")
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, prefer_superset=True)
    if (guess := found["encoding"]) is None:
        raise HeadwiseError(
            f"{file.name}: this is binary data, such as a PDF, an image, an archive or an old .xls file, or "
            f"else it has control characters; {SAVE_AS}"
        )
    if guess.lower().startswith("utf") or data.isascii():
        return guess
    as_utf8 = data.decode(errors="replace")
    if 2 * as_utf8.count("\ufffd") <= len(as_utf8) - len(as_utf8.encode("ascii", "ignore")):
        return "utf-8"  # with stray bytes, which decoding refuses by their row
    if data.decode(guess, "replace") == data.decode("cp1252", "replace"):
        return "Windows-1252"  # whose texts may have too few accents to earn any confidence
    if found["confidence"] < (_CYRILLIC_CONFIDENCE if guess == "Windows-1251" else _CONFIDENCE):
        raise HeadwiseError(
            f"{file.name}: this is not UTF-8, and {guess} is only a guess; save the file as UTF-8, or name "
            f"its encoding with {option} (for Western European text, it is most often Windows-1252)"
        )
    return guess


def decode(file: File, notes: list[str] | None = None) -> str:
    """The file's text, with "\\n" for every line ending. Any encoding but UTF-8 is named in `notes`."""
    encoding = encoding_of(file, _OPTION)
    try:
        text = io.TextIOWrapper(io.BytesIO(file.data), encoding).read()
    except UnicodeError as error:
        row = line_at(file.data[: getattr(error, "start", 0)].decode(encoding, "replace"), len(file.data))
        raise broken_encoding(f"{file.name}, row {row}", encoding, _OPTION) from None
    text = without_marks(text)
    refuse_documents(text, file.name)
    if fenced := _FENCED.fullmatch(text):  # pasted from Markdown; the line numbers stay
        text = fenced[1] + fenced[2]
    check_characters(text, file.name, 1)
    limits.ROWS.times(file.scale).check(line_at(text, len(text) - 1), file.name)
    if notes is not None:
        notes += encoding_notes(file.name, encoding, text, _OPTION)
    return text


def without_marks(text: str) -> str:
    """Joining files leaves their byte-order marks inside, and DOS tools end a file with Ctrl-Z."""
    return text.replace("\ufeff", "").removesuffix("\x1a")


def refuse_documents(text: str, name: str) -> None:
    if _DOCUMENT.match(text):
        raise HeadwiseError(f"{name}: this is rich text (RTF), XML or a web page; {SAVE_AS}")


def broken_encoding(where: str, encoding: str, option: str) -> HeadwiseError:
    return HeadwiseError(
        f"{where}: broken {encoding.upper()}, or a mixture of encodings; save the file as UTF-8, or name its "
        f"encoding with {option}"
    )


def encoding_notes(name: str, encoding: str, text: str, option: str) -> list[str]:
    """Quotes a line that depends on the encoding, since a wrong guess reads without an error."""
    if re.fullmatch(r"(?i)utf[-_]?8([-_]sig)?", encoding):
        return []
    if not (special := re.search(r"[^\x00-\x7f]", text)):
        return [f"{name} was read as {encoding}."] if encoding.lower().startswith("utf") else []
    start = max(text.rfind("\n", 0, special.start()) + 1, special.start() - 30)
    line = text[start : start + 80].partition("\n")[0]
    return [f"{name} was read as {encoding}, which gives “{line}”. If that is garbled, set {option}."]


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def check_characters(text: str, where: str, first_row: int | None = None) -> None:
    """Refuses characters that no prose holds. With the text's `first_row`, the refusal names their row."""
    if unfit := _UNFIT.search(text):
        if first_row is not None:
            where = f"{where}, row {first_row - 1 + line_at(text, unfit.start())}"
        kind = "a control character" if unfit[0] < " " else "half of a character (a lone surrogate)"
        raise HeadwiseError(f"{where}: \\u{ord(unfit[0]):04x} is {kind}; remove it")
