import re

import numpy as np
import pandas as pd
import pytest
from browser import assert_displays_well, opened
from flax import nnx
from scipy.stats import entropy
from tiny import TEXTS, byte_level_tokenizer, captured, random_model, variant

from headwise.experiments import heads, train
from headwise.metrics.reading.head_scores import random_runs
from headwise.models import Decoder, HeadwiseError
from headwise.weights import Tokenizer, load_model, load_tokenizer

MARKUP = '</script><img src=x onerror="alert(1)"> é & $x$'


@pytest.fixture(scope="module")
def result(tiny_folder, tmp_path_factory):
    return heads(
        tiny_folder, [TEXTS[0], MARKUP, *TEXTS[1:5]], max_length=48, out=tmp_path_factory.mktemp("heads")
    )


@pytest.mark.slow
@pytest.mark.parametrize(("case", "bos"), [("gpt2", True), ("mistral-mixed-window", False)])
def test_scores_are_means_of_the_patterns_of_plain_calls(case, bos):
    model, texts = random_model(case), [TEXTS[0], "A short one.", TEXTS[0]]
    tokenizer = Tokenizer(byte_level_tokenizer(), model.config)
    table = heads(model, texts, tokenizer=tokenizer, max_length=30, bos=bos)["heads"]
    assert table.columns.tolist()[:7] == [
        "layer",
        "head",
        "induction",
        "duplicate_token",
        "previous_token",
        "first_token",
        "entropy",
    ]

    runs = random_runs(model.config, 0)
    repeated, run = np.asarray(captured(model, np.tile(runs, 2), "pattern")), runs.shape[1]
    for score, offset in {"induction": run - 1, "duplicate_token": run, "previous_token": 1}.items():
        expected = np.diagonal(repeated, -offset, -2, -1).mean((1, 3))
        np.testing.assert_allclose(table[score], expected.ravel(), atol=1e-5, err_msg=score)
    tokens = [np.array([tokenizer.encode(text, bos=bos)[: 30 + bos]]) for text in texts[:2]]
    patterns = [np.asarray(captured(model, each, "pattern"))[:, 0, :, 1:] for each in tokens]
    for score, of_row in {
        "first_token": lambda rows: rows[..., 0],
        "entropy": lambda rows: entropy(rows, base=2, axis=-1),
        "uniform_first_token": lambda rows: (rows[..., 0] > 0) / (rows > 0).sum(-1),
        "uniform_entropy": lambda rows: np.log2((rows > 0).sum(-1)),
    }.items():
        expected = np.mean([of_row(each).mean(-1) for each in patterns], axis=0)
        np.testing.assert_allclose(table[score], expected.ravel(), atol=1e-4, err_msg=score)


@pytest.mark.slow
@pytest.mark.parametrize("bos", [True, False])
def test_induction_on_texts_is_the_attention_to_earlier_followers_where_copying_is_right(bos):
    model, texts = random_model("gpt2"), ["~^~^~^|~^~|", "^|^|^^|~", "|^~"]
    tokenizer = Tokenizer(byte_level_tokenizer(), model.config)
    by_text = []
    for text in texts[:2]:  # the third has no repeat
        ids = tokenizer.encode(text, bos=bos)
        pattern, rows = np.asarray(captured(model, np.array([ids]), "pattern"))[:, 0], []
        for at in range(len(ids) - 1):
            followers = [key for key in range(1, at + 1) if ids[key - 1] == ids[at]]
            if {ids[key] for key in followers} == {ids[at + 1]}:
                rows.append([*pattern[:, :, at, followers].sum(-1).ravel(), len(followers) / (at + 1)])
        by_text.append(np.mean(rows, axis=0))
    *expected, uniform = np.mean(by_text, axis=0)
    table = heads(model, texts, tokenizer=tokenizer, bos=bos)["heads"]
    np.testing.assert_allclose(table.text_induction, expected, atol=1e-5)
    np.testing.assert_allclose(table.uniform_text_induction, uniform, atol=1e-6)


@pytest.mark.slow
def test_a_model_that_has_learned_recall_has_induction_heads_on_its_task(tmp_path):
    config = {
        "model": {"width": 32, "heads": 2, "ffn_width": 16},
        "data": {"task": "recall", "length": 16, "vocab_size": 17, "samples": 64},
        "training": {"steps": 800, "batch": 16},
        "measures": ["heads"],
    }
    trained = train(config, out=tmp_path)
    assert trained["summary"].accuracy[0] > 0.95
    assert trained["metrics"].best_text_induction.iloc[-1] > 0.5
    result = heads(tmp_path / "model", ["k0 v1 k2 v3"], max_length=4)  # these texts hold no repeat
    assert re.search(r"induction heads? \(1\.\d( and 1\.\d)?\) on its task's sequences", result.finding)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gpt2", "gpt-oss"])
def test_equal_attention_makes_no_sink_and_no_induction_head_in_short_or_repetitive_texts(case):
    model = Decoder(random_model(case).config, rngs=nnx.Rngs(0))
    tokenizer = Tokenizer(byte_level_tokenizer(), model.config)
    result = heads(model, [mark * 4 for mark in "~^|@#"], tokenizer=tokenizer, bos=False)
    table = result["heads"]
    assert (table.first_token + table.get("learned_sink", 0) > 0.3).all()
    assert (table.text_induction > 0.5).all() or case == "gpt-oss"  # its learned sink takes a share
    assert not table.sink.any()
    assert "has no induction head" in result.finding


@pytest.mark.hub
def test_gpt2_has_its_published_heads(from_hub, test_data):
    result = heads(from_hub("openai-community/gpt2"), TEXTS[:2])
    ours = result["heads"].set_index(["layer", "head"])
    published = pd.read_csv(test_data / "ioi/heads.csv").set_index(["layer", "head"])
    best = ours.induction.nlargest(5).index
    assert sorted(best) == [(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)]
    assert ours.previous_token.idxmax() == (4, 11)
    np.testing.assert_allclose(ours.induction[best], published.induction[best], atol=0.05)
    np.testing.assert_allclose(ours.previous_token, published.previous_token, atol=0.05)
    np.testing.assert_allclose(ours.duplicate_token, published.duplicate_token, atol=0.05)
    assert "5 induction heads" in result.finding


@pytest.mark.slow
def test_the_viewer_shows_the_chosen_heads_weights_with_tokens_as_text(result, tiny_folder):
    tokenizer = load_tokenizer(tiny_folder)
    tokens = np.array([tokenizer.encode(MARKUP)])
    pattern = np.asarray(captured(load_model(tiny_folder), tokens, "1.pattern"))[0, 4]
    with opened(result) as page:
        page.select_option("#attention-text", index=1)
        page.select_option("#attention-layer", index=1)
        page.click("#attention-heads button:nth-child(5)")
        labels = page.locator("#attention-pattern tbody th").all_text_contents()
        titles = page.eval_on_selector_all("#attention-pattern td", "cells => cells.map(each => each.title)")
        assert page.inner_text("#attention-reading") == "Head 1.4"
        assert page.locator("#attention img").count() == 0
    assert labels[0] == "BOS"
    assert "".join(labels[1:]).replace("␣", " ").replace("éé", "é") == MARKUP  # é is two tokens
    shown = [float(title.rpartition(" ")[2]) for title in titles]
    np.testing.assert_allclose(shown, pattern[np.tril_indices(len(pattern))], atol=0.007)


@pytest.mark.slow
def test_the_report_displays_well(result):
    assert_displays_well(result)


@pytest.mark.slow
def test_a_folder_shows_other_texts_without_being_another_run(tiny_folder, tmp_path):
    for show in (1, "0,2"):
        heads(tiny_folder, ["First.", "Second.", "Third."], show=show, out=tmp_path)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert ["Second." in page, "Third." in page] == [False, True]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"show": 64}, "text 64 is out of range: the texts are numbered 0-63"),
        ({}, {"max_length": 2.5}, "a whole number"),
        ({}, {"max_length": 0}, "--max-length must be 1 or more"),
        ({}, {"max_length": 1, "bos": False}, "a text needs two tokens"),
        ({"context": 5}, {}, "a context of 6 tokens"),
    ],
)
def test_what_cannot_be_scored_is_refused(changes, options, message):
    model = variant("llama", **changes)
    with pytest.raises(HeadwiseError, match=message):
        heads(model, tokenizer=Tokenizer(byte_level_tokenizer(), model.config), **options)
