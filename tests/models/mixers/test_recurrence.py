"""The chunked recurrence and its sites, against a plain loop over tokens and heads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from spending import spending
from tiny import TOKENS, variant

from headwise.models import HeadwiseError
from headwise.models.mixers.recurrence import CHUNK, Recurrence, in_chunks


def loop(q, k, log_decay, write, erase, v, state):
    """For one text: each token's output, and its state."""
    q, k = (jnp.repeat(each, v.shape[1] // each.shape[1], axis=1) for each in (q, k))

    def one_head(q, k, log_decay, write, erase, v, state):
        def step(state, token):
            q, k, log_decay, write, erase, v = token
            state = jnp.exp(log_decay) * state
            state = state + jnp.outer(k, write * v - erase * (state.T @ k))
            return state, (state.T @ q, state)

        return jax.lax.scan(step, state, (q, k, log_decay, write, erase, v))[1]

    erase = 0 * write if erase is None else erase
    return jax.vmap(one_head, (1,) * 6 + (0,), 1)(q, k, log_decay, write, erase, v, state)


def drawn(length, strongest, *, decay=0.3):
    rng = np.random.default_rng(length)
    q, k = rng.standard_normal((2, length, 2, 5), np.float32)
    write = rng.uniform(0, strongest or 1, (length, 4)).astype(np.float32)
    log_decay = -decay * rng.exponential(size=(length, 4)).astype(np.float32)
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    v, state = rng.standard_normal((length, 4, 3), np.float32), rng.standard_normal((4, 5, 3), np.float32)
    return [q, k, log_decay, write, write if strongest else None, v, state]


def chunked(*arrays):
    *recurrence, v, state = jax.tree.map(lambda each: each[None], arrays)
    return [each[0] for each in in_chunks(Recurrence(*recurrence), v, state)]


def looped(*arrays):
    outputs, states = loop(*arrays)
    return outputs, states[-1]


@pytest.mark.parametrize(
    ("length", "strongest"),
    [
        (2 * CHUNK + 5, 2),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(1, 1), (7, 0), (CHUNK + 1, 0), (100, 1)]),
    ],
)
def test_chunks_equal_the_loop_in_values_and_gradients(length, strongest):
    arrays = drawn(length, strongest)

    def with_gradients(function):
        results, backwards = jax.vjp(function, *arrays)
        return jax.tree.leaves((results, backwards(jax.tree.map(jnp.cos, results))))

    for ours, wanted in zip(
        *(jax.jit(with_gradients, static_argnums=0)(each) for each in (chunked, looped)), strict=True
    ):
        np.testing.assert_allclose(ours, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["one key reflected again and again", "huge decays among tiny ones"])
def test_chunks_stay_exact_where_simpler_ways_lose_digits(trouble):
    arrays = drawn(70, 2, decay=0.001)
    if "key" in trouble:
        arrays[1][:], arrays[3][:] = arrays[1][0], 2
    else:
        arrays[2][::5] = -150.123
    with jax.enable_x64():
        wanted = np.asarray(loop(*(np.float64(each) for each in arrays))[0])
    assert np.abs(chunked(*arrays)[0] - wanted).max() < 2e-5 * np.abs(wanted).max()


def sites_of(model, layer, tokens, **options):
    names = ["q", "k", "log_decay", "write", "v", "state", "pattern", "state_output"]
    call = jax.jit(lambda model: model(tokens, capture=[f"{layer}.{name}" for name in names], **options))
    return {name[2:]: np.asarray(value[0]) for name, value in call(model).captured.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layer"), [("delta", 0), ("mamba2", 1)])
def test_the_state_and_the_pattern_are_those_of_the_loop(kind, layer):
    seen = sites_of(spending(kind), layer, TOKENS[:, :41])
    rates = (seen["log_decay"], seen["write"], seen["write"] if kind == "delta" else None)
    outputs, states = loop(seen["q"], seen["k"], *rates, seen["v"], np.zeros((4, 6, 4), np.float32))
    np.testing.assert_allclose(seen["state"], states, atol=1e-5)
    np.testing.assert_allclose(seen["state_output"], outputs, atol=1e-5)
    np.testing.assert_allclose(np.einsum("hij,jhv->ihv", seen["pattern"], seen["v"]), outputs, atol=1e-5)
    assert not np.triu(seen["pattern"], 1).any()
    assert seen["pattern"].min() < 0


@pytest.mark.slow
def test_a_state_that_is_set_at_one_token_is_what_later_tokens_go_on_from():
    model, tokens = spending("delta"), TOKENS[:, :12]
    seen = sites_of(model, 0, tokens, edit={"0.state": lambda states: states.at[:, 4].set(0.5)})
    later = [seen[name][5:] for name in ("q", "k", "log_decay", "write", "write", "v")]
    wanted = loop(*later, np.full((4, 6, 4), 0.5, np.float32))[0]
    np.testing.assert_allclose(seen["state_output"][5:], wanted, atol=1e-5)
    np.testing.assert_allclose(
        seen["state_output"][:4], sites_of(model, 0, tokens)["state_output"][:4], atol=1e-6
    )

    @jax.jit
    def logit(shift):
        return model(tokens, edit={"0.state": lambda states: states.at[:, 4].add(shift)}).logits[0, -1, 3]

    assert float(jax.grad(logit)(0.0)) == pytest.approx(float(logit(1e-3) - logit(-1e-3)) / 2e-3, rel=0.02)


@pytest.mark.slow
def test_an_edited_pattern_gives_the_heads_outputs():
    only_own = {"1.pattern": lambda pattern: jnp.broadcast_to(jnp.eye(9), pattern.shape)}
    seen = sites_of(spending("mamba2"), 1, TOKENS[:, :9], edit=only_own)
    np.testing.assert_allclose(seen["state_output"], seen["v"], atol=1e-5)


@pytest.mark.slow
def test_some_rows_of_a_long_texts_pattern_equal_those_of_the_whole():
    model = variant("llama", layers=1, mixers=("delta",), context=600)
    tokens = np.resize(TOKENS, (1, 600))
    whole, rows = (
        model(tokens, capture="0.pattern", positions=at).captured["0.pattern"] for at in (None, [3, -1])
    )
    np.testing.assert_allclose(rows, whole[:, :, [3, -1]], atol=1e-6)


@pytest.mark.slow
def test_a_canon_layer_adds_a_causal_convolution_to_what_attention_reads():
    model = spending("canon")
    seen = model(TOKENS[:, :7], capture=["0.residual_pre", "0.attention_input"]).captured
    normed = np.asarray(model.blocks[0].attention_norm(seen["0.residual_pre"])[0])
    taps = np.reshape(model.blocks[0].attention_canon.weight[...], (24, 4))
    added = [np.convolve(channel, own[::-1])[:7] for channel, own in zip(normed.T, taps, strict=True)]
    np.testing.assert_allclose(seen["0.attention_input"][0], normed + np.transpose(added), atol=1e-5)


def test_a_site_whose_layers_differ_in_shape_is_captured_by_layer():
    model = spending("delta")
    with pytest.raises(HeadwiseError, match=r"cannot be stacked.*\['0.v', '1.v'\]"):
        jax.eval_shape(lambda model: model(TOKENS[:, :2], capture="v"), model)
    with pytest.raises(HeadwiseError, match="layer 1 has no site 'state'; layers 0 have it"):
        model(TOKENS[:, :2], capture="1.state")
