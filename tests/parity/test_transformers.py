from pathlib import Path

import jax
import numpy as np
import oracle
import pytest
import transformers
from cases import CASES
from scipy.special import log_softmax
from tiny import KEPT, TEXTS, TOKENS, expected, random_tensors, write_folder

from headwise.weights import load_model, load_tokenizer

REFERENCE_TEXTS = (Path(__file__).parents[1] / "reference" / "texts.txt").read_text().splitlines()
forward = jax.jit(lambda model, tokens: model(tokens).logits)


@pytest.mark.parametrize("case", CASES)
def test_random_checkpoints_give_the_logits_of_transformers(case, tmp_path):
    live = oracle.record(case, tmp_path)
    np.testing.assert_allclose(forward(load_model(tmp_path), TOKENS), live["logits"], atol=1e-4, rtol=0)
    np.testing.assert_allclose(expected(case)["logits"], live["logits"][KEPT], atol=1e-5, rtol=0)
    np.testing.assert_array_equal(expected(case)["experts"], live["experts"])  # headwise is held to these


def test_a_tied_config_with_two_different_matrices_uses_both_as_transformers_does(tmp_path):
    shapes = oracle.random_checkpoint("llama", tmp_path)
    write_folder(tmp_path, CASES["llama"] | {"tie_word_embeddings": True}, random_tensors(shapes))
    theirs = oracle.logits(oracle.load(tmp_path), TOKENS)
    np.testing.assert_allclose(forward(load_model(tmp_path), TOKENS), theirs, atol=1e-4, rtol=0)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("openai-community/gpt2", 2e-3),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 2e-3),
        ("EleutherAI/pythia-160m", 5e-3),
        ("EleutherAI/gpt-neo-125m", 2e-3),
    ],
)
def test_published_models_give_the_tokens_and_log_probabilities_of_transformers(name, tolerance, from_hub):
    tokenizer = load_tokenizer(from_hub(name))
    theirs = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, add_special_tokens=False).input_ids
    assert [tokenizer.encode(text, bos=False) for text in TEXTS] == theirs

    ours, theirs = load_model(name), oracle.load(name)
    for bos in (True, False):
        tokens = np.array([tokenizer.encode(text, bos=bos)[: 16 + bos] for text in REFERENCE_TEXTS])
        mine = log_softmax(np.asarray(forward(ours, tokens), np.float64), -1)
        error = np.abs(mine - log_softmax(oracle.logits(theirs, tokens), -1)).max()
        print(f"{name}, bos={bos}: largest error in a log-probability {error:.1e}")
        assert error < tolerance
