"""The additive prediction: what removing several units would do if their single effects simply added.

With r the intact residual stream before the final norm, and rᵢ the same with unit i removed, it is read
out from r + Σ (rᵢ − r). The sum comes before the norm: after it, large units that add exactly would seem
to make up for one another.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..engine.batching import batches, even_split, padded
from ..engine.planning import Joint, Streams
from ..engine.scores import Scorer
from ..engine.vocabulary import half_variance


@jax.jit
def _summed(
    intact: Array, changed: Array, chosen: Float[np.ndarray, "sum variant"]
) -> Float[Array, "row slot width"]:
    changes = jnp.einsum("nv,pvsw->pnsw", chosen, changed - intact[:, None], precision="highest")
    return (intact[:, None] + changes).reshape(-1, *intact.shape[1:])


def _final_states(streams: Streams, sums: Sequence[Sequence[int]]) -> Float[Array, "row slot embedding"]:
    """For each of `sums`, the readout of the intact stream plus the changes of those variants."""
    chosen = np.array([np.isin(np.arange(streams.changed.shape[1]), each) for each in sums], np.float32)
    return streams.readout(_summed(streams.intact, streams.changed, chosen))


@partial(jax.jit, static_argnums=1)
def _kl(effects: Float[Array, "pack 2 row slot"], rows: int) -> Float[Array, "pack row slot"]:
    return effects[:, 0, :rows]


@jax.jit
def _compared(
    score: Scorer, final: Float[Array, "row slot embedding"], effects: Float[Array, "pack 2 2 slot"]
) -> Float[Array, "pack 4 slot"]:
    """The rows of `final` and `effects` are, for each pack, all units removed and then the prediction."""
    whole, predicted = final.reshape(-1, 2, *final.shape[1:]).swapaxes(0, 1)
    assert score.intact is not None
    nonadditive = half_variance(score.intact, score.unembed, whole, predicted)
    return jnp.stack([effects[:, 0, 0], effects[:, 0, 1], nonadditive, effects[:, 1, 0]], axis=1)


def predicted_effects(singles: list[int]) -> Joint:
    """The KL and the rise in the token's loss that the variants `singles` predict together."""

    def measure(streams: Streams) -> list[Array]:
        return [streams.reduce(_final_states(streams, [range(len(singles))]))]

    return Joint(singles, 2, measure)


def against_prediction(singles: list[int], whole: int, pairs: Sequence[tuple[int, int]] = ()) -> Joint:
    """Gives `kl_all`, `kl_additive`, `nonadditive` and `token_loss`; then the KL predicted for each pair.

    `singles` are the variants that remove one unit each, and `whole` the one that removes them all.
    """

    def measure(streams: Streams) -> list[Array]:
        final = _final_states(streams, [[len(singles)], range(len(singles))])
        results = [_compared(streams.reduce, final, streams.reduce(final))]
        size = even_split(max(len(pairs), 1), streams.batch)
        for batch in batches(pairs, size):
            results.append(_kl(streams.reduce(_final_states(streams, padded(batch, size))), len(batch)))
        return results

    return Joint([*singles, whole], 4 + len(pairs), measure)
