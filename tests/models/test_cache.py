import jax
import numpy as np
import pytest
from tiny import TOKENS, variant

from headwise.models import HeadwiseError, KVCache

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


def test_a_full_cache_is_refused_or_in_compiled_code_gives_nan():
    model = variant("llama", layers=1)
    cache = run(model, TOKENS[:, :2], cache=KVCache.empty(model.config, batch=1, slots=3)).cache
    assert np.isnan(run(model, TOKENS[:, :2], cache=cache).logits).all()
    with pytest.raises(HeadwiseError, match="3 slots have no room for 2 more"):
        model(TOKENS[:, :2], cache=cache)
