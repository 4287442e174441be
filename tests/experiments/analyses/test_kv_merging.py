import json
import shutil

import numpy as np
import pandas as pd
import pytest
from browser import assert_displays_well
from cases import CASES
from command_line import assert_refused, in_this_process
from copying import FILLER, copying_model, copying_tokenizer
from merging import with_rotated_copies
from scipy.special import log_softmax
from tiny import TEXTS, byte_level_tokenizer, distributions, random_model

from headwise.experiments import convert, kv_profile
from headwise.experiments.analyses.calibration import calibration_tokens
from headwise.models import HeadwiseError
from headwise.weights import Tokenizer, load_model, load_tokenizer, save_model
from headwise.weights.families.translation import read_config


def tokenizer_of(model):
    return Tokenizer(byte_level_tokenizer(), model.config)


@pytest.mark.slow
def test_convert_fits_on_a_file_and_records_how(tmp_path):
    model = with_rotated_copies(read_config(CASES["llama"]), [0, 1, 0, 1, 0, 1])
    save_model(model, tmp_path / "copies", tokenizer=tokenizer_of(model))
    pd.DataFrame({"id": range(20), "line": TEXTS[:20]}).to_csv(tmp_path / "a.csv", index=False)
    options = "--kv-heads 2 --texts a.csv --column line --max-tokens 600"
    process = in_this_process("convert", "copies", "merged", *options.split(), cwd=tmp_path)
    record = json.loads((tmp_path / "merged/kv-merge.json").read_text())
    assert f"fitted on {record['tokens']} tokens of a.csv" in process.stdout
    assert 300 < record["tokens"] <= 600
    assert record["former_heads"] == [[0, 2, 4, 1, 3, 5]] * 2
    exported = convert(tmp_path / "merged", tmp_path / "exported", format="safetensors")
    assert json.loads((exported / "kv-merge.json").read_text()) == record
    merged = load_model(tmp_path / "merged")
    assert merged.config.kv_heads == 2
    np.testing.assert_allclose(distributions(merged, range(40)), distributions(model, range(40)), atol=1e-5)


@pytest.mark.slow
def test_averaging_prints_what_it_costs_and_repeating_has_no_record(tmp_path, tiny_folder):
    model = copying_model(doubled=True)
    save_model(model, tmp_path / "copier", tokenizer=copying_tokenizer(model))
    (tmp_path / "a.txt").write_text("\n".join(FILLER))
    options = ["--kv-heads", 1, "--kv-method", "mean", "--texts", "a.txt"]
    printed = in_this_process("convert", "copier", "a", *options, cwd=tmp_path).stdout
    assert "The method fitted" in printed
    assert "next to the first run of random tokens: 1.000 before, and 0.0" in printed
    assert "Copying accuracy, 14 tokens after it: 1.000 before, and 0.0" in printed  # 64 − 2 × 25
    scored = np.array([[0, *copying_tokenizer(model).encode(" ".join(FILLER), bos=False)[-40:]]])
    log_p = log_softmax(np.asarray(model(scored).logits, float)[0], -1)
    before = json.loads((tmp_path / "a/kv-merge.json").read_text())["before"]
    assert before["loss"] == pytest.approx(-log_p[range(40), scored[0, 1:]].mean() / np.log(2), rel=1e-4)
    assert not (convert(tiny_folder, tmp_path / "b", kv_heads=6) / "kv-merge.json").exists()


def test_convert_copies_every_file_of_held_out_samples(tiny_folder, tmp_path):
    source = shutil.copytree(tiny_folder, tmp_path / "trained")
    names = [f"held-out-{each}" for each in ("texts.txt", "stimuli.csv", "minimal-pairs.csv", "scored.json")]
    for name in names:
        (source / name).write_text(name)
    copy = convert(source, tmp_path / "copy", format="safetensors")
    assert [(copy / name).read_text() for name in names] == names


@pytest.mark.slow
def test_held_out_texts_that_the_fit_has_seen_are_no_longer_held_out(tiny_folder, tmp_path):
    source, lines = shutil.copytree(tiny_folder, tmp_path / "trained"), list(TEXTS[:9])
    (source / "held-out-texts.txt").write_text("\n".join(lines))
    (source / "held-out-scored.json").write_text(json.dumps({"tokens": [[row] for row in range(9)]}))
    merged = convert(source, tmp_path / "merged", kv_heads=1)
    assert (merged / "held-out-texts.txt").read_text().splitlines() == lines[4:]
    assert json.loads((merged / "held-out-scored.json").read_text()) == {"tokens": [[4], [5], [6], [7], [8]]}
    assert "only the other 5" in json.loads((merged / "kv-merge.json").read_text())["notes"][-1]
    on_those = convert(source, tmp_path / "given", kv_heads=1, texts=lines[:4])
    assert (on_those / "held-out-texts.txt").read_text().splitlines() == lines
    np.testing.assert_array_equal(*(distributions(load_model(each), range(9)) for each in (merged, on_those)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--max-tokens 100", "give --kv-heads"),
        ("--kv-heads 1 --kv-method svd", "mean, fitted"),
        ("--kv-heads 1 --kv-method mean --repeats 0", "go with --kv-method fitted"),
        ("--kv-heads 1 --repeats 1", "below 1"),
        ("--kv-heads 1 --kv-method fitted --texts a.txt", "a.txt"),
        ("--kv-heads 1 --kv-method fitted --max-tokens 0", "at least 2 tokens"),
    ],
)
def test_convert_refuses_options_that_do_not_fit(tiny_folder, tmp_path, options, message):
    assert_refused(in_this_process("convert", tiny_folder, "merged", *options.split(), cwd=tmp_path), message)
    assert not list(tmp_path.iterdir())


def test_of_a_long_file_only_excerpts_from_all_over_are_encoded(tiny_folder):
    tokenizer = load_tokenizer(tiny_folder)
    encoded = calibration_tokens([f"{row} is a row" for row in range(100_000)], tokenizer, 100)
    rows = [int(tokenizer.decode(each).split()[0]) for each in encoded]
    assert len(rows) < 200
    assert (min(rows), max(rows) // 10_000) == (0, 9)


@pytest.mark.slow
def test_the_profile_of_averaging_is_that_of_an_edit(tmp_path):
    model = random_model("gpt2")
    tokenizer = tokenizer_of(model)
    options = {"kv_method": "mean", "layers": "1-2", "scored": 6, "max_length": 8, "out": tmp_path}
    result = kv_profile(model, TEXTS[:12], tokenizer=tokenizer, retrieval=False, **options)
    tokens = np.array([tokenizer.encode(text)[:9] for text in TEXTS[:12:2]])

    def loss(sites):
        edit = dict.fromkeys(
            sites, lambda heads: ((heads[:, :, ::2] + heads[:, :, 1::2]) / 2).repeat(2, axis=2)
        )
        logits = np.asarray(model(tokens[:, :-1], edit=edit).logits, float)
        chosen = np.take_along_axis(logits, tokens[:, 1:, None], -1)[..., 0]
        return (np.log(np.exp(logits).sum(-1)) - chosen).mean() / np.log(2)

    expected = [
        loss([f"{layer}.{site}" for site in sites]) - loss([])
        for layer in (1, 2)
        for sites in ("k", "v", "kv")
    ]
    assert result["profile"].merged.tolist() == ["keys", "values", "both"] * 2
    np.testing.assert_allclose(result["profile"].added_loss, expected, atol=1e-5)
    assert result["texts"].scored.tolist() == [True, False] * 6
    assert_displays_well(result)


@pytest.mark.slow
def test_the_fitted_profile_finds_the_one_layer_whose_values_are_no_copies_and_resumes(tmp_path, monkeypatch):
    model = with_rotated_copies(read_config(CASES["llama"]), [0, 1, 0, 1, 0, 1])
    model.blocks[1].attention.v = random_model("llama", num_key_value_heads=6).blocks[1].attention.v
    options = {"tokenizer": tokenizer_of(model), "kv_heads": 2, "max_length": 8, "out": tmp_path}
    options |= {"retrieval": False}
    result = kv_profile(model, TEXTS[:12], **options)
    largest = (
        result["effects"]
        .groupby(["layer", "merged"], sort=False)
        .added_loss.agg(lambda each: each.abs().max())
    )
    assert (largest[0] < 1e-4).all()
    assert largest[1, "values"] > 1e-2
    monkeypatch.delattr("headwise.weights.merging.single_layers.grouped")
    pd.testing.assert_frame_equal(kv_profile(model, TEXTS[:12], **options)["profile"], result["profile"])


@pytest.mark.slow
def test_the_profile_shows_which_merges_end_copying():
    model = copying_model(doubled=True)
    result = kv_profile(
        model, FILLER, tokenizer=copying_tokenizer(model), kv_heads=1, kv_method="mean", layers=1
    )
    rows = result["retrieval"].set_index("merged")
    assert rows.intact_accuracy.tolist() == [1, 1, 1]
    assert (rows.accuracy < 0.2).all()
    assert "copying is 1, and with layer 1 merged it is 0" in result.finding


@pytest.mark.parametrize(
    ("case", "texts", "options", "message"),
    [
        ("llama-mqa-tied", TEXTS, {}, "nothing to merge"),
        ("llama", TEXTS, {"kv_heads": 2}, "KV heads merge to 1"),
        ("llama", ["Twice.", "Twice."], {}, "two different texts"),
    ],
)
def test_a_profile_that_cannot_be_made_is_refused(case, texts, options, message):
    model = random_model(case)
    with pytest.raises(HeadwiseError, match=message):
        kv_profile(model, texts, tokenizer=tokenizer_of(model), **options)
