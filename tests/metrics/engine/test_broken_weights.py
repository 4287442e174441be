"""A model that computes NaN is refused by every measure, in the same words."""

import jax.numpy as jnp
import pytest
from tiny import variant

from headwise import metrics
from headwise.metrics.reading.choices import strongest_neuron_blocks
from headwise.models import HeadwiseError

TEXTS = [[3, 4, 5], [3, 7, 6]]
TARGETED = [metrics.Targeted(text, text[::-1], [-1] * 3) for text in TEXTS]
MEASURES = {
    "lens": lambda model: metrics.logit_lens(model, TARGETED),
    "attribution": lambda model: metrics.direct_attribution(model, TARGETED),
    "neuron blocks": lambda model: strongest_neuron_blocks(model, TEXTS, 2, bos=0),
    "heads": lambda model: metrics.text_scores(model, TEXTS, bos=0),
    "surprisal": lambda model: metrics.token_surprisals(model, TEXTS, bos=0),
    "sentences": lambda model: metrics.sentence_surprisals(model, TEXTS, bos=0),
}


@pytest.mark.parametrize("measure", MEASURES)
def test_one_embedding_row_of_nan_is_refused(measure):
    model = variant("llama", layers=1, tied_embeddings=False)
    model.embedding.tokens[...] = model.embedding.tokens[...].at[7].set(jnp.nan)
    with pytest.raises(HeadwiseError, match="the model gave NaN or infinity; check its weights"):
        MEASURES[measure](model)
