"""When a verdict may be given: after failures, at later looks, and between arms that share no tokens."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from fake_trainer import fake_study, no_report
from own_ideas import echo
from scipy import special, stats
from tiny import TEXTS

from headwise.experiments import study, train
from headwise.experiments.papers.packaged import packaged
from headwise.experiments.studies.arms import Comparison
from headwise.experiments.studies.runner import Grid, run_arms
from headwise.experiments.studies.summary import Question, summary_tables
from headwise.experiments.studies.trials import Outcome
from headwise.experiments.studies.verdicts import against_baseline, shown_differences
from headwise.metrics.statistics.paired import over_seeds
from headwise.metrics.statistics.settling import Evidence, level_of_look, seeds_for_precision, settle
from headwise.models import HeadwiseError
from headwise.weights import load_model, load_tokenizer

NOISE = np.random.default_rng(0).normal(0, 0.001, 10)
SMALL = {"seeds": 3, "model": {"width": 16, "layers": 1, "heads": 2}, "data": {"task": echo, "samples": 16}}


def judged(values, measure="loss", margin=None, look=1):
    """`values` is by arm and seed, and the first arm is the baseline. None stands for a run that diverged."""

    def execute(trials, *, measured):
        found = {each: values[each.arm][each.seed] for each in trials}
        return {each: Outcome(1, {} if x is None else {measure: x}) for each, x in found.items()}

    first, *others = values
    runs = run_arms(Grid({arm: [1] for arm in values}, 0, len(values[first]), 0), execute)
    table = runs.table()
    table["reached_target"] = table[measure].notna()
    comparisons = [Comparison(arm, first, {arm: 1, first: -1}) for arm in others]
    return summary_tables(
        runs, table, comparisons, Question(measure, {measure: margin} if margin else {}), look
    )


@pytest.mark.parametrize(
    ("failures", "others", "ending"),
    [(6, 2, "worse"), (6, 1, "worse"), (1, 2, "no verdict"), (1, 1, "no verdict"), (1, 3, "worse")],
)
@pytest.mark.parametrize(
    ("measure", "lost", "cause"),
    [("loss", None, "diverged"), ("tokens_to_target", np.nan, "missed the target loss")],
)
def test_an_arm_that_fails_in_some_seeds_is_never_equivalent_or_better(
    failures, others, ending, measure, lost, cause
):
    values = {"a": [2] * 10, "b": [lost] * failures + list(others + NOISE[failures:])}
    differences = judged(values, measure, margin=0.1)["differences"]
    assert against_baseline(differences, pd.Series(["a", "b"])) == ["", ending]
    assert differences[["n", "failed", "failed_against"]].iloc[0].tolist() == [10 - failures, failures, 0]
    assert f"b {cause} in {failures} of 10 seeds" in shown_differences(differences, measure)
    if failures == 6:
        assert differences.p[0] == pytest.approx(stats.binomtest(6, 6).pvalue)
    backwards = judged({"b": values["b"], "a": values["a"]}, measure, margin=0.1)["differences"]
    assert against_baseline(backwards, pd.Series(["b", "a"]))[1] == ending.replace("worse", "better")


def test_a_seed_in_which_the_users_measure_is_nan_is_not_passed_over():
    row = judged({"a": [2] * 10, "b": [np.nan, *(2 + NOISE[1:])]}, "mine", 0.1)["differences"].iloc[0]
    assert (row.verdict, row.reason) == ("undecided", "b has no value in 1 of 10 seeds")


@pytest.mark.parametrize("shares", [[0.22, 0.95], [58.0, 60.0], [0.22, 0.95, 0.6], [0.9, 1, 1, 1, 1]])
def test_the_users_accuracy_has_no_interval_from_two_seeds_or_beyond_its_range(shares):
    tables = judged({"a": shares, "b": shares[::-1]}, "mine")
    assert tables["summary"]["mean"].tolist() == pytest.approx([np.mean(shares)] * 2)
    assert tables["summary"][["ci_low", "ci_high"]].isna().all(axis=None)
    assert not (tables["differences"][["ci_low", "ci_high"]].abs() > 1).any(axis=None)


def test_an_interval_that_is_possible_stays_and_that_of_a_difference_of_shares_is_cut():
    shares = [0.5, 0.6, 0.55]
    row = judged({"a": shares, "b": shares}, "mine")["summary"].iloc[0]
    assert (row.ci_low, row.ci_high) == pytest.approx(stats.ttest_1samp(shares, 0).confidence_interval())
    row = judged({"a": [0.2, 0.9], "b": [0.9, 0.2]}, "accuracy")["differences"].iloc[0]
    assert (row.ci_low, row.ci_high) == (-1, 1)


def following_the_advice(rng, effect, seeds, margin=None, half_width=None):
    """Returns the last verdict of a user who adds the advised seeds, up to three times and 1,000 seeds."""
    differences = rng.normal(effect, 1, 1000)
    for look in range(1, 5):
        count = (
            max(min(seeds_for_precision(differences[:seeds], half_width), 40), seeds) if half_width else seeds
        )
        test = over_seeds(differences[:count], seeds if half_width else None)
        (ending,) = settle([Evidence(test)], margin, look)
        if ending.verdict != "undecided" or count == 1000:
            break
        seeds = int(np.fmin(ending.seeds_needed, 1000))
    return ending.verdict


def share_of(verdict, studies, *design):
    rng = np.random.default_rng(0)
    return np.mean([following_the_advice(rng, *design) == verdict for _ in range(studies)])


@pytest.mark.slow
def test_a_user_who_adds_the_advised_seeds_gets_a_false_difference_at_most_6_percent_of_the_time():
    assert 0.045 < share_of("different", 20_000, 0, 5) <= 0.06


@pytest.mark.slow
def test_following_the_advice_finds_a_planted_effect_and_shows_that_none_is_equivalent():
    assert share_of("different", 1000, 0.5, 5) > 0.95  # 5 seeds alone find it 14% of the time
    assert share_of("different", 1000, 0.5, 5, None, 0.7) > 0.95
    assert share_of("equivalent", 1000, 0, 5, 0.5) > 0.9


def test_the_levels_of_any_number_of_looks_add_up_to_less_than_5_and_a_half_percent():
    assert sum(map(level_of_look, range(1, 1001))) < 0.055


def test_a_later_look_is_stricter_for_a_difference_and_for_equivalence():
    differences = 1.2 + stats.zscore(np.arange(12), ddof=1)
    test, values = stats.ttest_1samp(differences, 0), {"a": [5] * 12, "b": 5 + differences}
    assert 0.0025 > test.pvalue > 0.005 / 12
    verdicts = [judged(values, look=look)["differences"].verdict[0] for look in (2, 4)]
    assert verdicts == ["different", "undecided"]
    edge = test.confidence_interval(0.995).high
    verdicts = [judged(values, margin=edge * each, look=2)["differences"].verdict[0] for each in (1.01, 0.99)]
    assert verdicts == ["equivalent", "different"]


def test_the_headline_advises_the_seeds_that_settle_every_comparison_at_the_next_look():
    noise = stats.zscore([0, 1, 3], ddof=1)
    differences = judged({"a": [5] * 3, "b": 6 + noise, "c": 5.3 + noise})["differences"]
    needed = int(differences.seeds_needed[1])
    assert f"about {needed} would be needed" in shown_differences(differences, "loss")
    critical = stats.t.ppf(1 - 0.0025 / 2 / 2, needed - 1)  # of two comparisons
    assert stats.nct.sf(critical, needed - 1, 0.3 * needed**0.5) == pytest.approx(0.8, abs=0.03)


def test_a_folder_knows_its_earlier_looks_and_one_of_the_release_its_last(tmp_path):
    config = SMALL | {"training": {"steps": 0}, "arms": {"a": {}, "b": {"draws": 1}}}

    def level(seeds, out=tmp_path / "study"):
        return fake_study(config | {"seeds": seeds}, out=out)["differences"].level[0]

    assert [level(1), level(3)] == [0.05, 0.05]
    released = shutil.copytree(tmp_path / "study", tmp_path / "released")
    next(released.glob(".headwise-parts/looks-*")).unlink()
    record = json.loads((released / "run.json").read_text())
    (released / "run.json").write_text(json.dumps(record | {"headwise_run_format": 1}))
    assert [level(4), level(4), level(5), level(3)] == [0.0025, 0.0025, 0.005 / 6, 0.05]
    assert [level(4, released), level(3, released)] == [0.0025, 0.05]
    # More seeds than the second stage may add are no mistake.
    staged = fake_study(config | {"seeds": 6, "half_width": 1e-6, "max_seeds": 5}, out=released)
    assert "6 seeds, tested at 0.00083" in staged.finding


def test_arms_at_chance_get_no_verdict_and_one_flag_says_so(tmp_path):
    config = SMALL | {"training": {"steps": 2, "learning_rate": 1e-5}, "margin": 1.0}
    result = fake_study(config | {"arms": {"a": {}, "b": {"draws": 1}}}, out=tmp_path)
    assert result["runs"].loss.min() > 2.9  # of 8 symbols
    assert set(result["differences"].verdict) == {"undecided"}
    assert result["differences"].seeds_needed.isna().all()
    assert "no verdict on the held-out loss, since neither arm learned its task" in result.finding
    assert result.table["learned the task"].tolist() == ["NO", "NO"]
    assert not {"reached", "MISSED"} & set(str(result).split())


@pytest.mark.slow
def test_arms_with_different_vocabularies_are_compared_per_byte_of_the_same_text(tmp_path):
    for name, texts in {"train": TEXTS[:-4], "test": ["Café " + TEXTS[-4], *TEXTS[-3:]]}.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(texts), "utf-8")
    data = {
        "files": str(tmp_path / "train.txt"),
        "held_out": str(tmp_path / "test.txt"),
        "length": 16,
        "samples": 1,
    }
    arms = {"pieces": {"data": {"vocab_size": 600}}, "bytes": {"data": {"vocab_size": 257}}}
    config = SMALL | {
        "seeds": 2,
        "data": data,
        "training": {"steps": 60, "learning_rate": 0.02},
        "arms": arms,
        "margin": 0.1,
    }
    result = study(config=config, out=(out := tmp_path / "study"), parallel=1)
    rows = result["differences"].set_index("measure")
    assert 0.1 / 4 < rows.margin["bits_per_byte"] < 0.1 / 1.5  # the baseline's tokens have about 2 bytes
    assert rows.difference["loss"] < -1  # which says only that bytes are the shorter tokens
    assert (
        rows.reason[["loss", "perplexity", "accuracy", "tokens_to_target"]]
        .str.contains("different tokens")
        .all()
    )
    assert rows.index[rows.primary].tolist() == ["bits_per_byte"]
    assert "bits per token" not in result.finding

    # Both are scored on the same text: the one held-out sequence of either arm.
    runs, line = result["runs"].query("seed == 1").set_index("arm"), texts[0]
    tokenizers = {arm: load_tokenizer(out / model) for arm, model in runs.model.items()}
    openings = [each.decode(each.encode(line, bos=False)[:16]) for each in tokenizers.values()]

    def bits_per_byte(arm, text):
        model, ids, nats = load_model(out / runs.model[arm]), tokenizers[arm].encode(text, bos=False), 0
        for start in range(0, len(ids), 16):
            row = ids[start : start + 16]
            logits = np.asarray(model(np.array([[0, *row, *[0] * 16][:16]])).logits[0], float)
            nats -= special.log_softmax(logits, axis=1)[np.arange(len(row)), row].sum()
        return nats / np.log(2) / len(text.encode())

    expected = [[bits_per_byte(arm, text) for arm in arms] for text in openings]
    assert runs.bits_per_byte.tolist() in [pytest.approx(each, rel=1e-4) for each in expected]

    twins = config | {"arms": {"pieces": arms["pieces"], "twin": arms["pieces"] | {"training": {"steps": 0}}}}
    with no_report():
        run = study(config=twins, out=out, parallel=1)["runs"].iloc[1]
    assert run.bits_per_byte == pytest.approx(expected[0][0], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shape", "experts"])  # gating has the baseline of shape
def test_a_quick_presets_baseline_learns_its_task(name, tmp_path, unreported):
    config = {key: packaged(name, "quick")[key] for key in ("model", "data", "training")}
    del config["data"]["vocab_size"]  # which is for the user's text
    assert train(config, out=tmp_path)["summary"].accuracy[0] >= 0.9


def test_fit_options_with_nothing_to_fit_are_refused(tiny_folder, tmp_path):
    for name, texts in {"a": TEXTS[:32], "b": TEXTS[32:]}.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(texts), "utf-8")
    options = {"pool": tiny_folder, "texts": tmp_path / "a.txt", "out": tmp_path / "out"}
    with pytest.raises(HeadwiseError, match="kv_method would do nothing, since no KV heads are merged"):
        study("kv-sharing", **options, kv_method="fitted", config={"arms": {"a": {}, "b": {}}})
    with pytest.raises(HeadwiseError, match="calibration_tokens would do nothing"):
        study("kv-sharing", **options, kv_method="mean", config={"model": {"calibration_tokens": 600}})
    with pytest.raises(HeadwiseError, match="--texts is text to fit or to uptrain on"):
        study("kv-sharing", **options, kv_method="mean", held_out=tmp_path / "b.txt")
