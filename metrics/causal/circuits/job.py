"""What scoring edges and running circuits start from: checked pairs, their calls, and both intact runs."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from ....models.block import Block
from ....models.custom import departure_from_config
from ....models.decoder import Decoder
from ....models.devices.backend import device_bytes
from ....models.devices.placement import fetch, shards
from ....models.errors import HeadwiseError
from ....models.standing import standing_edits
from ....models.stream import Stream
from ...engine.batching import even_split, token_bytes, tokens_per_call
from ...engine.stage import KEYS_AND_VALUES, Stage, run_compared_block
from ..patching.intact import IntactLayer, IntactRun, run_pairs
from ..patching.job import PairCall, PairJob
from ..patching.pairs import Aligned, PairBatch, PromptPair, Shape
from .graph import Graph, circuit_graph, refuse_shared_edit
from .wiring import sending_sites, sent

_CPU_BYTES = 2**29  # of a call, at the least


def slot_bytes(graph: Graph, slots: int) -> tuple[int, int]:
    """What one slot of a tail needs: for every sender's output, and for a pass through the widest layer."""
    config = graph.config
    receivers = np.bincount([each.layer for each in graph.receivers]).max()
    in_layer = (4 * int(receivers) + config.layers) * 4 * config.width + 2 * token_bytes(config, slots)
    return 4 * len(graph.senders) * config.width, in_layer


def call_bytes(weight_bytes: int) -> int:
    """The memory that a call may fill. Each reads all weights, so a CPU takes more beside more of them."""
    return (device_bytes() or 0) // 4 or max(_CPU_BYTES, min(weight_bytes // 2, 4 * _CPU_BYTES))


class Intact(NamedTuple):
    run: IntactRun  # in which the clean prompt is the one that is patched
    sent: list[Float[Array, "sender pair tail width"]]  # by layer


class CircuitJob(PairJob):
    def __init__(self, model: Decoder, pairs: Sequence[PromptPair], **options: Any) -> None:
        if difference := departure_from_config(model):
            raise HeadwiseError(
                f"{difference}, so the model's graph is unknown; name your module in the model's config"
            )
        for layer, site, _ in standing_edits(model):
            refuse_shared_edit(model.config, layer, site, "with_edits")
        self.graph = circuit_graph(model.config)
        super().__init__(
            model, pairs, ["head_output"], direction="corrupt", needs_equal="circuits", **options
        )
        # Where a layer scales the stream, outputs are kept as if they had been written before the first.
        factors = [
            1 if each.layer_scale is None else fetch(each.layer_scale[...])[0] for each in model.blocks
        ]
        self.scales = np.cumprod([1.0, *map(float, factors)]).tolist()

    def batches(self, variants: int, *, are_circuits: bool) -> Iterator[tuple[Shape, PairCall]]:
        """Each pair runs in so many `variants`. Circuits keep their own outputs, and may be split up."""
        config, devices = self.model.config, shards(self.model.unembedding, "batch")
        room = call_bytes(sum(each.nbytes for each in jax.tree.leaves(self.model)))
        for shape, band in self.bands(3 * variants):
            kept, in_layer = slot_bytes(self.graph, shape.slots)
            of_row = shape.tail * (in_layer + kept * are_circuits)
            of_pair = (
                shape.tail * kept * (1 if are_circuits else 2)
                + 8 * config.layers * config.width * shape.prefix
            )
            rows = max(tokens_per_call(config, shape.slots) // (shape.tail + shape.prefix // 4), 1)
            least = 1 if are_circuits else variants
            size = even_split(
                -(-len(band) // devices), min(room // (of_pair + least * of_row), rows // least)
            )
            each = even_split(variants, max(min((room // size - of_pair) // of_row, rows // size), least))
            yield from ((shape, call) for call in self.calls(shape, band, devices * size, each))

    def intact(self, pairs: Sequence[Aligned], shape: Shape, *, as_changes: bool) -> Intact:
        """Keeps the senders' outputs in the corrupted run, or `as_changes` the clean run's minus those."""
        outputs = []

        def step(layer: int, block: Stage, x: Stream, batch: PairBatch) -> tuple[Stream, IntactLayer]:
            x, kept, of_senders = _intact_block(block, x, batch, self.scales[layer], as_changes)
            outputs.append(of_senders)
            return x, kept

        return Intact(run_pairs(self, pairs, shape, step), outputs)


@partial(jax.jit, static_argnames="as_changes")
def _intact_block(
    block: Block, x: Stream, batch: PairBatch, scale: float, as_changes: bool
) -> tuple[Stream, IntactLayer, Array]:
    output, seen = run_compared_block(block, x, batch.layout, (*KEYS_AND_VALUES, *sending_sites(block)))
    sites = {site: batch.parts(seen[site]) for site in sending_sites(block) if site in seen}
    clean, corrupted = (sent(block, {site: each[tail] for site, each in sites.items()}) for tail in (1, 2))
    return output, IntactLayer.of(batch, x, seen), (clean - corrupted if as_changes else corrupted) / scale
