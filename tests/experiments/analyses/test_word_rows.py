"""`surprisal --group`: corpora with a word in each row."""

import numpy as np
import pandas as pd
import pytest
from browser import assert_displays_well
from tiny import TEXTS

from headwise.experiments import surprisal
from headwise.experiments.inputs import limits
from headwise.experiments.inputs.word_rows import read_word_rows
from headwise.models import HeadwiseError

VALUES = ["surprisal", "surprisal_corrected", "tokens"]
STORIES = {"b": " ".join(TEXTS[:6]), "a": '"Go," she said. Na null 007', "007": "Prices rose."}
WORDS = pd.DataFrame(
    {"item": item, "zone": zone, "word": word}
    for item, story in STORIES.items()
    for zone, word in enumerate(story.split(), 1)
)


@pytest.fixture(scope="module")
def joined(tiny_folder):
    result = surprisal(tiny_folder, list(STORIES.values()))
    assert any("slides" in note for note in result.notes)  # the first story is longer than the context
    return result


@pytest.fixture
def read(tmp_path):
    def read_rows(content, group="item", **options):
        (tmp_path / "a.tsv").write_text(content.replace(" ", "\t").replace("_", " "), "utf-8")
        return read_word_rows(tmp_path / "a.tsv", group, **options)

    return read_rows


def test_punctuation_in_a_row_of_its_own_is_joined_as_readers_see_it(read):
    rows = read("item word\n1 Yes\n1 ,\n1 she\n1 left\n1 .")
    assert rows.texts.texts == ("Yes, she left.",)
    assert list(rows.spans[0]) == [(0, 3), (3, 4), (5, 8), (9, 13), (13, 14)]


def test_each_row_has_the_value_of_its_word_in_the_joined_text(tiny_folder, joined, tmp_path):
    WORDS.drop(columns="zone").to_csv(tmp_path / "a.csv", index=False)
    result = surprisal(tiny_folder, tmp_path / "a.csv", column="word", group="item")
    pd.testing.assert_frame_equal(result["words"][joined["words"].columns], joined["words"])
    assert result["words"]["item"].tolist() == WORDS["item"].tolist()
    assert result["texts"]["item"].tolist() == list(STORIES)


@pytest.mark.slow
def test_participants_rows_come_back_in_the_files_order_and_count_once(tiny_folder, joined, tmp_path):
    rows = pd.concat([WORDS.assign(reader=name, source=WORDS.index) for name in ("p1", "p2", "p3")])
    rows = rows.iloc[40:].sample(frac=1, random_state=0).rename(columns={"zone": "n", "word": "IA_LABEL"})
    rows.to_csv(tmp_path / "a.csv", index=False)
    options = {"column": "IA_LABEL", "group": "item", "position": "n", "out": tmp_path / "run"}
    result = surprisal(tiny_folder, tmp_path / "a.csv", **options)
    words = result["words"]
    np.testing.assert_allclose(words[VALUES], joined["words"][VALUES].iloc[rows.source], atol=1e-4)
    assert words[rows.columns].to_numpy().tolist() == rows.astype(str).to_numpy().tolist()
    assert words.row.tolist() == list(range(2, len(rows) + 2))
    assert (result.finding, len(result["texts"])) == (joined.finding, 3)
    assert_displays_well(result)


def test_a_row_without_a_word_or_a_position_is_kept_and_left_empty(tiny_folder, tmp_path):
    (tmp_path / "a.csv").write_text("item,position,word\n1,1,Prices\n1,NA,NA\n1,2,\n1,3,rose very\n")
    result = surprisal(tiny_folder, tmp_path / "a.csv", group="item")
    plain = surprisal(tiny_folder, ["Prices rose very"])["words"]
    for column in VALUES[:2]:
        expected = [plain[column][0], np.nan, np.nan, plain[column][1:].sum()]
        np.testing.assert_allclose(result["words"][column], expected, atol=1e-4)
    assert result["words"].input_position.tolist() == ["1", "NA", "2", "3"]
    assert any("no surprisal: row 3 and 1 more" in note for note in result.notes)


def test_positions_are_ordered_as_numbers_and_gaps_need_an_option(read):
    content = "item zone word\n1 10 c\n1 2 b\n1 1 a\n2 1 d\n"
    with pytest.raises(HeadwiseError, match=r"item '1' lacks position 3.*--allow-gaps"):
        read(content)
    texts = read(content, allow_gaps=True).texts
    assert texts.texts == ("a b c", "d")
    assert any("item '1' lacks position 3" in note for note in texts.notes)


@pytest.mark.parametrize(
    ("starts", "is_gap"), [((2, 2), True), ((1, 1), False), ((0, 0), False), ((1, 3), False)]
)
def test_a_missing_first_word_is_a_gap_but_not_a_count_that_runs_on(read, starts, is_gap):
    rows = "".join(f"{item} {start + at} w{at}\n" for item, start in enumerate(starts) for at in (0, 1))
    notes = read("item zone word\n" + rows, allow_gaps=is_gap).texts.notes
    assert any("missing" in note for note in notes) == is_gap


def test_several_columns_can_label_a_text(read):
    texts = read("item list word\n1 x a\n1 x b\n1 y c\n", group="item,list").texts
    assert (texts.texts, texts.columns) == (("a b", "c"), {"item": ("1", "1"), "list": ("x", "y")})


def test_quotes_in_an_unquoted_tsv_swallow_no_rows(read):
    assert read('word item\n"Go 1\naway 1\nnow" 1\n').texts.texts == ('"Go away now"',)


@pytest.mark.parametrize(
    ("cells", "text"),
    [
        (['"no"', "to"], 'He said "no" to her.'),
        (['"no,"', "then,"], 'He said "no," then, her.'),
        (['"no,"', "to"], "He said no, to her."),  # as Excel quotes a comma
        (['"""no"""', "to"], 'He said "no" to her.'),
    ],
)
def test_quotes_around_a_word_stay_unless_a_program_had_reason_to_add_them(read, cells, text):
    assert read(
        "word item\n" + "".join(f"{word} 1\n" for word in ["He", "said", *cells, "her."])
    ).texts.texts == (text,)


def test_latin_words_among_unspaced_ones_get_no_spaces_but_their_own(read):
    words = ["Twitter", "で", "New", "York", "の", "3", "%", "を", "見", "た", "。"]
    assert read("item word\n" + "".join(f"1 {word}\n" for word in words)).texts.texts == (
        "TwitterでNew Yorkの3%を見た。",
    )


def test_words_of_an_unspaced_script_are_joined_without_spaces(read):
    rows = read("item word\n1 猫\n1 が\n1 寝た。\n2 the\n2 猫\n2 slept\n")
    assert (rows.texts.texts, rows.spans[0]) == (("猫が寝た。", "the 猫 slept"), [(0, 1), (1, 2), (2, 5)])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("item word\n" + "1 We\n1 left.\n" * 2, {}, "row 2: the words of item '1' repeat.*--position"),
        ("item word\n1 We\n2 It\n1 left.\n", {}, "row 2: the words of item '1' repeat or lie apart"),
        ("item word\n1 The\n1 NA\n", {}, "row 3: the word .*is NA"),
        ("item word\n1 The\nNaN end\n", {}, "row 3: .*label is NaN"),
        ("item subj word\n1 a We\n1 a left.\n1 b We\n", {}, "repeat"),
        ("item word\n" + "".join(f"1 {word}\n" for word in "abcdefghiabcde"), {}, "repeat"),
        ("item word\n1 We\n1 We\n1 left.\n1 left.\n", {}, "repeat"),
        ("item word\n" + "".join(f"1 w{at}\n" for at in [*range(30), *range(3, 30)]), {}, "repeat"),
        (
            "item zone word\n1 1 We\n1 1 They\n",
            {},
            "row 3: item '1' has 'They' at 'zone' 1, but 'We' in row 2",
        ),
        ("item zone word\n1 one We\n", {}, "row 2: 'one' in column 'zone' is not a word's position"),
        ("item zone position word\n1 1 1 We\n", {}, "choose with --position"),
        ("item word\n1 We\n left\n", {}, "row 3: column 'item' is empty"),
        ("item word\n1 #NAME?\n", {}, "spreadsheet error"),
        ("item word\n1 We\n", {"group": "story"}, "no column 'story'; choose with --group among"),
        ("item word\n1 We\n", {"position": "n"}, "no column 'n'; choose with --position among"),
        ("item word\n1 We\n", {"group": "word"}, "not the words' column"),
    ],
)
def test_an_ambiguous_corpus_is_refused(read, content, options, message):
    with pytest.raises(HeadwiseError, match=rf"^a\.tsv.*{message}"):
        read(content, **options)


def test_a_corpus_may_be_four_times_the_size_of_other_files(read, monkeypatch):
    monkeypatch.setattr(limits, "CELLS", limits.CELLS._replace(most=2))
    assert read("item word\n1 a\n1 b\n1 c\n1 d\n").texts.texts == ("a b c d",)
    with pytest.raises(HeadwiseError, match="over the limit of 8 cells"):
        read("item word\n1 a\n1 b\n1 c\n1 d\n1 e\n")


@pytest.mark.parametrize("options", [{"group": "item"}, {"position": "zone"}, {"allow_gaps": True}])
def test_the_options_need_a_file_and_each_other(tiny_folder, options):
    with pytest.raises(HeadwiseError, match="--group"):
        surprisal(tiny_folder, ["A text."], **options)
