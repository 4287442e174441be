"""`patch`, `lens` and `generate` as a user calls them. The arithmetic is tested in `tests/metrics`."""

import numpy as np
import pandas as pd
import pytest
from browser import assert_displays_well, opened
from command_line import assert_refused, in_this_process
from plain_patching import PlainPair, run
from scipy.special import log_softmax
from tiny import byte_level_tokenizer, sentencepiece_tokenizer, variant

from headwise.experiments import generate, lens, patch
from headwise.experiments.analyses.patching import tables
from headwise.experiments.inputs.prompt_pairs import read_pairs
from headwise.metrics import PromptPair
from headwise.models import HeadwiseError
from headwise.weights import Tokenizer, load_model, load_tokenizer

PAIRS = [
    (f"the {first} of the", f"the {second} of the", "a", "the")
    for first, second in ("ab", "cs", "wo", "ft", "sw", "bc")
]
UNEQUAL = [("the a b of the", "the c of the", "a", "the"), ("a of", "b of", "a", "the")]
MARKUP = "=<img src=x> $x$"


def encoded(folder, pair):
    tokenizer = load_tokenizer(folder)
    return PromptPair(
        *(tokenizer.encode(text, bos=False) for text in (*pair[:2], *(f" {word}" for word in pair[2:])))
    )


def written(folder, text, name="pairs.csv"):
    (folder / name).write_text(text, "utf-8")
    return folder / name


@pytest.mark.slow
def test_restored_is_the_mean_effect_over_the_mean_gap_and_copies_count_once(tiny_folder):
    result = patch(tiny_folder, [*PAIRS, PAIRS[0]], site="k,residual", direction="corrupt", by_position=True)
    table, model = result["patching"], load_model(tiny_folder)
    assert {"site", "layer", "unit", "position", "effect", "restored", "ci_low", "ci_high"} <= set(table)
    plain = [PlainPair(model, encoded(tiny_folder, pair), "corrupt") for pair in PAIRS]
    length = len(plain[0].own)
    assert len(table) == 2 * (2 + 1) * length  # two KV heads, and the stream

    effects = np.array([each.effect("k", 0, 1, -3) for each in plain])
    gaps = np.array([each.intact(each.donor) - each.intact(each.own) for each in plain])
    where = f"site == 'k' and layer == 0 and unit == 1 and position == {length - 3}"
    row = table.query(where).iloc[0]
    assert row.token == " a → b"
    np.testing.assert_allclose(
        [row.effect, row.restored], [effects.mean(), effects.mean() / gaps.mean()], rtol=2e-3
    )
    np.testing.assert_allclose(result["effects"].query(where).effect, [*effects, effects[0]], atol=2e-5)
    np.testing.assert_allclose(result["pairs"].gap, [*gaps, gaps[0]], atol=2e-5)
    assert (table[table.position < length - 3].effect == 0).all()
    assert any("counts once" in note for note in result.notes)


@pytest.mark.slow
def test_prompts_of_unequal_length_count_from_the_end_and_show_what_is_aligned(tiny_folder):
    result, model = patch(tiny_folder, UNEQUAL, site="residual", by_position=True), load_model(tiny_folder)
    first_layer = result["patching"].query("layer == 0").set_index("position")
    assert first_layer.index.max() == -1
    assert first_layer.pairs[[-1, -2, -3]].tolist() == [2, 2, 1]  # " c" has no counterpart
    plain = [PlainPair(model, encoded(tiny_folder, pair)) for pair in UNEQUAL]
    expected = [np.mean([each.effect("residual", layer) for each in plain]) for layer in (0, 1)]
    np.testing.assert_allclose(result["aligned"].effect, expected, atol=2e-5)


@pytest.mark.slow
def test_an_estimate_keeps_its_column_and_is_checked_on_the_largest_and_on_a_sample(tiny_folder, tmp_path):
    options = {"site": "neuron", "by_position": True}
    result = patch(tiny_folder, PAIRS, method="attribution", check=4, out=tmp_path, **options)
    table, exact = result["patching"], patch(tiny_folder, PAIRS, **options)["patching"]
    unchecked = patch(tiny_folder, PAIRS, method="attribution", check=0, **options)["patching"]
    pd.testing.assert_series_equal(table.restored, unchecked.restored)
    checked = table.dropna(subset="checked")
    assert set(checked[checked.checked == "largest"].index) == set(table.restored.abs().nlargest(4).index)
    assert (checked.checked == "random").sum() == 4
    np.testing.assert_allclose(checked.exact_effect, exact.effect[checked.index], atol=1e-5)
    errors = (checked.restored - checked.exact_restored).abs().groupby(checked.checked).mean()
    np.testing.assert_allclose(result["checks"].mean_error, errors)
    assert "estimated by one gradient" in result.finding
    assert_displays_well(result)


def test_a_long_table_of_effects_keeps_the_largest_and_says_so(tiny_folder, monkeypatch):
    monkeypatch.setattr(tables, "MOST_EFFECTS", 3 * len(PAIRS))
    result = patch(tiny_folder, PAIRS)
    kept = result["effects"].groupby(["layer", "unit"]).effect.mean().abs()
    np.testing.assert_allclose(sorted(kept), sorted(result["patching"].effect.abs())[-3:], rtol=1e-4)
    assert any("only the largest" in note for note in result.notes)


@pytest.mark.slow
def test_gaps_that_cancel_give_effects_but_no_shares(tiny_folder, tmp_path):
    clean, corrupted, *words = PAIRS[0]
    result = patch(
        tiny_folder, [PAIRS[0], (corrupted, clean, *words)], method="integrated", steps=2, out=tmp_path
    )
    assert "near 0" in result.finding
    assert result["patching"].restored.isna().all()
    assert result["patching"].effect.abs().max() > 0


def test_a_position_that_one_odd_pair_has_gets_no_share_and_no_headline(tiny_folder):
    model = load_model(tiny_folder)

    def with_gap(pair, sign):
        plain = PlainPair(model, encoded(tiny_folder, pair))
        return (
            pair
            if sign * (plain.intact(plain.donor) - plain.intact(plain.own)) > 0
            else (*pair[1::-1], *pair[2:])
        )

    odd = with_gap(("a of of of of of the", "b of of of of of the", "a", "the"), -1)
    result = patch(
        tiny_folder, [*(with_gap(pair, 1) for pair in PAIRS), odd], site="residual", by_position=True
    )
    alone = result["patching"].query("pairs == 1")
    assert alone.effect.abs().max() > 0.01
    assert alone.restored.isna().all()
    assert not set(alone.position) & set(result.table.position)
    tokens = result["patching"].query("layer == 0").token
    assert "".join(each.partition(" →")[0] for each in tokens) == f"<s>{odd[1]}"


def test_patches_that_change_nothing_have_no_winner(tiny_folder):
    assert "none of the keys" in patch(tiny_folder, UNEQUAL[:1], site="k", layers=0).finding


@pytest.mark.slow
def test_white_space_from_python_is_kept_and_no_space_is_added_to_it(tiny_folder):
    tokenizer, model = load_tokenizer(tiny_folder), load_model(tiny_folder)
    for pair in (("a of\n", "b of\n", "a"), ("a of", "b of", " the"), ("a of", "b of", "\n")):
        plain = PlainPair(
            model, PromptPair(*(tokenizer.encode(each, bos=False) for each in pair)), metric="log-prob"
        )
        score = patch(tiny_folder, [pair], site="residual", layers=1)["pairs"].clean_metric[0]
        assert score == pytest.approx(plain.intact(plain.donor), abs=1e-4)


def test_without_a_foil_a_whole_answer_is_scored(tiny_folder):
    pair = ("the a of", "the b of", "harbour")
    result, tokens = patch(tiny_folder, [pair], layers=1), encoded(tiny_folder, pair)
    assert len(tokens.answer) > 1
    plain = PlainPair(load_model(tiny_folder), tokens, metric="log-prob")
    assert result["pairs"].clean_metric[0] == pytest.approx(plain.intact(plain.donor), abs=1e-4)
    assert result.run["options"]["metric"] == "log-prob"


def test_an_answer_gets_one_space_from_a_tokenizer_that_adds_its_own():
    model, backend = variant("llama"), sentencepiece_tokenizer()
    result = lens(model, pairs=[("the", "of", "a", "the")], tokenizer=Tokenizer(backend, model.config))
    logits = run(model, [0, backend.token_to_id("▁the")])[0][1]
    expected = logits[backend.token_to_id("▁a")] - logits[backend.token_to_id("▁the")]
    assert result["pairs"].attributed[0] == pytest.approx(expected, abs=2e-5)


@pytest.mark.slow
def test_every_site_of_a_mixture_and_of_an_hourglass_has_its_own_units():
    for model, site, counts in (
        (variant("qwen2-moe-mixed-fused"), "expert,routing", None),
        (variant("llama", ffn_depth=2), "ffn_hidden", {"neuron": 80, "neuron-1": 80}),
    ):
        config = model.config
        layers = len(config.sparse_layers)
        counts = counts or {"expert": layers * config.experts.count, "routing": layers}
        tokenizer = Tokenizer(byte_level_tokenizer(), config)
        table = patch(model, PAIRS, site=site, method="attribution", check=0, tokenizer=tokenizer)["patching"]
        assert table.site.value_counts().to_dict() == counts


def test_garden_paths_become_pairs_up_to_their_critical_word(tiny_folder, tmp_path):
    path = written(
        tmp_path,
        "item,type,garden_path,control\n"
        '1,NPZ,As he ate the fish *swam* off.,"As he ate, the fish *swam* off."\n'
        "2,NPZ,As he ate *swam* off.,As he ate it all *swam* off.\n"
        "3,other,*Boats* sink.,The *Boats* sink.\n",
    )
    result = patch(tiny_folder, path, site="residual")
    assert result["pairs"][["clean", "corrupted", "answer", "item"]].to_numpy().tolist() == [
        ["As he ate, the fish", "As he ate the fish", "swam", "1"]
    ]
    left_out = [note for note in result.notes if note.startswith("Left out")]
    assert ["row 4" in left_out[0], "row 3" in left_out[1]] == [True, True]
    assert {pair.type for pair in read_pairs("garden-path", types="Noun_Verb").pairs} == {"noun_verb"}


def test_a_saved_sheet_and_a_data_frame_give_the_pairs_of_a_list(tmp_path):
    frame = pd.DataFrame(PAIRS, columns=["clean", "corrupted", "answer", "foil"])
    sheet = "My pairs;;;\n" + frame.rename(columns=str.title).to_csv(sep=";", index=False).replace(
        ";a;", ";a ;"
    )
    for source in (frame, written(tmp_path, "\ufeff" + sheet)):
        assert [pair[:4] for pair in read_pairs(source).pairs] == PAIRS


@pytest.mark.slow
def test_the_command_runs_without_a_file_and_resumes(tiny_folder, tmp_path):
    command = ("patch", tiny_folder, "--into", "q:1.0,1.3,v:1.1", "--out", tmp_path / "run")
    first = in_this_process(*command)
    assert first.returncode == 0, first.stderr
    assert "splits some answers" in first.stdout
    table = (tmp_path / "run" / "patching.csv").read_text()
    assert set(pd.read_csv(tmp_path / "run" / "patching.csv").layer) == {0}
    assert in_this_process(*command).stdout == first.stdout
    assert (tmp_path / "run" / "patching.csv").read_text() == table


@pytest.mark.slow
def test_users_text_stays_text(tiny_folder, tmp_path):
    pairs = [(f"{MARKUP} a of", f"{MARKUP} b of", "a", "the")]
    for name, result in {
        "patch": patch(tiny_folder, pairs, site="residual,head", by_position=True, out=tmp_path / "patch"),
        "lens": lens(tiny_folder, pairs=pairs, out=tmp_path / "lens"),
    }.items():
        assert f"'{MARKUP}" in (tmp_path / name / "pairs.csv").read_text("utf-8")
        assert_displays_well(result)
        with opened(result) as page:
            assert page.locator("img[src=x]").count() == 0


HEADER = "clean,corrupted,answer,foil\n"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (HEADER + "a of,b of,a,the\na of,a of,a,the", {}, "row 3: the two prompts have the same tokens"),
        (HEADER + "a of,b of,harbour,the", {}, "row 2: logit-diff needs an answer and a foil of one token"),
        (HEADER + "a of,b of,a,a", {}, "the same token"),
        (HEADER + "a of,b of,a,the\nc of,b of,a,", {}, "row 3: column 'foil' is empty"),
        (HEADER + "a of,b c the,a,the", {}, "end in different tokens"),
        (HEADER + "a of,b c of,a,the", {"method": "integrated"}, "need equal lengths"),
        (HEADER + "a of,b c of,a,the", {"site": "head,pattern"}, "need equal lengths"),
        (HEADER + "a " * 200 + "a,b,a,the", {}, "row 2: the model's context holds only 127"),
        (HEADER + "#NAME?,b,a,the", {}, "spreadsheet error"),
        ("clean,corrupted\na,b", {}, "no column 'answer'"),
        ("clean,answer\na,b", {}, "no column 'corrupted'"),
        ("first,second\na,b", {}, "no columns 'clean' and 'corrupted' among"),
        (None, {"site": "heads"}, "unknown site 'heads'"),
        (None, {"site": "expert"}, "the model has no experts"),
        (None, {"into": "9.6"}, "cannot read --into"),
        (None, {"into": "q:0.1"}, "a sender in a layer below"),
        (None, {"into": "q:1.9"}, "no receiver q:1.9"),
        (None, {"into": "logits", "method": "attribution"}, "needs --method exact"),
        (None, {"metric": "kl", "direction": "corrupt", "method": "attribution"}, "every gradient is 0"),
        (None, {"types": "NPZ"}, "needs a column 'type'"),
        (None, {"contrast": "a-b"}, "--contrast is for a file of garden-path stimuli"),
    ],
)
def test_bad_pairs_and_options_are_refused_before_any_folder_is_made(
    content, options, message, tiny_folder, tmp_path
):
    with pytest.raises(HeadwiseError, match=message):
        patch(tiny_folder, content and written(tmp_path, content), out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_the_lens_ends_at_the_models_own_prediction_of_each_next_token(tiny_folder):
    texts = ["the a of the", "of a"]
    result, model = lens(tiny_folder, texts), load_model(tiny_folder)
    expected = []
    for tokens in (load_tokenizer(tiny_folder).encode(text) for text in texts):
        bits = log_softmax(run(model, tokens)[0], axis=-1) / np.log(2)
        expected.append(bits[np.arange(len(tokens) - 1), tokens[1:]])
    last = result["lens"].query("layer == 1")
    assert "".join(last.target) == "".join(texts)
    np.testing.assert_allclose(last.log_prob, np.concatenate(expected), atol=2e-5)
    mean = result["layers"].query("measure == 'log_prob' and layer == 1")["mean"].item()
    assert mean == pytest.approx(np.mean([each.mean() for each in expected]), abs=2e-5)
    assert result["attribution"].attribution.sum() == pytest.approx(
        result["texts"].attributed.mean(), abs=2e-5
    )


def test_the_lens_refuses_an_answer_of_several_tokens_by_its_row(tiny_folder):
    with pytest.raises(HeadwiseError, match="row 2: the lens reads one token"):
        lens(tiny_folder, pairs=[PAIRS[0], ("a", "b", "harbour", "a")])


@pytest.mark.slow
def test_generate_prints_the_continuation_with_heads_zeroed(tiny_folder, tmp_path):
    model, tokenizer = load_model(tiny_folder), load_tokenizer(tiny_folder)
    tokens, mask = tokenizer.encode("the a"), np.zeros((16, 6, 8), bool)
    mask[:, [1, 4]], start = True, len(tokens)
    for _ in range(6):
        logits = run(model, tokens, {"0.head_output": (mask, np.zeros(mask.shape, np.float32))})[0]
        tokens.append(logits[len(tokens) - 1].argmax())
    expected = tokenizer.decode(tokens[start:])
    assert generate(tiny_folder, "the a", max_new_tokens=6, zero_heads="0.1,0.4") == expected
    assert (intact := generate(tiny_folder, "the a", max_new_tokens=6)) != expected
    assert in_this_process("generate", tiny_folder, "the a", "--max-new-tokens", 6).stdout == intact + "\n"
    assert_refused(
        in_this_process("generate", tiny_folder, "a", "--top-k", 3, cwd=tmp_path), "give a temperature"
    )


def test_the_finding_says_which_layers_were_patched_and_a_note_shows_a_whole_pair(tiny_folder):
    result = patch(tiny_folder, [("the a of the", "the c of the", "a", "the")], layers=1)
    assert "the most among the head outputs of layer 1." in result.finding
    assert any(
        "“the a of the” calls for “a” and not “the”. The corrupted one is “the c of the”." in note
        for note in result.notes
    )
