"""A model that copies by its construction: head 0.1 reads the previous token, and 1.2 is an induction head.

The stream has one-hot parts for the token, its position, the previous token and the prediction.
"""

import jax
import numpy as np

from headwise.experiments.training.data.base import numbered_words, word_tokenizer
from headwise.models import Decoder, ModelConfig
from headwise.models.decoder import parameters, with_parameters
from headwise.weights import Tokenizer

SIZE, HEADS = 64, 4  # of the vocabulary, the context and a head
TOKEN, POSITION, PREVIOUS, PREDICTION = (slice(SIZE * part, SIZE * (part + 1)) for part in range(4))
FILLER = [
    " ".join(f"t{each}" for each in row) for row in np.random.default_rng(0).integers(1, SIZE, (16, 20))
]


def copying_model(window=None, *, doubled=False):
    """If `doubled`, head 1.3 has the opposite keys and values and writes nothing, so that their mean is 0."""
    sizes = {"width": 4 * SIZE, "layers": 2, "heads": HEADS, "kv_heads": HEADS, "head_size": SIZE}
    config = ModelConfig(
        vocab_size=SIZE, context=SIZE, ffn_width=4, rotary=None, window=window, bos_token=0, **sizes
    )
    weights = {
        name: np.full(each.shape, "norm" in name, np.float32)
        for name, each in parameters(Decoder(config, rngs=None)).items()
    }
    one = np.eye(SIZE)
    weights["embedding.tokens"][:, TOKEN] = weights["embedding.positions"][:, POSITION] = one
    weights["head"][:, PREDICTION] = one
    wiring = [(1, POSITION, POSITION, np.eye(SIZE, k=-1), PREVIOUS), (2, TOKEN, PREVIOUS, one, PREDICTION)]
    for layer, (head, query, key, shift, output) in enumerate(wiring):
        q, k, v, out = (weights[f"blocks.{layer}.attention.{each}.weight"] for each in (*"qkv", "output"))
        own = slice(SIZE * head, SIZE * (head + 1))
        q[own, query], k[own, key], v[own, TOKEN], out[output, own] = 3 * one, shift, one, 0.1 * one
        if doubled and layer:
            k[-SIZE:], v[-SIZE:] = -k[own], -v[own]
    return with_parameters(config, jax.device_put(weights))


def copying_tokenizer(model):
    return Tokenizer(word_tokenizer(numbered_words(SIZE)), model.config)
