import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from browser import assert_displays_well
from scipy import stats

from headwise.experiments import minimal_pairs, study, surprisal, track, train
from headwise.experiments.analyses.catalogue import chosen_measures
from headwise.experiments.analyses.measure import Material
from headwise.experiments.inputs.minimal_pairs import read_minimal_pairs
from headwise.models import HeadwiseError
from headwise.weights import load_model, load_tokenizer

GOOD, BAD = "The dogs bark.", "The dogs barks."
GRAMMAR = {
    "model": {"width": 16, "layers": 1, "heads": 2},
    "data": {"task": "grammar", "length": 16, "samples": 16},
    "training": {"steps": 4, "batch": 4},
    "measures": ["minimal_pairs"],
}


@pytest.fixture(scope="module")
def result(tiny_folder, tmp_path_factory):
    return minimal_pairs(tiny_folder, out=tmp_path_factory.mktemp("run"))


@pytest.fixture
def read(tmp_path):
    def read_file(content, **options):
        (tmp_path / "a.csv").write_text(content, "utf-8")
        return read_minimal_pairs(tmp_path / "a.csv", **options)

    return read_file


@pytest.mark.slow
def test_the_difference_is_the_bad_sentences_surprisal_minus_the_good_ones(result, tiny_folder):
    items = result["items"]
    good, bad = surprisal(tiny_folder, [*items.good, *items.bad])["texts"].surprisal.to_numpy().reshape(2, -1)
    np.testing.assert_allclose(items.difference, bad - good, atol=1e-3)
    assert items.correct.tolist() == (bad > good).tolist()


def test_each_paradigm_and_the_pool_have_wilsons_interval(result):
    items, summary = result["items"], result["summary"]
    assert summary.paradigm.tolist() == [*sorted(set(items.paradigm)), "all"]
    for row in summary.itertuples():
        correct = items.correct[(items.paradigm == row.paradigm) | (row.paradigm == "all")]
        expected = stats.binomtest(correct.sum(), len(correct)).proportion_ci(method="wilson")
        assert (row.accuracy, row.ci_low, row.ci_high) == pytest.approx((correct.mean(), *expected))


@pytest.mark.slow
def test_the_report_displays_well_and_says_what_was_read(result):
    assert_displays_well(result)
    assert result.notes[-1].startswith("Read 96 pairs from the packaged, model-written minimal pairs.")


def test_copies_of_a_pair_count_once(result, tiny_folder):
    items = result["items"]
    five = [
        *items[items.correct].head(3).to_dict("records"),
        *items[~items.correct].head(2).to_dict("records"),
    ]
    found = minimal_pairs(tiny_folder, [(pair["good"], pair["bad"]) for pair in five] * 40)
    [row] = found["summary"].itertuples()
    assert (len(found["items"]), row.n, row.correct) == (200, 5, 3)
    assert (row.ci_low, row.ci_high) == pytest.approx(stats.binomtest(3, 5).proportion_ci(method="wilson"))
    assert "3 of 5 pairs, or 60.0% (95% interval 23.1% to 88.2%)" in found.finding


def test_the_measure_counts_copies_once_too(tiny_folder):
    pairs = [(f"The {noun}s bark.", f"The {noun}s barks.") for noun in ("dog", "cat", "rat", "hen", "cow")]
    material = Material(SimpleNamespace(tokenizer=load_tokenizer(tiny_folder)), None, None, 0, 0, None)
    plain, copied = (
        chosen_measures(["minimal_pairs"], 0, read_minimal_pairs(each))[0].read(
            load_model(tiny_folder), material
        )
        for each in (pairs, pairs + pairs[:1] * 3)
    )
    assert copied.numbers == pytest.approx(plain.numbers, abs=1e-4)
    np.testing.assert_allclose(list(copied.draws.values()), list(plain.draws.values()), atol=1e-4)


def test_a_tie_is_wrong_and_users_text_stays_text(tiny_folder, tmp_path):
    result = minimal_pairs(tiny_folder, [("<b>$x$</b>", "<b>$x$</b>", "<i>$y_{$")], out=tmp_path)
    assert (result["items"].difference.item(), result["summary"].accuracy.tolist()) == (0, [0, 0])
    assert any("a tie counts as wrong" in note for note in result.notes)
    assert "<b>" not in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (f"good,bad,paradigm\n{GOOD},{BAD},number", {}),
        (f"Study 2\n\nUngrammatical;Grammatical;Phenomenon\n{BAD};{GOOD};number", {}),
        (f"a,b,c\n{GOOD},{BAD},number", {"good": "a", "bad": "b", "paradigm": "c"}),
        (f"item,type,condition,sentence\n1,number,ungrammatical,{BAD}\n1,number,grammatical,{GOOD}", {}),
        (f"item,paradigm,type,sentence\n1,number,good,{GOOD}\n1,number,bad,{BAD}", {}),
        (f"item,type,good,bad,sentence\n1,number,1.0,0,{GOOD}\n1,number,0.0,1,{BAD}", {}),
        (f"item,type,acceptable,sentence\n1,number,1,{GOOD}\n1,number,0,{BAD}", {}),
    ],
)
def test_any_table_of_good_and_bad_sentences_is_read(read, content, options):
    assert [pair[:3] for pair in read(content, **options).pairs] == [(GOOD, BAD, "number")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"a,b\n{GOOD},{BAD}", "among 'a', 'b'; name their columns with --good and --bad"),
        (f"good,bad\n{GOOD},{BAD}\n{GOOD},", "row 3: column 'bad' is empty"),
        (f"good,bad,paradigm\n{GOOD},{BAD},All", "pooled row"),
        (f"item,label,sentence\n1,good,{GOOD}\n1,good,{BAD}", "row 3: item '1' needs one good and one bad"),
    ],
)
def test_a_faulty_table_is_refused(read, content, message):
    with pytest.raises(HeadwiseError, match=rf"^a\.csv.*{message}"):
        read(content)


def test_a_label_is_no_paradigm_and_bare_words_beside_their_context_are_refused(read):
    assert len(read(f"item,type,sentence\n1,grammatical,{GOOD}\n1,ungrammatical,{BAD}").pairs) == 1
    with pytest.raises(HeadwiseError, match=r"single words.*join column 'prefix'"):
        read("prefix,good,bad\nThe dog,runs,run")
    assert read("good,bad\nblick,bnick").pairs[0][:2] == ("blick", "bnick")


def test_a_folder_gives_its_files_paradigms_or_else_their_names(tiny_folder, tmp_path):
    blimp = {"sentence_good": GOOD, "sentence_bad": BAD, "linguistics_term": "agreement", "UID": "regular_1"}
    (tmp_path / "one.jsonl").write_text(json.dumps(blimp))
    (tmp_path / "two.csv").write_text("good,bad\nWe left.,We leaving.")
    (tmp_path / "LICENSE").write_text("Not pairs.")
    result = minimal_pairs(tiny_folder, tmp_path)
    assert result["items"][["file", "paradigm", "linguistics_term"]].to_numpy().tolist() == [
        ["one.jsonl", "regular_1", "agreement"],
        ["two.csv", "two", ""],
    ]
    assert any("Not read" in note and "LICENSE" in note for note in result.notes)


def test_a_sentence_longer_than_the_context_is_refused_by_row(tiny_folder):
    pairs = pd.DataFrame({"good": [GOOD, GOOD], "bad": [BAD, "word " * 400]})
    with pytest.raises(HeadwiseError, match="row 2: the bad sentence has"):
        minimal_pairs(tiny_folder, pairs)


@pytest.mark.slow
def test_training_tracking_and_the_command_agree_on_the_grammars_own_pairs(tmp_path):
    config = GRAMMAR | {"training": GRAMMAR["training"] | {"keep_every": 4}}
    trained, command = train(config, out=tmp_path), minimal_pairs(tmp_path / "model")
    for good, bad in zip(command["items"].good, command["items"].bad, strict=True):
        (*opening, verb, _), (*same, wrong, _) = good.split(), bad.split()
        subject = opening[-1 if "," in opening else 1]
        assert (opening, verb.removesuffix("s")) == (same, wrong.removesuffix("s"))
        assert verb.endswith("s") != subject.endswith(("s", "children"))
    expected = command["summary"].iloc[-1]
    for table in (trained["metrics"], track(tmp_path, measures="minimal_pairs")["track"]):
        last = table.iloc[-1]
        assert last.minimal_pair_accuracy == expected.accuracy
        assert last.minimal_pair_difference == pytest.approx(expected.difference, abs=1e-5)


@pytest.mark.slow
def test_a_study_measures_the_users_pairs_and_measures_again_when_they_change(tmp_path):
    config = GRAMMAR | {
        "seeds": 2,
        "minimal_pairs": str(tmp_path / "a.csv"),
        "primary": "minimal_pair_accuracy",
    }
    config["arms"] = {"mha": {}, "mqa": {"model": {"kv_heads": 1}}}
    differences = []
    for header in ("good,bad", "bad,good"):
        (tmp_path / "a.csv").write_text(f"{header}\nthe dog waits .,the dog wait .")
        result = study(config=config, out=tmp_path / "run")
        differences.append(result["runs"].minimal_pair_difference)
    assert differences[0].abs().min() > 0
    np.testing.assert_allclose(differences[0], -differences[1], atol=1e-6)
    assert "Minimal pairs by paradigm" in (tmp_path / "run" / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"task": "induction", "length": 16}}, "has no minimal pairs"),
        ({"minimal_pairs": "a.csv"}, "a.csv, row 2: .*cannot encode"),
        ({"minimal_pairs": "a.csv", "measures": []}, "not among the measures"),
    ],
)
def test_pairs_that_cannot_be_measured_are_refused_before_training(tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text(f"good,bad\n{GOOD},{BAD}")
    with pytest.raises(HeadwiseError, match=message):
        train(GRAMMAR | changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
