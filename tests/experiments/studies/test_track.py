"""Induction as it is learned with the default settings, and `track` as the way to see that."""

import numpy as np
import pandas as pd
import pytest
from browser import assert_displays_well
from command_line import assert_refused, in_this_process
from own_ideas import echo, embedding_norm

from headwise.experiments import heads, routing, surprisal, track, train
from headwise.experiments.studies.track.steps import find_steps
from headwise.models import HeadwiseError
from headwise.weights import load_model

pytestmark = pytest.mark.slow


def induction(length=32, vocab_size=33, training=(), **model):
    return {
        "model": {"ffn_width": 64} | model,
        "data": {"task": "induction", "length": length, "vocab_size": vocab_size, "samples": 64},
        "training": {"steps": 600, **dict(training)},
    }


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    config = induction(training={"keep_every": 100, "measure_every": 300}) | {"measures": ["heads"]}
    return train(config, out=tmp_path_factory.mktemp("induction"))


@pytest.fixture(scope="module")
def tracked(learned, tmp_path_factory):
    return track(learned.folder, measures=["heads", embedding_norm], out=tmp_path_factory.mktemp("track"))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    config = {
        "model": {"width": 16, "layers": 1, "experts": {"count": 4, "top_k": 2, "width": 8}},
        "data": {"task": "grammar", "length": 12, "samples": 16},
        "training": {"steps": 60, "keep_every": 30, "learning_rate": 0.01},
    }
    return train(config, out=tmp_path_factory.mktemp("mixture")).folder


def test_two_layers_learn_induction_in_600_steps_and_one_does_not(learned, tmp_path):
    assert learned["summary"].accuracy[0] > 0.95
    shallow = train(induction(layers=1), out=tmp_path)
    assert shallow["summary"].accuracy[0] < 0.6
    assert any("has not learned its task" in note for note in shallow.notes)


@pytest.mark.parametrize("sizes", [{"length": 40, "vocab_size": 49}, {"length": 24, "width": 48}], ids=str)
def test_nearby_sizes_learn_it_too(sizes, tmp_path):
    assert train(induction(**sizes), seed=1, out=tmp_path)["summary"].accuracy[0] > 0.95


def test_the_induction_score_rises_where_the_loss_falls(tracked):
    steps = tracked["track"]
    assert steps.step.tolist() == list(range(0, 601, 100))
    assert steps.best_induction.iloc[0] < 0.1 < 0.5 < steps.best_induction.iloc[-1]
    assert steps.best_induction.diff().argmax() == steps.loss.diff().argmin()
    assert_displays_well(tracked)


def test_each_step_is_what_the_commands_give_for_that_checkpoint(learned, tracked):
    kept, row = learned.folder / "kept/step-300", tracked["track"].set_index("step").loc[300]
    alone = heads(kept)["heads"]
    pd.testing.assert_frame_equal(
        tracked["heads"].query("step == 300").drop(columns="step").reset_index(drop=True), alone, atol=1e-5
    )
    texts = [" ".join(line.split()[:31]) for line in (kept / "held-out-texts.txt").read_text().splitlines()]
    assert row.loss == pytest.approx(surprisal(kept, texts)["words"].surprisal.mean(), abs=1e-4)
    assert row.embedding_norm == pytest.approx(np.linalg.norm(load_model(kept).unembedding))
    during = learned["metrics"].dropna(subset="best_induction").set_index("step").best_induction
    assert during.index.tolist() == [0, 300, 600]
    assert during[300] == pytest.approx(alone.induction.max(), abs=1e-5)


def test_saturation_and_coactivation_are_counts_of_the_experts_chosen(mixture, tmp_path, monkeypatch):
    result = track(mixture, measures="routing", out=tmp_path)
    early, last = (
        routing(mixture / name)["choices"][["expert_1", "expert_2"]].to_numpy().tolist()
        for name in ("kept/step-30", "model")
    )
    row = result["saturation"].set_index("step").loc[30]
    assert row.saturation_top1 == pytest.approx(
        np.mean([a[0] == b[0] for a, b in zip(early, last, strict=True)])
    )
    assert row.saturation_topk == pytest.approx(
        np.mean([len({*a} & {*b}) / 2 for a, b in zip(early, last, strict=True)])
    )
    assert result["track"].saturation_topk.iloc[-1] == 1 > row.saturation_topk
    for pair in result["coactivation"].query("step == 30").itertuples():
        assert pair.share == pytest.approx(
            np.mean([pair.other in each for each in early if pair.expert in each])
        )
    assert_displays_well(result)

    monkeypatch.setattr("headwise.experiments.runs.subject.Subject.load_on", None)
    pd.testing.assert_frame_equal(track(mixture, measures="routing", out=tmp_path)["track"], result["track"])


def test_a_task_with_a_mask_is_tracked_by_the_loss_that_it_was_trained_on(tmp_path):
    config = {
        "model": {"width": 16, "layers": 1},
        "data": {"task": echo, "samples": 16},
        "training": {"steps": 40, "keep_every": 20, "evaluate_every": 20, "learning_rate": 0.02},
    }
    trained = train(config, out=tmp_path)["metrics"]
    np.testing.assert_allclose(track(tmp_path, measures="loss")["track"].loss, trained.loss, atol=1e-5)


def test_revisions_are_ordered_by_the_steps_in_their_names():
    steps, notes = find_steps(["a/b@step1000", "@step2", "a/b@stage1-step30-tokens4B"])
    assert ([(each.number, each.model) for each in steps], notes) == (
        [(2, "a/b"), (30, "a/b"), (1000, "a/b")],
        [],
    )
    steps, notes = find_steps(["a/b@step1000", "a/b"])
    assert [each.number for each in steps] == [0, 1]
    assert "in the order given" in notes[0]


def test_what_is_not_one_runs_checkpoints_is_refused(learned, mixture, tmp_path):
    assert_refused(in_this_process("track", mixture / "model", cwd=tmp_path), "training.keep_every")
    assert_refused(
        in_this_process("track", mixture, "--measures", "head", cwd=tmp_path), "'head' is not one of"
    )
    with pytest.raises(HeadwiseError, match="not of one training run"):
        track([mixture / "model", learned.folder / "model"])
