"""Path patching (Wang et al. 2022): a patch reaches chosen receivers, and passes through no other head."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from ....models.config import ModelConfig
from ....models.errors import HeadwiseError
from ....models.flat import FlatModel
from ....models.sites import layer_sites, unit_shape
from ....models.stream import residual_of
from ...engine.passes import last_output, run_layers
from ...engine.stage import ArrayEdit, Captured, Stage
from .intact import IntactRun

LOGITS = "logits"


class Receiver(NamedTuple):
    """A head's `q`, a KV head's `k` or `v`, or a layer's `ffn`; `ffn-1` is an hourglass's next sub-block."""

    site: str
    layer: int
    head: int = 0


Receivers = Sequence[Receiver] | str  # or `LOGITS`


def is_ffn(site: str) -> bool:
    return re.fullmatch(r"ffn(-\d+)?", site) is not None


def _tapped(site: str) -> str:
    return site.replace("-", "_").replace("ffn", "ffn_input")


def _listed(into: Receivers | None) -> list[Receiver]:
    return [] if into is None or isinstance(into, str) else [Receiver(*each) for each in into]


def check_receivers(config: ModelConfig, sender: str, into: Receivers) -> None:
    if sender == "residual":
        raise HeadwiseError("a path starts at a head, an FFN or a part of one, not at the residual stream")
    if into == LOGITS:
        return
    if isinstance(into, str) or not into:
        raise HeadwiseError(f"a path goes into {LOGITS!r}, or into one or more receivers")
    for site, layer, head in _listed(into):
        if site not in ("q", "k", "v") and not is_ffn(site):
            raise HeadwiseError(f"a path goes into q, k, v, ffn or the logits, not into {site!r:.40}")
        nearest = min(max(layer, 0), config.layers - 1)
        if _tapped(site) not in layer_sites(config, nearest):
            raise HeadwiseError(f"layer {nearest} has no site {site}, so no path goes into it")
        count = 1 if is_ffn(site) else unit_shape(config, site, nearest)[0]
        if layer not in range(config.layers) or head not in range(count):
            units = "one FFN" if is_ffn(site) else f"{'heads' if site == 'q' else 'KV heads'} 0-{count - 1}"
            raise HeadwiseError(
                f"there is no receiver {site}:{layer}.{head}: the model has layers 0-{config.layers - 1}, "
                f"with {units} in layer {nearest}"
            )


def received_sites(into: Receivers | None, layer: int | None = None) -> tuple[str, ...]:
    """The sites at which the receivers are patched; with a sender's `layer`, those that it reaches there."""
    reached = [site for site, at, _ in _listed(into) if layer is None or (at == layer and is_ffn(site))]
    return tuple(sorted(set(map(_tapped, reached))))


def sending_layers(config: ModelConfig, sender: str, into: Receivers | None) -> range:
    """The layers from which a patch can reach a receiver. A head reaches its own layer's FFN."""
    is_in_ffn = sender.startswith(("ffn", "neuron", "expert", "routing"))
    reach = (layer + (is_ffn(site) and not (is_in_ffn and site == "ffn")) for site, layer, _ in _listed(into))
    return range(max(reach, default=config.layers))


def along_paths(
    model: FlatModel, run: IntactRun, x: Array, sender: int, into: Receivers, in_own_layer: Captured
) -> Array:
    """Returns the last residual stream, given the layer `sender`'s output `x` and its `received_sites`."""
    config, pairs = model.config, len(run.scores)
    marked: dict[int, dict[str, np.ndarray]] = {}
    for site, layer, head in _listed(into):
        if layer + is_ffn(site) > sender:
            units = np.zeros((1, 1, 1, unit_shape(config, _tapped(site), layer)[0]), bool)
            units = marked.setdefault(layer, {}).setdefault(_tapped(site), units)
            units[..., slice(None) if is_ffn(site) else head] = True

    def with_heads_frozen(layer: int, block: Stage, x: Array) -> tuple[Array, Captured]:
        frozen = {"head_output": [ArrayEdit(target=run.layers[layer].heads)]}
        return run.run_tails(layer, block, x, edits=frozen, capture=tuple(sorted(marked.get(layer, ()))))

    stop = max(marked, default=config.layers - 1) + 1
    frozen_run = run_layers(model, x, with_heads_frozen, sender + 1, stop)
    if isinstance(into, str):
        return last_output(frozen_run, x)
    received = {sender: in_own_layer} | {layer: captured for layer, _, captured in frozen_run}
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
