"""Exact patching: a run for each patch, from the patched layer and the prompts' first difference on."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache as once
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ....models.decoder import Decoder
from ....models.errors import HeadwiseError
from ...engine.batching import Progress, batches, collect, padded
from ...engine.caching import Cache
from ...engine.custom_models import require_sites
from ...engine.passes import last_output, run_layers
from ...engine.stage import ArrayEdit, Stage
from .intact import IntactRun, run_intact, score_of
from .job import Patched, Patching
from .pairs import PairMetric, PromptPair, Shape
from .paths import Receivers, along_paths, check_receivers, received_sites, sending_layers

_EVERYWHERE = 0  # as a position, since the others are negative


class Patch(NamedTuple):
    """One unit of one layer. `position` counts back from −1, the prompt's last token; None is every one."""

    layer: int
    unit: int = 0
    position: int | None = None


class _Call(NamedTuple):
    pairs: list[int]
    patches: list[int]  # none in the call that scores the intact runs
    work: int


def exact_patches(
    model: Decoder,
    pairs: Sequence[PromptPair],
    site: str,
    patches: Sequence[Patch],
    *,
    bos: int | None,
    direction: str = "restore",
    metric: PairMetric = "logit-diff",
    data: Mapping[str, Any] | None = None,
    into: Receivers | None = None,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Patched:
    """Applies each patch alone to each pair. The effects are [pair, patch].

    With `into`, a patch acts only along its paths to those receivers. `metric` may be a JAX function
    `metric(logits, pair)` of the logits after the prompt. `pair` has the pair's row of each entry of `data`;
    the masks `is_answer` and `is_foil` over the vocabulary; and the ids `answer` and `foil`, if single.
    """
    if into is not None:
        check_receivers(model.config, site, into)
        require_sites(model, ["head_output", *received_sites(into)])
    table = _as_table([Patch(*each) for each in patches])
    layers = np.unique(table[:, 0]).tolist()
    job = Patching(model, pairs, site, layers, bos=bos, direction=direction, metric=metric, data=data)
    counts = {layer: job.units.count_in(model.config, [layer]) for layer in layers}
    for layer, unit, _ in table:
        if not 0 <= unit < counts[layer]:
            raise HeadwiseError(f"the site {site} has units 0-{counts[layer] - 1}, not {unit}")

    effects, scores = np.zeros((len(pairs), len(table)), np.float32), np.zeros((len(pairs), 2), np.float32)
    total, done = sum(call.work for call, *_ in _calls(job, table, into)), 0
    for call, values in collect(_calls(job, table, into), job.cache(cache, repr(into))):
        if call.patches:
            effects[np.ix_(call.pairs, call.patches)] = values[: len(call.pairs), : len(call.patches)]
        else:
            scores[call.pairs] = values[: len(call.pairs)]
        if progress is not None:
            progress((done := done + call.work) / total)
    for row, pair in zip(effects, job.pairs, strict=True):
        row[~pair.has_position(table[:, 2])] = np.nan
    return job.result(effects, scores)


def _as_table(patches: Sequence[Patch]) -> Int[np.ndarray, "patch 3"]:
    if any(each.position is not None and each.position >= 0 for each in patches):
        raise HeadwiseError("a patch's position counts back from -1, which is the prompt's last token")
    rows = [(layer, unit, position or _EVERYWHERE) for layer, unit, position in patches]
    return np.array(rows, np.int32).reshape(-1, 3)


def _calls(
    job: Patching, table: Int[np.ndarray, "patch 3"], into: Receivers | None
) -> Iterator[tuple[_Call, str, Callable[[], Array]]]:
    """Leaves out the patches that can change nothing: those in the prefix, or after every receiver."""
    config = job.model.config
    for shape, band in job.bands(len(table) // 2):
        is_run = table[:, 2] >= -max(job.pairs[each].suffix for each in band)
        by_layer = {
            layer: numbers.tolist()
            for layer in sending_layers(config, job.site, into)
            if (numbers := np.flatnonzero(is_run & (table[:, 0] == layer))).size
        }
        counts = [len(each) for each in by_layer.values()] or [1]
        # Where layers have unequal numbers of patches, small calls pad less.
        usual = counts[0] if len(set(counts)) == 1 else max(sum(counts) // len(counts) // 2, 1)
        for numbers, pairs, size, name in job.batches(shape, band, usual):
            intact = once(partial(run_intact, job, pairs, shape, by_layer))
            yield _Call(numbers, [], len(numbers)), name, lambda intact=intact: intact().scores
            for layer, wanted in by_layer.items():
                for patches in batches(wanted, size):
                    rows = table[padded(patches, size)]
                    call = _Call(numbers, patches, len(numbers) * size * (config.layers - layer))
                    key = f"{name}-{patches[0]}-{zlib.crc32(rows.tobytes()):08x}"
                    yield call, key, partial(_effects, job, intact, shape, rows, into)


def _effects(
    job: Patching,
    intact: Callable[[], IntactRun],
    shape: Shape,
    patches: Int[np.ndarray, "variant 3"],
    into: Receivers | None,
) -> Float[Array, "pair variant"]:
    run, model, layer, in_order = intact(), job.flat_model, int(patches[0, 0]), job.shortcuts.in_order
    mask = ((patches[:, 2:] == _EVERYWHERE) | (patches[:, 2:] == shape.positions))[None]
    if job.units.unit:
        units = np.arange(job.units.count_in(model.config, [layer]))
        mask = mask[..., None] & (patches[:, 1, None, None] == units)
    patch = run.layers[layer].patch
    assert patch is not None
    patch = patch._replace(mask=jax.device_put(mask))
    first = {"edits": {job.added_at: [patch]}, "variants": len(patches), "in_order": in_order}
    capture = received_sites(into, layer)
    x, received = run.run_tails(layer, model.blocks[layer], run.layers[layer].input, capture=capture, **first)

    def step(later: int, block: Stage, x: Array) -> tuple[Array, object]:
        read = shape.read if later == model.config.layers - 1 else 0
        return run.run_tails(later, block, x, in_order=in_order, read=read)

    if into is None:
        x = last_output(run_layers(model, x, step, layer + 1, model.config.layers), x)
    else:
        x = along_paths(model, run, x, layer, into, received)
    return _over_intact(score_of(run.metric, x), run.scores, patch)


@jax.jit
def _over_intact(patched: Array, scores: Array, patch: ArrayEdit) -> Array:
    """A patch that changes no value has no effect, whatever the rounding."""
    # Summed over what the mask does not tell apart, so that no variant gets a copy of the whole change.
    sizes = jnp.abs(patch.change).sum(range(patch.mask.ndim, patch.change.ndim), keepdims=True)
    is_changed = patch._replace(change=sizes).weighted().reshape(*patched.shape, -1).any(-1)
    return jnp.where(is_changed, patched - scores[:, :1], 0)
