import csv
import io
from contextlib import suppress

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headwise.experiments.inputs import File, load_json, read_table, read_texts
from headwise.models.errors import HeadwiseError

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
SUFFIXES = st.sampled_from(["", ".txt", ".csv", ".tsv", ".jsonl", ".xlsx"])
PIECES = [*',;\t|"\n\r []{}:\\1é\xa0\ufeff', "text", "sep=", "A b.", '{"text":', '"a"', "\\ud800", "null"]
SYNTAX = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)
CELLS = st.text(st.characters(categories=["L", "N", "P", "S"], include_characters=' ,;"\n\t'), min_size=1)


def assert_texts_or_one_line(path):
    try:
        result = read_texts(path)
    except HeadwiseError as error:
        [message] = str(error).splitlines()
    else:
        assert result.texts
        assert all(text.encode() and text == text.strip() for text in result.texts)
        assert all(len(column) == len(result.texts) for column in (result.rows, *result.columns.values()))
        return
    assert message.startswith(path.name)


@seeded
@given(SUFFIXES, st.sampled_from([b"", b"\xff\xfe", b"\xef\xbb\xbf", b"PK\x03\x04"]), st.binary())
def test_any_bytes_give_texts_or_a_refusal(saved, suffix, start, content):
    assert_texts_or_one_line(saved("a" + suffix, start + content))


@seeded
@given(SUFFIXES, st.sampled_from(["", "text\n", "id,text\n", "id\ttext\n"]), SYNTAX)
def test_any_rows_give_texts_or_a_refusal(saved, suffix, header, content):
    assert_texts_or_one_line(saved("a" + suffix, header + content))


@settings(seeded, max_examples=50)
@given(st.integers(0, 4500), st.binary(min_size=1, max_size=4))
def test_a_corrupted_workbook_gives_texts_or_a_refusal(saved, xlsx, at, noise):
    book = xlsx([["text"], ["a"]])
    assert_texts_or_one_line(saved("a.xlsx", book[:at] + noise + book[at + len(noise) :]))


@seeded
@given(SYNTAX)
def test_any_json_gives_a_document_or_a_refusal(content):
    with suppress(HeadwiseError):
        load_json(File("a.json", ".json", content.encode()))


@seeded
@given(st.sampled_from(",;\t"), st.lists(st.tuples(CELLS, CELLS.filter(str.strip)), min_size=1, max_size=5))
def test_what_the_csv_module_writes_is_read_back(delimiter, rows):
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows([("id", "text"), *rows])
    table = read_table(File("a.csv", ".csv", out.getvalue().encode()), expect=["text"])
    assert table.cells == tuple((first.strip(), second.strip()) for first, second in rows)
