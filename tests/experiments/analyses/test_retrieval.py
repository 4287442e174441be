import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from blocks import blocks_of
from browser import assert_displays_well
from command_line import assert_refused, in_this_process
from copying import FILLER, copying_model, copying_tokenizer
from fake_trainer import no_report
from tiny import TEXTS, byte_level_tokenizer, random_model, sentencepiece_tokenizer, variant

from headwise.experiments import retrieval, study
from headwise.experiments.analyses.calibration import token_stream
from headwise.experiments.analyses.retrieval.measure import accuracies, summary
from headwise.experiments.analyses.retrieval.tasks import Suite, Tasks
from headwise.metrics import Cued, recall_scores
from headwise.models import HeadwiseError
from headwise.weights import Tokenizer, save_model

CONFIG = random_model("llama").config


def tasks_of(backend, keys=1):
    tokenizer = Tokenizer(backend, CONFIG)
    return tokenizer, Tasks(tokenizer, token_stream(TEXTS, tokenizer), keys)


def test_a_run_stands_at_its_depth_and_at_the_end_and_its_tokens_nowhere_else():
    suite = tasks_of(byte_level_tokenizer())[1].draw(["copy"], [300], [0, 0.25, 1], 2, 0)
    for (tokens, answer, source), start in zip(suite.texts, np.repeat([0, 50, 200], 2), strict=True):
        assert (len(tokens), answer, source) == (300, 47, start + 3)
        assert tokens[start : start + 50] == tokens[-50:]
        assert all(tokens.count(token) == 2 for token in tokens[-50:])
    alone = tasks_of(byte_level_tokenizer())[1].draw(["copy"], [300], [1], 1, 0)
    assert alone.texts == suite.texts[4:5]


def test_a_passkey_is_asked_for_by_its_own_door_among_distractors():
    tokenizer, tasks = tasks_of(byte_level_tokenizer(), keys=3)
    for tokens, answer, source in tasks.draw(["passkey"], [400], [0, 0.5, 1], 4, 0).texts:
        *planted, asked = re.findall(r"The pass key of the (\w+) door is (\d{5})", tokenizer.decode(tokens))
        assert (len(tokens), len(set(planted)), planted.count(asked)) == (400, 3, 1)
        assert tokenizer.decode(tokens[-answer:]).strip() == asked[1]
        assert tokens[source : source + answer] == tokens[-answer:]


def test_a_tokenizer_that_lacks_digits_allows_only_copying():
    backend = sentencepiece_tokenizer()
    assert backend.token_to_id("7") is None
    assert tasks_of(backend)[1].possible(200) == ["copy"]


def test_a_passkey_counts_only_whole_and_has_wilsons_interval():
    rows = pd.DataFrame({"task": ["passkey"] * 10})
    texts = accuracies(Suite([Cued([], 2, 0)] * 10, rows), np.array([1] * 8 + [0.5, 0]))
    found = summary(texts, ["task"], 0).iloc[0]
    np.testing.assert_allclose(
        [found.accuracy, found.ci_low, found.ci_high], [0.8, 0.4902, 0.9433], atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("block", [8, 1000])
def test_scores_are_those_of_plain_calls(block):
    model, rng = variant("gemma2", vocab_size=4, attention_sinks=True, window=None), np.random.default_rng(0)
    texts, zeroed = [], rng.random((6, 12)) < 0.3
    for length in (40, 40, 20, 18, 18, 10):
        tokens = rng.integers(1, 4, length).tolist()
        texts.append(Cued(tokens + tokens[1:9], 8, 1))
    with blocks_of(block):
        found = recall_scores(model, texts, bos=0, zeroed=zeroed)
    for (tokens, *_), mask, right, scores in zip(texts, zeroed, *found, strict=True):
        kept = ~mask.reshape(2, 1, 1, 6, 1)
        edit = {f"{at}.head_output": lambda heads, kept=kept[at]: heads * kept for at in range(2)}
        output = model(np.pad([[0, *tokens]], [(0, 0), (0, 48 - len(tokens))]), capture="pattern", edit=edit)
        asked = slice(len(tokens) - 8, len(tokens))
        assert right == np.mean(np.argmax(output.logits[0], -1)[asked] == np.array(tokens[-8:]))
        largest = np.asarray(output.captured["pattern"]).argmax(-1)[:, 0, :, asked]
        np.testing.assert_array_equal(scores, (largest == np.arange(2, 10)).mean(-1).ravel())
    assert 0 < found.right.mean() < 1
    assert found.retrieval.any()


def test_a_text_that_does_not_end_with_its_answer_is_refused():
    with pytest.raises(HeadwiseError, match="does not end with a copy"):
        recall_scores(random_model("llama"), [Cued([1, 2, 3, 1, 3], 2, 0)], bos=0)


@pytest.mark.slow
def test_a_planted_circuit_copies_as_far_as_its_window_reaches_and_its_head_is_found(tmp_path, monkeypatch):
    model = copying_model(window=32)  # at 60 tokens a run has 24, and its copies are 36, 30 or 24 apart
    options = {
        "tokenizer": copying_tokenizer(model),
        "lengths": "30,60",
        "depths": "0,0.5,1",
        "out": tmp_path,
    }
    result = retrieval(model, FILLER, **options)
    table = result["retrieval"].set_index(["length", "depth"])
    assert table.accuracy[60, 0] < 0.1
    assert (table.accuracy.drop((60, 0)) == 1).all()
    assert (table.ci_low.drop((60, 0)).between(0.9, 0.999)).all()
    heads = result["heads"].set_index(["layer", "head"]).retrieval
    assert heads.pop((1, 2)) == pytest.approx(5 / 6)
    assert heads.max() < 0.1
    left = result["ablation"].set_index("removed")
    assert (left.accuracy["none"], left.accuracy["retrieval"]) == (1, 0)
    assert left.against_random_high["retrieval"] < 0
    assert "1 retrieval head among 8 (1.2)" in result.finding
    assert "Passkeys are left out" in " ".join(result.notes)
    assert_displays_well(result)
    monkeypatch.delattr("headwise.metrics.reading.recall.run_layers")
    pd.testing.assert_frame_equal(retrieval(model, FILLER, **options)["ablation"], result["ablation"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--lengths 129", "context holds 128"),
        ("--lengths 20 --tasks passkey", "length of 20 has no room"),
        ("--depths 0,50", "from 0 to 1"),
        ("--tasks needle", "copy, passkey"),
        ("--tasks copy --keys 2", "goes with the task passkey"),
        ("--ablate 7", "from 0 to 6"),
        ("--samples 0", "--samples must be"),
    ],
)
def test_options_that_cannot_be_met_are_refused(tiny_folder, tmp_path, options, message):
    assert_refused(in_this_process("retrieval", tiny_folder, *options.split(), cwd=tmp_path), message)


def test_a_length_that_needs_too_much_memory_is_named(monkeypatch):
    monkeypatch.setattr("headwise.experiments.runs.memory.available_bytes", lambda: 10**9)
    model = random_model("llama")
    model.config = replace(model.config, context=10**6)
    with pytest.raises(HeadwiseError, match=r"input has 900,000 tokens, so .* shorter --lengths"):
        retrieval(
            model, tokenizer=Tokenizer(byte_level_tokenizer(), model.config), lengths=900_000, samples=1
        )


@pytest.mark.slow
def test_a_study_that_trains_nothing_tests_recall_and_values_for_each_example(tmp_path):
    model = copying_model(doubled=True)
    save_model(model, tmp_path / "copier", tokenizer=copying_tokenizer(model))
    np.save(tmp_path / "tokens.npy", np.random.default_rng(0).integers(1, 64, (400, 16)))

    def accuracy(model, _):  # a name that headwise has taken
        runs = np.tile([np.random.default_rng(seed).permutation(63)[:10] + 1 for seed in range(12)], 2)
        return (model(runs).logits.argmax(-1)[:, 11:-1] == runs[:, 12:]).mean(1)

    config = {
        "model": {"from": str(tmp_path / "copier"), "kv_method": "mean"},
        "data": {"tokens": str(tmp_path / "tokens.npy"), "length": 16, "samples": 8},
        "training": {"steps": 0},
        "arms": {"intact": {}, "merged": {"model": {"kv_heads": 2}}},
        "measures": ["retrieval", accuracy],
    }
    with no_report():
        rows = study(config=config, out=tmp_path / "run")["differences"].set_index("measure")
    for name in ("copy_accuracy", "own_accuracy"):
        assert (rows.verdict[name], rows.unit[name]) == ("different", "text")
        assert -1 <= rows.ci_low[name] <= rows.difference[name] <= rows.ci_high[name] < -0.8
