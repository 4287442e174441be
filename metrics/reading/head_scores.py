"""What each attention head attends to: earlier copies of a token, its neighbour, the first token, or all."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Array, Bool, Float, Int

from ...models.config import RECURRENT_MIXERS, ModelConfig
from ...models.decoder import Decoder
from ...models.errors import HeadwiseError
from ...models.layout import Layout
from ..engine.batching import Progress, scored_keys, tokens_per_call
from ..engine.caching import Cache, for_job
from ..engine.packing import Tokens
from ..engine.reading import Read, read_sites
from ..engine.stage import Captured, as_edited
from ..engine.units import UNITS

SINK = 0.3  # a sink's mean attention to the first token is above this (Gu et al. 2024)
ODDS = 2  # a head favours some tokens if it gives them this many times the odds that equal attention does
SEQUENCES = 16
# The sizes that TransformerLens's published table has.
_LONGEST_RUN, _IDS = 100, range(100, 20_000)
_SHORTEST_RUN = 3  # so that the three offsets differ


class RepeatScores(NamedTuple):
    """The mean attention to three tokens, on random tokens that come twice."""

    induction: Float[np.ndarray, "sequence layer head"]  # to the token after the earlier copy
    duplicate_token: Float[np.ndarray, "sequence layer head"]  # to the earlier copy
    previous_token: Float[np.ndarray, "sequence layer head"]


class TextScores(NamedTuple):
    """Means over a text's positions after the first. A text that has none is NaN, as is a recurrent layer."""

    first_token: Float[np.ndarray, "text layer head"]
    entropy: Float[np.ndarray, "text layer head"]  # in bits
    uniform_entropy: Float[np.ndarray, "text layer head"]  # of equal attention to all that a token sees
    uniform_first_token: Float[np.ndarray, "text layer head"]  # likewise
    learned_sink: Float[np.ndarray, "text layer head"]  # 0 in a model that has none


def favours(attention: np.ndarray, uniform: np.ndarray, least: float) -> np.ndarray:
    """Whether `attention` is above `least`, and well above `uniform`, which in a short text is large."""
    return (attention > least) & (attention * (1 - uniform) > ODDS * uniform * (1 - attention))


def scored_heads(config: ModelConfig) -> Bool[np.ndarray, "layer head"]:
    """Marks the heads that have a pattern. Every score is NaN at the other places."""
    if not (layers := UNITS["pattern"].layers_in(config)):
        raise HeadwiseError("head scores need a pattern, and no layer of this model has one")
    counts = np.array([own.heads * (layer in layers) for layer, own in enumerate(config.each_layer)])
    return np.arange(counts.max()) < counts[:, None]


def is_recurrent(config: ModelConfig) -> Bool[np.ndarray, " layer"]:
    """Such a layer's pattern has any sign and sum, so a score takes each weight's share of their sizes."""
    return np.array([own.mixer in RECURRENT_MIXERS for own in config.each_layer])


@partial(jax.jit, static_argnums=(0, 1))
def _comparable(as_shares: bool, heads: int, pattern: Array) -> Array:
    if as_shares:
        pattern = jnp.abs(pattern) / (jnp.abs(pattern).sum(-1, keepdims=True) + 1e-30)
    return jnp.pad(pattern, [(0, 0), (0, heads - pattern.shape[1]), (0, 0), (0, 0)])


def _read_patterns(
    model: Decoder, texts: Sequence[Tokens], bos: int | None, read: Read, *options: Any
) -> Iterator[tuple[int, Float[np.ndarray, "position layer head ..."]]]:
    """As `read_sites`, with a place for every layer and for as many heads as any has."""
    is_scored, recurrent = scored_heads(model.config), is_recurrent(model.config)

    def read_comparable(as_shares: bool, seen: Captured, tokens: Array, layout: Layout) -> Array:
        return read({"pattern": _comparable(as_shares, is_scored.shape[1], seen["pattern"])}, tokens, layout)

    layers, by_kind = (
        np.flatnonzero(is_scored.any(1)),
        [partial(read_comparable, each) for each in (False, True)],
    )
    is_plain = is_scored.all() and not recurrent.any()
    reads = read if is_plain else {int(layer): by_kind[int(recurrent[layer])] for layer in layers}
    for text, values in read_sites(model, texts, bos, ("pattern",), reads, *options):
        whole = np.full((len(values), *is_scored.shape, *values.shape[3:]), np.nan, np.float32)
        whole[:, is_scored] = values[:, is_scored[layers]]
        yield text, whole


def _heads(config: ModelConfig) -> int:
    return scored_heads(config).shape[1]


def reading_bytes(config: ModelConfig, length: int) -> int:
    """What scoring heads takes beside the pass: copies of the pattern, and each token's scores."""
    tokens = max(tokens_per_call(config, length), length)
    copies = 12 if is_recurrent(config).any() else 3  # its pattern takes a pass through the recurrence
    return 4 * tokens * _heads(config) * (copies * scored_keys(config, length) + 3 * 6 * config.layers)


def _seen(config: ModelConfig, length: int) -> tuple[Int[np.ndarray, "layer position"], np.ndarray]:
    """For the positions after the first: how many keys each sees, and whether the first token is one."""
    windows = np.array([[layer.window or config.context] for layer in config.each_layer])
    before = np.arange(2, length + 1)  # tokens up to each position, itself included
    return np.minimum(before, windows) + config.attention_sinks, before <= windows


def uniform_sink_share(config: ModelConfig, lengths: Sequence[int]) -> Float[np.ndarray, " layer"]:
    """What equal attention gives the first token and any learned sink, in inputs of these `lengths`."""
    by_text = (_seen(config, length) for length in lengths if length > 1)
    return np.mean([((first + int(config.attention_sinks)) / seen).mean(1) for seen, first in by_text], 0)


def ordinary_tokens(config: ModelConfig) -> Int[np.ndarray, " token"]:
    """The ids from which random runs are drawn. Special and rare tokens lie at a vocabulary's two ends."""
    ids = np.arange(config.vocab_size)[_IDS.start : _IDS.stop]
    if len(ids) < 10 * _LONGEST_RUN:
        return np.setdiff1d(np.arange(config.vocab_size), [config.bos_token or 0, *config.eos_tokens])
    return ids


def random_runs(config: ModelConfig, seed: int) -> Int[np.ndarray, "sequence run"]:
    """Runs of distinct random tokens. A model with a short context or few tokens gets shorter ones."""
    _heads(config)  # refuses a model that has no head scores
    ids = ordinary_tokens(config)
    run = min(_LONGEST_RUN, config.context // 2, len(ids))
    if run < _SHORTEST_RUN:
        raise HeadwiseError(
            f"head scores need a context of {2 * _SHORTEST_RUN} tokens and {_SHORTEST_RUN} ordinary tokens "
            f"in the vocabulary; this model has {config.context} and {len(ids)}"
        )
    rng = np.random.default_rng(seed)
    return np.array([rng.choice(ids, run, replace=False) for _ in range(SEQUENCES)])


@partial(jax.jit, static_argnums=1)
def _by_query(
    run: int, has_sinks: bool, seen: Captured, _: Array, layout: Layout
) -> Float[Array, "pack slot head score"]:
    """Attention to the tokens `run` − 1, `run` and 1 back, and to the first; its entropy; that to a sink."""
    pattern, keys, back = seen["pattern"], layout.keys.positions[:, None, None], layout.distances[:, None]
    targets = [back == run - 1, back == run, back == 1, keys == 0]
    on_sink = jnp.maximum(1 - pattern.sum(-1), 0) if has_sinks else jnp.zeros(pattern.shape[:-1])
    scores = [
        *(jnp.where(target, pattern, 0).sum(-1) for target in targets),
        (entr(pattern).sum(-1) + entr(on_sink)) / jnp.log(2),
        on_sink,
    ]
    return jnp.stack(scores, axis=-1).swapaxes(1, 2)


def repeat_scores(
    model: Decoder, *, seed: int = 0, cache: Cache | None = None, progress: Progress | None = None
) -> RepeatScores:
    """Each head's induction, duplicate-token and previous-token score, on `random_runs` without BOS."""
    heads, runs = _heads(model.config), random_runs(model.config, seed)
    sequences, run = list(np.tile(runs, 2)), runs.shape[1]
    read = partial(_by_query, run, model.config.attention_sinks)
    cache = for_job(cache, model, sequences, "repeat scores")
    scores = np.empty((3, len(runs), model.config.layers, heads), np.float32)
    for sequence, values in _read_patterns(model, sequences, None, read, cache, progress):
        for score, offset in enumerate((run - 1, run, 1)):  # the mean of the pattern's diagonal there
            scores[score, sequence] = values[offset:, ..., score].mean(0)
    return RepeatScores(*scores)


def text_scores(
    model: Decoder,
    texts: Sequence[Tokens],
    *,
    bos: int | None,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> TextScores:
    """Each head's attention to position 0, and the entropy of its attention, on texts without their BOS.

    Position 0 itself can attend to nothing else, so it is left out of the means.
    """
    heads, read = _heads(model.config), partial(_by_query, 0, model.config.attention_sinks)
    config, cache = model.config, for_job(cache, model, texts, "text scores", bos)
    scores = np.full((5, len(texts), config.layers, heads), np.nan, np.float32)
    for text, values in _read_patterns(model, texts, bos, read, cache, progress):
        if len(values) > 1:
            scores[[0, 1, 4], text] = np.moveaxis(values[1:, ..., 3:].mean(0), -1, 0)
            seen, sees_first = _seen(config, len(values))
            scores[2, text] = np.log2(seen).mean(1, keepdims=True)
            scores[3, text] = (sees_first / seen).mean(1, keepdims=True)
    scores[..., ~scored_heads(config) | is_recurrent(config)[:, None]] = np.nan
    return TextScores(*scores)


@jax.jit
def _on_followers(
    first: int, seen: Captured, tokens: Array, layout: Layout
) -> Float[Array, "pack slot head"]:
    """Attention to the tokens that follow a copy of the query's. A text starts at position `first`."""
    queries = jnp.take_along_axis(tokens, layout.places.slots, axis=1)
    is_after_copy = queries[:, :, None] == jnp.roll(tokens, 1, axis=1)[:, None]
    follows = is_after_copy & (layout.keys.positions[:, None] > first)
    return jnp.where(follows[:, None], seen["pattern"], 0).sum(-1).swapaxes(1, 2)


def _earlier_copies(items: Iterable[Hashable]) -> Int[np.ndarray, " item"]:
    counters: defaultdict[Hashable, Iterator[int]] = defaultdict(count)
    return np.array([next(counters[item]) for item in items], int)


def text_induction(
    model: Decoder,
    texts: Sequence[Tokens],
    *,
    bos: int | None,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Float[np.ndarray, "2 text layer head"]:
    """Each head's attention to what followed the earlier copies of a token; and that of equal attention.

    The means are over the tokens at which copying is right: each earlier copy was followed by the token
    that comes next. A text that has none is NaN.
    """
    heads, config, first = _heads(model.config), model.config, int(bos is not None)
    scores = np.full((2, len(texts), config.layers, heads), np.nan, np.float32)
    cache = for_job(cache, model, texts, "text induction", bos)
    for text, values in _read_patterns(model, texts, bos, partial(_on_followers, first), cache, progress):
        copies, agreeing = _earlier_copies(texts[text][:-1]), _earlier_copies(pairwise(texts[text]))
        if len(at := np.flatnonzero((copies > 0) & (copies == agreeing))):
            scores[0, text] = values[first + at].mean(0)
            scores[1, text] = (copies[at] / (first + at + 1)).mean()
    return scores


def attention_patterns(
    model: Decoder,
    texts: Sequence[Tokens],
    *,
    bos: int | None,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Float[np.ndarray, "text layer head position key"]:
    """Every head's attention on a few texts, BOS included. It is 0 past a text's end. No `cache` is used."""
    heads, longest = _heads(model.config), max(map(len, texts)) + (bos is not None)

    def by_position(seen: Captured, _: Array, layout: Layout) -> Float[Array, "pack slot head key"]:
        return as_edited(seen["pattern"], "pattern", layout, longest)

    patterns = np.zeros((len(texts), model.config.layers, heads, longest, longest), np.float32)
    for text, values in _read_patterns(model, texts, bos, by_position, None, progress):
        patterns[text, ..., : len(values), :] = np.moveaxis(values, 0, 2)
    return np.tril(np.nan_to_num(patterns, copy=False))
