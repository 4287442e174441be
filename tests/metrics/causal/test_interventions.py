from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from plain_interventions import PlainRuns, check_random_variants
from scipy.special import log_softmax
from tiny import random_model, variant

from headwise.metrics import Ablation, Intervention, OtherRun, ablation_sweep, intervention_sweep
from headwise.metrics.engine import planning, replacements, sweep
from headwise.models import HeadwiseError, site_names

MODELS = {
    "MHA": partial(variant, "gpt2", layers=2),
    "GQA": partial(variant, "qwen2-window", layers=2, window=4),
    "gated": partial(variant, "llama", attention_gate="head", ffn_depth=2),
    "MoE": partial(variant, "qwen2-moe-mixed-fused", layers=2),
    "parallel": partial(variant, "neox", layers=2),
}
TEXTS = [[5, 9, 2, 7, 40], [3, 1, 8], [11, 12, 13, 14, 15]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "seed"),
    [("MHA", 0), ("MHA", 11), ("GQA", 3), ("GQA", 4), ("gated", 6), ("MoE", 9), ("MoE", 10), ("parallel", 1)],
)
def test_random_sets_of_interventions_equal_edits_of_a_plain_call(kind, seed, monkeypatch):
    if seed % 4 == 0:  # so that late and early changes run in rows of different sizes
        monkeypatch.setattr(planning, "COMPILATION_COST", 0)
    check_random_variants(MODELS[kind](), seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sites"),
    [
        ("parallel", ["head_output"]),
        ("gated", ["k", "ffn_hidden_1"]),
        ("MoE", ["expert_output"]),
        ("MHA", ["pattern"]),
    ],
)
def test_what_comes_before_the_first_site_is_shared_correctly(kind, sites):
    check_random_variants(MODELS[kind](), 1, sites=sites)


@pytest.mark.slow
def test_each_built_in_metric_is_its_formula_with_each_texts_own_answer():
    model, cut = (
        random_model("llama"),
        [Intervention("head_output", layers=[0], units=[1, 4], positions=slice(2, None))],
    )
    plain, rows = PlainRuns(model, TEXTS, 0), np.arange(3)
    answers, foils = np.array([7, 8, 9]), np.array([1, 2, 3])
    run = partial(intervention_sweep, model, TEXTS, [cut], bos=0, data={"answer": answers, "foil": foils})
    logits = plain.logits(cut)
    last = logits[rows, plain.lengths - 1]
    np.testing.assert_allclose(
        run(metric="logit-diff", at=-1)[:, 0], last[rows, answers] - last[rows, foils], atol=1e-5
    )
    bits = log_softmax(last, -1)[rows, answers] / np.log(2)
    np.testing.assert_allclose(run(metric="log-prob", at=-1)[:, 0], bits, atol=1e-5)
    rise = (log_softmax(plain.logits([]), -1) - log_softmax(logits, -1)) / np.log(2)
    rise = np.take_along_axis(rise, np.roll(plain.tokens, -1, 1)[..., None], -1)[..., 0]
    rise[np.arange(6) >= plain.lengths[:, None] - 1] = np.nan
    np.testing.assert_allclose(run(metric="loss")[:, 0], rise, atol=1e-5)
    np.testing.assert_allclose(run(metric="loss", at=-2)[:, 0], rise[rows, plain.lengths - 2], atol=1e-5)


def test_values_can_come_from_another_model():
    model = random_model("llama")
    other = jax.tree.map(lambda weights: weights * 0.8, model)
    stitched = [Intervention("residual_post", layers=[0], value=OtherRun(model=other))]
    got = intervention_sweep(model, TEXTS[::2], [stitched], bos=0, metric=lambda _, logits, data: logits[3])
    np.testing.assert_allclose(got[:, 0], PlainRuns(model, TEXTS[::2], 0).logits(stitched)[..., 3], atol=1e-5)


def test_equal_other_runs_are_run_once(monkeypatch):
    passes, run_packs = [], replacements.run_packs
    monkeypatch.setattr(replacements, "run_packs", lambda *each: passes.append(1) or run_packs(*each))
    patches = [Intervention("q", units=head, value=OtherRun(texts=TEXTS[::-1])) for head in range(4)]
    intervention_sweep(random_model("llama"), TEXTS, patches, bos=0, at=-1)
    assert len(passes) == 1


def test_positions_mean_the_same_in_any_type_of_integer():
    forms = [[1, 3], (jnp.array(1), jnp.array(3)), jnp.array([[1, 3], [1, 3]]), slice(1, 4, 2), [[1], [3]]]
    variants = (Intervention("head_output", positions=each) for each in forms)
    kl = intervention_sweep(random_model("llama"), TEXTS[:2], variants, bos=0, at=(-1, 3))
    assert np.isclose(kl, kl[:, :1]).all(0).tolist() == [True, True, True, True, False]


@pytest.mark.slow
def test_a_mean_is_unknown_only_from_where_one_text_is_left():
    early, late = (Intervention("v", value="mean", positions=each) for each in (1, slice(1, None)))
    run = partial(intervention_sweep, random_model("llama"), TEXTS[:2], [early, late], bos=0)
    assert np.isnan(run()[0]).tolist() == [[False] * 6, [False] * 4 + [True] * 2]
    assert np.isnan(run(at=-1)).tolist() == [[False, True], [False, False]]


@pytest.mark.slow
@pytest.mark.parametrize("replace", ["zero", "mean"])
@pytest.mark.parametrize(("kind", "site"), [("gated", "ffn"), ("MoE", "expert")])
def test_ablating_ffn_blocks_and_experts_equals_a_plain_call(kind, site, replace):
    model = MODELS[kind]()
    config, plain = model.config, PlainRuns(model, TEXTS, 0)
    layer = config.sparse_layers[0] if site == "expert" else 0
    block = np.array_split(np.arange(config.ffn_width), config.heads)[2]
    names, units = (["expert_output"], 2) if site == "expert" else (["ffn_hidden", "ffn_hidden_1"], block)
    kl = ablation_sweep(
        model, TEXTS, [Ablation(site, 2), Ablation(site)], layers=[layer], bos=0, replace=replace
    ).kl
    for index, chosen in enumerate([units, None]):
        cuts = [Intervention(name, layers=[layer], units=chosen, value=replace) for name in names]
        p, q = (log_softmax(plain.logits(each), -1) for each in ([], cuts))
        wanted = np.where(plain.real, (np.exp(p) * (p - q)).sum(-1) / np.log(2), np.nan)[:, 1:]
        assert np.nanmax(wanted) > 1e-3
        np.testing.assert_allclose(kl[:, 0, index], wanted, atol=1e-5)


def test_layers_below_a_change_and_tokens_before_it_are_computed_once(monkeypatch):
    model, tokens = random_model("llama", num_hidden_layers=4), []

    def counting(function):
        def spy(block, x, *arguments, **options):
            output = function(block, x, *arguments, **options)
            tokens.append(np.prod(jax.tree.leaves(output)[0].shape[:2]))
            return output

        return spy

    monkeypatch.setattr(sweep, "run_compared_block", counting(sweep.run_compared_block))
    texts = np.random.default_rng(0).integers(1, 300, (4, 31)).tolist()
    heads = [
        Intervention("head_output", layers=2, units=head, positions=slice(-3, None)) for head in range(6)
    ]
    intervention_sweep(model, texts, heads, bos=0, at=-1)
    # The intact model has six stages. A variant has two layers and the readout, on three tokens a text.
    assert sum(tokens) == 4 * (6 * 32 + 6 * 3 * 3)


@pytest.mark.slow
def test_compilations_do_not_grow_with_variants(compilations):
    model, rng = random_model("llama", num_hidden_layers=4), np.random.default_rng(0)

    def count(variants):
        pairs = [
            [
                Intervention("head_output", layers=each % 3, units=each % 6, positions=each % 3),
                Intervention("ffn_hidden", layers=3, value=rng.standard_normal(model.config.ffn_width)),
            ]
            for each in range(variants)
        ]
        jax.clear_caches()
        compilations.clear()
        intervention_sweep(model, TEXTS, pairs, bos=0, at=-1)
        return len(compilations)

    assert 0 < count(6) == count(300) <= 16  # a layer's single variant could reuse the intact run's code


@pytest.mark.slow
def test_every_site_of_the_decoder_can_be_swept():
    model = variant("olmoe", attention_gate="element")
    sites = {name.rpartition(".")[2] for name in site_names(model.config)}
    kl = intervention_sweep(model, TEXTS, [Intervention(site, units=1, value=3) for site in sites], bos=0)
    assert (np.nanmax(kl, axis=(0, 2)) > 1e-6).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"site": "head"}, "unknown site 'head'. This model has: embedding, .*head_output"),
        ({"layers": 2}, "layer 2 is out of range: choose from 0-1"),
        ({"site": "ffn_hidden", "layers": [0, 1]}, r"layer \d has no site 'ffn_hidden'"),
        ({"site": "final", "layers": 0}, "outside the layers"),
        ({"units": [0, 99]}, "unit 99 of head_output is out of range"),
        ({"layers": slice(5, 9)}, "holds no layer"),
        ({"positions": "last"}, "an array of numbers, not 'last'"),
        ({"positions": [1, slice(2, None)]}, "an array of numbers"),
        ({"value": OtherRun(model=random_model("gpt2", n_positions=4))}, "exceed the model's context of 4"),
        ({"value": np.nan}, "variant 0, from layer 0 on, gave NaN"),
        ({"units": [0.5]}, "give whole numbers"),
        ({"positions": 4}, "position 4 of text 1 is out of range: choose from 0-3"),
        ({"positions": [[0], [1]]}, "2 lists of positions for 3 texts"),
        ({"value": "median"}, "unknown replacement 'median'"),
        ({"value": np.zeros(5)}, r"must broadcast to \[text, position, head, value_size\]"),
        ({"value": object()}, "a number or an array"),
        ({"value": lambda x: x.at[:, -1].set(0)}, "must treat each token alone"),
        ({"value": OtherRun(texts=[[1], [2], [3]])}, "text 0 has 5 tokens, but 1 in the other run"),
        ({"site": "experts"}, "to remove an expert, change 'expert_output'"),
        ({"site": "expert_output", "value": "resample"}, "only by zero, its mean or an array"),
    ],
)
def test_a_wrong_intervention_is_refused_with_its_cause(options, message):
    with pytest.raises(HeadwiseError, match=message):
        intervention_sweep(MODELS["MoE"](), TEXTS, [Intervention(**{"site": "head_output"} | options)], bos=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "accuracy"}, "unknown metric 'accuracy'; choose from kl, loss, log-prob, logit-diff"),
        ({"metric": "logit-diff", "data": {"answer": [1, 2, 3]}}, r"needs data\['foil'\]"),
        ({"metric": "log-prob", "data": {"answer": [1, 2, 9999]}}, "outside the vocabulary"),
        ({"data": {"answer": [1, 2]}}, "a row for each of the 3 texts"),
        ({"data": {"answer": ["a", "b", "c"]}}, "an array of numbers"),
        ({"metric": lambda intact, changed, data: changed}, "must return one number"),
        ({"metric": "loss", "at": -1}, "at=-2 scores the last token"),
        ({"at": 5}, "position 5 of text 1 is out of range"),
    ],
)
def test_a_wrong_metric_is_refused_with_its_cause(options, message):
    with pytest.raises(HeadwiseError, match=message):
        intervention_sweep(random_model("llama"), TEXTS, [Intervention("q")], bos=0, **options)


def test_a_mask_gives_each_text_its_own_units():
    model, texts = random_model("llama"), [[5, 9, 200], [7, 8], [11, 4, 60]]
    mask = np.eye(3, 6, dtype=bool) | np.eye(3, 6, 2, dtype=bool)
    variants = [
        Intervention("head_output", layers=0, units=units) for units in (mask, [0, 2], [1, 3], [2, 4])
    ]
    kl = intervention_sweep(model, texts, variants, bos=0)
    np.testing.assert_allclose(kl[:, 0], kl[range(3), range(1, 4)], atol=1e-6)
    with pytest.raises(HeadwiseError, match=r"must be \[text, unit\], \(2, 6\), not \(3, 6\)"):
        intervention_sweep(model, texts[:2], variants, bos=0)
