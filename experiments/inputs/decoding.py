"""Bytes to text, whichever way an editor or a spreadsheet saved them."""

import codecs
import re

from ...models.errors import HeadwiseError
from . import limits
from .files import File

SAVE_AS = "save the texts as plain text, CSV or xlsx"

_OTHER_FORMATS = {
    b"%PDF-": "a PDF",
    b"\xd0\xcf\x11\xe0": "an old Office file (.xls, .doc) or a workbook with a password",
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\x1f\x8b": "a gzip archive",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"GIF89a": "an image",
    b"{\\rtf": "rich text (RTF)",
    b"<?xml": "XML",
    b"<!DOCTYPE html": "a web page",
    b"<html": "a web page",
}
# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_UNFIT = re.compile(r"[\x00-\x08\x0e-\x1f\ud800-\udfff]")
_FENCED = re.compile(r"(\s*+)```\w*+(\n.*\n)```\s*+", re.DOTALL)
# Nearly any bytes decode as Windows-1252, and statistical detectors err on a few short lines, so other
# encodings are known by the traces that they leave in it, and refused.
_NOT_WESTERN = re.compile(
    r"""[À-ÿ]{4} | [^\x00-\x7f\xa0…—–“”‘’«»•]{5}       # Cyrillic, Greek, East Asian
    | [a-z][À-ÖØ-ÞŠŽŒŸ]                                # Mac Roman: cafŽ, donÕt
    | [a-zA-Z][¹³¿±¶¼¾ƒˆ‡‰][a-z]                       # Central European: by³o
    | [ÂÃ][^\x00-\x7fÀ-ÿ] | â€                         # UTF-8 mixed in
    | \ufffd""",
    re.VERBOSE,
)


def decode(file: File) -> str:
    """The file's text, with "\\n" for every line ending."""
    for signature, kind in _OTHER_FORMATS.items():
        if file.data.startswith(signature):
            raise HeadwiseError(f"{file.name}: this is {kind}; {SAVE_AS}")
    # DOS tools end a file with Ctrl-Z, and joining files leaves their byte-order marks inside.
    text = _characters(file).removesuffix("\x1a").replace("\ufeff", "")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if fenced := _FENCED.fullmatch(text):  # pasted from Markdown; the line numbers stay
        text = fenced[1] + fenced[2]
    if control := _CONTROL.search(text):
        raise HeadwiseError(
            f"{file.name}, row {line_at(text, control.start())}: binary data or a control character "
            f"(U+{ord(control[0]):04X}); remove it, or {SAVE_AS}"
        )
    if not text or text.isspace():
        raise HeadwiseError(f"{file.name}: the file is empty; add one text a line")
    limits.ROWS.check(line_at(text, len(text) - 1), file.name)
    return text


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def check_characters(text: str, where: str) -> None:
    """Refuse what JSON escapes and Python's strings can hold, though no text file can."""
    if unfit := _UNFIT.search(text):
        kind = "a control character" if unfit[0] < " " else "half of a character (a lone surrogate)"
        raise HeadwiseError(f"{where}: \\u{ord(unfit[0]):04x} is {kind}; remove it")


def unicode_encoding(head: bytes) -> str:
    """Which UTF a file that starts so is in, if it is in any."""
    marked = next((encoding for mark, encoding in _MARKS.items() if head.startswith(mark)), None)
    return marked or _unmarked_utf16(head) or "utf-8"


def _characters(file: File) -> str:
    data = file.data
    encoding = unicode_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        text = data[: error.start].decode(encoding, "replace")
        position, cause = len(text), f"broken {encoding.upper()}"
    if encoding == "utf-8" and not data.startswith(codecs.BOM_UTF8):
        text = data.decode("cp1252", "replace")
        if _CONTROL.search(text.removesuffix("\x1a")):
            raise HeadwiseError(f"{file.name}: this is binary data, not text; {SAVE_AS}")
        if not (trace := _NOT_WESTERN.search(text)):
            return text
        position, cause = trace.start(), "the encoding is mixed, or is not UTF-8, UTF-16 or Windows-1252"
    line = max(line_at(text, position), text.count("\r", 0, position) + 1)
    raise HeadwiseError(f"{file.name}, row {line}: {cause}; save the file as UTF-8")


def _unmarked_utf16(data: bytes) -> str | None:
    """UTF-16 shows in the zero bytes of its spaces and line ends, whose side gives the byte order."""
    head = data[:4096]
    if b"\0" not in head:
        return None
    readings = {encoding: head.decode(encoding, "replace") for encoding in ("utf-16-le", "utf-16-be")}
    plain = {encoding: len(re.findall(r"[ -~\t\r\n]", text)) for encoding, text in readings.items()}
    # Spaces and line ends count first, as some Chinese characters read backwards are Latin letters.
    best = max(plain, key=lambda encoding: (sum(map(readings[encoding].count, " \r\n")), plain[encoding]))
    text = readings[best][:-1]  # the cut may fall inside a character
    mostly_plain = 2 * plain[best] > len(text)
    return best if mostly_plain or (plain[best] and "".join(text.split()).isprintable()) else None
