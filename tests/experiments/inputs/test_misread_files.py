"""Files that are easy to misread are read rightly, or refused with a fix that works."""

import json
from pathlib import Path

import pandas as pd
import pytest

from headwise.experiments.inputs import read_texts
from headwise.experiments.inputs.minimal_pairs import read_minimal_pairs
from headwise.experiments.inputs.stimuli import read_stimuli
from headwise.experiments.inputs.word_rows import read_word_rows
from headwise.models import HeadwiseError

FILES = Path(__file__).parents[2] / "cases_data" / "inputs"


@pytest.mark.parametrize(
    ("first", "second"), [("1", "1.0"), ("Story", "story"), ("01", "1"), ("100000", "1e+05")]
)
def test_two_spellings_of_a_label_are_one_text(saved, first, second):
    content = (FILES / "two-spellings.csv").read_text("utf-8")
    content = content.replace("\n1,", f"\n{first},").replace("\n1.0,", f"\n{second},")
    rows = read_word_rows(saved("a.csv", content), "item")
    assert rows.texts.texts == ("The ferry left.", "It sank.")
    assert rows.columns["item"] == (first, first, second, "2", "2")


@pytest.mark.parametrize("column", [None, "word"])
def test_numbered_words_are_refused_without_a_group(column):
    with pytest.raises(HeadwiseError, match=r"as column 'zone' shows.*--group"):
        read_texts(FILES / "two-spellings.csv", column=column)


def test_a_list_of_words_and_sentences_in_trial_order_are_read(saved):
    assert read_texts(saved("a.csv", "item,word\n1,oak\n2,elm\n"), column="word").texts == ("oak", "elm")
    assert len(read_texts(saved("a.csv", "position,word,text\n1,We,We left.\n2,It,It sank.\n")).texts) == 2


def test_the_word_na_is_refused_unless_the_format_has_another_way_to_leave_a_gap(saved):
    rows = pd.DataFrame({"item": 1, "zone": [1, 2, 3], "word": ["The", "NA", "met."]})
    with pytest.raises(HeadwiseError, match=r"row 3: the word .* is NA.*empty the word's cell.*JSON Lines"):
        read_word_rows(saved("a.csv", rows.to_csv(index=False)), "item")
    emptied = saved("a.csv", rows.replace("NA", "").to_csv(index=False))
    assert read_word_rows(emptied, "item").texts.texts == ("The met.",)
    as_json = saved("a.jsonl", rows.to_json(orient="records", lines=True))
    assert read_word_rows(as_json, "item").texts.texts == ("The NA met.",)


@pytest.mark.parametrize(
    "lines",
    [
        ["# npz 1 gp", "As we ate it fell.", "", "# npz 1 control", "As we ate, it fell."],
        ["# filler 1 -", "We left.", "It sank.", "So it goes.", "? Did we leave? Y"],
        ["// Study 2", "// List 1", '[["gp", 1], "DashedSentence", {s: "As we ate it fell."}],'],
        ["As we ate | it | fell."],
    ],
)
def test_markup_is_refused_but_is_text_in_json_lines(saved, refusal, lines):
    assert "is markup" in refusal("a.txt", "\n".join(lines))
    texts = tuple(filter(None, lines))
    assert read_texts(saved("a.jsonl", "\n".join(map(json.dumps, texts)))).texts == texts


def test_prose_with_a_few_such_marks_is_read(saved):
    lines = ("# Chapter 1 Loomings", "He and/or she left on 1/2/2020.", "Who? I? No.", "We left; 3 stayed.")
    assert read_texts(saved("a.txt", "\n".join(lines))).texts == lines


@pytest.mark.parametrize("cell", [["We", "left."], b"We left.", {"en": "We left."}])
def test_a_parquet_cell_that_is_no_string_is_never_scored(tmp_path, cell):
    path = tmp_path / "a.parquet"
    for columns, read in [
        (["text", "note"], read_texts),
        (["good", "bad"], read_minimal_pairs),
        (["garden_path", "control"], read_stimuli),
        (["word", "item"], lambda path: read_word_rows(path, "item")),
    ]:
        pd.DataFrame([[cell, "We *left.*"]], columns=columns).to_parquet(path)
        with pytest.raises(HeadwiseError, match=f"row 1: column '{columns[0]}' holds a list.*into a string"):
            read(path)


def test_an_option_names_the_column_of_positions():
    path = FILES / "target-position.csv"
    with pytest.raises(HeadwiseError, match="column of their position with --region"):
        read_stimuli(path, contrast="object-subject")
    stimuli = read_stimuli(path, contrast="object-subject", region="targetPosition")
    [pair] = stimuli.pairs
    sentences = [stimuli.sentences[each] for each in (pair.garden_path, pair.control)]
    assert [(each.condition, each.critical_words) for each in sentences] == [
        ("object", "thanked"),
        ("subject", "thanked"),
    ]


@pytest.mark.parametrize("name", ["condition", "attachment"])
def test_the_advice_on_a_contrast_names_a_factor_with_three_levels(saved, name):
    path = saved("a.csv", (FILES / "three-levels.csv").read_text("utf-8").replace("condition", name))
    with pytest.raises(HeadwiseError, match=rf"--contrast.*'{name}' \('High', 'Low', 'Both'\)"):
        read_stimuli(path)
    assert len(read_stimuli(path, contrast=f"{name}=High-Low").pairs) == 2


def test_an_option_says_which_of_two_alternating_lines_is_good(saved):
    path = FILES / "alternating-lines.txt"
    pairs = [("the boat is late .", "the boats is late ."), ("the road is wet .", "the roads is wet .")]
    with pytest.raises(HeadwiseError, match="--good-line 1 or 2"):
        read_minimal_pairs(path)
    assert [pair[:2] for pair in read_minimal_pairs(path, good_line=2).pairs] == pairs
    assert [pair[1::-1] for pair in read_minimal_pairs(path, good_line=1).pairs] == pairs
    folder = saved("number.txt", path.read_bytes()).parent
    assert [pair[:3] for pair in read_minimal_pairs(folder, good_line=2).pairs] == [
        (*pair, "number") for pair in pairs
    ]


@pytest.mark.parametrize(
    ("content", "good_line"), [("A b.\nA c.\nA d.", 1), ("A b.\nA c.", 3), ("good,bad\na b,a c\na d,a e", 1)]
)
def test_lines_that_do_not_pair_are_refused(saved, content, good_line):
    with pytest.raises(HeadwiseError, match="--good-line is 1 or 2, and needs an even number of lines"):
        read_minimal_pairs(saved("a.txt", content), good_line=good_line)
