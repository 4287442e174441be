import csv

import pandas as pd
import pytest

from headwise.experiments.inputs import Table, read_table, read_texts

TEXTS = ("When it fell, we left.", 'She said "no"; he went.')
FIRST, SECOND = '"When it fell, we left."', '"She said ""no""; he went."'
CLEAN = f"id,text\n1,{FIRST}\n2,{SECOND}\n"
SEMICOLONS = f"id;text\n1;{TEXTS[0]}\n2;{SECOND}\n"
TABS = f"id\ttext\r\n1\t{FIRST}\r\n2\t{SECOND}\r\n"
SAVED_AS = {
    "clean.csv": CLEAN,
    "semicolons.csv": SEMICOLONS,
    "sep-line.csv": "sep=;\n" + SEMICOLONS,
    "title.csv": "Study 2, final\n\n" + CLEAN,
    "title-with-a-usual-name.csv": "Sentences,\n" + CLEAN,
    "empty-rows-and-columns.csv": f",,,,\n,id,,text,\n,1,,{FIRST},\n,,,,\n,2,,{SECOND},\n",
    "spaces.csv": f" id , TEXT \n 1 , {FIRST} \n 2 , {SECOND} \n",
    "trailing-commas.csv": f"id,text\n1,{FIRST},\n2,{SECOND},\n",
    "joined.csv": f"id,text\n1,{FIRST}\n\ufeffid,text\n2,{SECOND}\n",
    "tabs.tsv": TABS,
    "unquoted.tsv": f"id\ttext\n1\t{TEXTS[0]}\n2\t{TEXTS[1]}\n",
    "tabs.csv": TABS,
    "commas.txt": CLEAN,
    "unicode-text.txt": TABS.encode("utf-16"),
}
ONE_COLUMN = {
    "quoted.csv": f"text\n{FIRST}\n{SECOND}\n",
    "bare-commas.csv": f"text\n{TEXTS[0]}\n{SECOND}\n",
    "title.csv": f"Study 2\n\ntext\n{FIRST}\n{SECOND}\n",
    "own-name.csv": f"stim\n{FIRST}\n{SECOND}\n",
    "no-header.csv": f"{FIRST}\n{SECOND}\n",
    "no-header-no-quotes.csv": "\n".join(TEXTS),
    "no-header-empty-column.csv": f"{FIRST},\n{SECOND},\n",
    "unicode-text.txt": f"text\r\n{FIRST}\r\n{SECOND}\r\n".encode("utf-16"),
    "unicode-text-no-header.txt": f"{FIRST}\r\n{SECOND}\r\n".encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_table_as_people_save_it_reads_as_the_clean_one(saved, name):
    texts = read_texts(saved(name, SAVED_AS[name]))
    assert (texts.texts, texts.columns) == (TEXTS, {"id": ("1", "2")})


@pytest.mark.parametrize("name", ONE_COLUMN)
def test_one_column_is_read_whole(saved, name):
    texts = read_texts(saved(name, ONE_COLUMN[name]))
    assert (texts.texts, texts.columns) == (TEXTS, {})


def test_rows_are_numbered_by_the_line_on_which_they_start(saved):
    path = saved("a.csv", 'sep=,\nTitle\nItem,Cost,Note\n1,"two\r\nlines"\n\n2,b,c\n')
    table = read_table(path, expect=["item"])
    assert table == Table(
        "a.csv", ("Item", "Cost", "Note"), (("1", "two\nlines", ""), ("2", "b", "c")), (4, 7)
    )
    assert table.find("cost", "absent") == ["Cost"]
    assert table.column("Note") == ("", "c")


def test_dialogue_in_an_unquoted_tsv_keeps_its_quotes(saved):
    assert read_texts(saved("a.tsv", 'id\ttext\n1\t"Go," he said.\n')).texts == ('"Go," he said.',)


def test_a_cell_of_data_is_not_taken_for_the_header(refusal):
    assert "'id', 'kind', 'stim'" in refusal(
        "a.csv", "id,kind,stim\n1,word,cat\n2,sentence,cats sit\n3,a,b\n"
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,text\n1,One.\n2,Well, two.\n", "row 3: 3 cells, but the header in row 1 has 2"),
        ("id,text,note\n1,One.,\n2,Well, two.,\n", "row 3: 4 cells"),
        ("id,text\n1,Well, one.\n", "row 2: 3 cells"),
        ('id,text\n1,"One.\n2,Two.\n', "row 2: a quote opens"),
        ('id,text\n1,"One.\n2,"Two."\n', "row 2: a quote opens"),
        ('text\n"One.\nTwo.\n', "row 2: a quote opens"),
        ("cat\ndog\n", "row 1: cannot tell whether 'cat' is a header or a text"),
        ("the dog left\nthe cat came\nprompt\nit rained\n", "row 3: cannot tell whether 'prompt'"),
        ("red fox\nprompt\nplum pie\n", "row 2: cannot tell whether 'prompt'"),
        ("The dog\nThe dog ran\n", "row 1: cannot tell whether"),
        ("1,The dog ran.\n2,The cat sat.\n", "add a header row"),
        ("text\nThe dog ran.,1\nThe cat sat.,2\n", "add a header row"),
        ("text,text\na,b\n", "2 columns are named 'text'"),
        ("id,text\n", "no rows of data"),
        (",,\n,,\n", "no rows of data"),
    ],
)
def test_an_ambiguous_or_broken_table_is_refused(refusal, content, cause):
    assert cause in refusal("a.csv", content)


@pytest.mark.parametrize(
    ("content", "remark"),
    [
        (SAVED_AS["title.csv"], "Skipped as a title above the header in row 3: row 1, “Study 2, final”."),
        (SAVED_AS["joined.csv"], "Skipped as a repeat of the header: row 3."),
        ("red fox\nprompt\nA pie.\n", "Skipped as a title above the header in row 2: row 1, “red fox”."),
    ],
)
def test_no_row_is_skipped_without_a_note(saved, content, remark):
    assert read_texts(saved("a.csv", content)).remarks == (remark,)


def test_a_word_above_a_header_of_words_is_a_title_if_set_apart_or_if_the_header_is_named(saved):
    assert read_texts(saved("a.csv", "Fruit\n\nprompt\nplum\n")).texts == ("plum",)
    assert read_texts(saved("a.csv", "Fruit\nprompt\nplum\n"), column="prompt").texts == ("plum",)


@pytest.mark.parametrize("name", ["bare.csv", "quoted.csv", "a.tsv", "a.xlsx", "a.parquet"])
@pytest.mark.parametrize(("second", "is_padded"), [("b", False), (" b", True)])
def test_cells_as_typed_keep_their_outer_space_unless_the_header_has_some(tmp_path, name, second, is_padded):
    rows, path = ((" Oslo is", "Rome is\xa0 "), ("x", " ")), tmp_path / name
    frame = pd.DataFrame(rows, columns=["a", second])
    if name == "a.xlsx":
        frame.to_excel(path, index=False)
    elif name == "a.parquet":
        frame.to_parquet(path)
    else:
        quoting = csv.QUOTE_ALL if name == "quoted.csv" else csv.QUOTE_MINIMAL
        frame.to_csv(path, index=False, sep="\t" if name == "a.tsv" else ",", quoting=quoting)
    table = read_table(path, expect=["a"])
    assert (table.header, table.cells) == (("a", "b"), (("Oslo is", "Rome is"), ("x", "")))
    assert table.as_typed().cells == (table.cells if is_padded else rows)
