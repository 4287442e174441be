"""KV heads by layer, keys from an earlier layer, and keys as values, against plain models made to match."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from spending import spending
from tiny import TOKENS, randomised, variant

from headwise.models import HeadwiseError, count_budget, match_budget
from headwise.models.decoder import parameter_values, with_parameters

SHORT = TOKENS[:, :9]


@pytest.mark.slow
def test_a_layer_that_reads_anothers_keys_equals_one_whose_own_are_replaced_by_them_edits_included():
    model = spending("across layers")
    config = replace(model.config, kv_from=())
    plain = with_parameters(config, parameter_values(randomised(config)) | parameter_values(model))

    @jax.jit
    def both(model, plain):
        doubled, kept = {"0.k": lambda k: 2 * k}, {}
        edits = {
            f"{at}.{site}": lambda x, key=(at, site): kept.setdefault(key, x * (1 + (key == (0, "k"))))
            for at in (0, 1)
            for site in "kv"
        }
        edits |= {f"{at + 2}.{site}": lambda _, key=(at, site): kept[key] for at in (0, 1) for site in "kv"}
        return model(SHORT, edit=doubled).logits, plain(SHORT, edit=edits).logits, model(SHORT).logits

    edited, wanted, intact = both(model, plain)
    np.testing.assert_allclose(edited, wanted, atol=1e-5)
    assert np.abs(edited - intact).max() > 1e-2


@pytest.mark.slow
def test_keys_as_values_equal_a_model_whose_two_maps_are_the_same():
    model = variant("llama", keys_as_values=True, qk_norm="head")
    values = parameter_values(model)
    values |= {name.replace(".k.", ".v."): each for name, each in values.items()}
    plain = with_parameters(replace(model.config, keys_as_values=False), values)
    np.testing.assert_allclose(model(SHORT).logits, plain(SHORT).logits, atol=1e-5)


def test_like_layers_that_share_keys_have_one_compilation():
    blocks = variant("llama", layers=6, kv_from=(0, 0, 2, 2, 4, 4)).blocks
    assert len({jax.tree.structure(block) for block in blocks}) == 2


@pytest.mark.parametrize(
    ("kind", "by_token", "state"),
    [
        ("by layer", 2 * (24 + 8 + 12), 10 * 88),
        ("across layers", 2 * 32, (3 + 10) * 32),  # a reader of layer 1 has no window
        ("keys as values", 2 * 16, 2 * 4 * 16),
        ("canon", 2 * 32, 10 * 64 + 4 * 3 * 24),
        ("gemma4-moe", 2 * 16 + 2 * 16, 3 * 32 + 10 * 32),  # Gemma 4 holds its keys and values apart
    ],
)
def test_the_budget_counts_what_decoding_holds(kind, by_token, state):
    assert count_budget(spending(kind).config, 10)[-2:] == (by_token, state)


@pytest.mark.parametrize(
    ("changes", "adjust", "target", "size"),
    [
        ({"mixers": ("delta", "mamba2")}, "head_size", 2 * 6 * (21 * 21 + 9 * 21), 21),
        ({"window": 2}, "window", 37 * 64, 37),
        ({}, "head_size", 100 * 8 * 14, 14),
    ],
)
def test_a_size_is_solved_for_a_state(changes, adjust, target, size):
    config = variant("llama", **changes).config
    assert getattr(match_budget(config, target, measure="state", adjust=adjust, length=100), adjust) == size


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_heads": (2, 2)}, "kv_heads needs a value for each of 3 layers, not 2"),
        ({"kv_heads": (2, 4, 2)}, r"kv_heads \(4\) must divide heads"),
        ({"kv_from": (0, 2, 2)}, "layer 1 can use its own keys or an earlier layer's, not 2"),
        ({"kv_from": (0, 0, 1)}, "names layer 1, which has no keys of its own; name 0"),
        ({"kv_from": (0, 0, 2), "kv_heads": (2, 1, 1)}, "layers 0 and 1 share keys, but differ in kv_heads"),
        ({"kv_from": (0, 0, 2), "mixers": ("delta", "attention", "attention")}, "must both be attention"),
        ({"mixers": ("own",) * 3}, "needs a subclass of headwise.models.Mixer"),
    ],
)
def test_sharing_that_cannot_be_is_refused(changes, message):
    with pytest.raises(HeadwiseError, match=message):
        variant("llama", layers=3, **changes)


def test_one_architecture_has_one_config():
    config = variant("llama").config
    assert replace(config, kv_heads=(2, 2), kv_from=(0, 1), mixers=("attention",) * 2) == config
