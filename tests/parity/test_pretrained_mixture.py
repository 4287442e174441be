"""A pretrained mixture against transformers in float64. Those weights take 11 GB, so CI leaves it out."""

import gc
from pathlib import Path

import jax
import numpy as np
import oracle
import pytest
import transformers
from scipy.special import log_softmax

from headwise.metrics import chosen_experts
from headwise.metrics.reading.choices import surprisals_and_experts
from headwise.weights import load_model, load_tokenizer

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXTS = (Path(__file__).parents[1] / "reference" / "texts.txt").read_text().splitlines()


def of_transformers(tokens):
    """Log-probabilities, and the experts by text, layer and position, best first."""
    model = oracle.load(NAME)
    experts = oracle.watch_routers(model)
    log_p = log_softmax(oracle.logits(model, tokens), -1)
    return log_p, np.reshape(experts, (len(experts), *tokens.shape, -1)).swapaxes(0, 1)


@pytest.mark.hub
@pytest.mark.large
def test_granite_gives_the_log_probabilities_and_experts_of_transformers(from_hub):
    tokenizer, theirs = load_tokenizer(from_hub(NAME)), transformers.AutoTokenizer.from_pretrained(NAME)
    ids = theirs(TEXTS, add_special_tokens=False).input_ids
    assert [tokenizer.encode(text, bos=False) for text in TEXTS] == ids
    texts, bos = [each[:16] for each in ids], theirs.bos_token_id
    tokens = np.array([[bos, *text] for text in texts])
    log_p, experts = of_transformers(tokens)
    gc.collect()

    model = load_model(NAME)
    logits = jax.jit(lambda model: model(tokens).logits)(model)
    error = np.abs(log_softmax(np.asarray(logits, np.float64), -1) - log_p).max()
    print(f"largest error in a log-probability {error:.1e}; {experts[:, :, 1:].size} choices of an expert")
    assert error < 2e-3
    assert experts.shape == (len(texts), 24, 17, 8)
    np.testing.assert_array_equal(chosen_experts(model, texts, bos=bos), experts[:, :, 1:])

    bits = -np.take_along_axis(log_p[:, :-1], tokens[:, 1:, None], -1)[..., 0] / np.log(2)
    scores, chosen = zip(*surprisals_and_experts(model, texts, bos=bos), strict=True)
    np.testing.assert_allclose([each.tokens for each in scores], bits, atol=2e-3, rtol=0)
    np.testing.assert_array_equal(chosen, experts[:, :, 1:])
