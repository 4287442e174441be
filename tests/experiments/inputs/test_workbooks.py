import datetime
import io
import zipfile

import pytest

from headwise.experiments.inputs import Texts, read_texts


def edited(workbook, old, new):
    with zipfile.ZipFile(io.BytesIO(workbook)) as source, zipfile.ZipFile(out := io.BytesIO(), "w") as copy:
        assert any(old in source.read(name) for name in source.namelist())
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(old, new))
    return out.getvalue()


def test_cells_are_text_under_a_title_and_a_margin(saved, xlsx):
    rows = [["Study 2"], [], [None, "Text ", "n"], [None, " NA ", 3], [], [None, "b", 0.1 + 0.2]]
    rows += [[None, "c", True], [None, "d", datetime.date(2024, 2, 1)]]
    expected = Texts("a.xlsx", ("NA", "b", "c", "d"), (4, 6, 7, 8), {"n": ("3", "0.3", "TRUE", "2024-02-01")})
    assert read_texts(saved("a.xlsx", xlsx(rows))) == expected


def test_empty_hidden_and_headerless_sheets_are_passed_over(saved, xlsx):
    book = xlsx([], [["Some notes"]], [["text"], ["old"]], [["text"], ["new"]], hidden=[2])
    assert read_texts(saved("a.xlsx", book)).texts == ("new",)


def test_two_sheets_of_texts_are_refused(refusal, xlsx):
    assert "('Sheet1', 'Sheet2')" in refusal("a.xlsx", xlsx([["text"], ["a"]], [["text"], ["b"]]))


@pytest.mark.parametrize(
    ("sheet", "text"), [("Sheet1", "a"), (" sheet2", "b"), (2, "b"), ("Sheet3", "hidden")]
)
def test_a_sheet_is_chosen_by_name_or_number(saved, xlsx, sheet, text):
    book = xlsx([["text"], ["a"]], [["text"], ["b"]], [["text"], ["hidden"]], hidden=[2])
    assert read_texts(saved("a.xlsx", book), sheet=sheet).texts == (text,)


def test_a_sheet_that_is_not_there_is_refused(refusal, xlsx):
    assert "no sheet 'Items'; choose among 'Sheet1'" in refusal(
        "a.xlsx", xlsx([["text"], ["a"]]), sheet="Items"
    )
    assert "only an xlsx workbook has sheets" in refusal("a.csv", "text\na", sheet="Items")


def test_sheets_that_are_passed_over_are_named(saved, xlsx):
    [remark] = read_texts(saved("a.xlsx", xlsx([["Some notes"]], [["text"], ["a"]]))).remarks
    assert "'Sheet2' is read, and not 'Sheet1'" in remark


def test_a_formula_gives_its_saved_value(saved, xlsx):
    book = xlsx([["text", "n"], ["a", 1], ["b", "=1+1"], ["c", "=T(1)"]])
    book = edited(book, b"<f>1+1</f>", b"<f>1+1</f><v>2</v>")
    book = edited(book, b"><f>T(1)", b' t="str"><f>T(1)')
    assert read_texts(saved("a.xlsx", book)).columns == {"n": ("1", "2", "")}


def test_a_formula_with_no_saved_value_is_refused(refusal, xlsx):
    assert "row 2: the formula in column 1 has no saved value" in refusal(
        "a.xlsx", xlsx([["text"], ["=1+1"]])
    )


def test_a_wrongly_stated_size_loses_no_rows(saved, xlsx):
    book = edited(xlsx([["text"], ["a"], ["b"]]), b'"A1:A3"', b'"A1:A2"')
    assert read_texts(saved("a.xlsx", book)).texts == ("a", "b")


@pytest.mark.parametrize("new", [b"<oops ", b'<!DOCTYPE a [<!ENTITY b "c">]><worksheet '])
def test_broken_xml_and_entities_are_refused(refusal, xlsx, new):
    assert "damaged" in refusal("a.xlsx", edited(xlsx([["text"], ["a"]]), b"<worksheet ", new))


def test_truncated_and_empty_workbooks_are_refused(refusal, xlsx):
    assert "damaged" in refusal("a.xlsx", xlsx([["text"], ["a"]])[:-100])
    assert "no rows of data" in refusal("a.xlsx", xlsx([]))


def test_a_word_document_is_refused(refusal):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", "<a/>")
    assert "Word" in refusal("a.docx", out.getvalue())
