import subprocess

import jax
import numpy as np
import pandas as pd
import pytest
from browser import assert_displays_well
from command_line import COMMAND, assert_refused, in_this_process, wait_for
from tiny import TEXTS, checkpoint_folder

from headwise.experiments import garden_path, inspect_model, redundancy, routing, study, surprisal, train
from headwise.experiments.training import checkpoints, run
from headwise.models import HeadwiseError
from headwise.weights import load_model

SMALL = {
    "model": {"width": 16, "layers": 1, "heads": 2},
    "data": {"task": "grammar", "length": 16, "samples": 16},
}
SHORT = SMALL | {"training": {"steps": 30, "checkpoint_every": 10}}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    model = {
        "width": 32,
        "layers": 1,
        "experts": {"count": 4, "top_k": 2, "width": 32},
        "attention_gate": "head",
    }
    config = {
        "model": model,
        "data": {"task": "grammar", "length": 16},
        "training": {"steps": 1000, "learning_rate": 0.005},
    }
    return train(config, out=tmp_path_factory.mktemp("mixture"))


@pytest.mark.slow
def test_a_small_model_comes_within_5_percent_of_the_optimal_loss_with_no_collapsed_router(mixture):
    row = mixture["summary"].iloc[0]
    assert 0.99 < row.loss / row.optimal_loss < 1.05
    assert mixture["load"].share_topk.between(0.5 / 4, 1.5 / 4).all()


@pytest.mark.slow
def test_a_trained_model_is_analysed_on_its_tasks_held_out_samples(mixture):
    model = mixture.folder / "model"
    assert routing(model).run["inputs"] == {"texts": "held-out-texts.txt"}
    summary = garden_path(model, ablate_layers=None)["summary"].set_index("type")
    # In the grammar, the verb is certain after the cue, and rare without it.
    assert (summary.cost > 1).all()


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(tmp_path, unreported):
    (tmp_path / "a.toml").write_text(
        '[model]\nwidth = 16\nlayers = 1\n[data]\ntask = "recall"\nlength = 16\nsamples = 8\n'
        "[training]\nsteps = 600\nevaluate_every = 250\ncheckpoint_every = 200\n"
    )
    with subprocess.Popen([COMMAND, "train", "a.toml", "--out", "killed"], cwd=tmp_path) as process:
        wait_for("killed/checkpoints/step-200", tmp_path, process)
        process.kill()
    assert not (tmp_path / "killed/model").exists()
    for out in ("killed", "whole"):
        assert in_this_process("train", "a.toml", "--out", out, cwd=tmp_path).returncode == 0
    for a, b in zip(
        *(jax.tree.leaves(load_model(tmp_path / out / "model")) for out in ("killed", "whole")), strict=True
    ):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()
    assert (tmp_path / "killed/metrics.csv").read_bytes() == (tmp_path / "whole/metrics.csv").read_bytes()


def test_a_nan_loss_stops_the_run_and_the_last_good_checkpoint_opens(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "schedule", lambda *_: np.where(np.arange(30) < 13, 1e-3, np.inf).astype("f"))
    with pytest.raises(
        HeadwiseError, match=r"NaN or infinite at step 15.* last good checkpoint is .*step-10"
    ):
        train(SHORT, out=tmp_path)
    assert surprisal(tmp_path / "checkpoints/step-10")["words"].surprisal.notna().all()


@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_loses_nothing(tmp_path, monkeypatch, unreported):
    write = checkpoints.write_arrays

    def fill_up(arrays, folder, name):
        if "step-20" in str(folder):
            raise ValueError("RESOURCE_EXHAUSTED: Error writing file: No space left on device")
        return write(arrays, folder, name)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_arrays", fill_up)
        with pytest.raises(HeadwiseError, match=r"the disk is full\. The last good checkpoint is .*step-10"):
            train(SHORT, out=tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-10"]
    assert load_model(tmp_path / "checkpoints/step-10").config.width == 16
    assert train(SHORT, out=tmp_path)["metrics"].step.iloc[-1] == 30

    (tmp_path / "checkpoints/step-30/mine.txt").write_text("mine")
    train(SMALL | {"training": {"steps": 0}}, out=tmp_path, overwrite=True)
    assert [path.name for path in (tmp_path / "checkpoints").rglob("*")] == ["step-30", "mine.txt"]


@pytest.mark.slow
def test_text_trains_a_tokenizer_and_a_model_from_which_training_can_go_on(tmp_path, unreported):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS), "utf-8")
    data, training = {"files": str(tmp_path / "a.txt"), "length": 16}, {"steps": 30}
    first = train(
        {"model": SMALL["model"], "data": data | {"vocab_size": 300}, "training": training},
        out=tmp_path / "first",
    )
    assert (
        first["metrics"].loss.iloc[-1]
        < first["metrics"].loss.iloc[0]
        == pytest.approx(np.log2(300), abs=0.05)
    )
    sequences = (tmp_path / "first/data/training.tokens").stat().st_size // 2 // 16
    assert first["metrics"].epochs.iloc[-1] == pytest.approx(30 * 16 / (sequences - 2 * (sequences // 20)))
    second = train(
        {"model": {"from": str(tmp_path / "first/model")}, "data": data, "training": training},
        out=tmp_path / "second",
    )
    assert second["metrics"].loss.iloc[0] == first["metrics"].loss.iloc[-1]
    assert pd.notna(redundancy(tmp_path / "second/model", TEXTS[:2])["redundancy"].score).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"training": {"learning_rat": 0.1}},
            "training: unknown key 'learning_rat'; did you mean 'learning_rate'",
        ),
        ({"model": {"kv_head": 2}}, "model: unknown key 'kv_head'; did you mean 'kv_heads'"),
        ({"model": {"experts": {"cuont": 2}}}, "unknown key 'cuont'"),
        ({"model": {"From": "gpt2"}}, "did you mean 'from'"),
        ({"model": {"width": "64"}}, "model: width: input should be a valid integer, not '64'"),
        ({"model": {"layers": 0}}, "model: layers: input should be greater than or equal to 1, not 0"),
        ({"model": {"head_size": False}}, "model: head_size: input should be a valid integer, not False"),
        ({"model": {"vocab_size": 9}}, "model: unknown key 'vocab_size'"),
        ({"model": {"ffn": 3}}, "model: ffn: input should be a function or a class, or its name, not 3"),
        ({"model": {"edits": 3}}, "model: edits: input should be a valid dictionary, not 3"),
        ({"model": {"heads": 5}}, r"heads \(5\) must divide width \(64\)"),
        ({"model": {"kv_heads": 3}}, r"kv_heads \(3\) must divide heads \(4\)"),
        ({"training": {"steps": "ten"}}, "training.steps: input should be a valid integer, not 'ten'"),
        ({"data": {"files": "absent.txt"}}, "neither a file nor a folder"),
        ({"model": {"width": 2**17, "layers": 100}}, "this job needs about"),
        ({"training": {"distil": 1}}, "the model that model.from names"),
        ({"data": {"task": "recall", "test_share": 0.5}}, "neither task nor held_out"),
        ({"training": {"base_width": 32}}, "training.base_width would do nothing, since .*completep"),
        ({"model": {"gate_strength": 0.5}}, "there is no model.attention_gate"),
        ({"data": {"task": "grammar", "vocab_size": 99}}, "this task has its own vocabulary"),
        ({"format": 3}, "it has format 3"),
    ],
)
def test_a_wrong_config_is_refused_by_name_before_any_work(changes, message, tmp_path):
    with pytest.raises(HeadwiseError, match=message):
        train(SMALL | changes, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("model", "training", "message"),
    [
        ({"width": 8}, {}, "with 'from', only revision, kv_heads, kv_method, calibration_tokens and calibr"),
        ({"kv_method": "fit"}, {}, "model: kv_method: input should be 'mean' or 'fitted', not 'fit'"),
        ({"kv_method": "fitted"}, {}, "kv_method would do nothing, since no KV heads are merged"),
        (
            {"kv_heads": 1, "kv_method": "mean", "calibration_tokens": 512},
            {},
            "calibration_tokens would do nothing, since nothing",
        ),
    ],
)
def test_options_that_do_nothing_to_a_trained_model_are_refused(model, training, message, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS), "utf-8")
    start = {"from": str(checkpoint_folder(tmp_path / "start", "llama", tokenizer=True))}
    data = {"files": str(tmp_path / "a.txt"), "length": 16}
    with pytest.raises(HeadwiseError, match=message):
        train({"model": start | model, "data": data, "training": training}, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_stored_head_that_differs_is_kept_although_the_config_says_tied(tmp_path, unreported):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS), "utf-8")
    losses = {}
    for tied in (True, False):
        model = checkpoint_folder(tmp_path / f"{tied}", "llama", tokenizer=True, tie_word_embeddings=tied)
        data = {"files": str(tmp_path / "a.txt"), "length": 16}
        config = {"model": {"from": str(model)}, "data": data, "training": {"steps": 2}}
        trained, pooled = (
            train(config, out=model / "train"),
            study("kv-sharing", pool=model, kv_method="mean", config={"measures": []}, out=model / "pool"),
        )
        losses[tied] = [*trained["metrics"].loss, *pooled["runs"].loss, inspect_model(model).parameters]
        assert any("stored output head differs" in note for note in trained.notes) == tied
    assert losses[True] == losses[False]


@pytest.mark.slow
def test_the_load_counts_no_sequence_twice(tmp_path, unreported):
    model = SMALL["model"] | {"experts": {"count": 4, "top_k": 2, "width": 8}}
    data = {"task": "recall", "length": 16, "samples": 5}
    whole, padded = (
        train(
            {"model": model, "data": data, "training": {"steps": 0, "batch": batch}},
            out=tmp_path / f"{batch}",
        )
        for batch in (5, 4)
    )
    np.testing.assert_allclose(padded["load"].share_topk, whole["load"].share_topk, atol=1e-6)


def test_broken_toml_gets_one_line(tmp_path):
    (tmp_path / "a.toml").write_text("[model\nwidth = 3")
    assert_refused(in_this_process("train", tmp_path / "a.toml", cwd=tmp_path), "line 1")


@pytest.mark.slow
def test_the_report_displays_well(mixture):
    assert_displays_well(mixture)
