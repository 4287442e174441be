"""Generation on the KV cache, against calls on the whole text."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from plain_patching import run
from scipy import stats
from scipy.special import softmax
from tiny import random_model, variant

from headwise.metrics import generate_tokens
from headwise.models import HeadwiseError
from headwise.models.mixers.attention import Attention

PROMPTS = [[5, 9, 200, 31], [7], []]


def plain_greedy(model, prompt, count, replaced=None):
    tokens = [0, *prompt]
    for _ in range(count):
        tokens.append(int(run(model, tokens, replaced)[0][len(tokens) - 1].argmax()))
    return tokens[-count:]


@pytest.mark.parametrize("case", ["gpt2", "mistral-mixed-window", "olmoe"])
def test_greedy_tokens_are_those_of_calls_on_the_whole_text(case):
    model = variant(case, eos_tokens=())
    expected = [plain_greedy(model, prompt, 8) for prompt in PROMPTS]
    assert generate_tokens(model, PROMPTS, bos=0, max_new_tokens=8) == expected


def test_each_prompt_stops_at_its_own_eos():
    model = variant("llama", eos_tokens=())
    whole = [plain_greedy(model, prompt, 8) for prompt in PROMPTS]
    model.config = replace(model.config, eos_tokens=(eos := whole[0][3],))
    expected = [each[: each.index(eos)] if eos in each else each for each in whole]
    assert len({len(each) for each in expected}) > 1
    assert generate_tokens(model, PROMPTS, bos=0, max_new_tokens=8) == expected


@pytest.mark.slow
def test_an_edit_acts_at_every_step_with_the_values_that_it_reads_now():
    model, steering = variant("llama", eos_tokens=()), np.zeros((16, 24), np.float32)
    edit, outputs = {"0.ffn_output": lambda value: 0 * value + steering[None, :1]}, []
    for strength in (0, 3):
        steering = steering + np.float32(strength)
        outputs += generate_tokens(model, PROMPTS[:1], bos=0, max_new_tokens=8, edit=edit)
        assert outputs[-1] == plain_greedy(model, PROMPTS[0], 8, {"0.ffn_output": (steering > -1, steering)})
    assert outputs[0] != outputs[1]


@pytest.mark.parametrize("narrowing", [{}, {"top_k": 5}, {"top_p": 0.5}, {"top_k": 9, "top_p": 0.7}])
def test_draws_follow_the_tempered_and_narrowed_distribution(narrowing):
    model, count = variant("llama", eos_tokens=()), 3000
    chances = softmax(run(model, [0, 7])[0][1] / 0.4)
    order = np.argsort(-chances)[: narrowing.get("top_k")]
    reached = np.cumsum(chances[order]) / chances[order].sum()
    order = order[: np.searchsorted(reached, narrowing.get("top_p", 2)) + 1]
    drawn = np.ravel(
        generate_tokens(model, [[7]] * count, bos=0, max_new_tokens=1, temperature=0.4, **narrowing)
    )
    assert set(drawn) == set(order) if narrowing else len(set(drawn)) > 50
    counts, expected = np.bincount(drawn, minlength=320)[order], count * chances[order] / chances[order].sum()
    groups = np.minimum(np.arange(len(order)), 15)
    assert stats.chisquare(np.bincount(groups, counts), np.bincount(groups, expected)).pvalue > 0.001


def test_a_seed_fixes_the_draws():
    model = random_model("llama")
    first, again, other = (
        generate_tokens(model, [[7]], bos=0, max_new_tokens=6, temperature=1, seed=seed) for seed in (1, 1, 2)
    )
    assert first == again != other


def test_the_context_may_be_filled_but_not_passed():
    model = variant("gpt2", context=6, eos_tokens=())
    assert len(generate_tokens(model, [[1, 2]], bos=0, max_new_tokens=4)[0]) == 4
    with pytest.raises(HeadwiseError, match="at most 4 can follow, not 5"):
        generate_tokens(model, [[1, 2]], bos=0, max_new_tokens=5)


def test_nan_is_refused():
    with pytest.raises(HeadwiseError, match="NaN"):
        generate_tokens(
            random_model("llama"), [[1]], bos=0, max_new_tokens=3, edit={"final": lambda x: x * jnp.nan}
        )


def test_a_custom_module_that_reads_earlier_tokens_past_the_cache_is_refused():
    class Shifted(Attention):
        def __call__(self, x, layout, tap):
            before = jnp.roll(x, 1, axis=1) * (layout.positions > 0)[..., None]
            return super().__call__(x, layout, tap) + before

    model = random_model("llama")
    object.__setattr__(model.blocks[0].attention, "__class__", Shifted)
    with pytest.raises(HeadwiseError, match="cannot run on a KV cache"):
        generate_tokens(model, [[1]], bos=0, max_new_tokens=3)
