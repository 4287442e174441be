import pytest

from headwise.experiments.inputs import Texts, load_json, read_texts
from headwise.models.errors import HeadwiseError


def test_objects_give_columns_with_values_as_typed(saved):
    lines = '{"text": " a ", "n": 1e5, "x": null}\n\n{"Text": "\\ud83d\\ude00", "x": [1.10, {"b": true}]}\n'
    columns = {"n": ("1e5", ""), "x": ("", '[1.10, {"b": true}]')}
    assert read_texts(saved("a.jsonl", lines)) == Texts("a.jsonl", ("a", "😀"), (1, 3), columns)


@pytest.mark.parametrize(
    "content",
    ['"text"\n"b"\n', '["text",\n "b"]', '[{"s": "text"}, {"s": "b"}]', '{\n"s": "text"\n}\n{\n"s": "b"\n}'],
)
def test_bare_strings_arrays_and_indented_objects_are_read(saved, content):
    assert read_texts(saved("a.jsonl", content)).texts == ("text", "b")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "b"', "not valid JSON"),
        ("{'text': 'b'}", "not valid JSON"),
        ('"b"', "expected a JSON object"),
        ('{"text": null, "id": 2}', "column 'text' is empty"),
        ('{"text": "b", "text": "c"}', "the key 'text' appears twice"),
        ('{"text": "b", "Text": "c"}', "two keys differ only in case"),
        ('{"text": "\\ud83d"}', "\\ud83d is half of a character"),
        ('{"text": "b\\u0000"}', "\\u0000 is a control character"),
    ],
)
def test_a_bad_line_is_named(refusal, line, cause):
    assert f"row 2: {cause}" in refusal("a.jsonl", f'{{"text": "a"}}\n{line}\n{{"text": "c"}}\n')


def test_a_document_loads_with_its_types(saved):
    assert load_json(saved("a.json", '{"a": [1, 2.5, null, "é"]}'.encode("utf-16"))) == {
        "a": [1, 2.5, None, "é"]
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{}\n{}", "row 2: a second JSON value"),
        ("9" * 5000, "too many digits"),
        ('{"\\udc00": 1}', "surrogate"),
    ],
    ids=["second", "digits", "surrogate"],
)
def test_a_bad_document_is_refused(saved, content, cause):
    with pytest.raises(HeadwiseError, match=cause):
        load_json(saved("a.json", content))
