import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from browser import assert_displays_well
from cases import CASES
from fake_trainer import fake_study
from merging import with_rotated_copies
from tiny import TEXTS, byte_level_tokenizer

from headwise.experiments import study, train
from headwise.experiments.inputs.files import DATA
from headwise.experiments.papers.command import Pooling, StudyChoice
from headwise.experiments.papers.packaged import packaged, read_study
from headwise.experiments.studies.controls import matching_noise, with_noise
from headwise.experiments.studies.definition import StudyConfig
from headwise.experiments.studies.language import LanguageStudy
from headwise.experiments.training import fitted_start
from headwise.experiments.training.command import TrainingOptions
from headwise.models import HeadwiseError, count_budget
from headwise.models.decoder import parameter_values
from headwise.models.devices.backend import compiling_for
from headwise.weights import Tokenizer, load_model, load_tokenizer, save_model
from headwise.weights.families.translation import read_config

ONLY_LOSS = {"measures": []}
TWINS = {
    "seeds": 2,
    "model": {"width": 16, "layers": 1, "heads": 2, "ffn_width": 16},
    "data": {"task": "grammar", "length": 12, "samples": 16},
    "training": {"steps": 60, "batch": 4, "learning_rate": 0.02, "evaluate_every": 30},
    "arms": {
        "whole": {},
        "control": {"same_loss_as": "shared"},
        "shared": {"model": {"kv_heads": 1}, "training": {"learning_rate": 0.01}},
    },
}


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """A model whose six KV heads are rotated copies of two."""
    folder, model = (
        tmp_path_factory.mktemp("copies"),
        with_rotated_copies(read_config(CASES["llama"]), [0, 1] * 3),
    )
    save_model(model, folder / "model", tokenizer=Tokenizer(byte_level_tokenizer(), model.config))
    return folder / "model"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS), "utf-8")
    return str(tmp_path / "a.txt")


@pytest.mark.slow
def test_pooling_has_an_arm_and_a_control_for_each_ratio_and_speaks_of_no_training(
    tiny_folder, tmp_path, capsys
):
    result = study("kv-sharing", pool=tiny_folder, max_tokens=1000, out=tmp_path, progress=True)
    assert result["arms"][["arm", "kv_cache", "tokens"]].to_numpy().tolist() == [
        ["ratio-3", 64, 0],
        ["ratio-6", 32, 0],
        ["noise-as-6", 64, 0],
    ]
    rows = result["differences"].query("measure == 'contrast_kl'")
    assert rows.against.tolist() == ["ratio-3", "noise-as-6"]
    assert ((rows.unit == "text") & (rows.ci_low < rows.difference) & (rows.difference < rows.ci_high)).all()
    assert {"cooperation_contrast", "best_induction", "sink_share"} < set(result["runs"])
    assert any("tokens of the packaged, model-written prose" in note for note in result.notes)
    assert f"with no training, the loss on {16 * 16} held-out tokens" in result.finding
    assert "Against controls with the same loss" in result.finding
    assert any("one draw of noise" in note for note in result.notes)
    assert capsys.readouterr().err.splitlines()[-1] == "measuring: 100%"
    page = re.sub("base64,[^>]*", "", (tmp_path / "report.html").read_text("utf-8"))
    assert not re.search("seeds|one seed|learning.rate", page)
    assert result["runs"].learning_rate.isna().all()
    assert_displays_well(result)


@pytest.mark.slow
def test_fitted_copies_lose_nothing_are_fitted_once_and_never_on_what_is_scored(
    copies, tmp_path, monkeypatch, unreported
):
    seen, fit = [], fitted_start.fit_kv_heads
    monkeypatch.setattr(
        fitted_start, "fit_kv_heads", lambda *given, **more: seen.append(given[2]) or fit(*given, **more)
    )
    arms = {
        "six": {},
        "two": {"model": {"kv_heads": 2}},
        "mean": {"model": {"kv_heads": 2, "kv_method": "mean"}},
    }
    options = {"pool": copies, "max_tokens": 600, "config": ONLY_LOSS | {"arms": arms}}
    first, again = (study("kv-sharing", **options, out=tmp_path) for _ in range(2))
    whole, fitted, averaged = first["runs"].loss
    assert fitted == pytest.approx(whole, abs=1e-5)
    assert abs(averaged - whole) > 1e-3
    assert (len(seen), again.notes) == (1, first.notes)
    (merged,) = tmp_path.glob("merged/*")
    assert json.loads((merged / "kv-merge.json").read_text())["former_heads"] == [[0, 2, 4, 1, 3, 5]] * 2
    fitted_on = load_tokenizer(copies).decode(seen[0][0])
    assert fitted_on in (DATA / "prose.txt").read_text("utf-8")  # and the packaged texts are scored


def test_a_fit_on_a_copy_of_the_held_out_text_is_refused(copies, text, tmp_path):
    held_out = shutil.copy(text, tmp_path / "copy.txt")
    with pytest.raises(HeadwiseError, match=r"copy\.txt is held out, but is a copy"):
        study(
            "kv-sharing", pool=copies, kv_method="fitted", texts=text, held_out=held_out, out=tmp_path / "out"
        )


@pytest.mark.slow
def test_distilling_nears_the_unmerged_model_alike_in_train_and_in_one_compiled_step(
    tiny_folder, text, tmp_path, unreported
):
    training = {"batch": 4, "learning_rate": 0.003, "evaluate_every": 10}
    options = {"pool": tiny_folder, "texts": text, "uptrain": 80, "distil": True, "kv_method": "mean"}
    with compiling_for("gpu"):
        result = study(
            "kv-sharing", **options, config=ONLY_LOSS | {"training": training}, out=tmp_path / "study"
        )
    assert result["arms"].tokens.tolist() == [80 * 4 * 16] * 3
    assert set(result["differences"].unit) == {"seed"}
    config = {
        "model": {"from": str(tiny_folder), "kv_heads": 1, "kv_method": "mean"},
        "data": {"files": text, "length": 16, "samples": 16},
        "training": training | {"steps": 80, "distil": 1},
    }
    alone = train(config, seed=1, out=tmp_path / "alone")["metrics"].teacher_kl.to_numpy()
    np.testing.assert_allclose(
        result["curves"].query("arm == 'ratio-6' and seed == 1").teacher_kl, alone, rtol=1e-3
    )
    assert alone[-1] < alone[1] / 2


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    return study(config=TWINS, out=tmp_path_factory.mktemp("twins"), parallel=1)


@pytest.mark.slow
def test_a_control_is_the_baseline_with_noise_in_keys_and_values_and_has_the_other_arms_loss(twins, tmp_path):
    losses = twins["runs"].pivot(index="seed", columns="arm", values="loss")
    assert (losses.shared > losses.whole + 0.01).all()
    np.testing.assert_allclose(losses.control - losses.whole, losses.shared - losses.whole, rtol=0.02)
    assert twins["differences"].query("against == 'control'").measure.tolist() == ["accuracy", "solved"]
    assert twins["runs"].query("arm == 'control'").reached_target.isna().all()
    assert not any("control" in note for note in twins.notes)

    whole, noise = load_model(twins.folder / twins["runs"].model[0]), twins["controls"].noise[0]
    before, after = parameter_values(whole), parameter_values(with_noise(whole, noise, 0))
    sizes = {name: np.linalg.norm(after[name] - each) / np.linalg.norm(each) for name, each in before.items()}
    assert {name: size for name, size in sizes.items() if size} == pytest.approx(
        {f"blocks.0.attention.{part}.weight": noise for part in "kv"}, rel=0.15
    )


@pytest.mark.slow
def test_a_control_is_made_again_when_the_run_that_it_matches_changes(twins, unreported):
    pd.testing.assert_frame_equal(study(config=TWINS, out=twins.folder)["controls"], twins["controls"])
    arms = {"whole": {}, "shared": {"model": {"kv_heads": 1}}, "control": {"same_loss_as": "shared"}}
    out = twins.folder.parent / "grown"
    for rate in (0.02, 1e-4):
        grown = fake_study(TWINS | {"arms": arms, "seeds": 1, "learning_rates": [rate]}, out=out)
        assert grown["controls"].target_loss.item() == grown["runs"].loss[1]


@pytest.mark.parametrize("added", [0.002, 0.3, 2.9])
@pytest.mark.parametrize(
    "damage",
    [
        lambda noise: 40 * noise**2,
        lambda noise: 3 * np.tanh(noise**3),
        lambda noise: noise**2 - 0.3 * noise,
        lambda noise: noise if noise < 3 else np.nan,
    ],
    ids=["square", "saturating", "helpful at first", "diverging"],
)
def test_the_search_finds_the_noise_that_adds_a_loss(damage, added):
    found = matching_noise(lambda noise: 5 + damage(noise), 5, 5 + added)
    assert found.is_met
    assert damage(found.noise) == pytest.approx(added, rel=0.02)


def test_a_loss_that_no_noise_gives_is_not_called_met():
    assert matching_noise(lambda noise: 5 + np.tanh(noise), 5, 7)[1:] == (6, False)
    assert matching_noise(lambda noise: 5 + noise, 5, 4.9) == (0, 5, False)


def test_the_verdict_keeps_its_tasks_settings_from_the_users_text():
    on_task = StudyConfig.model_validate(packaged("kv-sharing", "verdict"))
    on_text = packaged("kv-sharing", "verdict", has_texts=True)
    assert (on_task.data.task, on_task.margin["contrast_kl"]) == (
        "copying",
        pytest.approx(np.log(1.5), abs=1e-3),
    )
    assert "target_loss" not in on_text
    assert on_text["data"]["vocab_size"] > 256


@pytest.mark.parametrize("changes", [{}, {"qk_norm": "head"}, {"rotary": {"fraction": 0.5}}, {"width": 32}])
def test_the_latent_arm_has_the_cache_of_ratio_4_or_is_left_out_where_it_cannot_be(changes):
    chosen = StudyChoice("kv-sharing", config={"model": changes})
    definition = read_study(chosen, Pooling(), TrainingOptions())[0]
    recipes = LanguageStudy("", StudyConfig(**definition.content), Path(), 0).recipes
    configs, notes = {arm: each.config for arm, each in recipes.items()}, definition.notes
    assert ("latent" in configs, len(notes)) == ((False, 1) if changes else (True, 0))
    if not changes:
        assert count_budget(configs["latent"]).kv_cache == count_budget(configs["ratio-4"]).kv_cache == 32
