import json
import math

import pytest

from headwise.experiments.inputs.stimuli import judge, read_stimuli
from headwise.experiments.inputs.stimuli.records import Pair
from headwise.models.errors import HeadwiseError

CONDITIONS = {
    "ambig_comma": ["As we ate", ",", " the soup ", "went", "cold ."],
    "ambig_nocomma": ["As we ate", "", "the  soup", "went", "cold ."],
    "unambig_comma": ["As we slept", ",", "the soup", "went", "cold ."],
    "unambig_nocomma": ["As we slept", " ", "the soup", "went", "cold ."],
}
GARDEN_PATH, CONTROL = "(4;%ambig_nocomma%)", "(4;%ambig_comma%)"
COST = f"{GARDEN_PATH} > {CONTROL}"


def suite(*formulas, **changes):
    conditions = [
        {
            "condition_name": name,
            "regions": [{"region_number": n, "content": c} for n, c in enumerate(row, 1)],
        }
        for name, row in CONDITIONS.items()
    ]
    return {
        "meta": {"name": "soup", "metric": "sum"},
        "region_meta": {"3": "Noun", "4": "Main verb"},
        "predictions": [{"type": "formula", "formula": formula} for formula in formulas],
        "items": [{"item_number": 7, "conditions": conditions}],
    } | changes


@pytest.fixture
def read(saved):
    return lambda document, **options: read_stimuli(saved("s.json", json.dumps(document)), **options)


def surprisals(*at_the_verb):
    return [[1, 1, 1, 1, 1, bits, 1] for bits in at_the_verb]


def test_punctuation_joins_the_word_before_and_stray_spaces_go(read):
    comma, bare = read(suite(COST)).sentences[:2]
    assert (comma.text, bare.text) == ("As we ate, the soup went cold.", "As we ate the soup went cold.")
    assert comma.regions == {1: range(3), 2: range(0), 3: range(3, 5), 4: range(5, 6), 5: range(6, 7)}


@pytest.mark.parametrize(
    "formula", [COST, f"[{CONTROL} < {GARDEN_PATH}] & 1>0", f"{GARDEN_PATH}-{CONTROL}>0"]
)
def test_the_first_comparison_gives_the_pair_and_its_region(read, formula):
    stimuli = read(suite(formula))
    assert stimuli.pairs == (Pair("7", "soup", 1, 0),)
    assert stimuli.comparison == "ambig_nocomma minus ambig_comma, at region 4"
    assert {sentence.critical for sentence in stimuli.sentences} == {range(5, 6)}


@pytest.mark.parametrize(("region", "words"), [(3, range(3, 5)), ("main verb", [5]), ("4-5", [5, 6])])
def test_options_choose_another_pair_and_region(read, region, words):
    stimuli = read(suite(), contrast="unambig_nocomma-unambig_comma", region=region)
    assert (stimuli.pairs, list(stimuli.sentences[3].critical)) == ((Pair("7", "soup", 3, 2),), list(words))


def test_crossed_condition_names_give_contrasts_signed_towards_the_garden_path(read):
    assert {contrast.name: contrast.weights for contrast in read(suite(COST)).contrasts} == {
        "ambig minus unambig": {0: 0.5, 1: 0.5, 2: -0.5, 3: -0.5},
        "nocomma minus comma": {0: -0.5, 1: 0.5, 2: -0.5, 3: 0.5},
        "(ambig minus unambig) × (nocomma minus comma)": {0: -1, 1: 1, 2: 1, 3: -1},
    }


@pytest.mark.parametrize(
    ("formula", "correct"),
    [
        (f"{GARDEN_PATH} - {CONTROL} - 1 = 5", True),
        (f"{GARDEN_PATH} - [{CONTROL} - 1] = 7", True),
        (f"(({GARDEN_PATH}) + -1.5 = 7.5005)", True),
        (f"{GARDEN_PATH} = 9.002", False),
        (f"{GARDEN_PATH} > 9", False),
        ("( * ; %ambig_comma% ) = 9 & (3;%ambig_comma%) = 2 & (2;%ambig_nocomma%) = 0", True),
        ("1 > 0 | 1 > 0 & 0 > 1", True),
        ("[1 > 0 | 1 > 0] & 0 > 1", False),
    ],
)
def test_formulas_follow_the_rules_of_arithmetic_and_logic(read, formula, correct):
    last = judge(read(suite(COST, formula)), surprisals(3, 9, 2, 4))[-1]
    assert (last.prediction, last.whole, last.item, last.correct) == (1, True, "7", correct)


def test_each_clause_is_judged_and_a_missing_surprisal_leaves_its_own_undecided(read):
    other = "(4;%unambig_comma%) < 1"
    formula = f"[{COST}] & [{other}]"
    stimuli = read(suite(formula))
    for bits, verdict in ((2, False), (math.nan, None)):
        assert [(j.clause, j.whole, j.correct) for j in judge(stimuli, surprisals(3, 9, bits, 4))] == [
            (COST, False, True),
            (other, False, verdict),
            (formula, True, verdict),
        ]


def test_punctuation_beside_a_predicted_region_is_a_word_of_its_own_with_no_space(read):
    stimuli = read(suite(COST, "(1;%ambig_comma%) = 3 & (2;%ambig_comma%) = 10"))
    comma = stimuli.sentences[0]
    assert (comma.text, comma.phrase(3, 4)) == ("As we ate, the soup went cold.", ",")
    assert (comma.regions[1], comma.regions[2], comma.critical_words) == (range(3), range(3, 4), "went")
    by_word = [
        [10 if each.phrase(at, at + 1) == "," else 1 for at in range(len(each.spans))]
        for each in stimuli.sentences
    ]
    assert judge(stimuli, by_word)[-1].correct


@pytest.mark.parametrize(
    ("formula", "comparison", "words"),
    [
        (
            "(1;%ambig_comma%) > (1;%unambig_comma%)",
            "unambig_comma, at region 1",
            ("As we ate", "As we slept"),
        ),
        (
            "(4;%ambig_comma%) > (3;%unambig_comma%)",
            "unambig_comma, at region 4 and region 3",
            ("went", "the soup"),
        ),
        ("(2;%ambig_comma%) = (2;%unambig_comma%)", "unambig_comma, at region 2", (",", ",")),
        (
            f"[{CONTROL}-{GARDEN_PATH}]+[[(4;%unambig_comma%)+(5;%unambig_comma%)]-(4;%unambig_nocomma%)]>0",
            "ambig_nocomma, at region 4",
            ("went", "went"),
        ),
        (
            "(*;%ambig_nocomma%) < (*;%ambig_comma%)",
            "ambig_nocomma, at regions 1 to 5",
            ("As we ate, the soup went cold.", "As we ate the soup went cold."),
        ),
    ],
)
def test_any_comparison_of_conditions_gives_a_pair(read, formula, comparison, words):
    stimuli = read(suite(formula))
    [pair] = stimuli.pairs
    assert stimuli.comparison == f"ambig_comma minus {comparison}"
    assert tuple(stimuli.sentences[at].critical_words for at in (pair.garden_path, pair.control)) == words
    assert any("critical words differ" in note for note in stimuli.notes) == (words[0] != words[1])


def test_an_item_with_an_empty_critical_region_has_no_cost_but_is_judged(read):
    document = suite(COST)
    document["items"].append(suite()["items"][0] | {"item_number": 8})
    document["items"][1]["conditions"][0]["regions"][3]["content"] = ""
    stimuli = read(document)
    assert [pair.item for pair in stimuli.pairs] == ["7"]
    assert "no cost, as their critical region is empty: '8'" in stimuli.notes[0]
    assert [each.correct for each in judge(stimuli, [[1] * 7] * 8)] == [False, True]


def test_a_table_with_a_region_a_row_reads_as_the_json_does(read, saved):
    rows = [
        f'7,{name},{number},r{number},"{content}"'
        for name, contents in CONDITIONS.items()
        for number, content in reversed(list(enumerate(contents, 1)))
    ]
    path = saved("s.csv", "\n".join(["item_number,condition_name,region_number,region_name,content", *rows]))
    table, expected = read_stimuli(path, contrast="ambig_nocomma-ambig_comma", region="r4"), read(suite(COST))
    assert table.comparison == expected.comparison
    for ours, theirs in zip(table.sentences, expected.sentences, strict=True):
        assert (ours.text, ours.critical, ours.regions) == (theirs.text, theirs.critical, theirs.regions)
    with pytest.raises(HeadwiseError, match=r"add --contrast .*'ambig_comma'.*--region .*'r4'"):
        read_stimuli(path)


def test_regions_of_an_unspaced_script_are_joined_without_spaces(saved):
    rows = [
        f"1,{name},{at},{words}" for name in "ab" for at, words in enumerate(["猫が", "魚を", "食べた"], 1)
    ]
    path = saved("s.csv", "\n".join(["item,condition,region_number,content", *rows]))
    sentence = read_stimuli(path, contrast="a-b", region=2).sentences[0]
    assert (sentence.text, sentence.critical_words) == ("猫が魚を食べた", "魚を")


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (suite("__import__('os').getcwd()"), "prediction 1: expected a region or a number"),
        (suite(COST, f"[{COST})"), r"prediction 2: expected '\]'"),
        (suite("1 < 2 < 3"), "expected an operator at '< 3'"),
        (suite(f"[{COST}] + 1 > 0"), "a comparison is used as a number"),
        (suite(GARDEN_PATH), "not compared"),
        (suite("[" * 5000), "50 levels of brackets"),
        (suite("1+" * 5001), "10,000 characters"),
        (suite(COST, "(4;%other%) > 0"), "entry 1: no condition 'other'"),
        (suite(COST, "(9;%ambig_comma%) > 0"), "entry 1, .*region 9 is missing"),
        (suite("(2;%ambig_nocomma%) > (2;%unambig_nocomma%)"), "critical region is empty"),
        (suite(f"{GARDEN_PATH} > 5"), "add --contrast .* and --region"),
        (suite(COST, meta={"metric": "mean"}), "the metric is 'mean'"),
        (suite(COST, items=suite()["items"] * 2), "entry 2: item '7' repeats entry 1"),
        (suite(COST, items=[{"conditions": 3}]), "entry 1: 'conditions' is missing or is not a list"),
    ],
)
def test_a_faulty_suite_is_refused_with_its_place_and_cause(read, document, message):
    with pytest.raises(HeadwiseError, match=rf"^s\.json\b.*{message}"):
        read(document)


@pytest.mark.parametrize(
    ("name", "items", "conditions"),
    [
        ("mvrr", 28, "reduced_ambig minus unreduced_ambig"),
        ("npz_ambig", 24, "ambig_nocomma minus ambig_comma"),
    ],
)
def test_published_suites_need_no_options(test_data, name, items, conditions):
    stimuli = read_stimuli(test_data / "syntaxgym" / f"{name}.json")
    assert stimuli.comparison == f"{conditions}, at region 5"
    assert (len(stimuli.pairs), len(stimuli.contrasts)) == (items, 3 * items)
    assert not any(" ," in each.text or "  " in each.text for each in stimuli.sentences)
    assert len(judge(stimuli, [[1.0] * len(each.text.split()) for each in stimuli.sentences])) == 4 * items
