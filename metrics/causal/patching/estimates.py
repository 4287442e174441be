"""Estimates of every unit's patch at once: its change times the metric's gradient."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ....models.decoder import Decoder
from ....models.errors import HeadwiseError
from ....models.layout import Layout
from ....models.stream import Stream, residual_of
from ...engine.batching import Progress, collect
from ...engine.caching import Cache
from ...engine.passes import run_layers
from ...engine.stage import Stage, run_compared_block
from .intact import IntactLayer, gradient_of, run_intact
from .job import Patching
from .pairs import Aligned, PairMetric, PromptPair, Shape


class Estimated(NamedTuple):
    """As `Patched`. The positions of all prompts end together, and without `by_position` there is one.

    A layer that has fewer units than another has NaN for the rest.
    """

    effects: Float[np.ndarray, "pair layer unit position"]
    clean: Float[np.ndarray, " pair"]
    corrupted: Float[np.ndarray, " pair"]
    # The estimate for all embeddings together. With enough steps, it is the gap to the other prompt.
    embeddings: Float[np.ndarray, " pair"]


def check_estimate(direction: str, metric: PairMetric, steps: int | None) -> None:
    if steps is not None and not 1 <= steps <= 1000:
        raise HeadwiseError(f"integrated gradients take 1 to 1000 steps, not {steps}")
    if (direction, metric, steps) == ("corrupt", "kl", None):
        raise HeadwiseError(
            "in the clean run the KL is at its minimum, where every gradient is 0; use --direction restore, "
            "or the method integrated or exact"
        )


def estimated_patches(
    model: Decoder,
    pairs: Sequence[PromptPair],
    site: str,
    layers: Sequence[int],
    *,
    bos: int | None,
    direction: str = "restore",
    metric: PairMetric = "logit-diff",
    data: Mapping[str, Any] | None = None,
    by_position: bool = False,
    steps: int | None = None,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Estimated:
    """Attribution patching, with the gradient of the run that is patched.

    With `steps`, integrated gradients: the gradient is averaged over so many Gauss-Legendre points on the
    line between the two prompts' embeddings.
    """
    check_estimate(direction, metric, steps)
    if not (layers := list(layers)):
        raise HeadwiseError("there are no layers to estimate")
    job = Patching(
        model,
        pairs,
        site,
        layers,
        bos=bos,
        direction=direction,
        metric=metric,
        data=data,
        is_integrated=bool(steps),
    )
    longest = max(len(pair.patched) for pair in job.pairs) if by_position else 1
    counts = np.array([job.units.count_in(model.config, [layer]) for layer in layers])
    effects = np.zeros((len(pairs), len(layers), counts.max(), longest), np.float32)
    totals = np.zeros((len(pairs), 3), np.float32)
    calls = (
        (batch.numbers, batch.key, partial(_estimates, job, batch.pairs, shape, layers, by_position, steps))
        for shape, band in job.bands(3 * (steps or 1))
        for batch in job.batches(shape, band, 1, passes=2)
    )
    done = 0
    for numbers, values in collect(calls, job.cache(cache, layers, by_position, repr(steps)), np.hstack):
        values = values[: len(numbers)]
        of_tail = values[:, 3:].reshape(len(numbers), *effects.shape[1:3], -1)[..., -longest:]
        totals[numbers], effects[numbers, ..., -of_tail.shape[-1] :] = values[:, :3], of_tail
        if progress is not None:
            progress((done := done + len(numbers)) / len(pairs))
    effects[:, np.arange(counts.max()) >= counts[:, None]] = np.nan
    if by_position:
        for row, pair in zip(effects, job.pairs, strict=True):
            row[..., ~pair.has_position(np.arange(-longest, 0))] = np.nan
    return Estimated(*job.result(effects, totals[:, :2]), totals[:, 2])


def _estimates(
    job: Patching,
    pairs: list[Aligned],
    shape: Shape,
    layers: list[int],
    by_position: bool,
    steps: int | None,
) -> list[Float[Array, "pair value"]]:
    """The two intact scores; and the estimate for the embeddings, and then those for the units."""
    model, run = job.flat_model, run_intact(job, pairs, shape, layers)
    units = {layer: (job.units.count_in(model.config, [layer]),) for layer in layers if job.units.unit}
    nodes, weights = np.polynomial.legendre.leggauss(steps) if steps else ([-1.0], [2.0])
    total = None
    for node, weight in zip(nodes, weights, strict=True):
        inputs = [*(layer.input for layer in run.layers), run.last_stream]
        if steps:  # with the embeddings moved towards the donor's
            x = _moved(inputs[0], run.embedding_change, float(node + 1) / 2)
            inputs = [x, *(x for _, x, _ in run_layers(model, x, run.run_tails, 0, model.config.layers))]
        gradient, by_layer = gradient_of(run.metric, inputs.pop()), {}
        for layer in reversed(range(model.config.layers)):
            intact = run.layers[layer]._replace(input=inputs.pop())
            gradient, by_layer[layer] = _pull_back(
                model.blocks[layer], run.layout, intact, gradient, job.added_at, units.get(layer, ())
            )
        products = [by_layer[layer] for layer in layers]
        total = _added(total, float(weight) / 2, gradient, run.embedding_change, products, shape, by_position)
    assert total is not None
    return [run.scores, total]


@jax.jit
def _moved(x: Stream, change: Stream, share: float) -> Any:
    return jax.tree.map(lambda start, step: start + share * step, x, change)


@partial(jax.jit, static_argnames=("site", "units"))
def _pull_back(
    block: Stage, layout: Layout, intact: IntactLayer, gradient: Stream, site: str, units: tuple[int, ...]
) -> tuple[Any, Float[Array, "pair tail unit"]]:
    """From the gradient at a layer's output: that at its input, and that of the patch's mask, at 0."""

    def run(x: Stream, mask: Array) -> Stream:
        edits = {site: [intact.patch._replace(mask=mask[:, None])]} if intact.patch else None
        return run_compared_block(block, x, layout, tails=intact.tails, edits=edits)[0]

    nothing = jnp.zeros_like(stream := residual_of(gradient), shape=(*stream.shape[:2], *units))
    to_input, to_mask = jax.vjp(run, intact.input, nothing)[1](gradient)
    return to_input, to_mask.reshape(*stream.shape[:2], -1)


@partial(jax.jit, static_argnames=("shape", "by_position"))
def _added(
    total: Array | None,
    weight: float,
    gradient: Stream,
    embedding_change: Stream,
    products: list[Float[Array, "pair tail unit"]],
    shape: Shape,
    by_position: bool,
) -> Float[Array, "pair value"]:
    most = max(each.shape[2] for each in products)
    padded = [jnp.pad(each, [(0, 0), (0, 0), (0, most - each.shape[2])]) for each in products]
    by_slot = jnp.stack(padded, axis=1).swapaxes(2, 3)
    last = shape.tail - shape.read if by_position else 0  # the slots from there on count as one position
    units = jnp.concatenate([by_slot[..., :last], by_slot[..., last:].sum(-1, keepdims=True)], axis=-1)
    parts = jax.tree.leaves(jax.tree.map(jnp.multiply, gradient, embedding_change))
    embeddings = jnp.hstack([each.reshape(len(each), -1) for each in parts]).sum(1, keepdims=True)
    values = weight * jnp.hstack([embeddings, units.reshape(len(units), -1)])
    return values if total is None else total + values
