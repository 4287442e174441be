"""Every edge's score at once: the change in its sender's output, times the gradient at its receiver."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ....models.block import Block
from ....models.decoder import Decoder
from ....models.devices.placement import split_batch
from ....models.errors import HeadwiseError
from ....models.layers import contract
from ....models.layout import Layout
from ....models.stream import Bundle, Stream, residual_of
from ...engine.batching import Progress, batches, collect
from ...engine.caching import Cache
from ...engine.passes import run_layers
from ...engine.stage import Tails
from ..patching.intact import BoundMetric, gradient_of
from ..patching.job import PairCall
from ..patching.pairs import PairMetric, PromptPair, Shape
from .graph import sublayer_inlets
from .job import CircuitJob
from .wiring import run_wired

_MOST_STEPS = 100
_MOST_PARTS = 16  # in a cache; each holds every edge's score

Changes = Float[Array, "sender pair tail width"]


def check_steps(metric: PairMetric, steps: int | None) -> None:
    if steps is not None and not (isinstance(steps, int | np.integer) and 1 <= steps <= _MOST_STEPS):
        raise HeadwiseError(f"a circuit's integrated gradients take 1 to {_MOST_STEPS} steps, not {steps}")
    if metric == "kl" and steps is None:
        raise HeadwiseError(
            "in the clean run the KL is at its minimum, where every gradient is 0; use the method integrated"
        )


def edge_scores(
    model: Decoder,
    pairs: Sequence[PromptPair],
    *,
    bos: int | None,
    metric: PairMetric = "logit-diff",
    data: Mapping[str, Any] | None = None,
    steps: int | None = 5,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Float[np.ndarray, " edge"]:
    """The mean over the pairs, for the edges of `circuit_graph(model.config)`. A positive score helps.

    The gradient is the mean over `steps` runs, whose embeddings go in equal steps from the corrupted
    prompt's towards the clean one's (Hanna et al. 2024). With None, it is that of the clean run.
    """
    check_steps(metric, steps)
    job = CircuitJob(model, pairs, bos=bos, metric=metric, data=data)
    shares = 1 - np.arange(steps) / steps if steps else np.zeros(1)  # of the way to the corrupted prompt
    calls = list(job.batches(len(shares), are_circuits=False))

    def summed(part: list[tuple[Shape, PairCall]]) -> Array:
        total = _scores(job, *part[0], shares)
        for each in part[1:]:  # waiting for the last keeps the calls' memory from piling up
            total = jax.block_until_ready(total) + _scores(job, *each, shares)
        return total

    parts = (
        (
            sum(len(call.numbers) for _, call in part),
            f"{part[0][1].key}-{part[-1][1].key}",
            partial(summed, part),
        )
        for part in batches(calls, -(-len(calls) // _MOST_PARTS))
    )
    total, done = np.zeros(job.graph.size), 0
    for count, values in collect(
        parts, job.cache(cache, "edges", repr(steps)), lambda each: each[job.graph.is_edge]
    ):
        total += job.finite(values)
        if progress is not None:
            progress((done := done + count) / len(pairs))
    if callable(metric) and not total.any():
        raise HeadwiseError(
            "the metric's gradient is 0 everywhere, so no edge can be scored; a rank or an accuracy has "
            "none, so use a smooth function of the logits"
        )
    return total / (-len(pairs) if metric == "kl" else len(pairs))


def _scores(
    job: CircuitJob, shape: Shape, call: PairCall, shares: np.ndarray
) -> Float[Array, "receiver sender"]:
    """Summed over the call's pairs. A row is a pair at one of the steps."""
    model, (run, sent) = job.flat_model, job.intact(call.pairs, shape, as_changes=True)
    x, changes = _start(run.layers[0].input, run.embedding_change, shares, sent)
    del sent
    inputs = [x, *(x for _, x, _ in run_layers(model, x, run.run_tails, 0, model.config.layers))]
    weights = (np.arange(len(call.pairs)) < len(call.numbers)) / len(shares)
    gradient, into_logits = _from_logits(run.metric, inputs.pop(), weights, changes, job.scales[-1])
    rows = [into_logits]
    for layer in reversed(range(model.config.layers)):
        given = model.blocks[layer], inputs.pop(), run.layout, run.layers[layer].tails
        gradient, into_layer = _pull_back(*given, gradient, changes, job.scales[layer])
        rows.append(into_layer)
    return _joined(rows[::-1], gradient, run.embedding_change)


@jax.jit
def _start(clean: Stream, change: Stream, shares: Array, sent: list[Changes]) -> tuple[Any, Changes]:
    def moved(start: Array, step: Array) -> Array:
        rows = start[:, None] + jnp.einsum(
            "s,p...->ps...", shares.astype(step.dtype), step, precision="highest"
        )
        return split_batch(rows.reshape(-1, *start.shape[1:]))

    return jax.tree.map(moved, clean, change), jnp.concatenate([-residual_of(change)[None], *sent])


def _against(gradients: Float[Array, "receiver row tail width"], changes: Changes) -> Array:
    """The steps are summed first, which leaves one matmul."""
    by_pair = gradients.reshape(len(gradients), changes.shape[1], -1, *changes.shape[2:]).sum(2)
    return contract("rx,sx->rs", by_pair.reshape(len(by_pair), -1), changes.reshape(len(changes), -1))


@jax.jit
def _from_logits(
    metric: BoundMetric, x: Array, weights: Float[Array, " pair"], changes: Changes, scale: float
) -> tuple[Array, Array]:
    by_step = jax.vmap(gradient_of, (None, 1), 1)(metric, x.reshape(len(weights), -1, *x.shape[1:]))
    gradient = (by_step * weights[:, None, None, None].astype(x.dtype)).reshape(x.shape)
    return gradient, scale * _against(gradient[None], changes)


@jax.jit
def _pull_back(
    block: Block,
    x: Stream,
    layout: Layout,
    tails: Tails | None,
    gradient: Stream,
    changes: Changes,
    scale: float,
) -> tuple[Any, Float[Array, "receiver sender"]]:
    """From the gradient at a layer's output: that at its input, and the scores of its receivers' edges."""
    inlets = [each for group in sublayer_inlets(block.config, block.layer_config) for each in group]
    starts = np.cumsum([0, *(each.groups for each in inlets)]).tolist()
    stream = residual_of(x)
    zeros = {
        at: jnp.zeros_like(stream, shape=(each.groups, *stream.shape))
        for at, each in zip(starts, inlets, strict=False)
    }

    def run(x: Stream, offsets: dict[int, Array]) -> Stream:
        return run_wired(block, x, layout, tails, lambda _, receivers, __: offsets[receivers.start])[0]

    to_input, to_receivers = jax.vjp(run, x, zeros)[1](gradient)
    return to_input, scale * _against(jnp.concatenate(list(to_receivers.values())), changes)


@jax.jit
def _joined(rows: list[Array], gradient: Any, change: Any) -> Float[Array, "receiver sender"]:
    """A layer's own embedding counts as part of the edge from the input to its gate, the last receiver."""
    if isinstance(change, Bundle) and change.embeddings is not None:
        by_pair = gradient.embeddings.reshape(len(change.embeddings), -1, *change.embeddings.shape[1:]).sum(1)
        by_layer = -(by_pair * change.embeddings).sum((0, 1, 3))
        rows = [each.at[-1, 0].add(more) for each, more in zip(rows, by_layer, strict=False)] + rows[-1:]
    return jnp.concatenate(rows)
