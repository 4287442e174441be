import json

import jax
import numpy as np
import pytest
from cases import CASES, is_unordered
from tiny import KEPT, TOKENS, captured, checkpoint_folder, expected, random_model

from headwise.models import HeadwiseError, count_parameters
from headwise.weights import load_model
from headwise.weights.families.translation import read_config


@pytest.mark.parametrize("case", CASES)
def test_random_checkpoints_give_the_stored_logits_of_transformers(case, tmp_path):
    model, wanted = load_model(checkpoint_folder(tmp_path, case)), expected(case)
    output = jax.jit(lambda model: model(TOKENS, capture="experts" if model.config.experts else ()))(model)
    np.testing.assert_allclose(output.logits[KEPT], wanted["logits"], atol=1e-4, rtol=0)
    assert bool(model.config.experts) == bool(wanted["experts"].size)
    if model.config.experts:
        chosen = output.captured["experts"][:, 0]
        np.testing.assert_array_equal(np.sort(chosen) if is_unordered(case) else chosen, wanted["experts"])


def test_a_window_of_2_sees_2_keys_and_a_disabled_one_sees_all():
    def seen(case):
        return (captured(random_model(case), TOKENS[:, :5], "1.pattern")[0, 0] > 0).sum(-1)

    assert seen("mistral").tolist() == [1, 2, 2, 2, 2]
    assert seen("qwen2-window-off").tolist() == [1, 2, 3, 4, 5]


def test_absent_rope_settings_take_the_familys_default():
    assert read_config(CASES["mixtral"]).rotary.theta == 1e6


def test_published_configs_have_their_known_parameter_counts(test_data):
    known = {
        "Llama-3.2-1B": 1_235_814_400,
        "Mistral-7B-v0.1": 7_241_732_096,
        "Mixtral-8x7B-v0.1": 46_702_792_704,
        "OLMoE-1B-7B-0924": 6_919_161_856,
        "Qwen2.5-0.5B": 494_032_768,
        "Qwen3-0.6B": 596_049_920,
        "Qwen3-30B-A3B": 30_532_122_624,
        "TinyLlama-1.1B-Chat-v1.0": 1_100_048_384,
    }
    for name, count in known.items():
        published = json.loads((test_data / "configs" / f"{name}.json").read_text())
        assert count_parameters(read_config(published)) == count, name


def test_old_and_new_rope_spellings_give_one_config():
    assert read_config(CASES["llama3-old-rope"]) == read_config(CASES["llama3-new-rope"])
    assert read_config(CASES["llama3-new-rope"]).rotary.theta == 500


def test_keys_that_change_no_arithmetic_are_ignored():
    extra = {"auto_map": {"AutoModel": "code.Model"}, "use_cache": False, "sliding_window": 2, "new": [1]}
    assert read_config(CASES["llama"] | extra) == read_config(CASES["llama"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "architecture 'bert' is not supported: it has an encoder.*all are: gpt2"),
        ({"model_type": None}, "architecture None"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope type 'dynamic' is not supported"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'short_factor' is missing"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "'factor' is missing"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"hidden_size": "wide"}, "hidden_size must be of type int"),
        ({"num_hidden_layers": 10**9}, "the limit is 4096"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"vocab_size": None}, "vocab_size"),
        ({"hidden_size": None, "head_dim": None}, "null: hidden_size"),
        ({"bos_token_id": "x"}, "bos_token"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(changes, message):
    with pytest.raises(HeadwiseError, match=message):
        read_config(CASES["llama"] | changes)
