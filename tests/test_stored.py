"""What earlier versions stored must keep opening. These fixtures are never rewritten."""

import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from fake_trainer import no_report
from tiny import KEPT, TEXTS, TOKENS, expected

from headwise.experiments import redundancy, study, train
from headwise.experiments.training.data.tasks import Recall
from headwise.experiments.training.settings import DataSettings
from headwise.models import HeadwiseError
from headwise.models.custom import model_digest
from headwise.weights import load_model, load_tokenizer, save_model
from headwise.weights.files.supplied_code import as_own, read_code

STORED = Path(__file__).parent / "stored"


@pytest.fixture(autouse=True)
def _unreported():
    with no_report():
        yield


def test_a_model_of_format_1_gives_the_logits_of_transformers():
    folder = STORED / "model-format-1"
    logits = jax.jit(lambda model: model(TOKENS).logits)(load_model(folder))
    np.testing.assert_allclose(logits[KEPT], expected("qwen2-moe")["logits"], atol=1e-4)
    assert load_tokenizer(folder).decode(load_tokenizer(folder).encode("A text.")) == "<s>A text."


@pytest.mark.slow
def test_a_config_and_a_checkpoint_of_format_1_resume_to_the_uninterrupted_curve(tmp_path):
    stored = shutil.copytree(STORED / "training-format-1", tmp_path / "stored")
    found = train(stored / "config.toml", out=stored / "run", callback=(rows := []).append)["metrics"]
    assert [row["step"] for row in rows] == [6, 8]
    pd.testing.assert_frame_equal(found, pd.read_csv(stored / "uninterrupted.csv"), atol=1e-4)


@pytest.mark.slow
def test_a_model_of_format_2_loads_with_its_code_and_has_the_loss_that_it_had():
    stored = STORED / "training-format-2"
    model = load_model(stored / "run/checkpoints/step-4", code=stored / "ideas.py")
    tokens = Recall(DataSettings(task="recall", vocab_size=9, length=8, samples=8)).held_out("test").tokens
    log_p = jax.nn.log_softmax(model(np.pad(tokens[:, :-1], ((0, 0), (1, 0)))).logits)
    bits = -np.take_along_axis(np.asarray(log_p), tokens[..., None], -1).mean() / np.log(2)
    curve = pd.read_csv(stored / "uninterrupted.csv").set_index("step")
    assert bits == pytest.approx(curve.loss[4], abs=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="another Python's bytecode makes another run")
def test_a_checkpoint_of_format_2_resumes_to_the_uninterrupted_curve(tmp_path):
    """The code is run twice in one process, as a notebook's cell may be."""
    stored = shutil.copytree(STORED / "training-format-2", tmp_path / "stored")
    load_model(stored / "run/checkpoints/step-4", code=stored / "ideas.py")
    rows = []
    result = train(stored / "config.toml", code=stored / "ideas.py", out=stored / "run", callback=rows.append)
    assert [row["step"] for row in rows] == [6, 8]
    pd.testing.assert_frame_equal(result["metrics"], pd.read_csv(stored / "uninterrupted.csv"), atol=1e-5)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="another Python has other bytecode")
def test_stored_fingerprints_are_those_of_the_same_code_today():
    stored = STORED / "training-format-2"
    code, record = read_code(stored / "ideas.py"), (stored / "run/run.json").read_text()
    for name in ("alibi", "momentum", "SquaredReLU"):
        assert f'"{as_own(code[name])!r}"' in record


@pytest.mark.slow
def test_a_run_resumes_without_a_key_that_did_nothing_in_it(tmp_path):
    stored = shutil.copytree(STORED / "training-format-1", tmp_path / "stored")
    record = json.loads((stored / "run/run.json").read_text())
    record["options"]["training"]["base_width"] = 32  # without CompleteP
    (stored / "run/run.json").write_text(json.dumps(record))
    train(stored / "config.toml", out=stored / "run", callback=(rows := []).append)
    assert [row["step"] for row in rows] == [6, 8]


@pytest.mark.slow
def test_a_config_of_format_2_fits_its_merge_and_one_of_format_1_or_a_stored_run_averages(tmp_path):
    for name in ("config-format-2", "model-format-1"):
        shutil.copytree(STORED / name, tmp_path / name)
    config = tmp_path / "config-format-2/config.toml"
    config.with_name("text.txt").write_text("\n".join(TEXTS), "utf-8")
    (older := config.with_name("older.toml")).write_text(config.read_text().replace("= 2\n", "= 1\n", 1))
    fitted, averaged = (train(each, out=tmp_path / each.stem) for each in (config, older))
    assert "repeated random tokens as about 25%" in " ".join(fitted.notes)
    assert "were averaged" in " ".join(averaged.notes)
    del averaged.run["options"]["architecture"]["calibration_repeats"]  # as release 0.2.0 wrote it
    (averaged.folder / "run.json").write_text(json.dumps(averaged.run))
    resumed = train(config, out=averaged.folder)
    assert resumed.run["options"]["architecture"]["kv_method"] == "mean"
    pd.testing.assert_frame_equal(resumed["metrics"], averaged["metrics"])


@pytest.mark.slow
def test_a_run_folder_of_format_1_is_computed_again_to_the_same_effects(tmp_path):
    run = shutil.copytree(STORED / "run-format-1", tmp_path / "run")
    found = redundancy(
        STORED / "model-format-1", ["A text.", "Another one."], lengths="1-2", site="head", out=run
    )
    then = pd.read_csv(STORED / "run-format-1/effects.csv")
    np.testing.assert_allclose(found["effects"].kl, then.kl, rtol=1e-4)
    assert found["redundancy"].additive_null.notna().any()  # which the stored part lacks


@pytest.mark.parametrize("format", [3, 4])
def test_a_model_with_latent_attention_gives_the_logits_of_transformers(format):
    logits = jax.jit(lambda model: model(TOKENS).logits)(load_model(STORED / f"model-format-{format}"))
    np.testing.assert_allclose(logits[KEPT], expected("deepseek-v2-lite")["logits"], atol=1e-4)


@pytest.mark.parametrize("format", [1, 3])
def test_a_model_is_saved_again_in_the_present_format_with_the_same_config(format, tmp_path):
    model = load_model(STORED / f"model-format-{format}")
    saved = save_model(model, tmp_path)
    assert json.loads((saved / "headwise.json").read_text())["headwise_model_format"] == 4
    assert load_model(saved).config == model.config


def test_a_loaded_model_has_the_revision_that_the_releases_recorded_for_it():
    digests = [model_digest(load_model(STORED / f"model-format-{format}"))[:16] for format in (1, 3)]
    assert digests == ["d6aba4441f1ab665", "d5d95f08ef56678b"]


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_a_study_that_a_release_began_trains_only_what_is_left(release, tmp_path):
    """Each was killed when one arm was finished, and the other's first seed had a checkpoint."""
    stored = shutil.copytree(STORED / f"study-of-{release}", tmp_path / "stored")
    rows = []
    found = study(config=stored / "study.toml", out=stored / "run", parallel=1, callback=rows.append)["runs"]
    assert [(row["arm"], row["seed"], row["step"]) for row in rows] == [
        ("shared", seed, step) for seed, steps in enumerate([(6, 8), (0, 2, 4, 6, 8)]) for step in steps
    ]
    then = pd.read_csv(stored / "uninterrupted.csv")
    columns = ["arm", "seed", "loss", "accuracy", "first_token_attention", "model"]
    pd.testing.assert_frame_equal(found[columns], then[columns], atol=1e-5)


def test_a_run_on_code_that_began_under_another_python_is_told_so(tmp_path):
    stored = shutil.copytree(STORED / "training-format-2", tmp_path / "stored")
    record = json.loads((stored / "run/run.json").read_text())
    record["versions"]["python"], record["options"]["training"]["optimiser"] = "3.9.1", "momentum (code 0)"
    (stored / "run/run.json").write_text(json.dumps(record))
    with pytest.raises(HeadwiseError, match=r"it began under Python 3\.9, where the same code"):
        train(stored / "config.toml", code=stored / "ideas.py", out=stored / "run")
