"""CompleteP, and the first weights."""

from functools import partial

import jax
import numpy as np
import pytest

from headwise.experiments.training.architecture import read_architecture
from headwise.experiments.training.data.tasks import Induction
from headwise.experiments.training.initialisation import fresh_model
from headwise.experiments.training.optimisers import optimiser_at
from headwise.experiments.training.parametrisation import multipliers, parametrised
from headwise.experiments.training.settings import DataSettings, TrainingSettings
from headwise.experiments.training.step import first_state, language_step
from headwise.models.decoder import parameter_values, with_parameters

pytestmark = pytest.mark.slow

TASK = Induction(DataSettings(task="induction", length=16, vocab_size=33))
SITES = ["0.attention_output", "0.ffn_output", "0.residual_post"]


def first_model(settings, seed=0, **sizes):
    return fresh_model(parametrised(read_architecture(sizes, TASK, None), settings), settings, seed, None)


@partial(jax.jit, static_argnums=0)
def activations(config, values):
    output = with_parameters(config, values)(TASK.held_out("test").tokens[:16], capture=SITES)
    return [*output.captured.values(), output.logits]


def changes(width, parametrisation, optimiser, seed):
    """The coordinate check: the mean size of what five steps add to each activation."""
    settings = TrainingSettings(parametrisation=parametrisation, base_layers=1, optimiser=optimiser)
    model = first_model(settings, seed, width=width, heads=width // 16, layers=1)
    before = activations(model.config, parameter_values(model))
    state = first_state(parameter_values(model), settings)
    for step in range(5):
        batch = TASK.training_batch(seed, step, 16)[None]
        state, _ = language_step(model.config, settings, 0)(state, batch, np.float32(0.003))
    after = activations(model.config, state.values)
    return np.array([np.abs(np.subtract(now, was)).mean() for was, now in zip(before, after, strict=True)])


@pytest.mark.parametrize(("optimiser", "narrowest", "growth"), [("adamw", 32, 1 / 2), ("muon", 64, 1 / 4)])
def test_under_completep_activations_keep_their_size_over_three_doublings_of_width(
    optimiser, narrowest, growth
):
    def exponents(parametrisation):
        """Of the width. It is 0 if every rule is right, and a wrong rule moves it by a half or more."""
        widths = [narrowest * each for each in (1, 2, 4, 8)]
        sizes = np.mean(
            [[changes(width, parametrisation, optimiser, seed) for width in widths] for seed in range(3)], 0
        )
        return np.polyfit(np.log(widths), np.log(sizes), 1)[0]

    assert np.abs(exponents("completep")).max() < 1 / 4
    assert exponents("standard").min() > growth


def test_completep_has_the_published_scalings():
    settings = TrainingSettings(parametrisation="completep", initialisation="fixed", base_width=16, clip=1e9)
    model = first_model(settings, width=64, layers=4, heads=8)  # 4 times as wide, and twice as deep
    config, values = model.config, parameter_values(model)
    assert (config.logit_divisor, config.residual_scale, config.layer(0).score_scale) == (4, 1 / 2, 1 / 8)
    hidden, embedding, norm = "blocks.1.ffn.up.weight", "embedding.tokens", "blocks.0.ffn_norm.weight"
    assert (values[hidden].std(), values[embedding].std()) == pytest.approx((0.02 / 2, 0.02), rel=0.05)

    optimiser = optimiser_at(settings, 0.01, multipliers(config, settings))
    slopes = jax.tree.map(lambda each: np.full(each.shape, 1e-8 / 8, "f"), values)  # Adam's ε: half a step
    updates, _ = optimiser.update(slopes, optimiser.init(values), values)
    for name, (rate, decay) in {hidden: (0.01 / 4, 0.4), embedding: (0.01, 0.1), norm: (0.01, 0)}.items():
        np.testing.assert_allclose(updates[name], -rate * (0.5 + decay * values[name]), rtol=1e-3)


def test_arms_share_the_first_weights_that_they_can():
    a, b = (parameter_values(first_model(TrainingSettings(), kv_heads=count)) for count in (4, 1))
    assert [name for name in a if not np.array_equal(a[name], b[name])] == [
        f"blocks.{layer}.attention.{part}.weight" for layer in (0, 1) for part in "kv"
    ]
