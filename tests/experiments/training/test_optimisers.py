"""Optimisers and schedules by name."""

import jax
import numpy as np
import optax
import pytest
from tiny import TOKENS, variant

from headwise.experiments import train
from headwise.experiments.training.optimisers import optimiser_at, schedule
from headwise.experiments.training.parametrisation import Multipliers
from headwise.experiments.training.settings import TrainingSettings
from headwise.experiments.training.step import first_state, language_step
from headwise.models import HeadwiseError
from headwise.models.decoder import parameter_values

WITH_MUON = {"blocks.0.attention.q.weight": (6, 10), "blocks.0.ffn.experts.down": (3, 10, 4)}
WITH_ADAM = {
    "embedding.tokens": (7, 10),
    "head": (7, 10),
    "blocks.0.ffn.router.weight": (3, 10),
    "blocks.0.ffn.experts.down_bias": (3, 10),
    "blocks.0.attention_canon.weight": (40,),
    "blocks.0.ffn_norm.weight": (10,),
}
SMALL = {"model": {"width": 8, "layers": 1}, "data": {"task": "parity", "length": 4, "samples": 4}}


def arrays(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in (WITH_MUON | WITH_ADAM).items()}


def first_update(optimiser):
    return jax.jit(optimiser.update)(arrays(1), optimiser.init(arrays(0)), arrays(0))[0]


def nearly_orthogonal(matrices):
    """Muon's five rounds act on each singular value alone."""
    left, values, right = np.linalg.svd(matrices, full_matrices=False)
    values = values / np.linalg.norm(values, axis=-1, keepdims=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values[..., None, :] @ right


@pytest.mark.parametrize("width", [1, 4])
def test_muon_takes_the_hidden_matrices_and_each_expert_and_adamw_the_rest(width):
    settings = TrainingSettings(optimiser="muon", clip=1e9)
    updates = first_update(optimiser_at(settings, 0.01, Multipliers(width)))
    values, gradients = arrays(0), arrays(1)
    for name, update in updates.items():
        direction = np.sign(gradients[name]) / (width if "router" in name else 1)
        if name in WITH_MUON:
            direction = 0.2 * (10 / width) ** 0.5 * nearly_orthogonal(gradients[name])
        decay = 0 if "bias" in name or values[name].ndim == 1 else 0.1
        np.testing.assert_allclose(
            update, -0.01 * (direction + decay * values[name]), atol=2e-6, err_msg=name
        )


def test_muons_own_matmuls_ask_for_the_highest_precision():
    model, settings = variant("llama", layers=1), TrainingSettings(optimiser="muon")
    state = jax.eval_shape(lambda: first_state(parameter_values(model), settings))
    lowered = language_step(model.config, settings, 0).lower(state, TOKENS[None, :, :8], np.float32(0))
    dots = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert dots
    assert all("HIGHEST" in line for line in dots)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"optimiser": "adam"}, optax.adam(0.01)),
        ({"optimiser": "adafactor"}, optax.adafactor(0.01)),
        ({"optimiser": "sgd", "momentum": 0.5}, optax.sgd(0.01, 0.5)),
        (
            {"optimiser": "lion", "weight_decay": 0.3, "beta1": 0.8},
            optax.lion(
                0.01,
                0.8,
                weight_decay=0.3,
                mask={n: a.ndim > 1 and "bias" not in n for n, a in arrays(0).items()},
            ),
        ),
    ],
)
def test_an_optimiser_by_name_is_optaxs_with_its_own_defaults(keys, expected):
    def second_update(optimiser):
        _, state = optimiser.update(arrays(2), optimiser.init(arrays(0)), arrays(0))
        return optimiser.update(arrays(1), state, arrays(0))[0]

    found = jax.jit(lambda: second_update(optimiser_at(TrainingSettings(clip=1e9, **keys), 0.01)))()
    for name, update in jax.jit(lambda: second_update(expected))().items():
        np.testing.assert_allclose(found[name], update, rtol=1e-5, atol=1e-8)


def test_a_record_has_the_values_that_a_named_optimiser_uses():
    unset, given = (TrainingSettings(optimiser="lion", **keys) for keys in ({}, {"weight_decay": 0.1}))
    assert (unset.recorded()["weight_decay"], unset.recorded()["beta2"]) == (1e-3, 0.99)
    assert given.recorded()["weight_decay"] == 0.1


def test_wsd_warms_up_stays_and_falls_in_a_line():
    settings = TrainingSettings(steps=10, schedule="wsd", warmup=0.2, decay_share=0.4, final_rate=0.2)
    np.testing.assert_allclose(schedule(settings, 5), [2.5, 5, 5, 5, 5, 5, 4, 3, 2, 1], rtol=1e-6)


@pytest.mark.slow
def test_curves_log_the_rate_that_was_used(tmp_path):
    def logged(name, **keys):
        training = {"steps": 4, "evaluate_every": 1} | keys
        return train(SMALL | {"training": training}, out=tmp_path / name)["metrics"].learning_rate[1:]

    wsd = {"schedule": "wsd", "decay_share": 0.5, "final_rate": 0.0, "learning_rate": 0.02}
    np.testing.assert_allclose(logged("wsd", optimiser=optax.sgd, **wsd), [0.02, 0.02, 0.01, 0])
    assert logged("own", optimiser=lambda _: optax.sgd(optax.linear_schedule(0.1, 0, 4))).isna().all()


@pytest.mark.slow
@pytest.mark.parametrize("optimiser", ["muon", "adafactor"])
def test_a_run_with_a_named_optimiser_resumes_to_the_same_result(optimiser, tmp_path):
    config = SMALL | {
        "training": {"steps": 6, "optimiser": optimiser, "checkpoint_every": 2, "evaluate_every": 1}
    }

    def stop(row):
        if row["step"] == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(config, out=tmp_path / "stopped", callback=stop)
    steps = []
    resumed = train(config, out=tmp_path / "stopped", callback=lambda row: steps.append(row["step"]))
    assert steps == [5, 6]
    assert resumed["metrics"].equals(train(config, out=tmp_path / "whole")["metrics"])


@pytest.mark.slow
def test_the_users_code_comes_before_a_name_of_headwises(tmp_path):
    def parity(rng, count):
        return rng.integers(1, 5, (count, 6))

    def muon(rate):
        return optax.scale(0 * rate)

    config = SMALL | {"data": {"task": "parity"}, "training": {"steps": 2, "optimiser": "muon"}}
    metrics = train(config, code=[parity, muon], out=tmp_path)["metrics"]
    assert metrics.tokens.iloc[-1] == 2 * 16 * 6
    assert metrics.loss.nunique() == 1


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ({"optimiser": "loin"}, "'loin' is not one of adamw, muon, .*lion"),
        ({"optimiser": "sgd", "beta1": 0.5}, "beta1 would do nothing, since sgd has no such setting"),
        ({"momentum": 0.5}, "adamw has no such setting"),
        ({"optimiser": "lion", "parametrisation": "completep"}, "rules for AdamW and Muon"),
        ({"optimiser": "lbfgs"}, "the optimiser lbfgs failed"),
        ({"optimiser": "schedule_free_adamw"}, "other weights than those that should be measured"),
        ({"decay_share": 0.5}, 'training.schedule is not "wsd"'),
        ({"schedule": "wsd", "decay_share": 1.0}, "add up to more than all steps"),
        ({"schedule": "wsd", "optimiser": optax.sgd(0.1)}, "keeps its own rate"),
    ],
)
def test_settings_that_do_not_fit_the_optimiser_are_refused(training, message):
    with pytest.raises(HeadwiseError, match=message):
        train(SMALL | {"training": training})
