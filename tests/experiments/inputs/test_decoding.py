import random

import pytest

from headwise.experiments.inputs import read_texts
from headwise.models import HeadwiseError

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
    ("line", "encoding", "name"),
    [
        ("He didn’t.", "cp1252", "Windows-1252"),
        ("Il a été à l'école.", "cp1252", "Windows-1252"),
        ("Старик ушёл домой, и никто его больше не видел.", "cp1251", "Windows-1251"),
        ("고양이가 소파에서 자고 있다.", "cp949", "CP949"),
        ("Η γάτα κοιμάται στον καναπέ.", "cp1253", "Windows-1253"),
        ("הילדים משחקים בפארק.", "cp1255", "Windows-1255"),
        ("猫が寝ている。", "shift_jis", "CP932"),
        ("孩子们在公园里放风筝。", "gb18030", "GB18030"),
    ],
)
def test_another_encoding_is_read_and_named_with_a_line_as_read(saved, line, encoding, name):
    texts = read_texts(saved("a.txt", f"Fine.\n{line}".encode(encoding)))
    assert texts.texts == ("Fine.", line)
    assert f"read as {name}, which gives “{line}”" in texts.remarks[0]


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ("To było.", "cp1250"),
        ("Kadın kapıyı açtı.", "cp1254"),
        ("Старик ушёл.", "cp1251"),
        ("Il va à Paris.", "cp1252"),
        ("La città è grande.", "cp1252"),
        ("He didn’t.", "mac_roman"),
    ],
)
def test_an_unsure_guess_is_named_in_a_refusal_and_the_option_settles_it(saved, line, encoding):
    path = saved("a.txt", f"Fine.\n{line}".encode(encoding))
    with pytest.raises(HeadwiseError, match=r"(Windows-125\d|MacRoman) is only a guess.*--encoding"):
        read_texts(path)
    assert read_texts(path, encoding=encoding).texts == ("Fine.", line)


@pytest.mark.parametrize("line", ["Café.", "Vaikai žaidžia parke.", "Старик ушёл.", "猫が寝ている。"])
@pytest.mark.parametrize("stray", [b"He didn\x92t.", b"The caf\xe9 shut."])
def test_a_stray_byte_in_utf8_is_refused_by_its_row(refusal, line, stray):
    content = ("The dog left at noon.\n" * 50 + f"{line}\n").encode() + stray
    assert "row 52: broken UTF-8" in refusal("a.txt", content)


@pytest.mark.parametrize("content", ["Plain.", "Café.", "\ufeffCafé."])
def test_utf8_needs_no_note(saved, content):
    assert read_texts(saved("a.txt", content)).remarks == ()


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [("utf-8", "row 2: broken UTF-8"), ("klingon", "is unknown"), ("zip", "is unknown")],
)
def test_an_encoding_that_does_not_fit_is_refused(refusal, encoding, cause):
    assert cause in refusal("a.txt", "Fine.\ncafé.".encode("cp1252"), encoding=encoding)


def test_the_mark_that_ends_a_dos_file_is_dropped(saved):
    assert read_texts(saved("a.txt", b"The dog left.\x1a")).texts == ("The dog left.",)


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
        (b"\x89PNG\r\n\x1a\n", "image"),
        (b"{\\rtf1 Hello}", "RTF"),
        (bytes(100), "binary"),
        (random.Random(0).randbytes(2000), "binary"),
        (b"One.\nA \x1b[0m colour.", "control characters"),
        (b"One.\n" * 100 + b"A \x1b[0m colour.", "row 101: \\u001b is a control character"),
        ("One.".encode("utf-16")[:-1], "broken UTF-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_text_is_refused_by_kind(refusal, content, cause):
    assert cause in refusal("a.txt", content)
