import random

import pytest

from headwise.experiments.inputs import read_texts

WESTERN = ("The café didn’t open — “no”, €5…", "Größe, „Fuß“, ação, Élodie, 3 m².")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encoding_and_line_ending_make_no_difference(saved, encoding, ending):
    texts = read_texts(saved("a.txt", ending.join(WESTERN).encode(encoding)))
    assert (texts.texts, texts.rows) == (WESTERN, (1, 2))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["Старик ушёл домой.", "一只猫在睡觉。"])
def test_unmarked_utf16_is_read_in_other_scripts(saved, text, encoding):
    assert read_texts(saved("a.txt", f"{text}\n{text}\n".encode(encoding))).texts == (text, text)


@pytest.mark.parametrize(
    "line",
    [
        "Старик ушёл.".encode("cp1251"),
        "猫が寝ている。".encode("shift_jis"),
        "He didn’t.".encode("mac_roman"),
        "To było.".encode("cp1250"),
        "café ".encode() + "café".encode("cp1252"),
    ],
)
def test_other_and_mixed_encodings_are_refused_not_garbled(refusal, line):
    message = refusal("a.txt", b"Fine.\n" + line)
    assert "row 2" in message
    assert "save the file as UTF-8" in message


def test_a_markdown_fence_is_dropped(saved):
    texts = read_texts(saved("a.csv", "```csv\ntext\nOne.\n```\n"))
    assert (texts.texts, texts.rows) == (("One.",), (3,))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (b"%PDF-1.7\n", "PDF"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", ".xls"),
        (b"\x89PNG\r\n", "image"),
        (b"{\\rtf1 Hello}", "RTF"),
        (bytes(100), "binary"),
        (random.Random(0).randbytes(2000), "binary"),
        (b"One.\nA \x1b[0m colour.", "row 2: binary data or a control character (U+001B)"),
        ("One.".encode("utf-16")[:-1], "broken UTF-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_text_is_refused_by_kind(refusal, content, cause):
    assert cause in refusal("a.txt", content)
