"""Path patching (Wang et al. 2022): a patch reaches chosen receivers, and passes through no other head."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ....models.config import ModelConfig
from ....models.errors import HeadwiseError
from ....models.sites import unit_shape
from ...engine.flat import FlatModel
from ...engine.passes import Captured, Stage, last_stream, run_layers
from .intact import IntactRun
from .tails import Replacement, Tails, later_block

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
        count = unit_shape(config, site)[0]
        if layer not in range(config.layers) or head not in range(count):
            raise HeadwiseError(
                f"there is no receiver {site}:{layer}.{head}: the model has layers 0-{config.layers - 1}, "
                f"with {'heads' if site == 'q' else 'KV heads'} 0-{count - 1}"
            )


def sending_layers(config: ModelConfig, into: Receivers | None) -> range:
    """The layers from which a patch can reach a receiver."""
    if into is None or isinstance(into, str):
        return range(config.layers)
    return range(max(layer for _, layer, _ in into))


def along_paths(model: FlatModel, run: IntactRun, x: Tails, sender: int, into: Receivers) -> Tails:
    """Returns the last residual stream, given the output `x` of the layer `sender`."""
    config = model.config
    marked: dict[int, dict[str, np.ndarray]] = {}
    for site, layer, head in () if isinstance(into, str) else into:
        if layer > sender:
            heads = np.zeros(unit_shape(config, site)[0], bool)
            marked.setdefault(layer, {}).setdefault(site, heads)[head] = True

    def with_heads_frozen(layer: int, block: Stage, x: Array) -> tuple[Array, Captured]:
        intact, capture = run.layers[layer], tuple(sorted(marked.get(layer, ())))
        assert intact.heads is not None
        frozen = {"head_output": Replacement(intact.heads)}
        return later_block(block, x, run.batch, intact.prefix, frozen, capture=capture)

    if isinstance(into, str):
        return last_stream(model, x, with_heads_frozen, sender + 1)
    frozen_run = islice(run_layers(model, x, with_heads_frozen, sender + 1), max(marked) - sender)
    received = {layer: captured for layer, _, captured in frozen_run}

    def with_receivers_patched(layer: int, block: Stage, x: Array) -> tuple[Array, None]:
        inputs = {
            site: Replacement(received[layer][site], jnp.asarray(heads))
            for site, heads in marked.get(layer, {}).items()
        }
        return later_block(block, x, run.batch, run.layers[layer].prefix, inputs)[0], None

    first = min(marked)
    stream = jnp.repeat(run.layers[first].input, len(x) // len(run.batch.tokens), axis=0)
    return last_stream(model, stream, with_receivers_patched, first)
