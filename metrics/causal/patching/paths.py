"""Path patching (Wang et al. 2022): a patch reaches chosen receivers, and passes through no other head."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from ....models.config import ModelConfig
from ....models.errors import HeadwiseError
from ....models.sites import layer_sites, unit_shape
from ....models.stream import residual_of
from ...engine.flat import FlatModel
from ...engine.passes import last_output, run_layers
from ...engine.stage import ArrayEdit, Captured, Stage
from .intact import IntactRun

LOGITS = "logits"
RECEIVING_SITES = ("q", "k", "v")


class Receiver(NamedTuple):
    """A head's queries, or a KV head's keys or values."""

    site: str
    layer: int
    head: int


Receivers = Sequence[Receiver] | str  # or `LOGITS`


def check_receivers(config: ModelConfig, sender: str, into: Receivers) -> None:
    if sender == "residual":
        raise HeadwiseError("a path starts at a head, an FFN or a part of one, not at the residual stream")
    if into == LOGITS:
        return
    if isinstance(into, str) or not into:
        raise HeadwiseError(f"a path goes into {LOGITS!r}, or into one or more receivers")
    for site, layer, head in into:
        if site not in RECEIVING_SITES:
            raise HeadwiseError(f"a path goes into q, k, v or the logits, not into {site!r:.40}")
        nearest = min(max(layer, 0), config.layers - 1)
        if site not in layer_sites(config, nearest):
            raise HeadwiseError(f"layer {nearest} has no site {site}, so no path goes into it")
        count = unit_shape(config, site, nearest)[0]
        if layer not in range(config.layers) or head not in range(count):
            raise HeadwiseError(
                f"there is no receiver {site}:{layer}.{head}: the model has layers 0-{config.layers - 1}, "
                f"with {'heads' if site == 'q' else 'KV heads'} 0-{count - 1} in layer {nearest}"
            )


def sending_layers(config: ModelConfig, into: Receivers | None) -> range:
    """The layers from which a patch can reach a receiver."""
    if into is None or isinstance(into, str):
        return range(config.layers)
    return range(max(layer for _, layer, _ in into))


def along_paths(model: FlatModel, run: IntactRun, x: Array, sender: int, into: Receivers) -> Array:
    """Returns the last residual stream, given the output `x` of the layer `sender`."""
    config, pairs = model.config, len(run.scores)
    marked: dict[int, dict[str, np.ndarray]] = {}
    for site, layer, head in () if isinstance(into, str) else into:
        if layer > sender:
            heads = np.zeros((1, 1, 1, unit_shape(config, site, layer)[0]), bool)
            marked.setdefault(layer, {}).setdefault(site, heads)[..., head] = True

    def with_heads_frozen(layer: int, block: Stage, x: Array) -> tuple[Array, Captured]:
        frozen = {"head_output": [ArrayEdit(target=run.layers[layer].heads)]}
        return run.run_tails(layer, block, x, edits=frozen, capture=tuple(sorted(marked.get(layer, ()))))

    stop = max(marked, default=config.layers - 1) + 1
    frozen_run = run_layers(model, x, with_heads_frozen, sender + 1, stop)
    if isinstance(into, str):
        return last_output(frozen_run, x)
    received = {layer: captured for layer, _, captured in frozen_run}
    first, variants = min(marked), len(residual_of(x)) // pairs

    def with_receivers_patched(layer: int, block: Stage, x: Array) -> tuple[Array, Captured]:
        edits = {
            site: [ArrayEdit(marked[layer][site], target=value.reshape(pairs, -1, *value.shape[1:]))]
            for site, value in received.get(layer, {}).items()
        }
        return run.run_tails(layer, block, x, edits=edits, variants=variants * (layer == first))

    return last_output(
        run_layers(model, run.layers[first].input, with_receivers_patched, first, config.layers)
    )
