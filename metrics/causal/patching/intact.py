"""Runs both prompts of each pair as they are, and keeps what the patched runs need of that."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ....models.devices.backend import backend, with_kernels
from ....models.devices.placement import split_batch
from ....models.mixers.rotary import frequencies, turn
from ....models.sites import kernels_for
from ...engine.edits import position_second
from ...engine.passes import Captured, Stage, run_block, run_layers
from .pairs import Aligned, PairBatch, Shape, lay_out
from .sites import Change, PatchSite, layers_with


class IntactLayer(NamedTuple):
    input: Float[Array, "pair tail width"]  # of the prompt that is patched
    prefix: Captured  # the keys and values of the common prefix, if it has slots
    change: Change | None
    heads: Float[Array, "pair tail head size"] | None  # their outputs, at which a path freezes them


class IntactRun(NamedTuple):
    batch: PairBatch
    layers: list[IntactLayer]
    embedding_change: Float[Array, "pair tail width"]
    last_stream: Float[Array, "pair tail width"]  # of the prompt that is patched
    # The final states that predict the answer: in the prompt that is patched, and in the donor.
    finals: tuple[Float[Array, "pair read embedding"], Float[Array, "pair read embedding"]]


def run_intact(
    model: Decoder,
    pairs: Sequence[Aligned],
    shape: Shape,
    site: PatchSite,
    layers: Collection[int],
    *,
    keeps_heads: bool = False,
) -> IntactRun:
    """Keeps the change at `site` in `layers`."""
    config, batch = model.config, lay_out(pairs, shape)
    with_site, kept, ends = layers_with(config, site), [], []  # `ends`: see `_at_the_ends`

    def step(layer: int, stage: Stage, x: Array) -> tuple[Array, IntactLayer | None]:
        if layer not in range(config.layers):
            return run_block(stage, x, batch.layout)[0], None
        turning = _turning(config, layer, pairs) if site.tap in ("q", "k") else None
        return _intact_block(stage, x, batch, turning, site if layer in with_site else None, keeps_heads)

    for layer, x, intact in run_layers(model, batch.tokens, step):
        if intact is None or layer == config.layers - 1:
            ends.append(x)
        if intact is not None:
            kept.append(intact if layer in layers else intact._replace(change=None))
    return IntactRun(batch, kept, *_at_the_ends(batch, *ends))


@jax.jit
def _at_the_ends(
    batch: PairBatch, embedded: Array, last_stream: Array, final: Array
) -> tuple[Array, Array, tuple[Array, Array]]:
    (_, own, donor), (_, *finals) = batch.parts(embedded), batch.parts(final)
    patched_final, donor_final = (each[:, -batch.shape.read :] for each in finals)
    change = jnp.where(batch.is_patched[..., None], donor - own, 0)
    return change, batch.parts(last_stream)[1], (patched_final, donor_final)


def _turning(config: ModelConfig, layer: int, pairs: Sequence[Aligned]) -> np.ndarray | None:
    """The cosines and sines that turn a donor's queries or keys to their positions in the patched prompt."""
    if not (rotary := config.layer(layer).rotary):
        return None
    angles = np.array(
        [
            (len(pair.patched) - len(pair.donor)) * frequencies(rotary, config.rotary_size, pair.lengths[0])
            for pair in pairs
        ]
    )[:, None, None]
    return np.array([np.cos(angles), np.sin(angles)], np.float32)


@partial(jax.jit, static_argnames=("site", "keeps_heads"))
def _intact_block(
    block: Stage, x: Array, batch: PairBatch, turning: Array | None, site: PatchSite | None, keeps_heads: bool
) -> tuple[Array, IntactLayer]:
    seen: Captured = {}
    block = with_kernels(block, kernels_for(site.reads if site else (), backend().comparing_kernels))
    output = split_batch(block(x, batch.layout, seen.setdefault))
    prefix = {name: batch.parts(seen[name])[0] for name in ("k", "v") if batch.shape.prefix}
    heads = batch.parts(seen["head_output"])[1] if keeps_heads else None
    change = None
    if site is not None:
        if "router_logits" in site.reads:
            seen[site.tap] = _rerouted(block, x, batch, seen[site.tap])
        change = _expert_change(batch, seen) if site.unit == "expert" else _change(batch, site, seen, turning)
        change = change._replace(values=jnp.where(batch.is_patched[..., None, None], change.values, 0))
    return output, IntactLayer(batch.parts(x)[1], prefix, change, heads)


def _change(batch: PairBatch, site: PatchSite, seen: Captured, turning: Array | None) -> Change:
    _, own, donor = batch.parts(position_second(site.tap, seen[site.tap]))
    if site.tap == "pattern":  # each tail attends to the prefix and to itself
        own, donor = (
            jnp.concatenate([batch.parts(each, 3)[at] for at in (0, tail)], axis=3)
            for tail, each in enumerate((own, donor), 1)
        )
    if turning is not None:
        donor = turn(donor, turning[0], turning[1])
    return Change((donor - own).reshape(*own.shape[:2], own.shape[2] if site.unit else 1, -1))


def _expert_change(batch: PairBatch, seen: Captured) -> Change:
    """An expert's output is weighted by the router, and is 0 for a token that did not choose it."""
    (_, own, donor), (_, *chosen) = batch.parts(seen["expert_output"]), batch.parts(seen["experts"])
    return Change(jnp.concatenate([-own, donor], axis=2), jnp.concatenate(chosen, axis=2))


def _rerouted(block: Stage, x: Array, batch: PairBatch, output: Array) -> Array:
    """The FFN's `output`, but in the donor's slots that of the patched tail under the donor's routing."""
    seen: Captured = {}

    def tap(site: str, value: Array) -> Array:
        if site == "router_logits":
            prefix, _, donor = batch.parts(value)
            return jnp.concatenate([prefix, donor, donor], axis=1)
        return seen.setdefault(site, value)

    block(x, batch.layout, tap)
    return jnp.concatenate([*batch.parts(output)[:2], batch.parts(seen["ffn_output"])[1]], axis=1)
