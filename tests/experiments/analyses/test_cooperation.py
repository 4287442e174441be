import shutil

import numpy as np
import pandas as pd
import pytest
from browser import assert_displays_well
from command_line import in_this_process
from plain_coalitions import PlainGame
from planted import planted_model
from tiny import TEXTS, byte_level_tokenizer, each_prefix_once, random_model

from headwise.experiments import cooperation, heads, train
from headwise.models import HeadwiseError
from headwise.weights import Tokenizer, load_model, load_tokenizer

OPTIONS = {"layers": "all", "lengths": "1-5", "site": "head,kv-group", "interactions": True}


@pytest.fixture(scope="module")
def full(tiny_folder, tmp_path_factory):
    return cooperation(tiny_folder, TEXTS[:20], **OPTIONS, out=tmp_path_factory.mktemp("run"))


def on_planted(*ways, **options):
    model = planted_model(*ways)
    return cooperation(
        model, tokenizer=Tokenizer(byte_level_tokenizer(), model.config), lengths="1-8", **options
    )


@pytest.mark.slow
def test_the_folder_holds_the_documented_tables(full):
    columns = {
        "effects": "replace site text layer length kl_all kl_additive nonadditive",
        "cooperation": "replace site layer length ratio ci_low ci_high nonadditive_share verdict",
        "layers": "replace site layer lengths ratio ci_low ci_high nonadditive_share verdict",
        "transitions": "replace site layer verdict direction length",
        "shapley": "replace site layer length unit shapley ci_low ci_high",
        "damage": "replace site layer length removed damage ci_low ci_high share",
        "pairs": "replace site layer length unit other interaction ci_low ci_high",
    }
    for name, wanted in columns.items():
        assert (
            pd.read_csv(full.folder / f"{name}.csv").columns.tolist()[: len(wanted.split())] == wanted.split()
        )
    assert [len(full[name]) for name in ("effects", "shapley", "pairs")] == [
        2 * 2 * 20 * 10,
        20 * (6 + 2),
        20 * (15 + 1),
    ]


@pytest.mark.slow
def test_rows_belong_to_the_texts_and_units_that_they_name(full, tiny_folder):
    tokens = [load_tokenizer(tiny_folder).encode(text, bos=False)[:5] for text in TEXTS[:20]]
    game = PlainGame(load_model(tiny_folder), tokens, 1)
    chosen = "replace == 'mean' and site == 'head' and layer == 1"
    np.testing.assert_allclose(
        full["effects"].query(chosen).kl_additive, game.kl(game.added(range(6))).ravel(), atol=1e-5, rtol=1e-3
    )
    pair = full["pairs"].query(f"{chosen} and length == 5 and unit == 1 and other == 4").interaction.item()
    assert pair == pytest.approx(
        (game.kl(game.removed([1, 4])) - game.kl(game.added([1, 4])))[:, 4].mean(), abs=1e-5
    )


def test_the_scores_follow_from_the_effects_of_distinct_prefixes(full):
    keys = ["replace", "site", "layer", "length"]
    means = each_prefix_once(full["effects"], TEXTS).groupby(keys).mean()
    scores = full["cooperation"].set_index(keys).loc[means.index]
    np.testing.assert_allclose(scores.ratio, means.kl_all / means.kl_additive, rtol=1e-4)
    np.testing.assert_allclose(
        scores.nonadditive_share, means.nonadditive / (means.kl_all + means.kl_additive), rtol=1e-4
    )
    np.testing.assert_allclose(full["shapley"].groupby(keys).shapley.sum(), means.kl_all, rtol=1e-4)


def test_the_order_of_the_texts_changes_no_figure(full, tiny_folder):
    backward = cooperation(tiny_folder, TEXTS[:20][::-1], **OPTIONS)
    for name in ("cooperation", "shapley", "damage", "pairs", "transitions"):
        pd.testing.assert_frame_equal(backward[name], full[name], check_exact=True)


def test_it_resumes_without_computing_and_refuses_other_options(full, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("headwise.metrics.engine.sweep.run_compared_block", None)
    monkeypatch.setattr("headwise.experiments.runs.job.write_report", lambda *_: None)
    out = shutil.copytree(full.folder, tmp_path / "out")
    again = cooperation(tiny_folder, TEXTS[:20], **OPTIONS, orders="1", out=out)
    for name, table in full.tables.items():
        pd.testing.assert_frame_equal(again[name], table, check_exact=True)
    with pytest.raises(HeadwiseError, match="orders was 1, now 2"):
        cooperation(tiny_folder, TEXTS[:20], **OPTIONS, orders=2, out=out)


@pytest.mark.parametrize(
    ("ways", "words", "has_spare"),
    [
        (
            ["add"],
            "heads work alone, so that their effects simply add up. No abrupt change shows at input lengths "
            "of 3 to 7 tokens",
            None,
        ),
        (["all needed"], "heads need each other", False),
        (["any two"], "heads stand in for each other", True),
        (
            ["add", "any two"],
            "heads work alone below 4 tokens but stand in for each other from there on",
            True,
        ),
    ],
)
def test_the_finding_says_in_plain_words_what_was_planted(ways, words, has_spare):
    result = on_planted(*ways, replace="zero", orders="all")
    assert words in result.finding
    assert has_spare is None or (result["cooperation"].spare.iloc[-1] > 0) == has_spare


def test_a_change_too_early_for_a_step_is_not_denied():
    model = planted_model("all needed", "any two", from_length=2)
    tokenizer = Tokenizer(byte_level_tokenizer(), model.config)
    result = cooperation(model, tokenizer=tokenizer, lengths="1-8", replace="zero", orders=0)
    assert "work differently at different lengths. In layer 0 this shifts with length" in result.finding
    assert "abrupt change" not in result.finding


@pytest.mark.slow
def test_a_shared_opening_is_not_taken_for_heads_without_effect():
    result = on_planted("add", texts=[f"The way {text}" for text in TEXTS], replace="mean", orders=0)
    assert result["cooperation"].verdict[0] == "no effect"
    assert "heads work alone" in result.finding
    assert any("all texts are the same" in note for note in result.notes)
    assert "cannot be judged" in on_planted("add", texts=TEXTS[:1] * 20, replace="mean", orders=0).finding


@pytest.mark.slow
def test_the_last_layers_experts_add_by_construction_and_the_report_says_so():
    model = random_model("olmoe")
    tokenizer = Tokenizer(byte_level_tokenizer(), model.config)
    result = cooperation(
        model, TEXTS[:20], tokenizer=tokenizer, site="expert", layers=1, lengths="1-8", orders=0
    )
    assert set(result["cooperation"].verdict) == {"independent"}
    assert any("by construction" in note for note in result.notes)


@pytest.mark.slow
def test_trained_induction_heads_that_are_interchangeable_are_spare(tmp_path):
    config = {
        "model": {
            "width": 64,
            "layers": 2,
            "heads": 4,
            "ffn_width": 16,
            "tied_embeddings": False,
            "embedding_scale": 30.0,
            "qkv_bias": True,
        },
        "data": {"task": "induction", "length": 32},
        "training": {"steps": 800, "learning_rate": 0.005},
    }
    folder = train(config, out=tmp_path).folder / "model"
    assert (heads(folder)["heads"].query("layer == 1").induction > 0.5).all()
    model, tokenizer = load_model(folder), load_tokenizer(folder)
    tokens = np.array(
        [tokenizer.encode(text) for text in (folder / "held-out-texts.txt").read_text().splitlines()]
    )

    def accuracy(removed):
        edit = {"1.head_output": lambda outputs: outputs.at[:, :, np.array(removed)].set(0)}
        return (model(tokens[:, :-1], edit=edit).logits[:, 17:].argmax(-1) == tokens[:, 18:]).mean()

    assert min(accuracy([head]) for head in range(4)) > 0.9 > 0.3 > accuracy([0, 1, 2, 3])
    result = cooperation(folder, layers=1, lengths="17-31", orders="all")
    assert result["cooperation"].spare.min() >= 2


@pytest.mark.slow
def test_experts_are_units_too_and_no_orders_means_no_shapley_values():
    model = random_model("olmoe")
    tokenizer = Tokenizer(byte_level_tokenizer(), model.config)
    result = cooperation(model, TEXTS[:6], tokenizer=tokenizer, site="expert", lengths=2, orders=0)
    assert list(result.tables) == ["effects", "cooperation", "layers", "transitions", "texts"]
    assert result["cooperation"].units.tolist() == [model.config.experts.count] * 2
    assert "the experts" in result.finding


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"texts": ["One text."], "replace": "zero"}, {"texts": ["A", "A", "Longer than those."], "bos": False}],
)
def test_few_texts_give_no_verdict_and_still_a_report(tiny_folder, tmp_path, options):
    result = cooperation(tiny_folder, **options, interactions=True, out=tmp_path)
    assert set(result["cooperation"].verdict) <= {"undecided", "no effect"}
    assert "cannot be judged from these texts" in result.finding
    assert any("There is no interval" in note for note in result.notes)
    assert (tmp_path / "figures/verdicts.png").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"texts": ["One text."]}, "with one, use --replace zero"),
        ({"texts": ["A", "Longer than that."], "lengths": 4}, "the second longest has 1 token"),
        ({"replace": "median"}, "unknown replacement 'median'"),
        ({"replace": []}, "at least one replacement"),
        ({"site": []}, "at least one site"),
        ({"orders": "some"}, "orders must be a whole number"),
        ({"orders": 10**6}, "from 0 to 1,000"),
        ({"site": "expert"}, "no experts"),
    ],
)
def test_bad_options_are_refused_before_a_folder_is_made(tiny_folder, tmp_path, options, message):
    with pytest.raises(HeadwiseError, match=message):
        cooperation(tiny_folder, **options, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_command_passes_its_options_on(tiny_folder, tmp_path):
    process = in_this_process("cooperation", str(tiny_folder), "--orders", "-3", cwd=tmp_path)
    assert (process.returncode, "orders must be" in process.stderr) == (2, True)


@pytest.mark.slow
def test_the_report_displays_well_and_opens_with_the_map(full):
    assert_displays_well(full)
    page = (full.folder / "report.html").read_text("utf-8")
    assert page.index("</h1>") < page.index("Figure: Verdicts by layer and length") < page.index("<li>")
