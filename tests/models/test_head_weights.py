"""Weights by head, against what the model computes with them, and their products against dense NumPy."""

from itertools import product

import numpy as np
import pytest
from spending import spending
from tiny import TOKENS, random_model, variant

from headwise.models import Factored, HeadwiseError, composition_scores
from headwise.weights import load_model

MODELS = {
    "LayerNorm and biases": lambda: random_model("gpt2"),
    "GQA": lambda: random_model("qwen2-window"),
    "norms on both sides": lambda: random_model("gemma2"),
    "shared keys": lambda: spending("across layers"),
    "keys as values": lambda: variant("llama", keys_as_values=True),
}


def sites(model, layer):
    """At the first token, which no rotation turns and which attends to itself alone."""
    source = model.config.kv_from[layer] if model.config.kv_from else layer
    names = {site: f"{layer}.{site}" for site in ("q", "residual_pre", "attention_input", "head_output")}
    names |= {"k": f"{source}.k", "v": f"{source}.v", "source": f"{source}.attention_input"}
    names |= {"source_stream": f"{source}.residual_pre", "output": f"{layer}.attention_output"}
    seen = model(TOKENS[:, :1], capture=names.values()).captured
    return {site: np.asarray(seen[name], np.float64)[0, 0] for site, name in names.items()}


def normalised(config, x):
    """Only divided, since the folded weights do any centring."""
    return x / np.sqrt((x.var() if config.norm == "layer" else np.mean(x**2)) + config.norm_eps)


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_they_give_each_heads_query_key_and_value(kind, fold):
    model = MODELS[kind]()
    config, layer = model.config, model.config.layers - 1
    heads, seen = model.heads(np.int64(layer), fold=fold), sites(model, layer)

    own = normalised(config, seen["residual_pre"]) if fold else seen["attention_input"]
    source = normalised(config, seen["source_stream"]) if fold else seen["source"]
    for name, x in (("q", own), ("k", source), ("v", source)):
        expected = seen[name].repeat(config.heads // len(seen[name]), axis=0)
        np.testing.assert_allclose(
            x @ getattr(heads, name) + getattr(heads, f"{name}_bias"), expected, atol=2e-5
        )
    if not fold:
        bias = model.blocks[layer].attention.output.bias
        written = np.einsum("hs,hsw->w", seen["head_output"], heads.output) + (
            0 if bias is None else bias[...]
        )
        np.testing.assert_allclose(written, seen["output"], atol=2e-5)


@pytest.mark.parametrize("case", ["qwen3", "olmo2", "deepseek-v3", "deepseek-v3-halves-fused"])
def test_inner_norms_leave_one_positive_factor_for_each_head(case):
    model = random_model(case)
    heads, seen, config = model.heads(1, fold=True), sites(model, 1), model.config
    shared = config.latent.shared_key_size if config.latent else 0  # its channels have their own factor
    for name, part in [*product("qk", [slice(shared, None), slice(shared or None)]), ("v", slice(None))]:
        ours = (
            normalised(config, seen["residual_pre"]) @ getattr(heads, name) + getattr(heads, f"{name}_bias")
        )[:, part]
        theirs = seen[name].repeat(config.heads // len(seen[name]), axis=0)[:, part]
        unit = [each / np.linalg.norm(each, axis=1, keepdims=True) for each in (ours, theirs)]
        np.testing.assert_allclose(*unit, atol=2e-5, err_msg=name)


def test_a_norm_on_the_output_is_folded_into_what_heads_write():
    model = random_model("gemma2")
    added = model(TOKENS[:, :1], capture="1.attention_normed").captured["1.attention_normed"][0, 0]
    written = np.einsum("hs,hsw->w", sites(model, 1)["head_output"], model.heads(1, fold=True).output)
    np.testing.assert_allclose(written / np.linalg.norm(written), added / np.linalg.norm(added), atol=1e-5)


def test_a_factored_matrix_behaves_as_its_product():
    rng = np.random.default_rng(0)
    left, right, vector, matrix = (rng.standard_normal(each) for each in [(3, 7, 2), (3, 2, 7), 7, (7, 7)])
    factored, dense = Factored(left, right), left @ right
    u, values, v = factored.svd()
    for got, expected in [
        (factored[1], dense[1]),
        (factored[[2, 0]].T, dense[[2, 0]].mT),
        (factored @ vector, dense @ vector),
        (vector @ factored, vector @ dense),
        (matrix @ factored @ matrix, matrix @ dense @ matrix),
        (factored[:, None] @ factored[None], dense[:, None] @ dense[None]),
        (u * values[:, None] @ v, dense),
        (factored.singular_values(), np.linalg.svd(dense)[1][:, :2]),
        (factored.norm(), np.linalg.norm(dense, axis=(1, 2))),
        (factored.eigenvalues().sum(-1).real, np.trace(dense, axis1=1, axis2=2)),
    ]:
        np.testing.assert_allclose(np.asarray(got), expected, atol=1e-10, strict=True)


@pytest.mark.parametrize("into", "qkv")
def test_composition_is_the_norm_of_the_dense_product(into):
    model = variant("llama", layers=3, kv_from=(0, 1, 1))
    scores, writer, reader = (
        composition_scores(model, into),
        model.heads(0, fold=True),
        model.heads(2, fold=True),
    )
    q, k, v, output = reader.q[4], reader.k[4], reader.v[4], reader.output[4]
    first, second = writer.v[1] @ writer.output[1], {"q": q @ k.T, "k": k @ q.T, "v": v @ output}[into]
    expected = np.linalg.norm(first @ second) / np.linalg.norm(first) / np.linalg.norm(second)
    assert scores[0, 1, 2, 4] == pytest.approx(expected, rel=1e-5)
    # Layer 2's keys and values are made before layer 1 has written.
    assert np.isnan(scores[:, 0, :, 0]).tolist() == [
        [True, False, False],
        [True, True, into != "q"],
        [True] * 3,
    ]


def test_layers_without_attention_are_refused_or_left_empty():
    model = spending("delta")
    recurrent = model.config.mixers.index("delta")
    with pytest.raises(HeadwiseError, match="in the place of attention"):
        model.heads(recurrent)
    with pytest.raises(HeadwiseError, match="there is no layer 9"):
        model.heads(9)
    assert np.isnan(composition_scores(model, "k")[recurrent]).all()


@pytest.mark.hub
def test_gpt2_has_the_figures_of_transformer_lens_with_folded_and_centred_weights(from_hub):
    model = load_model(from_hub("openai-community/gpt2"))
    assert composition_scores(model, "k")[4, 11, 5, 5] == pytest.approx(0.0972, abs=5e-5)
    assert model.heads(9, fold=True).ov[9].singular_values()[0] == pytest.approx(8.4096, abs=5e-5)
