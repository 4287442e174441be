"""What a merge of KV heads costs: the loss on text that it has not seen, and the accuracy in copying."""

from contextlib import suppress

import numpy as np

from ....metrics.reading.recall import recall_scores
from ....metrics.reading.surprisal import token_surprisals
from ....models.decoder import Decoder
from ....models.errors import HeadwiseError
from ....weights.merging.windows import LONGEST_WINDOW
from ....weights.tokenizers.tokenizer import Tokenizer
from ..retrieval.tasks import CUE, RUN, Tasks

_GAP, _SAMPLES = 400, 8  # tokens between two runs; texts at each distance
_SCORED_SHARE, _MOST_SCORED = 1 / 8, 2 * (LONGEST_WINDOW - 1)


def split_off_scored(texts: list[list[int]]) -> tuple[list[list[int]], list[int]]:
    """Returns the texts without their last tokens, and those tokens."""
    starts = np.cumsum([0, *map(len, texts)])
    cut = starts[-1] - min(int(_SCORED_SHARE * starts[-1]), _MOST_SCORED)
    kept = [text[: cut - start] for text, start in zip(texts, starts, strict=False) if start < cut]
    return kept, [token for text in texts for token in text][cut:]


def figures(model: Decoder, tokenizer: Tokenizer, scored: list[int]) -> dict[str, float]:
    """Leaves out what the text, the vocabulary or the context is too small for."""
    bos, context, found = tokenizer.known_bos, model.config.context, {}
    window = min(LONGEST_WINDOW, context) - 1
    if min(len(scored), window) > 1:
        windows = [scored[start : start + window] for start in range(0, len(scored), window)]
        bits = np.concatenate([each.tokens for each in token_surprisals(model, windows, bos=bos)])
        found |= {"scored_tokens": len(scored), "loss": np.nanmean(bits).item()}
    texts = []
    with suppress(HeadwiseError):
        tasks = Tasks(tokenizer, np.array(scored, int))
        for gap, depth in ((0, 1), (_GAP, 0)):
            texts += tasks.draw(["copy"], [min(gap + 2 * RUN, context)], [depth], _SAMPLES, 0).texts
    if texts:
        near, far = recall_scores(model, texts, bos=bos).right.reshape(2, -1).mean(1).tolist()
        gap = len(texts[-1].tokens) - 2 * (texts[-1].answer + CUE)
        found |= {"gap": gap, "copying_near": near, "copying_far": far}
    return found
