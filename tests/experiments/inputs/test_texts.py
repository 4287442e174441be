import os
import subprocess
import sys

import pandas as pd
import pytest

from headwise.experiments.inputs import Texts, read_texts
from headwise.models.errors import HeadwiseError


def test_plain_text_is_a_text_a_line_as_typed(saved):
    path = saved("a.txt", ' Well,  yes; no. \n\n"Go," he said.\n"Go."\nnull\n1e5\nnull\na\u2028b\n')
    texts = ("Well,  yes; no.", '"Go," he said.', '"Go."', "null", "1e5", "null", "a\u2028b")
    assert read_texts(str(path)) == Texts("a.txt", texts, (1, 3, 4, 5, 6, 7, 8), {})


@pytest.mark.parametrize(
    "lines",
    [
        ("Pictures, text, and sound\nOne, two, three.\nRed, white, and blue."),
        ("word\nletter\ntext\nbook"),
        ("A tab\tinside.\nNone here."),
        ('"Quoted, wholly."\n"And again."'),
        ("[Laughter] He left.\n{curly} words"),
    ],
)
def test_plain_text_that_resembles_a_table_stays_whole(saved, lines):
    assert read_texts(saved("a.txt", lines)).texts == tuple(lines.split("\n"))


def test_other_columns_stay_text_under_their_own_headers(saved):
    texts = read_texts(saved("a.csv", ", Item ID ,SENTENCE\n0,007,null\n1,1e5,NA\n"))
    assert texts == Texts(
        "a.csv", ("null", "NA"), (2, 3), {"column 1": ("0", "1"), "Item ID": ("007", "1e5")}
    )


@pytest.mark.parametrize("header", ["left,right", "text,sentence"])
def test_an_unclear_text_column_is_asked_for_with_the_choices(refusal, header):
    message = refusal("a.csv", f"{header}\nOne.,Two.\n")
    assert "--column" in message
    assert all(repr(name) in message for name in header.split(","))


def test_column_chooses_regardless_of_case_and_finds_the_header(saved):
    texts = read_texts(saved("a.csv", "Pairs\nGarden path,text\nOne.,Two.\n"), column="garden_path")
    assert (texts.texts, texts.columns) == (("One.",), {"text": ("Two.",)})


def test_an_unknown_column_is_refused_with_the_choices(refusal):
    assert "no column 'c'; choose with --column among 'a', 'b'" in refusal("a.csv", "a,b\n1,2\n", column="c")


@pytest.mark.parametrize(("cell", "cause"), [("", "is empty"), ("#NAME?", "holds the spreadsheet error")])
def test_a_row_without_its_text_is_refused(refusal, cell, cause):
    assert f"row 3: column 'text' {cause}" in refusal("a.csv", f"id,text\n1,One.\n2,{cell}\n")


@pytest.mark.parametrize("kind", [list, tuple, pd.Series])
def test_a_sequence_is_taken_as_the_texts(kind):
    assert read_texts(kind([" a  b ", "a.txt"])) == Texts("the given texts", ("a  b", "a.txt"), (1, 2), {})


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([], "empty"),
        (["a", " "], "row 2: the text is blank"),
        (["a", None], "row 2: expected a string"),
        (["\ud83d"], "lone surrogate"),
        (pd.DataFrame({"text": ["a"]}), "DataFrame"),
        ({"a"}, "set"),
        (None, "NoneType"),
    ],
)
def test_a_bad_sequence_is_refused(source, cause):
    with pytest.raises(HeadwiseError, match=cause):
        read_texts(source)


def test_missing_files_folders_and_unreadable_paths_are_refused(tmp_path, saved):
    inside_a_file = saved("a.txt", "a") / "b"
    for path, cause in [(tmp_path / "b", "no such file"), (tmp_path, "folder"), (inside_a_file, "be read")]:
        with pytest.raises(HeadwiseError, match=cause):
            read_texts(path)


@pytest.mark.parametrize(
    "content",
    ["A, b.\nC.\n", 'id,text\n1,"A, b."\n2,C.\n', '"A, b."\n"C."\n', '{"text":"A, b."}\n{"text":"C."}'],
)
def test_a_pipe_is_read_by_its_content(content):
    out, into = os.pipe()
    os.write(into, content.encode())
    os.close(into)
    assert read_texts(f"/dev/fd/{out}").texts == ("A, b.", "C.")
    os.close(out)


def test_reading_a_csv_imports_nothing_heavy(saved):
    script = (
        "import sys; from headwise.experiments.inputs import read_texts; read_texts(sys.argv[1]);"
        "assert not {'jax', 'pandas', 'openpyxl'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, saved("a.csv", "text\nOne.\n")], check=True)


def test_the_first_note_has_the_count_the_column_and_the_first_text(saved):
    texts = read_texts(saved("a.csv", "id,Sentence\n1,One ran.\n2,Two ran.\n"))
    assert texts.notes == ["Read 2 texts from a.csv (column 'Sentence'). The first is “One ran.”."]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("We\xa0left early.", "We\\xa0left"),
        ("We left ear\xadly.", "ear\\xadly"),
        ("We *left* early.", "*left*"),
        ("We <b>left</b> early.", "<b>"),
        ("We left / early.", "left / early"),
        ("We left and/or ran on 1/2/2020; 1,200 didn't (yet).", None),
    ],
)
def test_what_changes_the_tokens_unseen_is_quoted_and_prose_is_not(text, shown):
    remarks = read_texts(["Fine here.", text]).remarks
    assert [remark.startswith("In row 2") and str(shown) in remark for remark in remarks] == [True] * bool(
        shown
    )
