"""Whether a model repeats an answer that stands earlier in its input, and which heads look at that answer."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ...models.block import plain_mixer
from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ...models.ends import Unembed
from ...models.errors import HeadwiseError
from ...models.mixers.scoring import Scoring
from ...models.mixers.unrolled import Unrolled
from ..engine.batching import Progress, collect, pack_batches, require_finite
from ..engine.caching import Cache, for_job
from ..engine.custom_models import check_model
from ..engine.packing import Pack, Packing, Tokens, stacked
from ..engine.passes import check_texts, model_input, run_layers
from ..engine.stage import ArrayEdit, Stage, run_block
from ..engine.units import UNITS

_LOGITS_AT_ONCE = 2**24


class Cued(NamedTuple):
    """A text without BOS. Its last `answer` tokens are a copy of those that start at index `source`."""

    tokens: Tokens
    answer: int
    source: int


class Recalled(NamedTuple):
    right: Float[np.ndarray, " text"]  # the share of the answer's tokens that were the model's top one
    # The share of them for which a head's largest weight was on the token to be copied (Wu et al. 2024).
    retrieval: Float[np.ndarray, "text head"]


def attending_heads(config: ModelConfig) -> Int[np.ndarray, "head 2"]:
    """The layer and the number of each head that has a pattern, in the order of `Recalled.retrieval`."""
    layers = UNITS["pattern"].layers_in(config)
    heads = [(layer, head) for layer in layers for head in range(config.layer(layer).heads)]
    return np.array(heads, int).reshape(-1, 2)


def recall_scores(
    model: Decoder,
    texts: Sequence[Cued],
    *,
    bos: int | None,
    zeroed: Bool[np.ndarray, "text head"] | None = None,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Recalled:
    """Each token of an answer is predicted from the right ones before it, so the last is never read.

    `zeroed` marks, for each text, those of the `attending_heads` whose outputs are set to 0.
    """
    inputs, heads = [text.tokens[:-1] for text in texts], attending_heads(model.config)
    check_texts(model, inputs, bos)
    for number, (tokens, answer, source) in enumerate(texts):
        is_earlier = answer > 0 and 0 <= source < len(tokens) - answer
        if not (is_earlier and np.array_equal(tokens[source : source + answer], tokens[-answer:])):
            raise HeadwiseError(f"text {number} does not end with a copy of {answer} tokens from {source} on")
    check_model(model, ("pattern", "head_output"))
    packing, first = Packing(inputs, bos, shares_bos=False), int(bos is not None)
    answers = [sum(texts[text].answer for text in packing[at].slots) for at in range(len(packing))]

    def asked(pack: Pack) -> Int[np.ndarray, "3 query"]:
        """The slots that predict the answers, those to copy from, and the tokens; repeated to one size."""
        parts = []
        for text, slots in pack.slots.items():
            tokens, answer, source = texts[text]
            parts.append([slots[-answer:], slots[first + source :][:answer], tokens[-answer:]])
        return np.hstack(parts).take(range(max(answers)), axis=1, mode="wrap")

    def compute(packs: Sequence[Pack]) -> Float[Array, "pack query value"]:
        (tokens, layout), (queries, sources, targets) = model_input(packs), np.stack([*map(asked, packs)], 1)

        def step(layer: int, stage: Stage, x: Array) -> tuple[Array, Array | None]:
            mixer, edits = plain_mixer(stage), None
            if zeroed is not None and layer in heads[:, 0]:
                mask = zeroed[:, heads[:, 0] == layer][stacked(packs, "texts")]
                edits = {"head_output": [ArrayEdit(mask[:, None], target=np.zeros((1, 1), np.float32))]}
            x, seen = run_block(stage, x, layout, mixer.SCORING_SITES if mixer else ("pattern",), edits=edits)
            if not seen:
                return x, None
            return x, _hits(mixer.scoring(seen, layout) if mixer else seen["pattern"], queries, sources)

        final, hits = tokens, []
        for _, final, of_layer in run_layers(model, tokens, step):  # noqa: B007  (the last output is scored)
            hits += [] if of_layer is None else [of_layer]
        return _joined(final, model.unembed, queries, targets, hits)

    cache = for_job(cache, model, [each.tokens for each in texts], [each[1:] for each in texts], bos, zeroed)
    calls = ((packs, key, partial(compute, filled)) for packs, filled, key in pack_batches(packing, model))
    means, done = np.empty((len(texts), 1 + len(heads))), 0
    for packs, values in collect(calls, cache):
        for pack, row in zip(packs, require_finite(values), strict=False):
            ends = np.cumsum([texts[text].answer for text in pack.slots])
            means[list(pack.slots)] = [part.mean(0, dtype=float) for part in np.split(row, ends)[:-1]]
            done += len(pack.tokens)
        if progress is not None:
            progress(done / packing.total_slots)
    return Recalled(means[:, 0], means[:, 1:])


@jax.jit
def _hits(
    weights: Scoring | Unrolled | Array, queries: Int[Array, "pack query"], sources: Int[Array, "pack query"]
) -> Bool[Array, "pack query head"]:
    """From a layer's `Scoring`, which forms the pattern of these queries alone; or from its whole pattern."""
    if isinstance(weights, Scoring | Unrolled):
        pattern = weights.at(queries).pair_sites()["pattern"]
    else:
        pattern = jnp.take_along_axis(weights, queries[:, None, :, None], axis=2)
    return jnp.abs(pattern).argmax(-1).swapaxes(1, 2) == sources[..., None]  # a recurrent one has either sign


@jax.jit
def _joined(final: Array, unembed: Unembed, queries: Array, targets: Array, hits: list[Array]) -> Array:
    """Whether the top token is right, or NaN if the logits are not finite; and then the `hits`."""

    def is_right(asked: tuple[Array, Array]) -> Array:
        logits = unembed.logits(asked[0])
        return jnp.where(jnp.isfinite(logits).all(), logits.argmax() == asked[1], jnp.nan)

    states = jnp.take_along_axis(final, queries[..., None], axis=1).reshape(queries.size, -1)
    at_once = max(_LOGITS_AT_ONCE // len(unembed.weights), 1)
    right = jax.lax.map(is_right, (states, targets.ravel()), batch_size=at_once)
    return jnp.concatenate([right.reshape(*queries.shape, 1), *hits], axis=-1)
