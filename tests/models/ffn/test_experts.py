from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES
from tiny import TOKENS, random_model

from headwise.metrics.engine.passes import run_block
from headwise.models import Decoder
from headwise.models.devices.backend import BACKENDS, Kernels, with_kernels
from headwise.models.ffn.dispatch import Gating, dispatch
from headwise.models.layout import Layout
from headwise.weights.families.translation import read_config

X = jnp.asarray(np.random.default_rng(0).standard_normal((2, 50, 24)), "float32")
SHORT = TOKENS[:, :9]
BIASES = {
    "as routed": np.zeros(12),
    "every token picks expert 7": 1e2 * (np.arange(12) == 7),
    "expert 0 gets no token": -1e2 * (np.arange(12) == 0),
}


def sparse(ffn, x, bias):
    return ffn(x, lambda site, value: value + bias[None, None] if site == "router_logits" else value)


def every_expert(ffn, x, bias):
    probs = jax.nn.softmax(x @ ffn.router.weight[...].T + bias[None, None])
    rank = jnp.argsort(jnp.argsort(-(x @ ffn.router.weight[...].T + bias[None, None]), -1), -1)
    shares = jnp.where(rank < ffn.settings.top_k, probs, 0)
    if ffn.settings.renormalise:
        shares /= shares.sum(-1, keepdims=True)
    gate, up = (jnp.einsum("bpd,efd->bpef", x, each[...]) for each in (ffn.experts.gate, ffn.experts.up))
    return jnp.einsum("bpef,edf,bpe->bpd", jax.nn.silu(gate) * up, ffn.experts.down[...], shares)


@pytest.mark.parametrize(
    ("top_k", "renormalise", "dtype"), [(3, False, "float32"), (1, False, "float32"), (2, True, "bfloat16")]
)
def test_sparse_dispatch_equals_every_expert_in_value_and_gradient(top_k, renormalise, dtype):
    ffn = random_model("olmoe", num_experts_per_tok=top_k, norm_topk_prob=renormalise).blocks[0].ffn
    ffn = jax.tree.map(lambda leaf: leaf.astype(dtype), ffn)

    def with_gradients(function):
        def both(ffn, x, bias):
            value, pull = jax.vjp(lambda ffn, x: function(ffn, x, bias), ffn, x)
            return value, pull(jnp.cos(X))

        return jax.jit(both)

    ours, theirs = with_gradients(sparse), with_gradients(every_expert)
    for name, bias in BIASES.items():
        pairs = zip(*(jax.tree.leaves(each(ffn, X, bias)) for each in (ours, theirs)), strict=True)
        for mine, wanted in pairs:
            rtol = 2**-7 if mine.dtype == "bfloat16" else 1e-4  # a bfloat16 gradient is itself rounded
            np.testing.assert_allclose(
                mine.astype("f"), wanted.astype("f"), atol=3e-5, rtol=rtol, err_msg=name
            )


@pytest.mark.parametrize(("kernel", "weights_at_once"), [("tiled", 2**28), ("tiled", 5000), ("grouped", 0)])
def test_other_kernels_equal_every_expert_in_value_and_gradient(kernel, weights_at_once, monkeypatch):
    monkeypatch.setattr("headwise.models.ffn.dispatch.WEIGHTS_AT_ONCE", weights_at_once)
    dispatch.clear_cache()
    ffn = with_kernels(random_model("olmoe").blocks[0].ffn, Kernels(experts=kernel))
    ours, theirs = (
        jax.jit(jax.value_and_grad(lambda *inputs, f=f: (f(*inputs) * jnp.cos(X)).mean(), (0, 1)))
        for f in (sparse, every_expert)
    )
    for name, bias in BIASES.items():
        for got, wanted in zip(*(jax.tree.leaves(f(ffn, X, bias)) for f in (ours, theirs)), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-6, rtol=1e-4, err_msg=name)


def test_dispatch_works_under_vmap_and_forward_mode():
    ffn, bias = random_model("olmoe").blocks[0].ffn, np.zeros(12)

    def slopes(function):
        return jax.jit(jax.vmap(lambda x: jax.jvp(lambda x: function(ffn, x[None], bias), (x,), (x**2,))))(X)

    np.testing.assert_allclose(slopes(sparse), slopes(every_expert), atol=2e-5)


@pytest.mark.parametrize(("renormalise", "weight"), [(False, 1 / 12), (True, 1 / 3)])
def test_zero_router_logits_give_uniform_weights(renormalise, weight):
    model = random_model("olmoe", norm_topk_prob=renormalise)
    output = model(SHORT, capture="expert_weights", edit={"router_logits": jnp.zeros_like})
    np.testing.assert_allclose(output.captured["expert_weights"], weight, rtol=1e-6)


def test_an_expert_can_be_knocked_out():
    model = random_model("mixtral")
    busiest = int(np.bincount(model(SHORT, capture="0.experts").captured["0.experts"].ravel()).argmax())
    edit = {"0.router_logits": lambda logits: logits.at[..., busiest].set(-jnp.inf)}
    output = model(SHORT, capture="0.experts", edit=edit)
    assert busiest not in np.asarray(output.captured["0.experts"])
    model.blocks[0].ffn.experts.down[...] = model.blocks[0].ffn.experts.down[...].at[busiest].set(jnp.nan)
    np.testing.assert_array_equal(model(SHORT, edit=edit).logits, output.logits)
    assert np.isfinite(output.logits).all()


def test_an_expert_can_be_forced_even_into_every_slot():
    model = random_model("mixtral")
    edit = {"0.experts": lambda experts: jnp.full_like(experts, 5)}
    got = model(SHORT, capture=["0.ffn_input", "0.ffn_output"], edit=edit).captured
    x, weights = got["0.ffn_input"], model.blocks[0].ffn.experts
    alone = (jax.nn.silu(x @ weights.gate[5].T) * (x @ weights.up[5].T)) @ weights.down[5].T
    np.testing.assert_allclose(got["0.ffn_output"], alone, atol=1e-5)


@pytest.mark.parametrize("wrong", [-1, 12])
def test_forcing_an_expert_that_does_not_exist_gives_nan(wrong):
    output = random_model("mixtral")(
        SHORT, edit={"1.experts": lambda experts: experts.at[0, -1, 0].set(wrong)}
    )
    assert np.isnan(output.logits[0, -1]).all()


@pytest.mark.slow
def test_padding_changes_no_choice():
    model = random_model("olmoe")
    padded = model(np.pad(SHORT, ((0, 0), (4, 0))), mask=(np.arange(13) >= 4)[None], capture="experts")
    alone = model(SHORT, capture="experts")
    np.testing.assert_array_equal(padded.captured["experts"][:, :, 4:], alone.captured["experts"])


def test_a_shared_expert_without_its_gate_counts_in_full():
    gated = random_model("qwen2-moe")
    config = replace(gated.config, experts=replace(gated.config.experts, shared_gated=False))
    assert Decoder(config, rngs=None).blocks[0].ffn.shared_gate is None
    ffn = gated.blocks[0].ffn
    ffn.shared_gate = None
    routed = every_expert(ffn, X, np.zeros(12))
    np.testing.assert_allclose(
        sparse(ffn, X, np.zeros(12)), routed + ffn.shared(X, lambda _, x: x), atol=1e-5
    )


def test_a_layer_of_bfloat16_experts_is_never_widened_whole():
    sizes = {"hidden_size": 2048, "intermediate_size": 1024, "num_experts": 64, "num_experts_per_tok": 8}
    config = read_config(CASES["olmoe"] | sizes | {"num_attention_heads": 16, "num_hidden_layers": 1})
    block = Decoder(config, rngs=None, dtype="bfloat16").blocks[0]
    x, layout = jax.ShapeDtypeStruct((1, 64, 2048), "f"), Layout.from_mask(jnp.ones((1, 64), bool))
    memory = run_block.lower(block, x, layout).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 5


@pytest.mark.parametrize(
    ("count", "top_k", "tokens", "precision"),
    [(60, 4, 17 * 65, "high"), (64, 8, 1001, "highest"), (8, 2, 257, "default")],
)
def test_a_tpus_experts_multiply_little_more_than_their_own_rows(
    count, top_k, tokens, precision, monkeypatch
):
    products = []

    def counted(subscripts, x, weight):
        jax.debug.callback(
            lambda: products.append(len(x) * weight.size)
        )  # only in the branches that are taken
        return jnp.einsum(subscripts, x, weight)

    monkeypatch.setattr("headwise.models.ffn.dispatch.contract", counted)
    random = np.random.default_rng(0)
    # Some experts are several times as popular as others.
    logits = random.standard_normal((tokens, count)) + 0.4 * random.standard_normal(count)
    chosen, weights = jnp.asarray(np.argsort(logits)[:, -top_k:]), (jnp.zeros((count, 64, 64)),) * 3
    with jax.default_matmul_precision(precision):
        kernels, x = BACKENDS["tpu"].fast_kernels, jnp.zeros((tokens, 64))
        dispatch(Gating("silu"), kernels, weights, x, chosen, jnp.ones(chosen.shape)).block_until_ready()
    jax.effects_barrier()
    assert 1 <= sum(products) / (3 * 64 * 64 * chosen.size) <= 1.3
