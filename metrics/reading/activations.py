"""The values of chosen sites at every token of a corpus, a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int, Shaped

from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ...models.devices.backend import backend
from ...models.errors import HeadwiseError
from ...models.sites import Probe, expand_site, full_name, site_axes
from ...models.token_functions import token_shape
from ..engine.batching import collect, pack_batches
from ..engine.custom_models import check_model
from ..engine.packing import Pack, Packing, Tokens, windows_of
from ..engine.passes import check_texts, model_input, run_layers
from ..engine.stage import Captured, Stage, run_block

_TOKENS_AT_ONCE = 2**18  # that are packed together, so that planning takes no more memory in a larger corpus


class Block(NamedTuple):
    """Some tokens in a row, of one text."""

    row: int  # the first one's, when the tokens of all texts lie end to end
    slots: Int[np.ndarray, " token"]  # in its batch, counted through the packs


class Batch(NamedTuple):
    key: str  # tells it from the corpus's other batches
    blocks: list[Block]


def site_shapes(config: ModelConfig, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Each site's shape at one token, by its full name. A name without a layer stands for every layer."""
    shapes = {}
    for full in (full for name in names for full in expand_site(name, config)):
        layer, _, site = full.rpartition(".")
        if "key" in site_axes(site):
            raise HeadwiseError(
                f"{full} has a value for each pair of tokens, so it has no row for each token; collect q "
                "and k, or capture it in a call of the model"
            )
        shapes[full] = token_shape(config, site, int(layer or 0))
    return shapes


def site_batches(
    model: Decoder,
    texts: Sequence[Tokens],
    sites: Sequence[str],
    *,
    bos: int | None,
    window: int,
    is_done: Callable[[Batch], bool],
) -> Iterator[tuple[Batch, dict[str, Shaped[np.ndarray, "slot ..."]]]]:
    """Yields the batches that are not done, with the `sites`' values. No row stands for a BOS.

    A longer text than `window` is read as in `token_surprisals`. Layers after the last site are not run.
    """
    probe, config = Probe(model.config, sites, {}), model.config
    last = max(layer for layer in range(-1, config.layers + 1) if probe.captured(layer))
    kinds = sorted({name.rpartition(".")[2] for name in sites})
    shares_bos = check_model(model, kinds).bos

    def compute(packs: Sequence[Pack]) -> dict[str, Array]:
        tokens, layout = model_input(packs)

        def step(layer: int, stage: Stage, x: Any) -> tuple[Any, Captured]:
            return run_block(stage, x, layout, probe.captured(layer), backend().fast_kernels)

        layers = run_layers(model, tokens, step, stop=last + 1)
        return {full_name(layer, site): seen[site] for layer, _, seen in layers for site in seen}

    def calls() -> Iterator[tuple[Batch, str, Callable[[], Any]]]:
        for pieces, skipped, rows in _windows_in_groups(texts, window):
            check_texts(model, pieces, bos)
            for packs, filled, key in pack_batches(Packing(pieces, bos, shares_bos=shares_bos), model):
                blocks = [
                    Block(rows[piece], at * len(pack.tokens) + slots[(bos is not None) + skipped[piece] :])
                    for at, pack in enumerate(packs)
                    for piece, slots in pack.slots.items()
                ]
                if not is_done(batch := Batch(f"{rows[0]}-{key}", blocks)):
                    yield batch, batch.key, partial(compute, filled)

    def by_slot(values: dict[str, np.ndarray]) -> Any:
        return {site: each.reshape(-1, *each.shape[2:]) for site, each in values.items()}

    return collect(calls(), None, by_slot)  # pyright: ignore[reportReturnType]


def _windows_in_groups(
    texts: Sequence[Tokens], window: int
) -> Iterator[tuple[list[Tokens], list[int], list[int]]]:
    """Yields windows; how many of each one's first tokens an earlier one had; and the next token's row."""
    group, row, size = ([], [], []), 0, 0
    for text in texts:
        for start, skipped in windows_of(len(text), window):
            piece = text[start : start + window]
            for column, value in zip(group, (piece, skipped, row), strict=True):
                column.append(value)
            row, size = row + len(piece) - skipped, size + len(piece)
            if size >= _TOKENS_AT_ONCE:
                yield group
                group, size = ([], [], []), 0
    if size:
        yield group
