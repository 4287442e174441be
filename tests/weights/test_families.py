import jax
import numpy as np
import pytest
from cases import CASES
from tiny import KEPT, TOKENS, checkpoint_folder, expected

from headwise.models import HeadwiseError
from headwise.weights import load_model
from headwise.weights.translation import read_config


@pytest.mark.parametrize("case", CASES)
def test_random_checkpoints_give_the_stored_logits_of_transformers(case, tmp_path):
    output = jax.jit(lambda model: model(TOKENS))(load_model(checkpoint_folder(tmp_path, case)))
    np.testing.assert_allclose(output.logits[KEPT], expected(case)["logits"], atol=1e-4, rtol=0)


def test_old_and_new_rope_spellings_give_one_config():
    assert read_config(CASES["llama3-old-rope"]) == read_config(CASES["llama3-new-rope"])
    assert read_config(CASES["llama3-new-rope"]).rotary.theta == 500


def test_keys_that_change_no_arithmetic_are_ignored():
    extra = {"auto_map": {"AutoModel": "code.Model"}, "use_cache": False, "sliding_window": 2, "new": [1]}
    assert read_config(CASES["llama"] | extra) == read_config(CASES["llama"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "architecture 'bert' is not supported; these are: gpt2"),
        ({"model_type": None}, "architecture None"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope type 'dynamic' is not supported"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope type 'longrope'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "'factor' is missing"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"hidden_size": "wide"}, "hidden_size must be of type int"),
        ({"num_hidden_layers": 10**9}, "the limit is 4096"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"vocab_size": None}, "vocab_size"),
        ({"bos_token_id": "x"}, "bos_token"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(changes, message):
    with pytest.raises(HeadwiseError, match=message):
        read_config(CASES["llama"] | changes)
