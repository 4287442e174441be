from dataclasses import replace

import jax
import numpy as np
import pytest
from tiny import TOKENS, variant

from headwise.models import Experts, HeadwiseError, ModelConfig, count_budget, match_budget
from headwise.models.decoder import parameter_values, with_parameters

SMALL = ModelConfig(
    vocab_size=100, context=32, width=64, layers=4, heads=4, kv_heads=2, head_size=8, ffn_width=256
)


def test_the_hourglass_is_its_formula():
    model = variant("llama", ffn_depth=3, ffn_width=10)
    seen = jax.jit(
        lambda model: model(TOKENS[:, :5], capture=["1.residual_mid", "1.residual_post", "1.ffn_hidden_2"])
    )(model).captured
    values = {
        name.removeprefix("blocks.1."): np.asarray(each, float)
        for name, each in parameter_values(model).items()
    }
    h = np.asarray(seen["1.residual_mid"], float)
    for norm, ffn in [("ffn_norm", "ffn"), *((f"further.{i}.norm", f"further.{i}.ffn") for i in range(2))]:
        n = h / np.sqrt((h**2).mean(-1, keepdims=True) + model.config.norm_eps) * values[f"{norm}.weight"]
        a, b = (n @ values[f"{ffn}.{name}.weight"].T for name in ("gate", "up"))
        hidden = a / (1 + np.exp(-a)) * b
        h = h + hidden @ values[f"{ffn}.down.weight"].T
    np.testing.assert_allclose(seen["1.residual_post"], h, atol=1e-5)
    np.testing.assert_allclose(seen["1.ffn_hidden_2"], hidden, atol=1e-5)


@pytest.mark.parametrize(("case", "gate"), [("llama", "element"), ("olmoe", "head")])
def test_a_gate_of_strength_0_gives_exactly_the_ungated_logits(case, gate):
    gated = variant(case, layers=1, attention_gate=gate, gate_strength=0.0)
    ungated = with_parameters(replace(gated.config, attention_gate=None), parameter_values(gated))
    run = jax.jit(lambda model: model(TOKENS[:, :9]).logits)
    np.testing.assert_array_equal(run(gated), run(ungated))


def test_budgets_are_counted_as_by_hand():
    budget = count_budget(
        replace(SMALL, attention_gate="head", experts=Experts(count=8, top_k=2, width=16)), 10
    )
    attention, expert, router = 64 * (32 + 16 + 16 + 32 + 4), 3 * 64 * 16, 64 * 8
    assert budget.weights == 4 * (attention + router + 8 * expert)
    assert budget.active_weights == 4 * (attention + router + 2 * expert)
    assert budget.flops == 2 * (budget.active_weights + 100 * 64) + 4 * 4 * 32 * 5.5
    assert budget.kv_cache == 4 * 2 * 16


@pytest.mark.parametrize("measure", ["weights", "parameters", "flops"])
@pytest.mark.parametrize("adjust", ["ffn_width", "width"])
def test_the_solver_matches_a_budget_within_1_percent(measure, adjust):
    target = getattr(count_budget(SMALL), measure)
    start = replace(SMALL, layers=2, ffn_depth=4, ffn_width=96, width=96)
    matched = match_budget(start, target, measure=measure, adjust=adjust)
    assert getattr(count_budget(matched), measure) == pytest.approx(target, rel=0.01)
    assert replace(matched, **{adjust: 96}) == start


def test_a_budget_out_of_reach_is_refused():
    with pytest.raises(HeadwiseError, match="no ffn_width brings weights within 1% of 1,000"):
        match_budget(SMALL, 1000)
