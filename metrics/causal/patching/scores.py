"""The metric that is read after a prompt's last token, and its gradient."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from ...engine.scores import Score
from .job import Patching
from .pairs import PairBatch


class PairScore(NamedTuple):
    """A metric of the last residual stream, bound to one batch of pairs. It sums over an answer's tokens."""

    score: Score
    readout: Any
    is_read: Float[Array, "pair read"]

    @staticmethod
    def of(job: Patching, batch: PairBatch, clean: Float[Array, "pair read embedding"]) -> "PairScore":
        score = Score.of(job.metric, job.model.unembed, clean, batch.answers, batch.foils)
        return PairScore(score, job.flat_model.readout, batch.is_read)

    def __call__(self, x: Float[Array, "row slot width"]) -> Float[Array, "pair variant"]:
        return _of_stream(*self, x)

    def gradient(self, x: Float[Array, "pair tail width"]) -> Float[Array, "pair tail width"]:
        return _gradient(*self, x)


@jax.jit
def _of_stream(score: Score, readout: Any, is_read: Array, x: Array) -> Array:
    return (score(readout(x[:, -is_read.shape[1] :]))[:, 0] * is_read[:, None]).sum(-1)


@jax.jit
def _gradient(score: Score, readout: Any, is_read: Array, x: Array) -> Array:
    final, to_stream = jax.vjp(lambda x: readout(x[:, -is_read.shape[1] :]), x)
    return to_stream(score.slope(final) * is_read[..., None])[0]
