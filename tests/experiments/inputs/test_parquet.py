import io

import pandas as pd
import pytest

from headwise.experiments.inputs import Texts, limits, read_texts


def parquet(columns):
    pd.DataFrame(columns).to_parquet(stream := io.BytesIO())
    return stream.getvalue()


def test_values_become_text_and_gaps_stay_empty(saved):
    columns = {
        "n": [1, 2],
        "Sentence": [" NA ", "007"],
        "rt": [0.25, None],
        "tags": [["a"], None],
        "raw": [b"ab", b"\0"],
    }
    expected = {"raw": ("b'ab'", "b'\\x00'"), "n": ("1", "2"), "rt": ("0.25", ""), "tags": ("['a']", "")}
    assert read_texts(saved("a.parquet", parquet(columns))) == Texts(
        "a.parquet", ("NA", "007"), (1, 2), expected
    )


def test_a_missing_text_and_a_damaged_file_are_refused(refusal):
    whole = parquet({"n": [1, 2], "text": ["a", None]})
    assert "row 2: column 'text' is empty" in refusal("a.parquet", whole)
    assert "cannot be read" in refusal("a.parquet", whole[:-20])


@pytest.mark.parametrize("name", ["ROWS", "CELLS", "UNPACKED_BYTES"])
def test_a_small_file_that_unpacks_past_a_limit_is_refused(refusal, monkeypatch, name):
    limit = getattr(limits, name)._replace(most=5000)
    monkeypatch.setattr(limits, name, limit)
    assert f"5,000 {limit.unit}" in refusal("a.parquet", parquet({"text": ["a" * 100] * 6000}))
