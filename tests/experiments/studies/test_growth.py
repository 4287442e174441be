"""Studies that grow in their folder, and arms that vary more than the model."""

import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from browser import assert_displays_well
from fake_trainer import FakeTrainer, fake_study, no_report
from own_ideas import alibi, echo, embedding_norm, momentum
from tiny import TEXTS

from headwise.experiments import study, train
from headwise.experiments.studies.trainer import Trainer
from headwise.models import HeadwiseError

BASE = {
    "seeds": 2,
    "model": {"width": 16, "layers": 1, "heads": 2},
    "data": {"task": echo, "samples": 16},
    "training": {"steps": 40, "evaluate_every": 20, "learning_rate": 0.02},
}
ARMS = {"plain": {}, "alibi": {"model": {"edits": {"scores": alibi}}}}
SMALL = BASE | {"arms": ARMS}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return fake_study(SMALL, out=tmp_path_factory.mktemp("small"))


@pytest.fixture
def copy(small, tmp_path):
    return shutil.copytree(small.folder, tmp_path / "copy")


def trained(config, out):
    """Returns the result, and the arm, seed and rate of each run that it trained."""
    rows = []
    result = fake_study(config, out=out, callback=rows.append)
    return result, [(row["arm"], row["seed"], row["peak_rate"]) for row in rows if row["step"] == 0]


@pytest.mark.slow
def test_more_seeds_arms_and_measures_train_only_what_is_new_and_give_a_fresh_studys_tables(copy, tmp_path):
    grown = SMALL | {
        "seeds": 3,
        "arms": ARMS | {"again": {"draws": 1}},
        "measures": [embedding_norm, "first_token"],
    }
    result, new = trained(grown, copy)
    assert [each[:2] for each in new] == [
        ("plain", 2),
        ("alibi", 2),
        ("again", 0),
        ("again", 1),
        ("again", 2),
    ]
    fresh = fake_study(grown, out=tmp_path / "fresh")
    assert (set(result["differences"].level), set(fresh["differences"].level)) == ({0.0025}, {0.05})
    of_the_look = ["level", "verdict", "seeds_needed"]
    for name, table in fresh.tables.items():
        pd.testing.assert_frame_equal(
            *(each.drop(columns=of_the_look, errors="ignore") for each in (result[name], table))
        )
    assert result["runs"].embedding_norm.nunique() == 9


def test_a_new_rate_is_tried_on_one_seed_and_the_search_goes_on_past_its_edge(copy):
    result, new = trained(
        SMALL | {"learning_rates": [0.02, 0.01], "arms": {"plain": {}, "b": {"draws": 1}}}, copy
    )
    assert ("plain", 0, 0.01) in new
    assert ("plain", 0, 0.02) not in new
    for _, tried in result["search"].groupby("arm"):
        assert (
            tried.learning_rate.min() < tried[tried.chosen].learning_rate.item() < tried.learning_rate.max()
        )


def test_a_rate_that_lost_its_search_gets_its_model_back_when_it_is_chosen(copy):
    fake_study(SMALL | {"learning_rates": [0.0001, 0.02], "extend_search": 0}, out=copy)
    result = fake_study(SMALL | {"learning_rates": [0.0001]}, out=copy)
    assert all((copy / each / "headwise.json").is_file() for each in result["runs"].model)


@pytest.mark.slow
def test_a_measure_with_a_name_that_headwise_has_is_renamed_and_shown(small, tmp_path):
    def reanalysis_cost(model, texts):
        return embedding_norm(model, texts)

    copy = shutil.copytree(small.folder, tmp_path / "copy")
    result = fake_study(SMALL | {"measures": [reanalysis_cost]}, out=copy)
    assert "own_reanalysis_cost" in result.table
    assert any("is called own_reanalysis_cost" in note for note in result.notes)
    assert "own-own_reanalysis_cost" in result.figures


def test_a_headline_does_not_take_an_arm_that_diverged_for_one_seed(copy):
    arms = {"plain": {}, "wild": {"training": {"learning_rate": 1e30}}}
    finding = fake_study(BASE | {"arms": arms}, out=copy).finding
    assert "in every arm that gave one." in finding
    assert "no verdict on the held-out loss, since wild diverged in 2 of 2 seeds." in finding


def crashing_edit(is_mended):
    @jax.custom_vjp
    def edit(scores):
        return scores

    edit.defvjp(lambda scores: (scores, None), lambda _, gradient: (gradient if is_mended else 1 / 0,))
    return {"model": {"edits": {"scores": lambda scores: edit(scores)}}}


class TrainsMine(FakeTrainer):
    """The arm `mine` gets the real trainer, whose gradient finds the fault."""

    def train(self, trials, watcher):
        return (Trainer if trials[0].arm == "mine" else FakeTrainer).train(self, trials, watcher)


@pytest.mark.slow
def test_an_arm_that_crashes_loses_no_others_tables_and_runs_once_it_is_mended(small, copy):
    def config(is_mended):
        control = {"same_loss_as": "mine"}
        return SMALL | {
            "arms": {"plain": {}, "mine": crashing_edit(is_mended), "alibi": ARMS["alibi"], "noisy": control}
        }

    with pytest.raises(HeadwiseError, match=r"arm mine failed \(test_growth.py, line \d+\): ZeroDivision"):
        fake_study(config(False), out=copy, trainer=TrainsMine)
    differences = pd.read_csv(copy / "differences.csv").query("primary").set_index("arm")
    assert differences.reason["mine"] == "mine crashed"
    assert differences.difference["alibi"] == pytest.approx(small["differences"].difference[0])
    assert not json.loads((copy / "run.json").read_text())["complete"]
    assert [each[:2] for each in trained(config(True), copy)[1]] == [("mine", 0), ("mine", 1)]
    with pytest.raises(HeadwiseError, match=r"arm mine: model was.*another name"):
        fake_study(config(False), out=copy)


def test_a_changed_measure_is_measured_again_and_trains_nothing(copy):
    def config(factor):
        def size(model, texts):
            return {"size": factor * len(texts), "loss": 1}

        return SMALL | {"measures": [size]}

    for factor in (1, 2):
        result, new = trained(config(factor), copy)
        assert (new, result["runs"]["size"].tolist()) == ([], [16 * factor] * 4)
    assert (result["runs"].own_loss != result["runs"].loss).all()


@pytest.mark.slow
def test_tables_of_a_measure_that_was_dropped_are_removed(copy):
    fake_study(SMALL | {"measures": ["heads"]}, out=copy)
    assert (copy / "heads.csv").exists()
    fake_study(SMALL, out=copy)
    assert not (copy / "heads.csv").exists()


def test_a_name_keeps_its_meaning_even_after_its_arm_was_dropped(copy):
    redefined = SMALL | {"arms": ARMS | {"alibi": {"model": {"ffn_width": 8}}}}
    for _ in range(2):
        with pytest.raises(HeadwiseError, match=r"different run \(arm alibi: model was"):
            fake_study(redefined, out=copy)
        fake_study(SMALL | {"arms": {"plain": {}, "b": {}}}, out=copy)
    with pytest.raises(HeadwiseError, match="steps was 40, now 41"):
        fake_study(SMALL | {"training": BASE["training"] | {"steps": 41}}, out=copy)


def test_an_adjusted_arm_is_another_arm_beside_another_baseline(copy):
    narrow = {"narrow": {"model": {"head_size": 4}, "adjust": "ffn_width"}}
    untrained = BASE | {"training": {"steps": 0}, "model": {"layers": 1}}
    fake_study(untrained | {"arms": {"a": {}} | narrow}, out=copy, overwrite=True)
    with pytest.raises(HeadwiseError, match="arm narrow: adjusted to was"):
        fake_study(untrained | {"arms": {"b": {"model": {"ffn_width": 128}}} | narrow}, out=copy)


def test_a_default_folder_is_taken_only_by_a_study_that_adds_to_it(copy, monkeypatch):
    monkeypatch.chdir(copy.parent)
    first = fake_study(SMALL).folder
    result, new = trained(SMALL | {"seeds": 3}, True)
    assert (result.folder, len(new)) == (first, 2)
    assert fake_study(SMALL | {"seeds": 3, "arms": {"plain": {}, "b": {}}}).folder != first


@pytest.mark.parametrize("names", [("00000000", "ffffffff"), ("ffffffff", "00000000")])
def test_of_two_default_folders_with_earlier_names_a_study_takes_the_fuller(tmp_path, monkeypatch, names):
    monkeypatch.chdir(tmp_path)
    folders = [fake_study(SMALL | {"seeds": seeds}).folder for seeds in (3, 2)]
    fuller, _ = (
        each.rename(each.with_name(each.name[:-8] + name)) for each, name in zip(folders, names, strict=True)
    )
    result, new = trained(SMALL | {"seeds": 3}, True)
    assert (result.folder, new) == (fuller, [])


def test_a_study_of_the_release_grows_with_the_settings_that_it_began_with(tmp_path):
    config = SMALL | {
        "data": {"task": "recall", "length": 8},
        "arms": {"a": {}, "b": {"model": {"ffn_width": 8}}},
    }
    config |= {"training": {"steps": 4}, "learning_rates": [0.001, 0.002]}
    released = config | {"extend_search": 0, "training": {"steps": 4, "initialisation": "fixed"}}
    first = fake_study(released, out=tmp_path)
    record = {key: value for key, value in first.run.items() if key not in ("config_keys", "arm_inputs")}
    del record["options"]["extend_search"], record["options"]["training"]["initialisation"]
    record["headwise_run_format"], record["versions"]["headwise"] = 1, "0.1.0"
    (tmp_path / "run.json").write_text(json.dumps(record))
    result, new = trained(config | {"seeds": 3}, tmp_path)
    assert new == [("a", 2, 0.002), ("b", 2, 0.002)]
    assert result.run["options"]["training"]["initialisation"] == "fixed"


def test_a_second_stage_trains_the_seeds_that_the_precision_needs(copy):
    precise = {"seeds": 5, "primary": "embedding_norm", "measures": [embedding_norm], "margin": 10.0}
    values = fake_study(SMALL | precise, out=copy)["runs"].pivot(
        index="seed", columns="arm", values="embedding_norm"
    )
    half_width = 2.776 * (values.alibi - values.plain).std() / 6.5**0.5  # t at 4 degrees of freedom
    result, new = trained(SMALL | precise | {"half_width": float(half_width)}, copy)
    assert sorted({seed for _, seed, _ in new}) == [5, 6]
    row = result["differences"].query("primary").iloc[0]
    assert (row.ci_high - row.difference, row.verdict) == (
        pytest.approx(half_width * (6.5 / 7) ** 0.5, rel=1e-3),
        "equivalent",
    )
    assert "alibi is equivalent to plain" in result.finding
    assert "within the margin of ± 10" in result.finding


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"half_width": 0.1}, "needs 5 or more"),
        ({"primary": "los"}, "'los' is not one of this study's measures, which are loss, perplexity"),
        ({"arms": {"a": {}, "b": {"training": {"step": 3}}}}, "arm b: training: unknown key 'step'"),
        ({"measures": ["garden_path"]}, "the echo task has no garden paths"),
    ],
)
def test_a_wrong_question_is_refused(changes, message, copy):
    with pytest.raises(HeadwiseError, match=message):
        fake_study(SMALL | changes, out=copy)


@pytest.mark.slow
def test_arms_vary_training_and_data_and_one_that_diverges_or_never_learns_is_named(tmp_path):
    changes = {
        "momentum": {"training": {"optimiser": momentum, "batch": 8}},
        "recall": {"data": {"task": "recall", "length": 8}},
        "wild": {"training": {"learning_rate": 1e30}},
        "untrained": {"training": {"steps": 0}},
    }
    config = BASE | {"arms": {"plain": {}} | changes, "measures": [embedding_norm]}
    config["training"] = BASE["training"] | {"measure_every": 20, "keep_every": 40}
    result = study(config=config, out=tmp_path / "study", parallel=1)
    runs = result["runs"].query("seed == 1").set_index("arm")
    for arm in ("momentum", "recall"):
        alone = {key: BASE[key] | changes[arm].get(key, {}) for key in ("model", "data", "training")}
        with no_report():
            assert runs.loss[arm] == train(alone, seed=1, out=tmp_path / arm)["summary"].loss[0]
    assert np.isnan(runs.loss["wild"])
    assert "Not every arm learned its task: recall, wild and untrained did not." in result.finding
    assert any("different held-out tokens" in note for note in result.notes)
    assert result["curves"].embedding_norm.notna().all()
    assert (tmp_path / "study/kept/plain/seed-1-rate-0.02/step-0").is_dir()
    assert_displays_well(result)


@pytest.mark.slow
def test_arms_with_other_texts_have_their_own_tokens_and_a_changed_text_is_another_arm(tmp_path, unreported):
    for name, texts in {"a": TEXTS[:32], "b": TEXTS[32:]}.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(texts), "utf-8")
    data = {"files": str(tmp_path / "a.txt"), "vocab_size": 300, "length": 16}
    other = {"files": str(tmp_path / "b.txt")}
    config = BASE | {"data": data, "arms": {"a": {}, "b": {"data": other}}, "seeds": 1}
    loss = study(config=config, out=tmp_path / "study")["runs"].loss[1]
    alone = {"model": BASE["model"], "training": BASE["training"], "data": data | other}
    assert loss == train(alone, out=tmp_path / "alone")["summary"].loss[0]
    (tmp_path / "b.txt").write_text("\n".join(TEXTS[30:]), "utf-8")
    with pytest.raises(HeadwiseError, match="arm b: input was"):
        study(config=config, out=tmp_path / "study")
