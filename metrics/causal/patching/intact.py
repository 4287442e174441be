"""Runs both prompts of each pair as they are, and keeps what the patched runs need, their metric included."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ....models.config import LayerConfig
from ....models.layout import Layout
from ....models.mixers.rotary import frequencies, turn
from ....models.stream import Stream, mapped
from ...engine.scores import Scorer
from ...engine.stage import KEYS_AND_VALUES, ArrayEdit, Captured, Stage, Tails, as_edited, run_compared_block
from ...engine.units import Units
from .job import PairJob, Patching
from .logit_metrics import LogitScorer
from .pairs import Aligned, PairBatch, Shape, lay_out

# With the readout, and the slots that count.
BoundMetric = tuple[Scorer | LogitScorer, Any, Float[Array, "pair read"]]


class IntactLayer(NamedTuple):
    input: Stream  # of the tail of the prompt that is patched
    tails: Tails | None  # if the common prefix has slots of its own
    # The donor's values minus the patched run's own, and 0 at tokens that are not patched.
    patch: ArrayEdit | None = None
    heads: Float[Array, "pair 1 tail head size"] | None = None  # their outputs, at which a path freezes them

    @staticmethod
    def of(batch: PairBatch, x: Stream, seen: Captured) -> "IntactLayer":
        """From the input of a layer that ran on the whole rows, and its keys and values."""
        prefix = {site: batch.parts(seen[site])[0] for site in KEYS_AND_VALUES if site in seen}
        own = mapped(x, lambda each: batch.parts(each)[1], lambda each: each[:, : sum(batch.shape[:2])])
        return IntactLayer(own, Tails(prefix) if batch.shape.prefix else None)


class IntactRun(NamedTuple):
    layout: Layout  # of the prompt that is patched: the prefix and its tail
    layers: list[IntactLayer]
    embedding_change: Stream
    last_stream: Float[Array, "pair tail width"]  # of the prompt that is patched
    metric: BoundMetric
    scores: Float[Array, "pair 2"]  # of the prompt that is patched, and of the donor

    def run_tails(self, layer: int, block: Stage, x: Stream, **options: Any) -> tuple[Any, Captured]:
        """Runs a layer on the tokens after the common prefix. The `options` are those of `run_block`."""
        return run_compared_block(block, x, self.layout, tails=self.layers[layer].tails, **options)


@jax.jit
def score_of(metric: BoundMetric, x: Float[Array, "row slot width"]) -> Float[Array, "pair variant"]:
    """From the last residual stream, summed over an answer's tokens."""
    score, readout, is_read = metric
    return (score(readout(x[:, -is_read.shape[1] :]))[:, 0] * is_read[:, None]).sum(-1)


@jax.jit
def gradient_of(metric: BoundMetric, x: Float[Array, "pair tail width"]) -> Float[Array, "pair tail width"]:
    score, readout, is_read = metric
    final, to_stream = jax.vjp(lambda x: readout(x[:, -is_read.shape[1] :]), x)
    return to_stream(score.slope(final) * is_read[..., None])[0]


def run_pairs(
    job: PairJob,
    pairs: Sequence[Aligned],
    shape: Shape,
    step: Callable[[int, Stage, Stream, PairBatch], tuple[Stream, IntactLayer]],
) -> IntactRun:
    """`step` runs one layer on the whole rows, and says what is kept of it."""
    model, batch = job.flat_model, lay_out(pairs, shape)
    embedded = run_compared_block(model.embedding, batch.tokens, batch.layout)[0]
    kept, x = [], embedded
    for layer, block in enumerate(model.blocks):
        x, intact = step(layer, block, x, batch)
        kept.append(intact)
    layout, change, last_stream, both, finals = _at_the_ends(batch, model.readout, embedded, x)
    metric = (job.scorer(pairs, batch, finals[job.direction == "restore"]), model.readout, batch.is_read)
    return IntactRun(layout, kept, change, last_stream, metric, score_of(metric, both))


def run_intact(job: Patching, pairs: Sequence[Aligned], shape: Shape, layers: Collection[int]) -> IntactRun:
    """Keeps the patch in `layers`."""
    config, units = job.model.config, job.units

    def step(layer: int, block: Stage, x: Stream, batch: PairBatch) -> tuple[Stream, IntactLayer]:
        turning = _turning(config.layer(layer), pairs) if units.site in ("q", "k") else None
        x, intact = _intact_block(block, x, batch, turning, units if units.is_in(config, layer) else None)
        return x, intact if layer in layers else intact._replace(patch=None)

    return run_pairs(job, pairs, shape, step)


@jax.jit
def _at_the_ends(batch: PairBatch, readout: Any, embedded: Stream, last_stream: Array) -> tuple:
    """Last come both prompts' streams, as two variants, and the final states that predict the answer."""
    prefix, tail, read = batch.shape
    layout = jax.tree.map(lambda each: each[:, : prefix + tail], batch.layout)
    change = jax.tree.map(
        lambda each: _where_patched(batch, batch.parts(each)[2] - batch.parts(each)[1]), embedded
    )
    streams = batch.parts(last_stream)[1:]
    both = jnp.stack(streams, axis=1).reshape(-1, *streams[0].shape[1:])
    return layout, change, streams[0], both, [readout(each[:, -read:]) for each in streams]


def _where_patched(batch: PairBatch, change: Float[Array, "pair tail ..."]) -> Array:
    return jnp.where(jnp.expand_dims(batch.is_patched, range(2, change.ndim)), change, 0)


def _turning(layer: LayerConfig, pairs: Sequence[Aligned]) -> np.ndarray | None:
    """The cosines and sines that turn a donor's queries or keys to their positions in the patched prompt."""
    if not layer.rotary:
        return None
    moves = np.array([len(pair.patched) - len(pair.donor) for pair in pairs])
    speeds = np.array([frequencies(layer.rotary, layer.rotary_size, pair.lengths[0]) for pair in pairs])
    angles = (moves[:, None] * speeds)[:, None, None]
    return np.array([np.cos(angles), np.sin(angles)], np.float32)


@partial(jax.jit, static_argnames="units")
def _intact_block(
    block: Stage, x: Stream, batch: PairBatch, turning: Array | None, units: Units | None
) -> tuple[Any, IntactLayer]:
    capture = (*KEYS_AND_VALUES, "head_output", "experts", "ffn_output", *([units.site] if units else []))
    output, seen = run_compared_block(block, x, batch.layout, capture)
    patch = None
    if units is not None:
        change, owners = _change(block, x, batch, units.site, seen, turning)
        patch = ArrayEdit(change=_where_patched(batch, change)[:, None], owners=owners)
    heads = batch.parts(seen["head_output"])[1][:, None] if "head_output" in seen else None
    return output, IntactLayer.of(batch, x, seen)._replace(patch=patch, heads=heads)


def _change(
    block: Stage, x: Stream, batch: PairBatch, site: str, seen: Captured, turning: Array | None
) -> tuple[Float[Array, "pair tail ..."], Array | None]:
    """The `change` and the `owners` of a patch of `site`, which is added at `Patching.added_at`."""
    prefix, own, donor = batch.parts(as_edited(seen[site], site, batch.layout, sum(batch.shape[:2])))
    if site == "expert_output":  # which is weighted by the router, and 0 for a token that did not choose it
        chosen = jnp.concatenate(batch.parts(seen["experts"])[1:], axis=2)
        return jnp.concatenate([-own, donor], axis=2), chosen[:, None]
    if site == "router_logits":  # the patched tail's FFN under the donor's routing
        routing = ArrayEdit(target=jnp.concatenate([prefix, donor, donor], axis=1)[:, None])
        rerouted = run_compared_block(block, x, batch.layout, ("ffn_output",), edits={site: [routing]})[1]
        return batch.parts(rerouted["ffn_output"] - seen["ffn_output"])[1], None
    return (donor if turning is None else turn(donor, turning[0], turning[1])) - own, None
