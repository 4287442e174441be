"""What the report's attention viewer shows: which texts, their tokens, and every head's pattern."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....metrics.reading.head_scores import attention_patterns, scored_heads
from ....models.config import ModelConfig
from ....models.errors import HeadwiseError
from ....weights.tokenizers.tokenizer import Encoding
from ...inputs.lists import Numbers, parse_numbers
from ...runs.stages import Measured, run_metric
from ..corpus import Corpus

_DEFAULT_TEXTS = 8
_MOST_TOKENS = 64  # of one text, after BOS: a larger table cannot be read
# Attention weights in a page, at 4/3 of a byte each: by default, and at most.
_DEFAULT_WEIGHTS, _MOST_WEIGHTS = 4 * 10**6, 40 * 10**6


def choose_shown(show: Numbers | None, corpus: Corpus, config: ModelConfig) -> tuple[list[int], list[str]]:
    """Returns the numbers of the texts to show, and notes on them."""
    count = len(corpus.tokens)
    shown = list(range(min(count, _DEFAULT_TEXTS)))
    if show is not None:
        shown = parse_numbers(show, "text", range(count), f"the texts are numbered 0-{count - 1}")
    sizes = np.array(
        [min(len(corpus.tokens[text]), _MOST_TOKENS) + (corpus.bos is not None) for text in shown]
    )
    weights = np.cumsum(scored_heads(config).size * sizes * (sizes + 1) // 2)
    if show is None:
        shown = shown[: max((weights <= _DEFAULT_WEIGHTS).sum(), 1)]
    elif weights[-1] > _MOST_WEIGHTS and len(shown) > 1:
        fitting = max((weights <= _MOST_WEIGHTS).sum(), 1)
        raise HeadwiseError(
            f"--show lists {len(shown):,} texts, and a page has room for the first {fitting:,} of them"
        )
    is_cut = any(len(corpus.tokens[text]) > _MOST_TOKENS for text in shown)
    return shown, [f"The viewer shows the first {_MOST_TOKENS} tokens of a text."] if is_cut else []


def viewer_data(
    model: Measured, corpus: Corpus, shown: list[int], texts: Sequence[str], encodings: Sequence[Encoding]
) -> dict[str, Any]:
    """Returns the viewer's JSON. A text's `weights` are each head's lower triangle, by rows, in 255ths."""
    tokens = [corpus.tokens[text][:_MOST_TOKENS] for text in shown]
    patterns = run_metric(model, "patterns", attention_patterns, tokens, bos=corpus.bos)
    first = [] if corpus.bos is None else ["BOS"]
    entries = []
    for text, ids, pattern in zip(shown, tokens, patterns, strict=True):
        # The text's own characters. Where one character is several tokens, each of them shows it.
        labels = first + [texts[text][start:stop] for start, stop in encodings[text].offsets[: len(ids)]]
        queries, keys = np.tril_indices(len(labels))
        weights = np.rint(255 * pattern[..., queries, keys]).astype(np.uint8)
        entries.append(
            {
                "number": text,
                "opening": texts[text][:60],
                "tokens": labels,
                "weights": base64.b64encode(weights.tobytes()).decode(),
            }
        )
    counts = scored_heads(model.config).sum(1).tolist()  # `weights` has room for the most in every layer
    return {"layers": len(counts), "heads": max(counts), "counts": counts, "texts": entries}
