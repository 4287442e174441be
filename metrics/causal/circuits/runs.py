"""Runs the clean prompts through circuits: an edge that is cut carries its value from the corrupted run."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache as once
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from ....models.block import Block
from ....models.decoder import Decoder
from ....models.devices.placement import split_batch
from ....models.errors import HeadwiseError
from ....models.layers import contract
from ....models.layout import Layout
from ....models.stream import Bundle, Stream, residual_of
from ...engine.batching import Progress, batches, collect, padded
from ...engine.caching import Cache
from ...engine.stage import Captured, Tails
from ..patching.intact import BoundMetric, score_of
from ..patching.pairs import PairMetric, PromptPair
from .job import CircuitJob, Intact
from .wiring import Parts, run_wired, sent

# Each sender's output in a circuit's run minus that in the corrupted run, and 0 until it is known.
Changes = Float[Array, "circuit sender pair tail width"]
Cuts = Float[Array, "circuit receiver sender"]  # 1 at an edge that the circuit lacks


class CircuitMetrics(NamedTuple):
    circuits: Float[np.ndarray, "pair circuit"]
    clean: Float[np.ndarray, " pair"]  # of the intact runs
    corrupted: Float[np.ndarray, " pair"]


def run_circuits(
    model: Decoder,
    pairs: Sequence[PromptPair],
    circuits: ArrayLike | Sequence[ArrayLike],
    *,
    bos: int | None,
    metric: PairMetric = "logit-diff",
    data: Mapping[str, Any] | None = None,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> CircuitMetrics:
    """The metric of each pair in each of `circuits`: masks over the edges of `circuit_graph(model.config)`.

    A mask between 0 and 1 keeps so much of the edge.
    """
    job, masks = CircuitJob(model, pairs, bos=bos, metric=metric, data=data), np.asarray(circuits)
    if (
        masks.ndim != 2
        or not len(masks)
        or masks.shape[1] != job.graph.size
        or masks.dtype.kind not in "biuf"
    ):
        raise HeadwiseError(
            f"circuits must be masks of the shape [circuit, {job.graph.size:,} edges], not {masks.shape}"
        )

    def calls() -> Iterator[tuple[tuple[list[int], list[int]], str, Callable[[], Array]]]:
        for shape, call in job.batches(len(masks), are_circuits=True):
            intact = once(partial(job.intact, call.pairs, shape, as_changes=False))
            for chosen in batches(range(len(masks)), call.variants):
                rows = masks[padded(chosen, call.variants)]
                key = f"{call.key}-{chosen[0]}-{zlib.crc32(rows.tobytes()):08x}"
                yield (call.numbers, chosen), key, partial(_metrics, job, intact, rows)

    found, scores = np.zeros((len(pairs), len(masks))), np.zeros((len(pairs), 2))
    done = 0
    for (numbers, chosen), values in collect(calls(), job.cache(cache, "circuits")):
        scores[numbers], values = np.split(job.finite(values[: len(numbers)]), [2], axis=1)
        found[np.ix_(numbers, chosen)] = values[:, : len(chosen)]
        if progress is not None:
            progress((done := done + len(numbers) * len(chosen)) / found.size)
    return CircuitMetrics(found, *scores.T)


def _metrics(job: CircuitJob, intact: Callable[[], Intact], masks: np.ndarray) -> Float[Array, "pair value"]:
    """Those of the two intact runs, and then of the circuits. A row is a pair in one circuit."""
    (run, corrupted), graph = intact(), job.graph
    cuts = np.zeros((len(masks), *graph.is_edge.shape), np.result_type(masks, np.float32))
    cuts[:, graph.is_edge] = 1 - masks
    into_gates = np.stack(
        [cuts[:, graph.in_layer(at)[1].stop - 1, 0] for at in range(len(corrupted))], axis=1
    )
    x, changes = _start(run.layers[0].input, run.embedding_change, into_gates, len(graph.senders))
    for layer, block in enumerate(job.flat_model.blocks):
        senders, receivers = graph.in_layer(layer)
        given = block, x, run.layout, run.layers[layer].tails, corrupted[layer]
        x, changes = _run_layer(*given, changes, cuts[:, receivers], senders.start, job.scales[layer])
    return _at_logits(run.metric, run.scores, x, changes, cuts[:, -1:], job.scales[-1])


@partial(jax.jit, static_argnames="senders")
def _start(
    clean: Any, change: Any, into_gates: Float[Array, "circuit layer"], senders: int
) -> tuple[Any, Changes]:
    """A layer's own embedding counts as part of the edge from the input to its gate, the last receiver."""
    x = jax.tree.map(lambda each: split_batch(jnp.repeat(each, len(into_gates), axis=0)), clean)
    if isinstance(x, Bundle) and x.embeddings is not None:
        cut = change.embeddings[:, None] * into_gates[None, :, None, :, None]
        x = x._replace(embeddings=x.embeddings + cut.reshape(x.embeddings.shape).astype(x.embeddings.dtype))
    of_input = -residual_of(change)
    changes = jnp.zeros_like(of_input, shape=(len(into_gates), senders, *of_input.shape))
    return x, changes.at[:, 0].set(of_input)


def _removed(cuts: Cuts, changes: Changes) -> Parts:
    by_circuit = contract("csx,crs->crx", changes.reshape(*changes.shape[:2], -1), cuts)
    by_pair = jnp.moveaxis(by_circuit.reshape(*cuts.shape[:2], *changes.shape[2:]), 0, 2)
    return by_pair.reshape(len(by_pair), -1, *changes.shape[3:])


@partial(jax.jit, donate_argnames="changes")
def _run_layer(
    block: Block,
    x: Stream,
    layout: Layout,
    tails: Tails | None,
    corrupted: Float[Array, "sender pair tail width"],
    changes: Changes,
    cuts: Cuts,
    first: int,
    scale: float,
) -> tuple[Any, Changes]:
    """`first` is the number of the layer's first sender."""
    of_earlier_layers = _removed(cuts, changes)

    def own_changes(seen: Captured, sublayers: int | None = None) -> Changes:
        outputs = sent(block, seen, sublayers) / scale
        by_circuit = outputs.reshape(len(outputs), corrupted.shape[1], -1, *corrupted.shape[2:])
        return jnp.moveaxis(by_circuit, 2, 0) - corrupted[None, : len(outputs)]

    def offsets(sublayer: int, receivers: slice, seen: Captured) -> Parts:
        removed = of_earlier_layers[receivers]
        if sublayer:
            own = own_changes(seen, sublayer)
            removed += _removed(jax.lax.dynamic_slice_in_dim(cuts[:, receivers], first, own.shape[1], 2), own)
        return -scale * removed

    x, seen = run_wired(block, x, layout, tails, offsets)
    return jax.tree.map(split_batch, x), jax.lax.dynamic_update_slice_in_dim(
        changes, own_changes(seen), first, 1
    )


@jax.jit
def _at_logits(
    metric: BoundMetric, intact: Array, x: Array, changes: Changes, cuts: Cuts, scale: float
) -> Array:
    read = metric[2].shape[1]
    stream = x[:, -read:] - scale * _removed(cuts, changes[..., -read:, :])[0]
    return jnp.hstack([intact, score_of(metric, stream)])
