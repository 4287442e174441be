"""Edges, their scores and circuits: against the definition, finite differences, plain calls and patching."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np
import own_ideas
import pytest
from plain_circuits import plain_circuit
from plain_patching import PlainPair
from spending import SPENDING, spending
from tiny import random_model, randomised, variant

from headwise.metrics import PromptPair, circuit_graph, edge_scores, estimated_patches, run_circuits
from headwise.metrics.causal.circuits import job
from headwise.models import Attention, HeadwiseError, ModelConfig
from headwise.models.own_code import Own
from headwise.models.own_parts import with_parts
from headwise.weights import load_model
from headwise.weights.families.translation import read_config

PAIRS = [
    PromptPair([5, 9, 200, 31, 7], [5, 9, 44, 31, 7], [11], [12]),
    PromptPair([8, 3, 60], [90, 3, 61], [300], [2]),
    PromptPair([1, 2, 3, 4], [1, 2, 3, 8], [13], [14]),
]
VARIANTS = {
    "gated": {"attention_gate": "element"},
    "hourglass": {"ffn_depth": 2, "parallel_residual": True},
    "normed with biases": {
        "norm": "layer",
        "norm_placement": "both",
        "output_bias": True,
        "residual_scale": 0.7,
    },
}


class Squashing(Attention):
    def mix_tokens(self, x, layout, tap):
        return super().mix_tokens(jax.numpy.tanh(x), layout, tap)


OWN = {
    "own parts": {"attention": Squashing, "edits.ffn_hidden": jax.numpy.sin, "edits.scores": own_ideas.alibi},
    "on the stream": {"edits.1.residual_pre": jax.numpy.tanh},
    "own call": {"attention": own_ideas.ScaledAttention},
}
FAMILIES = ["gpt2", "neox", "olmo2", "olmoe", "granitemoe", "gemma2", "deepseek-v3", "gpt-oss", "qwen3-next"]
SLOW = [*FAMILIES, "granite-hybrid", "lfm2", *VARIANTS, "own parts", *SPENDING]


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@cache
def model_of(case):
    if case in OWN:
        parts = {place: Own(code) for place, code in OWN[case].items()}
        return randomised(with_parts(random_model("llama").config, parts))
    if case in VARIANTS:
        return variant("llama", **VARIANTS[case])
    return spending(case) if case in SPENDING else random_model(case)


def in_float64(model):
    return jax.tree.map(lambda each: jax.numpy.asarray(each, "float64"), model)


def slopes(model, pairs, edges, step, **options):
    """Central differences in each edge's mask."""
    moves = step * (np.arange(circuit_graph(model.config).size) == edges[:, None])
    metrics = run_circuits(model, pairs, np.vstack([1 + moves, 1 - moves]), **options).circuits.mean(0)
    return np.subtract(*np.split(metrics, 2)) / (2 * step)


def test_published_models_have_the_known_numbers_of_edges():
    gpt2 = read_config({"model_type": "gpt2"})
    smollm2 = replace(gpt2, layers=30, heads=9, kv_heads=3)
    configs = (gpt2, replace(gpt2, parallel_residual=True), smollm2)
    assert [circuit_graph(each).size for each in configs] == [32_491, 32_347, 70_651]


@pytest.mark.parametrize("case", ["llama", *slow(*SLOW)])
def test_all_edges_give_the_clean_run_and_none_the_corrupted_one(case):
    model = model_of(case)
    masks = np.repeat([[True], [False]], circuit_graph(model.config).size, axis=1)
    plain = [PlainPair(model, pair, "corrupt") for pair in PAIRS]
    expected = [[each.intact(each.own), each.intact(each.donor)] for each in plain]
    found = run_circuits(model, PAIRS, masks, bos=0)
    np.testing.assert_allclose(found.circuits, expected, atol=1e-4)
    np.testing.assert_allclose(np.transpose(found[1:]), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gated", "neox", "qwen2-moe"])
def test_a_circuit_is_run_as_it_is_defined(case):
    model = model_of(case)
    graph = circuit_graph(model.config)
    masks = np.random.default_rng(0).random((2, graph.size)) < [[0.5], [0.9]]
    expected = [plain_circuit(model, PAIRS[0], set(graph.names(np.flatnonzero(mask)))) for mask in masks]
    np.testing.assert_allclose(run_circuits(model, PAIRS, masks, bos=0).circuits[0], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llama", *SLOW])
def test_a_score_by_attribution_is_the_slope_in_that_edges_mask(case):
    with jax.enable_x64():
        model = in_float64(model_of(case))
        graph, scores = circuit_graph(model.config), edge_scores(model, PAIRS, bos=0, steps=None)
        # The largest edge into each receiver, and each edge from the input.
        largest = [np.argmax(np.abs(scores) * (graph.ends[1] == at)) for at in range(len(graph.receivers))]
        edges = np.union1d(largest, np.flatnonzero(graph.ends[0] == 0))
        assert np.median(np.abs(scores[edges])) > 1e-4
        np.testing.assert_allclose(
            scores[edges], slopes(model, PAIRS, edges, 1e-6, bos=0), atol=1e-6, rtol=1e-4
        )


@pytest.mark.hub
def test_so_it_is_at_gpt2s_real_width(from_hub):
    model = load_model(from_hub("openai-community/gpt2"))
    pairs = [
        PromptPair(
            [2215, 1757, 290, 5335, 1816, 11, 1757, 2921, 284],
            [2215, 1757, 290, 5335, 1816, 11, 5335, 2921, 284],
            [5335],
            [1757],
        )
    ]
    scores = edge_scores(model, pairs, bos=50256, steps=None)
    edges = np.argsort(-np.abs(scores))[[0, 1, 2, 5, 10, 20, 50, 100]]
    np.testing.assert_allclose(
        scores[edges], slopes(model, pairs, edges, 0.02, bos=50256), rtol=1e-2, atol=1e-3
    )


@pytest.mark.parametrize(
    "case", ["llama", *slow("gated", "qwen2-moe", "delta", "mamba2", "across layers", "deepseek-v3")]
)
def test_a_senders_scores_sum_to_minus_its_attribution_in_patch(case):
    model = model_of(case)
    graph, layers = circuit_graph(model.config), range(model.config.layers)
    sums = np.bincount(graph.ends[0], edge_scores(model, PAIRS, bos=0, steps=None))
    sums = dict(zip((each.name for each in graph.senders), sums, strict=True))
    names = {"head": ("a{}.h{}", layers)}
    names |= (
        {"expert": ("m{}.e{}", model.config.sparse_layers)}
        if model.config.experts
        else {"ffn-output": ("m{}", layers)}
    )
    for site, (name, present) in names.items():
        patched = estimated_patches(model, PAIRS, site, present, bos=0, direction="corrupt")
        expected = {
            name.format(present[at], unit): -value
            for (at, unit), value in np.ndenumerate(patched.effects.mean(0)[..., 0])
            if not np.isnan(value)
        }
        assert {name: sums[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert sums["input"] == pytest.approx(-patched.embeddings.mean(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["logit-diff", "kl"])
def test_integrated_scores_take_the_mean_gradient_from_the_corrupted_embeddings_on(metric):
    model, pair = model_of("llama"), PAIRS[0]
    graph = circuit_graph(model.config)
    clean, corrupted = (model([[0, *prompt]], capture=["embedding", "0.ffn_output"]) for prompt in pair[:2])
    change = {site: clean.captured[site] - corrupted.captured[site] for site in clean.captured}

    def score(share, more):
        edit = {
            "embedding": lambda _: corrupted.captured["embedding"] + share * change["embedding"],
            "0.ffn_output": lambda value: value + more * change["0.ffn_output"],
        }
        logits = model([[0, *pair.clean]], edit=edit).logits[0, -1]
        if metric == "kl":  # but for a constant, minus the KL
            return jax.nn.softmax(clean.logits[0, -1]) @ jax.nn.log_softmax(logits) / np.log(2)
        return logits[pair.answer[0]] - logits[pair.foil[0]]

    expected = np.mean([jax.jit(jax.grad(score, (0, 1)))(step / 3, 0.0) for step in range(3)], axis=0)
    sums = np.bincount(graph.ends[0], edge_scores(model, [pair], bos=0, metric=metric, steps=3))
    np.testing.assert_allclose(
        sums[[0, [each.name for each in graph.senders].index("m0")]], expected, atol=1e-4
    )


@pytest.mark.slow
def test_results_do_not_depend_on_the_size_of_a_call_and_are_kept_in_a_cache(monkeypatch):
    model, pairs = model_of("llama"), [PAIRS[0]._replace(answer={at, 2 * at}) for at in range(20, 39)]
    masks = np.random.default_rng(0).random((5, circuit_graph(model.config).size)) < 0.8

    def both(**options):
        options |= {"bos": 0, "metric": "prob-diff"}
        return np.append(
            edge_scores(model, pairs, **options), run_circuits(model, pairs, masks, **options).circuits
        )

    whole, kept = both(), {}
    monkeypatch.setattr(job, "tokens_per_call", lambda *_: 8)
    np.testing.assert_allclose(both(cache=kept), whole, atol=1e-6)
    monkeypatch.setattr(job.CircuitJob, "intact", lambda *_, **__: pytest.fail("it was computed again"))
    np.testing.assert_allclose(both(cache=kept), whole, atol=1e-6)


SMALL = ModelConfig(vocab_size=9, context=9, width=8, layers=2, heads=4, kv_heads=2, head_size=2, ffn_width=8)


@pytest.mark.parametrize(
    ("changes", "kept", "dropped"),
    [
        ({}, "input->m0 m0->logits", "a0.h0->m0 m0->m1 a1.h0->logits a0.h1->a1.h0<q>"),
        ({}, "input->a0.kv1<k> a0.h3->logits", "a0.h1->logits input->a0.h2<q>"),
        ({}, "input->logits", "input->a0.kv0<v> a0.h2->logits"),
        ({"kv_from": (0, 0)}, "input->a0.kv0<v> a1.h1->logits", "a1.h2->logits"),
        (
            {"experts": random_model("olmoe").config.experts},
            "input->m0.router m0.e3->logits",
            "m1.e0->logits input->m0.e1",
        ),
    ],
)
def test_pruning_drops_nodes_with_no_way_in_or_out_and_a_shared_receiver_serves_all(changes, kept, dropped):
    graph = circuit_graph(replace(SMALL, **changes))
    chosen = np.array([graph.names().index(name) for name in f"{kept} {dropped}".split()])
    assert set(graph.names(np.flatnonzero(graph.pruned(chosen)))) == set(kept.split())


def test_a_random_circuit_is_connected_and_has_about_the_edges_asked_for():
    graph = circuit_graph(read_config({"model_type": "gpt2"}))
    for edges in (0, 200, 5000, graph.size):
        circuit = graph.random(edges, np.random.default_rng(0))
        assert edges <= circuit.sum() <= 1.3 * edges
        np.testing.assert_array_equal(graph.pruned(np.flatnonzero(circuit)), circuit)


@pytest.mark.parametrize(
    ("case", "pair", "options", "cause"),
    [
        ("opt-350m", PAIRS[0], {}, "layer 0 norms the stream itself"),
        ("on the stream", PAIRS[0], {}, "tanh edits 1.residual_pre"),
        ("own call", PAIRS[0], {}, "ScaledAttention does not give"),
        ("llama", PromptPair([1, 2], [3, 1, 2], [4], [5]), {}, "circuits need equal lengths"),
        ("llama", PAIRS[0], {"metric": "kl", "steps": None}, "every gradient is 0"),
        ("llama", PAIRS[0], {"steps": 0}, "1 to 100 steps"),
    ],
)
def test_what_has_no_circuit_is_refused_by_name(case, pair, options, cause):
    with pytest.raises(HeadwiseError, match=cause):
        edge_scores(model_of(case), [pair], bos=0, **options)
