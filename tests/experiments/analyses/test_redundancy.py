import json

import numpy as np
import pandas as pd
import pytest
from browser import assert_displays_well
from plain_coalitions import PlainGame
from planted import planted_model
from tiny import TEXTS, checkpoint_folder, each_prefix_once

from headwise.experiments import redundancy
from headwise.models import HeadwiseError
from headwise.weights import load_model, load_tokenizer


@pytest.fixture(scope="module")
def full(tiny_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return redundancy(
        tiny_folder, TEXTS[:16], layers="all", lengths="1-6", site="all", baselines="all", out=out
    )


@pytest.mark.slow
def test_the_folder_holds_the_documented_tables_figures_and_record(full):
    columns = {
        "effects": "site text layer length unit kl loss token_loss",
        "redundancy": "site effect layer length texts score ci_low ci_high score_max",
        "transitions": "site effect layer verdict direction length length_low length_high ratio ratio_low",
    }
    for name, wanted in columns.items():
        assert (
            pd.read_csv(full.folder / f"{name}.csv").columns.tolist()[: len(wanted.split())] == wanted.split()
        )
    assert len(full["effects"]) == 16 * 2 * 6 * (7 + 3 + 7)
    assert set(full["baselines"].baseline) == {"untrained", "shuffled"}
    record = json.loads((full.folder / "run.json").read_text())
    assert (record["headwise_run_format"], record["complete"], record["options"]["layers"]) == (
        2,
        True,
        "0-1",
    )
    assert {"figures/redundancy.png", "figures/layer-by-head.pdf"} < set(record["files"])
    assert all((full.folder / name).stat().st_size for name in record["files"])


def test_the_scores_follow_from_the_effects_table(full):
    effects = each_prefix_once(full["effects"], TEXTS).melt(
        ["site", "text", "layer", "length", "unit"], var_name="effect"
    )
    means = effects.assign(value=effects.value.abs(), whole=effects.unit == "all").pivot_table(
        "value", ["site", "effect", "layer", "length"], "whole"
    )
    scores = full["redundancy"].set_index(means.index.names).score
    np.testing.assert_allclose(scores[means.index], means[True] / means[False], rtol=1e-5)


@pytest.mark.slow
def test_the_additive_null_is_what_plain_calls_predict_over_the_mean_single_effect(tiny_folder):
    model, tokenizer, texts = load_model(tiny_folder), load_tokenizer(tiny_folder), [TEXTS[1], TEXTS[0]]
    scores = redundancy(tiny_folder, texts, layers="all", lengths="2-3", site="head,kv-group")["redundancy"]
    tokens = [tokenizer.encode(text, bos=False)[:3] for text in texts]
    for (site, layer), rows in scores.query("effect == 'kl'").groupby(["site", "layer"]):
        game = PlainGame(model, tokens, layer, site=site, replace="zero")
        single = np.mean([game.kl(game.removed([unit])) for unit in range(game.units)], axis=(0, 1))
        expected = game.kl(game.added(range(game.units))).mean(0) / single
        np.testing.assert_allclose(rows.additive_null, expected[1:], rtol=1e-3)


def test_r_lies_on_its_null_for_every_effect_where_heads_add(tiny_folder):
    options = {"tokenizer": load_tokenizer(tiny_folder), "lengths": "1-3", "site": "head"}
    adding, standing_in = (
        redundancy(planted_model(way), TEXTS[:8], **options)["redundancy"] for way in ("add", "any two")
    )
    np.testing.assert_allclose(adding.score, adding.additive_null, rtol=1e-3)
    assert (standing_in.score > 1.5 * standing_in.additive_null)[standing_in.effect == "kl"].all()


def test_both_baselines_differ_from_the_model(full):
    for _, rows in full["baselines"].groupby("baseline"):
        assert not np.allclose(rows.numerator, full["redundancy"].numerator, rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("replace", ["zero", "mean", "resample"])
def test_the_order_of_the_texts_changes_nothing(tiny_folder, replace):
    texts = [text[: 8 + 3 * index] for index, text in enumerate(TEXTS[:20])]
    first, second = (
        redundancy(tiny_folder, each, lengths="1-8", replace=replace, baselines="shuffled")
        for each in (texts, texts[::-1])
    )
    for table in ("redundancy", "transitions", "baselines"):
        pd.testing.assert_frame_equal(first[table], second[table], check_exact=True)
    np.testing.assert_array_equal(
        first["effects"].query("text == 3").kl, second["effects"].query("text == 16").kl
    )


def test_a_loaded_model_gives_what_its_folder_does(tiny_folder):
    named = redundancy(tiny_folder, TEXTS[:2], lengths=[1, 3])
    loaded = redundancy(
        load_model(tiny_folder), TEXTS[:2], lengths=[1, 3], tokenizer=load_tokenizer(tiny_folder)
    )
    pd.testing.assert_frame_equal(named["effects"], loaded["effects"])


@pytest.mark.slow
def test_one_short_text_without_bos_leaves_gaps_with_reasons_and_still_reports(tiny_folder, tmp_path):
    result = redundancy(tiny_folder, ["a"], bos=False, out=tmp_path)
    assert result["effects"].kl.notna().all()
    assert result["effects"].loss.isna().all()
    assert result["transitions"].verdict.isna().all()
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Lengths stop at 1" in page
    assert "too few texts for an interval" in page


@pytest.mark.slow
def test_a_site_with_one_unit_has_no_score_and_the_report_says_why(tmp_path):
    model = checkpoint_folder(tmp_path / "model", "llama-mqa-tied", tokenizer=True)
    result = redundancy(model, TEXTS[:6], site="kv-group", lengths="1-4", out=tmp_path / "out")
    assert result["redundancy"].score.isna().all()
    assert "the site has one unit" in result.finding


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "0-99999999999"}, "layer 99999999999 is out of range: the model has layers 0-1"),
        ({"layers": -1}, "layer -1 is out of range"),
        ({"layers": "first"}, "write a list as 0,5,11"),
        ({"lengths": "8-1"}, "cannot read"),
        ({"lengths": 0}, "length 0 is out of range"),
        ({"lengths": 128, "texts": [" ".join(TEXTS)]}, "context holds 1-127 text tokens after BOS"),
        ({"lengths": "1-8", "texts": ["a"]}, "the longest text has 1 token"),
        ({"site": "heads"}, "unknown site 'heads'; choose from head, kv-group, channels"),
        ({"replace": "mean", "texts": ["one"]}, "at least two texts"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_options_are_refused_before_weights_load_or_files_appear(options, message, tmp_path):
    model = checkpoint_folder(tmp_path / "model", "llama", tokenizer=True)
    (model / "model.safetensors").unlink()
    with pytest.raises(HeadwiseError, match=message):
        redundancy(model, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_job_that_cannot_fit_is_refused_with_its_estimate(tmp_path):
    model = checkpoint_folder(tmp_path, "llama", tokenizer=True, hidden_size=10**6, intermediate_size=10**7)
    with pytest.raises(HeadwiseError, match=r"needs about [\d,.]+ GB \(weights 240,"):
        redundancy(model)


@pytest.mark.hub
def test_the_packaged_texts_number_64_and_reach_32_tokens(from_hub):
    tokenizer = load_tokenizer(from_hub("openai-community/gpt2"))
    assert len(set(TEXTS)) == 64
    assert min(len(tokenizer.encode(text, bos=False)) for text in TEXTS) >= 32


@pytest.mark.hub
@pytest.mark.published
def test_gpt2_gives_the_known_scores_on_long_sentences(from_hub, test_data):
    texts = (test_data / "corpus" / "long_sentences.txt").read_text("utf-8").splitlines()[:48]
    gpt2 = from_hub("openai-community/gpt2")
    result, tokenizer = redundancy(gpt2, texts, lengths="1,2,4,8,16"), load_tokenizer(gpt2)
    tokens = [tuple(tokenizer.encode(text, bos=False)) for text in texts]
    effects = result["effects"]
    effects["prefix"] = [tokens[text][:n] for text, n in zip(effects.text, effects["length"], strict=True)]
    known = {  # with every text counted, though only 29 differ in their first token
        ("head", "kl"): [0.9, 2.7, 1.0, 0.8, 0.7],
        ("head", "loss"): [1.5, 1.3, 1.8, 1.4, 0.9],
        ("channels", "loss"): [10.1, 12.9, 21.4, 41.5, 76.0],
    }

    def ratios(rows, effect):
        means = rows[effect].astype(float).abs().groupby([rows.unit == "all", rows["length"]]).mean()
        return means[True] / means[False]

    for (site, effect), values in known.items():
        rows = effects[effects.site == site]
        assert ratios(rows, effect).round(1).tolist() == values
        scores = result["redundancy"].groupby(["site", "effect"]).get_group((site, effect)).score
        np.testing.assert_allclose(
            scores, ratios(rows.drop_duplicates(["prefix", "unit"]), effect), rtol=1e-4
        )


@pytest.mark.slow
def test_the_report_displays_well(tiny_folder, tmp_path):
    assert_displays_well(redundancy(tiny_folder, TEXTS[:6], lengths="1-4", out=tmp_path))


def test_texts_that_are_the_same_once_cut_are_resampled_alike_in_any_order(tiny_folder):
    texts = ["The old man rows", "The old man sings", "A boat", "Rain fell"]
    first, second = (
        redundancy(tiny_folder, own, lengths="1-2", site="head", replace="resample")["effects"]
        for own in (texts, texts[::-1])
    )
    np.testing.assert_allclose(first.query("text == 0").kl, second.query("text == 3").kl, atol=1e-6)


@pytest.mark.slow
def test_ffn_blocks_and_experts_are_sites_where_a_layer_has_them(tmp_path):
    model = checkpoint_folder(tmp_path / "model", "qwen2-moe-mixed-fused", tokenizer=True)
    config = load_model(model).config
    layers = {"expert": config.sparse_layers[0], "ffn": config.experts.dense_layers[0]}
    for site, units in [("expert", config.experts.count), ("ffn", config.heads)]:
        result = redundancy(
            model, TEXTS[:6], layers=layers[site], site=site, lengths="1-3", out=tmp_path / site
        )
        assert list(result["effects"].unit.unique()) == [*map(str, range(units)), "all"]
        assert result["redundancy"].query("effect == 'kl'").score.notna().all()
        assert f"removing {dict(ffn='blocks of neurons', expert='experts')[site]} cuts" in (
            tmp_path / site / "report.html"
        ).read_text("utf-8")
    for options, message in [
        ({"site": "ffn", "layers": layers["expert"]}, "has experts in place of an FFN"),
        ({"site": "expert", "layers": layers["ffn"]}, "has no experts; the site expert is in layers"),
        ({"site": "expert", "layers": layers["expert"], "replace": "resample"}, "use zero or mean"),
    ]:
        with pytest.raises(HeadwiseError, match=message):
            redundancy(model, TEXTS[:2], **options, out=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    every = redundancy(model, TEXTS[:2], site="expert", layers="all", lengths=1)
    assert set(every["effects"].layer) == set(config.sparse_layers)
    assert any("no experts, and" in note for note in every.notes)


def test_all_sites_are_those_of_attention_and_the_ffn_can_join_them(tiny_folder):
    sites = redundancy(tiny_folder, TEXTS[:2], lengths=1, site="ffn,all")["effects"].site
    assert list(sites.unique()) == ["head", "kv-group", "channels", "ffn"]
