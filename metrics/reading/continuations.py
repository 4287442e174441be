"""How likely the end of a text is after its start, and whether greedy decoding would have written it."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...models.decoder import Decoder, check_tokens
from ...models.ends import Unembed
from ..engine.batching import Progress, map_packs
from ..engine.custom_models import check_model
from ..engine.packing import Pack, Packing, Tokens, stacked
from ..engine.passes import check_texts, final_states
from ..engine.prefix_trees import TreePacking
from ..engine.vocabulary import Chunks
from .sentences import score_trees, shares_prefixes


@jax.jit
def _score(
    final: Float[Array, "pack slot embedding"],
    unembed: Unembed,
    targets: Int[Array, "pack target"],
    previous: Int[Array, "pack target"],
) -> Float[Array, "pack target 2"]:
    """Each target's log probability after its `previous` slot, and 1 if it is the likeliest token there."""
    chunks, ids = Chunks(unembed), jnp.arange(len(unembed.weights))

    def step(carry: tuple[Array, Array, Array], index: Array) -> tuple[tuple[Array, Array, Array], None]:
        top, total, likeliest = carry
        logits = chunks.new_logits(final, index)
        new_top = jnp.maximum(top, logits.max(-1))
        total = total * jnp.exp(top - new_top) + jnp.exp(logits - new_top[..., None]).sum(-1)
        likeliest = jnp.where(new_top > top, chunks.take(ids, index)[logits.argmax(-1)], likeliest)
        return (new_top, total, likeliest), None

    zeros = jnp.zeros_like(final[..., 0])
    by_slot = jax.lax.scan(step, (zeros - jnp.inf, zeros, zeros.astype(ids.dtype)), chunks.indices)[0]
    before = jnp.arange(len(targets))[:, None], previous
    top, total, likeliest = (each[before] for each in by_slot)
    log_probs = unembed.logit_of(final[before], targets) - top - jnp.log(total)
    return jnp.stack([log_probs, (likeliest == targets).astype(log_probs.dtype)], axis=-1)


def continuation_scores(
    model: Decoder, texts: Sequence[Tokens], lengths: Sequence[int], progress: Progress | None = None
) -> list[tuple[float, bool]]:
    """The log probability, in nats, of each text's last `lengths` tokens, and whether each is the likeliest.

    `texts` include any BOS, and have a token before those that are scored. A text's last token is only
    predicted, so a text may be one token longer than the model's context.
    """
    inputs = [text[:-1] for text in texts]
    check_texts(model, inputs, None)
    check_tokens([text[-1] for text in texts], model.config)
    shortcuts = check_model(model)

    def end_to_end(packs: Sequence[Pack]) -> Array:
        targets = np.zeros_like(stacked(packs, "tokens"))
        for row, pack in zip(targets, packs, strict=True):
            for text, slots in pack.slots.items():
                row[slots] = texts[text][1:]
        return _score(final_states(model, packs), model.unembed, targets, np.indices(targets.shape)[1])

    if shares_prefixes(model, shortcuts, texts):
        compute, packing = partial(score_trees, _score, model), TreePacking(texts, None)
    else:
        compute, packing = end_to_end, Packing(inputs, None)
    scores = {}
    for text, values in map_packs(compute, packing, model, None, progress, side_by_side=shortcuts.lanes):
        log_probs, is_likeliest = values[-lengths[text] :].T
        scores[text] = float(log_probs.sum(dtype=float)), bool(is_likeliest.all())
    return [scores[text] for text in range(len(texts))]
