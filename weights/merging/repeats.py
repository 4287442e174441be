"""Plants repeats in calibration text. Prose needs so little copying that a fit on it alone gives that up."""

from collections.abc import Sequence

import numpy as np

from ...models.config import ModelConfig
from ...models.errors import HeadwiseError

DEFAULT_REPEATS = 0.25  # of the tokens
_SHORTEST, _LONGEST = 16, 63  # tokens in a run, where a window has room
_FEWEST = 4
_ADJACENT = 0.3  # of the runs are repeated at once, and the others anywhere later in their window


def check_repeats(share: float) -> None:
    if not isinstance(share, int | float) or not 0 <= share < 1:
        raise HeadwiseError(f"repeats must be a share of the tokens, from 0 and below 1, not {share!r:.40}")


def with_repeats(
    texts: Sequence[np.ndarray], share: float, room: int, config: ModelConfig
) -> list[np.ndarray]:
    """Returns each text with runs of random tokens, each twice, as that `share` of at most `room` tokens."""
    ids = np.setdiff1d(np.arange(config.vocab_size), [config.bos_token or 0, *config.eos_tokens])
    rng, planted, owed = np.random.default_rng(0), [], 0.0
    for text in texts:
        length = min(int(len(text) / (1 - share)), room)
        owed, runs = owed + share * length / 2, []  # what a short text has no room for goes to the next
        while (left := min(int(owed), length // 2 - sum(map(len, runs)))) >= _FEWEST:
            runs.append(rng.choice(ids, min(rng.integers(_SHORTEST, _LONGEST + 1), left)))
            owed -= len(runs[-1])
        text = text[: length - 2 * sum(map(len, runs))]
        if runs:
            first, second = rng.integers(len(text) + 1, size=(2, len(runs)))
            second = np.where(rng.random(len(runs)) < _ADJACENT, first, second)
            places = np.r_[first, second].repeat([*map(len, runs * 2)])
            text = np.insert(text, places, np.concatenate(runs * 2))
        planted.append(text)
    return planted
