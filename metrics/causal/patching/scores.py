"""The metric that is read after a prompt's last token, and its gradient."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ....models.decoder import Decoder
from ....models.ends import Readout, Unembed
from ...engine.vocabulary import Intact, compare, mean_under, summarise
from .intact import IntactRun
from .pairs import PairBatch

METRICS = ("logit-diff", "log-prob", "kl")


class Score(NamedTuple):
    """A metric, bound to one batch of pairs."""

    metric: str
    readout: Readout
    unembed: Unembed
    batch: PairBatch
    clean: Intact | None  # the clean run's distributions, which `logit-diff` does without

    @staticmethod
    def of(model: Decoder, run: IntactRun, metric: str, direction: str) -> "Score":
        final = run.finals[direction == "restore"]
        clean = None if metric == "logit-diff" else summarise(final, model.unembed)
        return Score(metric, model.readout, model.unembed, run.batch, clean)

    def of_intact(self, run: IntactRun) -> Float[Array, "pair 2"]:
        """The metric of the prompt that is patched, and of the donor."""
        return _of_intact(*self, run.finals)

    def of_stream(self, x: Float[Array, "row slot width"]) -> Float[Array, "pair variant"]:
        """The metric of each row, from its last residual stream."""
        return _of_stream(*self, x)

    def gradient(self, x: Float[Array, "pair tail width"]) -> Float[Array, "pair tail width"]:
        return _gradient(*self, x)


def _of_finals(score: Score, final: Float[Array, "row read embedding"]) -> Float[Array, "pair variant"]:
    _, _, unembed, batch, clean = score
    if clean is None:
        by_pair = final.reshape(len(batch.answers), -1, final.shape[-1])
        return unembed.logit_of(by_pair, batch.answers) - unembed.logit_of(by_pair, batch.foils)
    kl, rise = compare(clean, unembed, batch.answers, None, final, None).swapaxes(0, 1)
    if score.metric == "kl":
        return kl[..., 0]
    # The distributions' first entry is that of token 0, from which the normaliser follows.
    over_first = unembed.logit_of(clean.final, batch.answers) - unembed.logit_of(
        clean.final, 0 * batch.answers
    )
    in_clean = (over_first + clean.log_probs[0, ..., 0]) / jnp.log(2)
    return ((in_clean[:, None] - rise) * batch.is_read[:, None]).sum(-1)


_compiled = partial(jax.jit, static_argnums=0)


@_compiled
def _of_intact(
    metric: str, readout: Readout, unembed: Unembed, batch: PairBatch, clean: Intact | None, finals: tuple
) -> Array:
    both = jnp.stack(finals, axis=1).reshape(-1, *finals[0].shape[1:])
    return _of_finals(Score(metric, readout, unembed, batch, clean), both)


@_compiled
def _of_stream(
    metric: str, readout: Readout, unembed: Unembed, batch: PairBatch, clean: Intact | None, x: Array
) -> Array:
    return _of_finals(Score(metric, readout, unembed, batch, clean), readout(x[:, -batch.shape.read :]))


@_compiled
def _gradient(
    metric: str, readout: Readout, unembed: Unembed, batch: PairBatch, clean: Intact | None, x: Array
) -> Array:
    final, to_stream = jax.vjp(lambda x: readout(x[:, -batch.shape.read :]), x)

    def slope_of(tokens: Array) -> Array:
        return jax.grad(lambda final: unembed.logit_of(final, tokens).sum())(final)

    if clean is None:
        return to_stream(slope_of(batch.answers) - slope_of(batch.foils))[0]
    normaliser = _mean_slope(unembed, final, summarise(final, unembed))
    if metric == "kl":
        slope = normaliser - _mean_slope(unembed, final, clean)
    else:
        slope = (slope_of(batch.answers) - normaliser) * batch.is_read[..., None]
    return to_stream(slope / jnp.log(2))[0]


def _mean_slope(unembed: Unembed, final: Array, distribution: Intact) -> Array:
    """The mean, under a distribution, of the logits' gradients at `final`. Only a cap makes them vary."""
    if unembed.cap is None:
        return distribution.centre
    return mean_under(distribution.final, unembed, lambda chunk, p: jax.vjp(chunk.logits, final)[1](p)[0])
