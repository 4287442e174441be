"""Packs texts as trees, in which the tokens that several texts start with stand once.

Sorted texts are a walk through their tree, so the tokens that see a token are those that directly follow it
in the row. A text's last token is only predicted, and takes no slot.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ...models.layout import Layout
from ..prefixes import common_length
from .packing import (
    COMPILATION_COST,
    SIZES,
    Pack,
    Packing,
    Tokens,
    candidate_sizes,
    pack_cost,
    split_by_length,
)

Path = tuple[int, ...]  # a text's tokens, BOS included


class TreeLayout(Layout):
    """In place of a segment's number, each slot has the last slot that sees it. Padding has -1."""

    def visible(self, window: int | None) -> Bool[Array, "batch position key"]:
        slots = jnp.arange(self.positions.shape[1])
        query, key = slots[None, :, None], slots[None, None, :]
        visible = (query == key) | ((key < query) & (query <= self.segments[:, None, :]))
        return visible if window is None else visible & (self.distances < window)


@dataclass(frozen=True)
class TreePack(Pack):
    """`previous` has the slot that predicts each of the `targets`, and `slots` has each text's targets.

    `segments` are those of a `TreeLayout`.
    """

    targets: Int[np.ndarray, " target"]

    @property
    def checksum(self) -> str:
        return f"{zlib.crc32(self.tokens.tobytes() + self.targets.tobytes()):08x}"


def _fill_trees(paths: Sequence[Path], size: int) -> list[list[Path]]:
    """Cuts sorted `paths` into groups that each need at most `size` slots, and twice as many targets."""
    groups: list[list[Path]] = []
    slots = targets = 0
    for path in paths:
        before = groups[-1][-1] if groups else ()
        shared = common_length(before, path)
        slots, targets = (
            slots + len(path) - 1 - max(min(shared, len(before) - 1), 0),
            targets + len(path) - max(shared, 1),
        )
        if not groups or slots > size or targets > 2 * size:
            groups.append([])
            slots = targets = len(path) - 1
        groups[-1].append(path)
    return groups


def _cheapest_trees(paths: Sequence[Path]) -> tuple[float, int, list[list[Path]]]:
    plans = ((size, _fill_trees(paths, size)) for size in candidate_sizes(max(map(len, paths)) - 1))
    return min((len(groups) * pack_cost(size), size, groups) for size, groups in plans)


class TreePacking(Packing):
    """A text needs two tokens, BOS included. Copies of a text share all of its slots and targets."""

    def __init__(self, texts: Sequence[Tokens], bos: int | None) -> None:
        self._texts_of: dict[Path, list[int]] = {}
        for text, tokens in enumerate(texts):
            self._texts_of.setdefault(tuple(map(int, tokens if bos is None else [bos, *tokens])), []).append(
                text
            )
        paths = sorted(self._texts_of)

        def plan(band: dict[int, int]) -> tuple[float, int, list[list[Path]]]:
            return _cheapest_trees([paths[at] for at in band])

        lengths = {at: len(path) - 1 for at, path in enumerate(paths)}
        self.bands, self._trees, self._sizes = [], [], []
        for band in split_by_length(
            lengths, lambda band: plan(band)[0] + COMPILATION_COST, shortest_limit=SIZES[-1]
        ):
            _, size, groups = plan(band)
            self.bands.append(range(len(self._trees), len(self._trees) + len(groups)))
            self._trees += groups
            self._sizes += [size] * len(groups)
        self.texts, self.bos = texts, bos
        self.size = self.width = self._sizes[0]
        self.total_slots = sum(self._sizes)

    def __len__(self) -> int:
        return len(self._trees)

    def __getitem__(self, index: int) -> TreePack:
        size = self._sizes[index]
        tokens, positions = np.zeros((2, size), np.int32)
        previous, targets = np.zeros((2, 2 * size), np.int32)
        last_viewers = np.full(size, -1, np.int32)
        slot_of: dict[tuple[int, int], int] = {}  # by the slot before, and the token
        target_of: dict[tuple[int, int], int] = {}
        of_texts = {}
        for path in self._trees[index]:
            chain, predicted = [-1], []
            for token, following in pairwise(path):
                chain.append(slot := slot_of.setdefault((chain[-1], token), len(slot_of)))
                predicted.append(target_of.setdefault((slot, following), len(target_of)))
            chain = chain[1:]
            tokens[chain], positions[chain], last_viewers[chain] = (
                path[:-1],
                range(len(chain)),
                len(slot_of) - 1,
            )
            previous[predicted], targets[predicted] = chain, path[1:]
            of_texts |= dict.fromkeys(self._texts_of[path], np.array(predicted))
        return TreePack(tokens, positions, last_viewers, previous, of_texts, targets)
