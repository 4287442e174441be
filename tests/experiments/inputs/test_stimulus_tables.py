import csv
import io
from collections import Counter
from dataclasses import replace

import pytest

from headwise.experiments.inputs.stimuli import read_stimuli
from headwise.experiments.inputs.stimuli.records import Pair
from headwise.models.errors import HeadwiseError

WIDE = [
    ["item", "type", "garden_path", "control", "list"],
    ["1", "NPZ", "While Zoë hunted the deer *ran* away.", "While Zoë hunted, the deer *ran* away.", "A"],
    ["1", "NPS", "We knew the man *had gone*.", "We knew that the man *had gone.*", "B"],
]
SIMPLE = "item,condition,sentence\n1,ambiguous,a *b* c\n1,unambiguous,a x *b* c\n"
FACTORIAL = "item,ambiguity,length,sentence\n" + "".join(
    f"{item},{ambiguity},{length},{ambiguity} {length} *fell* down\n"
    for item in (1, 2)
    for ambiguity in ("unambiguous", "ambiguous")
    for length in ("short", "long")
)


def as_csv(rows, **options):
    csv.writer(out := io.StringIO(), **options).writerows(rows)
    return out.getvalue()


def critical(sentence):
    return " ".join(sentence.text.split()[index] for index in sentence.critical)


def paired(stimuli):
    sentences = stimuli.sentences
    return {(p.item, p.type): (sentences[p.garden_path], sentences[p.control]) for p in stimuli.pairs}


@pytest.fixture
def read(saved):
    return lambda content, name="s.csv", **options: read_stimuli(saved(name, content), **options)


def test_a_wide_row_is_a_pair_that_keeps_its_other_columns(read):
    stimuli = read(as_csv(WIDE))
    assert stimuli.pairs == (Pair("1", "NPZ", 0, 1), Pair("1", "NPS", 2, 3))
    assert [(s.condition, s.row, s.critical, s.columns) for s in stimuli.sentences[2:]] == [
        ("garden_path", 3, range(4, 6), {"list": "B"}),
        ("control", 3, range(5, 7), {"list": "B"}),
    ]
    assert stimuli.sentences[1].text == "While Zoë hunted, the deer ran away."
    assert (stimuli.comparison, stimuli.contrasts, stimuli.notes) == ("garden_path minus control", (), ())


def test_items_and_types_are_optional_in_a_wide_file(read):
    pairs = read(as_csv(row[2:4] for row in WIDE)).pairs
    assert pairs == (Pair("1", "untyped", 0, 1), Pair("2", "untyped", 2, 3))


def test_labels_typed_in_several_ways_are_one(read):
    typed = SIMPLE + "2.0,Ambiguous.,a *b*\n２,ｕnambiguous,x *b*\n"
    assert read(typed).pairs == (Pair("1", "untyped", 0, 1), Pair("2", "untyped", 2, 3))


def test_a_no_break_space_is_kept_and_noted(read):
    stimuli = read(SIMPLE.replace("a x", "a\xa0x"))
    assert stimuli.sentences[1].text == "a\xa0x b c"
    assert stimuli.notes[0].startswith("In row 3, a double or no-break space")


def test_files_as_people_save_them_read_as_the_clean_one(read, xlsx):
    def content(stimuli):
        return [replace(sentence, row=0) for sentence in stimuli.sentences], stimuli.pairs

    typed = [["Experiment 1"], [], [" Item", "TYPE", "Garden Path", "Control", "list"], *WIDE[1:]]
    files = {
        "german.csv": as_csv(typed, delimiter=";").encode("cp1252"),
        "unicode.txt": as_csv(WIDE, delimiter="\t").encode("utf-16"),
        "book.xlsx": xlsx([*typed[:3], *([1.0, *row[1:]] for row in WIDE[1:])]),
    }
    for name, data in files.items():
        assert content(read(data, name)) == content(read(as_csv(WIDE)))


@pytest.mark.parametrize(
    ("cell", "text", "words"),
    [
        ("*Ran* away", "Ran away", "Ran"),
        ("it (*ran*).", "it (ran).", "(ran)."),
        ("it * ran * away", "it ran away", "ran"),
        ("it* ran *away", "it ran away", "ran"),
        ("it  *ran\xa0off* <b>", "it  ran\xa0off <b>", "ran off"),
    ],
)
def test_markers_take_whole_words_and_leave_the_text_as_typed(read, cell, text, words):
    sentence = read(f"garden_path,control\n{cell},{cell}\n").sentences[0]
    assert (sentence.text, critical(sentence)) == (text, words)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("2,t,a b,a *b*", "'garden_path' sentence has no marker"),
        ("2,t,a *b*,a *b", "column 'control': a marker is missing"),
        ("2,t,a **b**,a *b*", "doubled markers"),
        ("2,t,a ** b,a *b*", "no word between"),
        ("2,t,a *walk*ed,a *walked*", "inside the word 'walked'"),
        ("2,t,a re*ran*,a *reran*", "inside the word 'reran'"),
        ("2,t,*a* b,a *b*", "critical regions differ, 'a' .* 'b'"),
        ("2,t,a *b*,", "'control' is empty"),
        ("2,,a *b*,x *b*", "'type' is empty"),
        ("1,T,a *b*,x *b*", "second 'garden_path' sentence, after row 2"),
        ("2,All,a *b*,x *b*", "pooled"),
    ],
)
def test_a_faulty_wide_row_is_named_with_its_cause(read, row, cause):
    with pytest.raises(HeadwiseError, match=rf"^s\.csv, row 3\b.*{cause}.*; "):
        read(f"item,type,garden_path,control\n1,t,a *b*,x *b*\n{row}\n")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (SIMPLE + "2,ambiguous,a *b*\n", {}, "row 4: this row is unpaired.*no 'unambiguous'"),
        (SIMPLE + "1,ambiguous,a *b*\n", {}, "row 4: .*second 'ambiguous' sentence, after row 2"),
        (SIMPLE.replace("x *b*", "*x* b"), {}, r"row 2: the critical regions differ.*\(row 3\)"),
        (SIMPLE.replace("unambiguous", "comma"), {}, "cannot tell which.*--contrast.*'ambiguous', 'comma'"),
        (SIMPLE, {"contrast": "ambiguous-other"}, "names no two levels"),
        (SIMPLE, {"factors": "length"}, "'length' is not a factor column"),
        (SIMPLE, {"region": 5}, "no column '5'; choose with --region"),
        ("garden_path,control\na *b*,x *b*\n", {"region": 5}, "leave --region out"),
        (SIMPLE.replace("item", "trial"), {}, "no column 'item'"),
        (FACTORIAL, {"factors": "ambiguity"}, "row 3: .*--factors"),
        (FACTORIAL.rsplit("2,ambiguous", 1)[0], {}, "row 7: this row is unpaired"),
        ("a,b\n1,2\n", {}, "cannot find the sentences among 'a', 'b'"),
    ],
)
def test_a_faulty_long_file_is_refused_with_its_cause(read, content, options, message):
    with pytest.raises(HeadwiseError, match=rf"^s\.csv\b.*{message}"):
        read(content, **options)


def positioned(name, first, second):
    return f"item,condition,sentence,{name}\n1,gp,a b c,{first}\n1,control,a x b c,{second}\n"


def test_a_position_column_states_its_base_or_is_named_with_an_option(read):
    for content in (positioned("position_from_0", 1, 2), positioned("Position from 1", "2.0", 3)):
        stimuli = read(content)
        assert ([critical(each) for each in stimuli.sentences], stimuli.notes) == (["b", "b"], ())
    with pytest.raises(HeadwiseError, match=r"--region \(the first word is 1"):
        read(positioned("position", "2-3", "3-4"))
    stimuli = read(positioned("position", "2-3", "3-4"), region="position")
    assert critical(stimuli.sentences[1]) == "b c"
    assert critical(read(positioned("position_from_0", 1, 2), region="position_from_0").sentences[0]) == "b"


@pytest.mark.parametrize(
    ("position", "cause"), [(5, "past the end"), (0, "position_from_0"), ("2.5", "not a word's position")]
)
def test_an_impossible_position_is_named_with_its_row(read, position, cause):
    with pytest.raises(HeadwiseError, match=f"row 3, .*{cause}"):
        read(positioned("position", 2, position), region="position")


def test_beside_asterisks_a_position_is_just_a_column(read):
    stimuli = read(positioned("position", 40, 17).replace(" b ", " *b* "))
    assert stimuli.sentences[0].columns == {"position": "40"}


def test_the_contrast_sets_the_sign_and_its_levels_may_hold_hyphens(read):
    content = SIMPLE.replace(",ambiguous", ",no-comma").replace("unambiguous", "comma")
    assert read(content, contrast="No-Comma - comma").pairs == (Pair("1", "untyped", 0, 1),)
    assert read(content, contrast="condition=comma-no-comma").pairs == (Pair("1", "untyped", 1, 0),)


def test_a_filler_needs_no_marker_and_is_noted(read):
    stimuli = read(SIMPLE + "9,filler,no marker\n")
    assert (len(stimuli.pairs), stimuli.sentences[2].critical) == (1, range(0))
    assert "'filler'" in stimuli.notes[0]


@pytest.mark.parametrize("options", [{}, {"factors": "Length, ambiguity"}, {"factors": ["length"]}])
def test_the_pairs_of_a_factorial_design_differ_in_one_factor(read, options):
    stimuli = read(FACTORIAL, **options)
    assert stimuli.comparison == "ambiguity: ambiguous minus unambiguous"
    assert len(stimuli.pairs) == 4
    for (_, length), (garden_path, control) in paired(stimuli).items():
        assert garden_path.columns == {"ambiguity": "ambiguous", "length": length}
        assert control.condition == f"unambiguous/{length}"


def test_main_effects_are_differences_of_means_and_the_interaction_one_of_differences(read):
    stimuli = read(FACTORIAL)
    bits = {"ambiguous/long": 13, "ambiguous/short": 7, "unambiguous/long": 3, "unambiguous/short": 2}
    effects = {
        contrast.name: sum(w * bits[stimuli.sentences[i].condition] for i, w in contrast.weights.items())
        for contrast in stimuli.contrasts
        if contrast.item == "2"
    }
    ambiguity, length = "ambiguity: ambiguous minus unambiguous", "length: long minus short"
    assert effects == {ambiguity: 10 - 2.5, length: 8 - 4.5, f"({ambiguity}) × ({length})": 10 - 5}


def test_an_item_without_every_condition_keeps_its_pair_but_gives_no_contrast(read):
    stimuli = read(FACTORIAL + "3,ambiguous,long,a *b*\n3,unambiguous,long,x *b*\n")
    assert (len(stimuli.pairs), {contrast.item for contrast in stimuli.contrasts}) == (5, {"1", "2"})
    assert stimuli.notes[-1].endswith("'3'.")


def test_rival_factors_must_be_named_and_a_condition_column_is_not_lost(read):
    header, *rows = FACTORIAL.splitlines()
    extra = [f"{row},{'yn'[at % 2]},{'abcd'[at % 4]}" for at, row in enumerate(rows)]
    content = "\n".join([f"{header},answer,condition", *extra])
    with pytest.raises(HeadwiseError, match="any of 'length', 'answer' could be a factor"):
        read(content)
    assert read(content, factors="ambiguity,length").sentences[1].columns["condition_label"] == "b"


def test_a_wide_file_may_cross_its_pairs_with_a_factor(read):
    stimuli = read("item,type,length,garden_path,control\n1,t,long,a *b*,x *b*\n1,t,short,c *b*,y *b*\n")
    assert ([pair.type for pair in stimuli.pairs], len(stimuli.contrasts)) == (["t/long", "t/short"], 3)


def test_the_sap_files_agree_but_for_one_stray_backslash(test_data):
    wide, long = (
        paired(read_stimuli(test_data / "sap" / name))
        for name in ("items_ClassicGP.csv", "items_ClassicGP.pivot.csv")
    )
    assert Counter(kind for _, kind in wide) == {"MVRR": 24, "NPS": 24, "NPZ": 24}
    assert wide.keys() == long.keys()
    both = [(key, a, b) for key in wide for a, b in zip(wide[key], long[key], strict=True)]
    assert all((a.critical, a.condition) == (b.critical, b.condition) for _, a, b in both)
    assert {key for key, a, b in both if a.text != b.text} == {("22", "NPS")}


def test_the_packaged_set_is_105_minimal_pairs_with_two_shared_spill_over_words():
    stimuli = read_stimuli(None)
    assert (stimuli.source, stimuli.notes) == ("the packaged, model-written stimuli", ())
    assert list(Counter(pair.type for pair in stimuli.pairs).values()) == [15] * 7
    assert len({pair.item for pair in stimuli.pairs}) == 105
    assert len({sentence.text for sentence in stimuli.sentences}) == 210
    for (_, kind), (garden_path, control) in paired(stimuli).items():
        ours, theirs = garden_path.text.split(), control.text.split()
        shared = ours[garden_path.critical.start :]
        assert shared == theirs[control.critical.start :]
        assert len(garden_path.critical) == 1
        assert all(word.isalpha() for word in shared[:3])  # so none of them ends the sentence
        assert shared[-1].endswith(".")
        if kind == "noun_verb":
            assert ours[1:] == theirs[1:]
        else:
            added = Counter(control.text.replace(",", " ,").split())
            added.subtract(ours)
            assert min(added.values()) == 0
            assert set(+added) <= {",", "that", "who", "whom", "which", "was", "were"}


def two_positions(from_1, from_0):
    rows = [f"1,{level},{from_1},The {noun} leaves early.,{from_0}" for level, noun in AGREEMENT.items()]
    return "\n".join(["item,condition,disambPosition,Sentence,disambPosition_0idx", *rows])


AGREEMENT = {"UNAGREE": "ferries", "AGREE": "ferry"}


@pytest.mark.parametrize(("from_0", "noted"), [(3, True), (2, False)])
def test_of_two_equal_position_columns_neither_counts_from_0(saved, from_0, noted):
    stimuli = read_stimuli(saved("a.csv", two_positions(3, from_0)), contrast="condition=UNAGREE-AGREE")
    assert [sentence.critical for sentence in stimuli.sentences] == [range(2, 3)] * 2
    assert any("count words from 1" in note for note in stimuli.notes) == noted


def test_position_columns_that_name_different_words_are_refused(saved):
    with pytest.raises(HeadwiseError, match=r"row 2: columns .* name different words"):
        read_stimuli(saved("a.csv", two_positions(3, 1)), contrast="condition=UNAGREE-AGREE")
