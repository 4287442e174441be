"""Every way through the engine gives the same in blocks as with whole matrices."""

import jax
import numpy as np
import pytest
from blocks import blocks_of, whole_matrix
from tiny import variant

from headwise.experiments.training import loss
from headwise.metrics import Intervention, intervention_sweep, token_surprisals
from headwise.metrics.causal import effects
from headwise.metrics.causal.patching.estimates import estimated_patches
from headwise.metrics.causal.patching.exact import exact_patches
from headwise.metrics.engine import vocabulary
from headwise.metrics.reading.generation import generate_tokens
from headwise.metrics.reading.head_scores import attention_patterns, text_induction, text_scores
from headwise.metrics.reading.sentences import sentence_surprisals

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(0)
TEXTS = [RNG.integers(1, 40, length).tolist() for length in (90, 50, 35)]
PAIRS = [([*TEXTS[1], 5, *TEXTS[2]], [*TEXTS[1], 6, *TEXTS[2]], [7], [8])]
CHANGES = [
    Intervention("head_output", layers=0, units=1),
    Intervention("sink_scores", layers=0, units=1),
    Intervention("q", layers=1, units=2, positions=list(range(-30, 0))),
]
JOBS = {
    "surprisal": lambda model: [each.tokens for each in token_surprisals(model, TEXTS, bos=0)],
    "trees": lambda model: sentence_surprisals(model, [*PAIRS[0][:2], TEXTS[2]], bos=0) / 100,
    "heads": lambda model: (text_scores(model, TEXTS, bos=0), text_induction(model, TEXTS, bos=0)),
    "patterns": lambda model: attention_patterns(model, TEXTS, bos=0),
    "patch": lambda model: exact_patches(model, PAIRS, "head", [(0, 1), (0, 4)], bos=0),
    "attribution": lambda model: estimated_patches(model, PAIRS, "pattern", [0], bos=0),
    "sweep": lambda model: intervention_sweep(model, TEXTS, CHANGES, bos=0),
    "generate": lambda model: generate_tokens(model, TEXTS, bos=0, max_new_tokens=4),
}


@pytest.fixture(scope="module")
def model():
    return variant("gemma2", attention_sinks=True, window=20, vocab_size=700)


def assert_same(ours, wanted):
    for mine, other in zip(jax.tree.leaves(ours), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(mine, other, atol=2e-5)


@pytest.mark.parametrize("job", JOBS)
def test_blocks_change_no_result(model, job):
    with blocks_of(16):
        ours = JOBS[job](model)
    with whole_matrix():
        assert_same(ours, JOBS[job](model))


@pytest.mark.parametrize("metric", ["kl", lambda before, after, _: (before - 2 * after).max()])
def test_distributions_that_are_not_stored_give_the_same_effects(model, metric, monkeypatch):
    with whole_matrix():
        stored = intervention_sweep(model, TEXTS, CHANGES[:1], bos=0, metric=metric)
    for module in (vocabulary, effects):
        monkeypatch.setattr(module, "keeps_distributions", lambda *_: False)
    with blocks_of(999):  # so that nothing compiled is reused
        assert_same(intervention_sweep(model, TEXTS, CHANGES[:1], bos=0, metric=metric), stored)


def test_the_loss_in_chunks_has_the_value_and_the_gradient_of_the_plain_one(model, monkeypatch):
    tokens, teacher = RNG.integers(1, 700, (2, 75)), variant("llama", vocab_size=700)
    inputs = np.pad(tokens[:, :-1], ((0, 0), (1, 0)))

    def plain(model):
        log_p, wanted = (jax.nn.log_softmax(each(inputs).logits) for each in (model, teacher))
        nats = -jax.numpy.take_along_axis(log_p, tokens[..., None], -1)
        return nats.mean() + (jax.numpy.exp(wanted) * (wanted - log_p)).sum(-1).mean(), log_p.argmax(-1)

    def chunked(model):
        scored = loss.next_token_pass(model, tokens, 0, teacher=teacher)
        return scored.nats.mean() + scored.divergence.mean(), scored.guesses

    wanted = jax.jit(jax.value_and_grad(plain, has_aux=True))(model)
    monkeypatch.setattr(loss, "_LOGITS_IN_A_CHUNK", 1)
    with blocks_of(16):
        assert loss.logit_rows(700, tokens.size) == 16
        assert_same(jax.jit(jax.value_and_grad(chunked, has_aux=True))(model), wanted)
