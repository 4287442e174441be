import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tiny import TOKENS, variant

from headwise.experiments.training.loss import router_losses
from headwise.experiments.training.optimisers import schedule
from headwise.experiments.training.settings import TrainingSettings
from headwise.experiments.training.step import first_state, language_step
from headwise.models import Experts
from headwise.models.decoder import parameter_values, with_parameters
from headwise.weights import with_kv_heads

BATCH = TOKENS[0, :32].reshape(4, 8).astype(np.int32)


def two_steps(**options):
    model, settings = variant("llama", layers=1), TrainingSettings(**options)
    state, step = first_state(parameter_values(model), settings), language_step(model.config, settings, 0)
    for _ in range(2):
        state, figures = step(state, BATCH.reshape(settings.accumulate, -1, 8), np.float32(0.01))
    return state.values, figures


@pytest.fixture(scope="module")
def plain():
    return two_steps(clip=0.5)


@pytest.mark.slow
def test_a_step_is_adamw_with_clipping_on_the_plain_loss(plain):
    model = variant("llama", layers=1)

    @jax.jit
    @jax.value_and_grad
    def loss(values):
        logits = with_parameters(model.config, values)(np.pad(BATCH[:, :-1], ((0, 0), (1, 0)))).logits
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), BATCH[..., None], -1).mean()

    values = jax.device_get(parameter_values(model))
    moments = dict.fromkeys(values, (0, 0))
    for count in (1, 2):
        nats, gradients = jax.device_get(loss(values))
        norm = np.sqrt(sum(np.square(each).sum() for each in gradients.values()))
        assert norm > 0.5
        for name, gradient in gradients.items():
            g, (m, v) = gradient * 0.5 / norm, moments[name]
            moments[name] = m, v = 0.9 * m + 0.1 * g, 0.95 * v + 0.05 * g**2
            update = m / (1 - 0.9**count) / (np.sqrt(v / (1 - 0.95**count)) + 1e-8)
            values[name] = values[name] - 0.01 * (update + 0.1 * values[name] * (g.ndim > 1))
    np.testing.assert_allclose(plain[1], [nats / np.log(2), 0, 0, norm], rtol=1e-4)
    for name, value in values.items():
        np.testing.assert_allclose(plain[0][name], value, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.25, 1.0])
def test_distilling_follows_the_gradient_of_the_teachers_kl(share):
    teacher = variant("llama", layers=1)
    model, inputs = with_kv_heads(teacher, 1), np.pad(BATCH[:, :-1], ((0, 0), (1, 0)))
    wanted = jax.nn.softmax(teacher(inputs).logits)

    def loss(values):
        logits = with_parameters(model.config, values)(inputs).logits
        divergence = optax.losses.kl_divergence(jax.nn.log_softmax(logits), wanted).mean()
        nats = optax.losses.softmax_cross_entropy_with_integer_labels(logits, BATCH).mean()
        return (1 - share) * nats + share * divergence, (nats, divergence)

    gradients, (nats, divergence) = jax.jit(jax.grad(loss, has_aux=True))(parameter_values(model))
    expected = [nats / np.log(2), 0, 0, divergence / np.log(2), optax.tree.norm(gradients)]
    settings = TrainingSettings(distil=share)
    state = jax.tree.map(jnp.copy, first_state(parameter_values(model), settings))
    step = language_step(model.config, settings, 0, teacher=teacher.config)
    figures = step(state, BATCH[None], np.float32(0.01), parameter_values(teacher))[1]
    np.testing.assert_allclose(figures, expected, rtol=1e-4)


def test_accumulation_and_rematerialisation_change_nothing(plain):
    np.testing.assert_allclose(two_steps(clip=0.5, accumulate=2, rematerialise=True)[1], plain[1], rtol=1e-5)


def test_mixed_precision_asks_for_bfloat16_matmuls_and_keeps_float32_weights():
    model, settings = variant("llama", layers=1), TrainingSettings(mixed_precision=True)
    arguments = first_state(parameter_values(model), settings), BATCH[None], np.float32(0.01)
    exported = jax.export.export(language_step(model.config, settings, 0), platforms=["cuda"])(*arguments)
    dots = [line for line in exported.mlir_module().splitlines() if ".dot_general" in line]
    assert len(dots) > 20
    assert all("lhs_precision_type = bf16" in line and "accumulation_type = f32" in line for line in dots)
    assert {each.dtype.name for each in exported.out_avals} == {"float32", "int32"}


def test_the_rate_warms_up_and_then_follows_a_cosine():
    rates = schedule(TrainingSettings(steps=100, warmup=0.1), 2.0)
    np.testing.assert_allclose(rates[[0, 9, 54, 99]], [0.2, 2, 1.1, 0.2], rtol=1e-5)


@pytest.mark.slow
def test_router_losses_have_their_closed_forms_and_ignore_padding():
    logits, chosen = jnp.zeros((1, 6, 4)).at[0, 4:, 0].set(50), jnp.array([[[0], [1], [2], [3], [0], [0]]])
    softmax, sigmoid = (Experts(count=4, top_k=1, width=1, scoring=each) for each in ("softmax", "sigmoid"))
    balance, z, load = router_losses(logits, chosen, jnp.arange(6)[None] < 4, softmax)
    np.testing.assert_allclose([balance, z, *load], [1, np.log(4) ** 2, *[0.25] * 4], rtol=1e-6)
    assert router_losses(logits, chosen, jnp.arange(6)[None] >= 4, softmax)[0] == pytest.approx(4)
    # The sigmoids are 1, 0.5, 0.5 and 0.5.
    assert router_losses(logits, chosen, jnp.arange(6)[None] >= 4, sigmoid)[0] == pytest.approx(4 / 2.5)
