import json
import shutil

import numpy as np
import pandas as pd
import pytest
from browser import assert_displays_well
from fake_trainer import fake_study, no_report
from scipy import stats

from headwise.experiments import cooperation, heads, redundancy, study, train
from headwise.experiments.studies.trials import Trial

pytestmark = pytest.mark.slow

TINY = {
    "seeds": 2,
    "model": {"width": 16, "layers": 1, "heads": 2, "head_size": 8, "ffn_width": 64},
    "data": {"task": "grammar", "length": 12, "samples": 16},
    "training": {"steps": 20, "batch": 4, "evaluate_every": 5},
}
OWN = TINY | {
    "learning_rates": [1e-5, 0.02, 1e30],
    "target_loss": 5.2,
    "measures": ["redundancy", "cooperation", "heads", "routing", "speed", "first_token"],
    "budget": "active_weights",
    "arms": {
        "dense": {},
        "sparse": {"model": {"experts": {"count": 3, "top_k": 1, "width": 1}}, "adjust": "experts.width"},
    },
}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return study(config=OWN, out=tmp_path_factory.mktemp("study"), parallel=1)


def test_the_search_passes_over_a_rate_that_diverges_and_keeps_only_the_chosen_models(own):
    assert own["search"].chosen.tolist() == [False, True, False] * 2
    assert own["search"].validation_loss.isna().tolist() == [False, False, True] * 2
    assert (
        sorted(path.relative_to(own.folder).as_posix() for path in own.folder.glob("models/*/*"))
        == own["runs"].model.tolist()
    )


def test_cooperation_and_head_scores_are_those_of_their_commands(own):
    run = own["runs"].query("arm == 'dense' and seed == 1").iloc[0]
    pooled = cooperation(own.folder / run.model, replace="mean", orders=0)["layers"]
    assert run.cooperation_log_ratio == pytest.approx(np.log(pooled.ratio.item()), abs=1e-4)
    scores = heads(own.folder / run.model)["heads"]
    assert (run.best_induction, run.attention_entropy) == pytest.approx(
        (scores.induction.max(), scores.entropy.mean()), rel=1e-4
    )
    assert {"cooperation_contrast", "spare_heads", "sink_share"} < set(own["differences"].measure)


def test_a_run_of_a_study_is_what_train_and_redundancy_give_alone(own, tmp_path, unreported):
    config = {key: TINY[key] for key in ("model", "data")} | {
        "training": TINY["training"] | {"learning_rate": 0.02}
    }
    alone, run = (
        train(config, seed=1, out=tmp_path),
        own["runs"].query("arm == 'dense' and seed == 1").iloc[0],
    )
    assert run.loss == alone["summary"].loss[0]
    curve = alone["metrics"]
    assert np.interp(run.tokens_to_target, curve.tokens, curve.loss) == pytest.approx(5.2)
    logs = np.log(
        redundancy(tmp_path / "model", site="head")["redundancy"].query("effect == 'kl'").score.to_numpy()
    )
    assert run.contrast_kl == pytest.approx(logs[7:].mean() - logs[:3].mean(), abs=1e-3)


def test_differences_are_paired_by_seed(own):
    losses = own["runs"].pivot(index="seed", columns="arm", values="loss")
    test, row = (
        stats.ttest_rel(losses["sparse"], losses["dense"]),
        own["differences"].query("measure == 'loss'").iloc[0],
    )
    assert (row.ci_low, row.ci_high, row.p) == pytest.approx((*test.confidence_interval(), test.pvalue))
    assert set(own["routing"].arm) == {"sparse"}
    assert (own["arms"][["train_tokens_per_second", "decode_ms_per_token", "share_of_ceiling"]] > 0).all(
        axis=None
    )


def resumed(folder):
    """Returns the result, and the runs that it trained. Speeds are left out: they are timed anew."""
    rows, measures = [], [each for each in OWN["measures"] if each != "speed"]
    with no_report():
        result = study(config=OWN | {"measures": measures}, out=folder, parallel=1, callback=rows.append)
    return result, {(row["arm"], row["seed"]) for row in rows}


@pytest.fixture
def copy(own, tmp_path):
    return shutil.copytree(own.folder, tmp_path / "copy")


def test_a_study_resumes_without_training_again(own, copy):
    again, trained = resumed(copy)
    assert not trained
    for name in ("runs", "summary", "transitions", "curves"):
        pd.testing.assert_frame_equal(again[name], own[name])


def test_trained_arms_with_one_seed_get_no_verdict(tmp_path):
    arms = {"a": {}, "b": {"draws": 1}}
    result = fake_study(TINY | {"seeds": 1, "arms": arms, "measures": ["redundancy"]}, out=tmp_path)
    assert result["differences"][["ci_low", "ci_high", "p", "p_holm"]].isna().all(axis=None)
    assert result["differences"].query("measure == 'loss'").difference.notna().all()
    assert "With one seed there is no verdict" in result.finding
    assert "With one seed, differences have no interval and no test." in result.sections(result)[0].text


def test_a_study_that_stopped_while_measuring_trains_nothing_again(own, copy):
    dense = own["runs"].iloc[0]
    (copy / f".headwise-parts/training-{Trial('dense', dense.seed, dense.learning_rate).key}.npy").unlink()
    again, trained = resumed(copy)
    assert not trained
    for table in ("runs", "curves"):
        pd.testing.assert_frame_equal(again[table], own[table])


def test_outcomes_of_an_earlier_release_are_measured_again_from_the_saved_models(own, copy):
    for path in copy.glob(".headwise-parts/training-*.npy"):
        stored = json.loads(np.load(path).tobytes())
        del stored["version"]
        stored["measures"] = dict.fromkeys(stored["measures"], 99.0)
        np.save(path, np.frombuffer(json.dumps(stored).encode(), np.uint8))
    (copy / "run.json").write_text(json.dumps(own.run | {"headwise_run_format": 1}))
    shutil.rmtree(copy / own["runs"].model.iloc[-1])
    again, trained = resumed(copy)
    assert again["runs"].loss.tolist() == pytest.approx(own["runs"].loss.tolist(), rel=1e-3)
    assert trained == {("sparse", 1)}  # whose model is gone


def test_the_report_displays_well(own):
    assert_displays_well(own)
