from dataclasses import MISSING, fields

import jax
import numpy as np
import pytest
from tiny import TOKENS, captured, random_model

from headwise.experiments import train
from headwise.experiments.training.architecture import read_architecture
from headwise.experiments.training.data.tasks import Copying
from headwise.experiments.training.settings import DataSettings, TrainingSettings
from headwise.experiments.training.step import first_state, language_step
from headwise.models import HeadwiseError, ModelConfig, count_budget
from headwise.models.decoder import parameter_values
from headwise.weights import load_model

DATA = {"task": "copying", "vocab_size": 9, "length": 8, "samples": 16}
EXPERTS = {
    "count": 4,
    "top_k": 2,
    "width": 8,
    "scoring": "sigmoid",
    "choice_bias": True,
    "bias": True,
    "limit": 7,
}
MODEL = {
    "width": 32,
    "norm_placement": "both",
    "norm_offset": 1,
    "score_cap": 5,
    "logit_cap": 10,
    "attention_sinks": True,
    "window": 4,
    "window_rotary": {"theta": 50},
    "full_attention_layers": [1],
    "unrotated_layers": [1],
    "latent": {"as_kv_heads": 1},
    "experts": EXPERTS | {"groups": 2, "scale": 2, "dense_layers": [0]},
}


@pytest.mark.slow
def test_a_model_with_every_newer_part_learns_and_is_saved(tmp_path, unreported):
    training = {"steps": 40, "learning_rate": 0.01, "evaluate_every": 40}
    curve = train({"model": MODEL, "data": DATA, "training": training}, out=tmp_path)["metrics"]
    model = load_model(tmp_path / "model")
    assert curve.loss.iloc[0] == pytest.approx(np.log2(9), abs=0.3)  # it starts from small logits
    assert curve.loss.iloc[-1] < curve.loss.iloc[0] - 0.2
    assert count_budget(model.config).kv_cache == 2 * 2 * 8  # layers, keys and values, one head's size
    assert np.abs(model.blocks[0].attention.sinks[...]).min() > 0


@pytest.mark.slow
def test_a_choice_bias_falls_for_busy_experts_and_rises_for_idle_ones():
    model, settings = random_model("deepseek-v3-halves-fused"), TrainingSettings(choice_bias_rate=0.01)
    tokens = TOKENS[:, :14].astype(np.int32)
    load = np.bincount(
        np.ravel(captured(model, np.pad(tokens[:, :-1], ((0, 0), (1, 0))), "1.experts")), minlength=12
    )
    state = first_state(jax.tree.map(jax.numpy.copy, parameter_values(model)), settings)
    after = language_step(model.config, settings, 0)(state, tokens[None], np.float32(0.1))[0].values
    moved = after["blocks.1.ffn.choice_bias"] - model.blocks[1].ffn.choice_bias[...]
    np.testing.assert_allclose(moved, 0.01 * np.sign(load.mean() - load), atol=1e-6)


@pytest.mark.parametrize(
    ("latent", "message"),
    [({"kv_rank": 4, "as_kv_heads": 1}, "either kv_rank"), ({"rank": 4}, "rank"), ({}, "kv_rank")],
)
def test_a_latent_table_that_gives_no_one_size_is_refused(latent, message):
    with pytest.raises(HeadwiseError, match=message):
        train({"model": {"latent": latent}, "data": DATA})


def test_every_setting_of_a_model_is_a_key_and_false_stands_for_none():
    defaults = {each.name: each.default for each in fields(ModelConfig) if each.default is not MISSING}
    del defaults["bos_token"], defaults["eos_tokens"]  # which come from the data
    table = {name: False if value is None else value for name, value in defaults.items()}
    config = read_architecture(table, Copying(DataSettings(**DATA)), None)
    assert {name: getattr(config, name) for name in defaults} == defaults
