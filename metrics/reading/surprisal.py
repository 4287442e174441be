"""The surprisal of each token, and the probability of a word boundary after it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from ...models.decoder import Decoder
from ...models.ends import Unembed
from ...models.errors import HeadwiseError
from ...models.layers import contract
from ..engine.batching import Progress, map_packs
from ..engine.caching import Cache, for_job
from ..engine.custom_models import check_model
from ..engine.packing import Pack, Packing, Tokens, stacked, windows_of
from ..engine.passes import check_texts, run_packs
from ..engine.stage import Captured
from ..engine.vocabulary import Chunks


class Surprisals(NamedTuple):
    """Of one text, in bits. Without BOS nothing comes before the first token, and index 0 is NaN."""

    tokens: Float[np.ndarray, " token"]
    # Before each token and after the last: −log of the mass on word-initial tokens and EOS.
    boundary: Float[np.ndarray, " token+1"]
    unmarked: float  # the same before the first token, for the tokens that are not word-initial


def target_surprisals(
    final: Float[Array, "pack slot embedding"],
    unembed: Unembed,
    targets: Int[Array, "pack target"],
    previous: Int[Array, "pack target"],
    classes: Bool[Array, "vocab class"],
) -> tuple[Float[Array, "pack target"], Float[Array, "pack slot class"]]:
    """In nats: each target's surprisal after its `previous` slot, and each slot's log mass on each class.

    Class 0 is the whole vocabulary. A slot's masses share an offset, so use only their differences.
    """
    flat, chunks = final.reshape(-1, final.shape[-1]), Chunks(unembed)

    def step(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], None]:
        top, masses = carry
        logits = chunks.unembed(index).logits(flat)
        new_top = jnp.maximum(top, logits.max(-1, keepdims=True))
        members = chunks.take(classes, index) & chunks.is_new(index)[:, None]
        added = contract("rv,vc->rc", jnp.exp(logits - new_top), members)
        return (new_top, masses * jnp.exp(top - new_top) + added), None

    start = (jnp.full_like(flat[:, :1], -jnp.inf), jnp.zeros_like(flat, shape=(len(flat), classes.shape[1])))
    top, masses = jax.lax.scan(step, start, chunks.indices)[0]
    top, masses = top.reshape(final.shape[:2]), jnp.log(masses).reshape(*final.shape[:2], -1)
    before = jnp.arange(len(targets))[:, None], previous
    return top[before] - unembed.logit_of(final[before], targets) + masses[..., 0][before], masses


@jax.jit
def _score(
    final: Float[Array, "pack slot embedding"],
    unembed: Unembed,
    tokens: Int[Array, "pack slot"],
    previous: Int[Array, "pack slot"],
    classes: Bool[Array, "vocab 3"],
    readings: list[Shaped[Array, "pack slot value"]],
) -> Float[Array, "pack slot values"]:
    """Each slot's surprisal, that of classes 1 and 2 after it, and its `readings`. Class 0 is all tokens."""
    surprisal, masses = target_surprisals(final, unembed, tokens, previous, classes)
    nats = jnp.concatenate([surprisal[..., None], masses[..., :1] - masses[..., 1:]], axis=-1)
    return jnp.concatenate([nats / jnp.log(2), *(each.astype(nats.dtype) for each in readings)], axis=-1)


def check_window(window: int | None, context: int, bos: bool) -> int:
    """The text tokens that the model reads at once: `window`, or all that its context holds."""
    room = context - bos
    window = room if window is None else window
    if not 2 <= window <= room:
        raise HeadwiseError(f"the window must hold 2 to {room} text tokens in this model, not {window}")
    return window


def token_surprisals(
    model: Decoder,
    texts: Sequence[Tokens],
    *,
    bos: int | None,
    word_initial: Bool[np.ndarray, " vocab"] | None = None,
    window: int | None = None,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> list[Surprisals]:
    """`texts` are token ids without BOS. `word_initial` marks the tokens that begin a word.

    A longer text than `window` is read in windows that each start half a window after the last,
    and each have a BOS. A token is scored in the first window that holds it.
    """
    scored = score_and_read(model, texts, bos, word_initial, window, cache, progress)
    return [surprisals for surprisals, _ in scored]


def score_and_read(
    model: Decoder,
    texts: Sequence[Tokens],
    bos: int | None,
    word_initial: Bool[np.ndarray, " vocab"] | None,
    window: int | None,
    cache: Cache | None,
    progress: Progress | None,
    sites: tuple[str, ...] = (),
    read: Callable[[Captured], Shaped[Array, "pack slot value"]] | None = None,
) -> list[tuple[Surprisals, Float[np.ndarray, "token values"]]]:
    """As `token_surprisals`. In the same pass it can `read` the `sites`, of one layer after another."""
    config = model.config
    window = check_window(window, config.context, bos is not None)
    places = [(text, *each) for text, tokens in enumerate(texts) for each in windows_of(len(tokens), window)]
    pieces = [texts[text][start : start + window] for text, start, _ in places]
    check_texts(model, pieces, bos)
    shortcuts = check_model(model, sites)
    initial = np.zeros(config.vocab_size, bool) if word_initial is None else np.asarray(word_initial)
    eos = np.isin(np.arange(config.vocab_size), config.eos_tokens)
    classes = jax.device_put(np.stack([np.ones_like(eos), initial | eos, ~initial], axis=1))
    cache = for_job(cache, model, texts, "surprisal", bos, window, initial, *sites)

    def compute(packs: Sequence[Pack]) -> Array:
        tokens, previous = stacked(packs, "tokens"), stacked(packs, "previous")
        final, readings = None, []
        for _, final, seen in run_packs(model, packs, sites):  # noqa: B007  (the last output is scored)
            readings += [read(seen)] if read and seen else []
        return _score(final, model.unembed, tokens, previous, classes, readings)

    by_text: dict[int, np.ndarray] = {}
    packing = Packing(pieces, bos, shares_bos=shortcuts.bos)
    # A class of tokens may be empty, and its surprisal infinite.
    by_piece = map_packs(
        compute, packing, model, cache, progress, side_by_side=shortcuts.lanes, finite=slice(1)
    )
    for piece, scores in by_piece:
        text, start, first = places[piece]
        # Row i is the distribution before the piece's token i, so a token and its boundary share one.
        rows = np.full((len(pieces[piece]) + 1, scores.shape[1]), np.nan)
        rows[-len(scores) :, 1:], rows[-len(scores) : -1, 0] = scores[:, 1:], scores[1:, 0]
        stop = len(rows) if start + window >= len(texts[text]) else window
        if text not in by_text:
            by_text[text] = np.full((len(texts[text]) + 1, scores.shape[1]), np.nan)
        by_text[text][start + first : start + stop] = rows[first:stop]
    in_order = (by_text[text] for text in range(len(texts)))
    return [(Surprisals(each[:-1, 0], each[:, 1], each[0, 2]), each[1:, 3:]) for each in in_order]
