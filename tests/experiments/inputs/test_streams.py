"""Text for training, which is read in pieces."""

import pytest

from headwise.experiments.inputs.streams import TextFile, text_files
from headwise.models.errors import HeadwiseError

LONG = "fiancé word " * 20_000


def documents(file):
    pieces = list(file.pieces())
    assert max(len(text) for text, _ in pieces) < 140_000
    return "".join(text + "\0" * ended for text, ended in pieces).split("\0")[:-1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_lines_stream_alike_however_they_were_saved(saved, encoding):
    file = TextFile(saved("a.txt", f" café \r\n\r\n{LONG}\r\nlast".encode(encoding)))
    assert documents(file) == ["café", LONG.strip(), "last"]
    assert file.reading is None  # so runs of release 0.1.0 resume


@pytest.mark.parametrize("plain_lines", [0, 300_000])
def test_a_large_windows_1251_file_is_read_and_named(saved, plain_lines):
    line = "Старик ушёл домой, и никто его больше не видел."
    file = TextFile(saved("a.txt", ("Plain text.\n" * plain_lines + f"{line}\n" * 40_000).encode("cp1251")))
    assert set(documents(file)[plain_lines:]) == {line}
    assert "Windows-1251" in file.notes[0]
    assert line in file.notes[0]


def test_a_named_encoding_is_followed(saved):
    assert documents(TextFile(saved("a.txt", "To było łatwe.".encode("cp1250")), "cp1250")) == [
        "To było łatwe."
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a \nb\n<|endoftext|>\n\nc\n\nd\n<|endoftext|>\n", ["a\nb", "c\n\nd"]),
        ("<|endoftext|>a<|endoftext|><|endoftext|> b", ["a", "b"]),
        ("a\nb\r\n </s>\r\nc <s>d</s>\n<|end_of_text|>", ["a\nb", "c <s>d</s>"]),
        ("a <s>b</s>\nc", ["a <s>b</s>", "c"]),
        (f"{LONG}\n{LONG}<|endoftext|>b", [f"{LONG.strip()}\n{LONG.strip()}", "b"]),
        *(("a" * (2**16 - cut) + "<|endoftext|>b", ["a" * (2**16 - cut), "b"]) for cut in (0, 1, 12, 13)),
    ],
    ids=lambda _: "",
)
def test_markers_end_documents_and_lines_then_do_not(saved, content, expected):
    assert documents(TextFile(saved("a.txt", content))) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"one\n" * 50_000 + b"t\x01wo\n", r"row 50001: .* control character"),
        ("café\n".encode() * 300_000 + "café au lait\n".encode("cp1252"), "broken UTF-8.*data.encoding"),
        (b"\n \n", "empty"),
        (b"%PDF-1.7\n", "PDF"),
    ],
    ids=["control", "mixed", "empty", "PDF"],
)
def test_a_fault_anywhere_is_refused_on_opening(saved, content, message):
    with pytest.raises(HeadwiseError, match=rf"^a\.txt.*{message}"):
        TextFile(saved("a.txt", content))


def test_a_folder_of_text_leaves_out_the_runs_inside_it(tmp_path):
    for name in ("a.txt", "more/b.txt", "run/run.json", "run/model/c.txt", ".hidden/d.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    assert [path.name for path in text_files(["."], tmp_path)] == ["a.txt", "b.txt"]
