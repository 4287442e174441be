"""The surprisal of whole sentences, with the tokens that several of them start with computed once."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...models.decoder import Decoder
from ...models.ends import Unembed
from ...models.errors import HeadwiseError
from ...models.mixers.mixer import Shortcuts
from ..engine.batching import Progress, map_packs
from ..engine.caching import Cache, for_job
from ..engine.custom_models import check_model
from ..engine.packing import Pack, Tokens, stacked
from ..engine.passes import check_texts, last_output, model_input, run_layers
from ..engine.prefix_trees import TreeLayout, TreePacking
from ..engine.stage import run_block
from .surprisal import target_surprisals, token_surprisals


@jax.jit
def _score(
    final: Float[Array, "pack slot embedding"],
    unembed: Unembed,
    targets: Int[Array, "pack target"],
    previous: Int[Array, "pack target"],
) -> Float[Array, "pack target"]:
    whole = jnp.ones((len(unembed.weights), 1), bool)
    return target_surprisals(final, unembed, targets, previous, whole)[0] / jnp.log(2)


def shares_prefixes(model: Decoder, shortcuts: Shortcuts, texts: Sequence[Tokens]) -> bool:
    """Whether texts may be packed as trees. A long text may turn its prefix otherwise than a short one."""
    switch = model.config.longest_short_text
    return shortcuts.prefixes and not (switch and max(map(len, texts)) >= switch)


def score_trees(score: Callable[..., Array], model: Decoder, packs: Sequence[Pack]) -> Array:
    """Runs the packs of a `TreePacking`, and gives `score` the arguments that `_score` has."""
    tokens, layout = model_input(packs)
    layout = TreeLayout(*layout)
    final = last_output(run_layers(model, tokens, lambda _, stage, x: run_block(stage, x, layout)))
    return score(final, model.unembed, stacked(packs, "targets"), stacked(packs, "previous"))


def sentence_surprisals(
    model: Decoder,
    texts: Sequence[Tokens],
    *,
    bos: int | None,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Float[np.ndarray, " text"]:
    """The summed surprisal of each text's tokens, in bits. `texts` are token ids without BOS.

    Without BOS nothing predicts the first token, which is then left out. Copies get exactly the same value.
    """
    check_texts(model, texts, bos)
    first = int(bos is None)
    if min(map(len, texts)) <= first:
        raise HeadwiseError("a text needs two tokens, BOS included, to have a surprisal")
    shortcuts = check_model(model)
    if not shares_prefixes(model, shortcuts, texts):
        distinct = list(dict.fromkeys(map(tuple, texts)))
        scores = token_surprisals(model, distinct, bos=bos, cache=cache, progress=progress)
        totals = {text: each.tokens[first:].sum() for text, each in zip(distinct, scores, strict=True)}
        return np.array([totals[tuple(text)] for text in texts])

    compute = partial(score_trees, _score, model)
    cache, sums = for_job(cache, model, texts, "sentences", bos), np.zeros(len(texts))
    for text, bits in map_packs(
        compute, TreePacking(texts, bos), model, cache, progress, side_by_side=shortcuts.lanes
    ):
        sums[text] = bits.sum(dtype=float)
    return sums
