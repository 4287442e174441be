"""Exact patching: a run for each patch, from the patched layer and the prompts' first difference on."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache as once
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ....models.decoder import Decoder
from ....models.errors import HeadwiseError
from ...engine.batching import Progress, batches, collect, even_split, padded
from ...engine.caching import Cache
from ...engine.passes import Stage, last_stream
from .intact import IntactRun, run_intact
from .pairs import Aligned, PromptPair, Shape, bands
from .paths import Receivers, along_paths, check_receivers, sending_layers
from .scores import Score
from .setting import Patched, Setting
from .tails import later_block, patched_block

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
    metric: str = "logit-diff",
    into: Receivers | None = None,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Patched:
    """Applies each patch alone to each pair. The effects are [pair, patch].

    With `into`, a patch acts only along its paths to those receivers.
    """
    other_taps = []
    if into is not None:
        check_receivers(model.config, site, into)
        other_taps = ["head_output", *(() if isinstance(into, str) else (each[0] for each in into))]
    table = _as_table([Patch(*each) for each in patches])
    layers = np.unique(table[:, 0]).tolist()
    setting = Setting.checked(
        model, pairs, site, layers, bos=bos, direction=direction, metric=metric, other_taps=other_taps
    )
    if (wrong := table[(table[:, 1] < 0) | (table[:, 1] >= setting.unit_count), 1]).size:
        raise HeadwiseError(f"the site {site} has units 0-{setting.unit_count - 1}, not {wrong[0]}")

    effects, scores = np.zeros((len(pairs), len(table)), np.float32), np.zeros((len(pairs), 2), np.float32)
    total, done = sum(call.work for call, *_ in _calls(setting, table, into)), 0
    for call, values in collect(_calls(setting, table, into), setting.cache(cache, repr(into))):
        if call.patches:
            effects[np.ix_(call.pairs, call.patches)] = values[: len(call.pairs), : len(call.patches)]
        else:
            scores[call.pairs] = values[: len(call.pairs)]
        if progress is not None:
            progress((done := done + call.work) / total)
    for row, pair in zip(effects, setting.pairs, strict=True):
        row[~pair.has_position(table[:, 2])] = np.nan
    return setting.result(effects, scores)


def _as_table(patches: Sequence[Patch]) -> Int[np.ndarray, "patch 3"]:
    if any(each.position is not None and each.position >= 0 for each in patches):
        raise HeadwiseError("a patch's position counts back from -1, which is the prompt's last token")
    rows = [(layer, unit, position or _EVERYWHERE) for layer, unit, position in patches]
    return np.array(rows, np.int32).reshape(-1, 3)


def _calls(
    setting: Setting, table: Int[np.ndarray, "patch 3"], into: Receivers | None
) -> Iterator[tuple[_Call, str, Callable[[], Array]]]:
    """Leaves out the patches that can change nothing: those in the prefix, or after every receiver."""
    config = setting.model.config
    for shape, band in bands(setting.pairs, not setting.is_custom, len(table) // 2):
        is_run = table[:, 2] >= -max(setting.pairs[each].suffix for each in band)
        by_layer = {
            layer: numbers.tolist()
            for layer in sending_layers(config, into)
            if (numbers := np.flatnonzero(is_run & (table[:, 0] == layer))).size
        }
        counts = [len(each) for each in by_layer.values()] or [1]
        # Where layers have unequal numbers of patches, small calls pad less.
        usual = counts[0] if len(set(counts)) == 1 else max(sum(counts) // len(counts) // 2, 1)
        size = even_split(usual, setting.rows_per_call(shape))
        for numbers, pairs in setting.batches(shape, band, size):
            intact = once(partial(_intact, setting, pairs, shape, list(by_layer), into))
            name = f"{zlib.crc32(repr((numbers, shape)).encode()):08x}-{numbers[0]}"
            yield _Call(numbers, [], len(numbers)), name, lambda intact=intact: intact()[2]
            for layer, wanted in by_layer.items():
                for patches in batches(wanted, size):
                    rows = table[padded(patches, size)]
                    call = _Call(numbers, patches, len(numbers) * size * (config.layers - layer))
                    key = f"{name}-{patches[0]}-{zlib.crc32(rows.tobytes()):08x}"
                    yield call, key, partial(_effects, setting, intact, rows, into)


def _intact(
    setting: Setting, pairs: list[Aligned], shape: Shape, layers: list[int], into: Receivers | None
) -> tuple[IntactRun, Score, Float[Array, "pair 2"]]:
    run = run_intact(setting.model, pairs, shape, setting.site, layers, keeps_heads=into is not None)
    score = Score.of(setting.model, run, setting.metric, setting.direction)
    return run, score, score.of_intact(run)


def _effects(
    setting: Setting,
    intact: Callable[[], tuple[IntactRun, Score, Array]],
    patches: Int[np.ndarray, "variant 3"],
    into: Receivers | None,
) -> Float[Array, "pair variant"]:
    (run, score, scores), model, layer = intact(), setting.flat_model, int(patches[0, 0])
    positions = patches[:, 2:]
    x, is_changed = patched_block(
        model.blocks[layer],
        run.batch,
        run.layers[layer],
        patches[:, 1],
        (positions == _EVERYWHERE) | (positions == run.batch.shape.positions),
        site=setting.site.tap,
        unit_count=setting.unit_count,
        is_custom=setting.is_custom,
    )

    def step(later: int, block: Stage, x: Array) -> tuple[Array, object]:
        is_last = later == model.config.layers - 1 and not setting.is_custom
        return later_block(block, x, run.batch, run.layers[later].prefix, {}, is_last=is_last)

    x = last_stream(model, x, step, layer + 1) if into is None else along_paths(model, run, x, layer, into)
    return _over_intact(score.of_stream(x), scores, is_changed)


@jax.jit
def _over_intact(patched: Array, scores: Array, is_changed: Array) -> Array:
    """A patch that changes no value has no effect, whatever the rounding."""
    return jnp.where(is_changed, patched - scores[:, :1], 0)
