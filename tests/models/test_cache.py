from functools import partial
from itertools import pairwise

import jax
import numpy as np
import pytest
from spending import SPENDING, spending
from tiny import TOKENS, variant

from headwise.metrics import generate_tokens
from headwise.models import HeadwiseError, KVCache, count_budget

KINDS = {
    "MHA, learned positions": ("gpt2", {}),
    "partial rotary, parallel": ("neox", {}),
    "GQA, hourglass, element gate": ("llama", {"ffn_depth": 3, "attention_gate": "element"}),
    "MQA, head gate": ("llama-mqa-tied", {"attention_gate": "head", "gate_strength": 0.5}),
    "window, QK-norm": ("qwen3-layer-types", {"window": 3}),
    "post-norm": ("opt-350m", {}),
    "experts": ("qwen2-moe", {"layers": 1}),
}
run = jax.jit(lambda model, tokens, mask=None, cache=None: model(tokens, mask=mask, cache=cache))


@pytest.mark.parametrize("kind", KINDS)
def test_cached_decoding_equals_the_full_pass(kind):
    case, changes = KINDS[kind]
    model, tokens, mask = variant(case, **changes), TOKENS[0, :16].reshape(2, 8), np.ones((2, 8), bool)
    mask[1, :2] = False
    cache, parts = KVCache.empty(model.config, batch=2, slots=10), []
    for part in (slice(0, 4), *(slice(at, at + 1) for at in range(4, 8))):
        logits, _, cache = run(model, tokens[:, part], mask[:, part], cache)
        parts.append(logits)
    np.testing.assert_allclose(
        np.concatenate(parts, 1)[mask], run(model, tokens, mask).logits[mask], atol=2e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", SPENDING)
def test_decoding_in_uneven_steps_with_padding_anywhere_equals_each_text_alone(kind):
    model, tokens, mask = spending(kind), TOKENS[0, :60].reshape(3, 20), np.ones((3, 20), bool)
    mask[1, :9] = mask[2, 5:7] = mask[2, 8:13] = False
    cache, parts = KVCache.empty(model.config, batch=3, slots=24), []
    for start, stop in pairwise([0, 7, 8, 9, 10, 17, 18, 19, 20]):
        logits, _, cache = run(model, tokens[:, start:stop], mask[:, start:stop], cache)
        parts.append(logits)
    alone = [
        run(model, np.resize(row[real], (1, 20))).logits[0, : real.sum()]
        for row, real in zip(tokens, mask, strict=True)
    ]
    np.testing.assert_allclose(np.concatenate(parts, 1)[mask], np.concatenate(alone), atol=5e-5)
    np.testing.assert_allclose(run(model, tokens, mask).logits[mask], np.concatenate(alone), atol=5e-5)


def test_only_layers_of_full_attention_hold_more_for_a_longer_text():
    mixers = ("delta", "mamba2", "convolution", "attention", "attention")
    config = variant("llama", layers=5, mixers=mixers, window=5, full_attention_layers=(4,)).config

    def held(slots):
        return [
            sum(each.size for each in layer.values())
            for layer in KVCache.empty(config, batch=1, slots=slots).layers
        ]

    recurrent = 6 * 8 * 8 + 3 * 3 * 6 * 8  # the states, and the last three inputs of three convolutions
    for slots in (8, 128):
        assert held(slots) == [recurrent, recurrent, 2 * 24, 5 * 2 * 2 * 8, slots * 2 * 2 * 8]
        assert count_budget(config, slots).state == sum(held(slots))


def test_a_ring_is_refused_once_a_layer_looks_beyond_its_window_and_generation_does_without():
    model, wide = variant("llama", window=2), variant("llama")
    for block in model.blocks:
        block.attention.window = None
    with pytest.raises(HeadwiseError, match=r"may look beyond the config's window.*rings=False"):
        run(model, TOKENS[:, :4], cache=KVCache.empty(model.config, batch=1, slots=6))
    new = [generate_tokens(each, [[4, 9, 2]], bos=0, max_new_tokens=6) for each in (model, wide)]
    assert new[0] == new[1]


def test_edits_that_would_act_otherwise_on_a_recurrent_layers_cache_are_refused():
    model = spending("delta")
    for site in ("0.state", "pattern"):
        with pytest.raises(HeadwiseError, match="layer 0 is recurrent"):
            generate_tokens(model, [[4]], bos=0, max_new_tokens=2, edit={site: lambda x: x / 2})
    with pytest.raises(HeadwiseError, match="no whole pattern to edit"):
        model([[4]], edit={"0.pattern": lambda x: x / 2}, cache=KVCache.empty(model.config, batch=1, slots=2))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["across layers", "keys as values"])
def test_on_a_ring_patterns_and_edits_of_scores_have_a_key_for_each_slot(kind):
    model, mask = spending(kind), np.arange(11)[None] != 7

    @partial(jax.jit, static_argnums=0)
    def last_steps(rings):
        cache = KVCache.empty(model.config, batch=1, slots=12, rings=rings)
        cache = model(TOKENS[:, :9], mask=mask[:, :9], cache=cache).cache
        edit = {"scores": lambda scores: scores.at[..., 8].add(3)}
        return model(TOKENS[:, 9:11], cache=cache, capture="pattern", edit=edit)[:2]

    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), last_steps(True), last_steps(False))
    with pytest.raises(HeadwiseError, match=r"an edit of its pattern may look further.*rings=False"):
        model([[4]], edit={"0.pattern": lambda x: x}, cache=KVCache.empty(model.config, batch=1, slots=9))


def test_a_full_cache_is_refused_or_in_compiled_code_gives_nan():
    model = variant("llama", layers=1)
    cache = run(model, TOKENS[:, :2], cache=KVCache.empty(model.config, batch=1, slots=3)).cache
    assert np.isnan(run(model, TOKENS[:, :2], cache=cache).logits).all()
    with pytest.raises(HeadwiseError, match="3 slots have no room for 2 more"):
        model(TOKENS[:, :2], cache=cache)
