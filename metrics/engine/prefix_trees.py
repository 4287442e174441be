"""Packs texts as trees, in which the tokens that several texts start with stand once.

Sorted texts are a walk through their tree, so the tokens that see a token are those that directly follow it
in the row. A text's last token is only predicted, and takes no slot.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from jaxtyping import Array, Int

from ...models.layout import Layout, Places
from .packing import Band, Pack, Packing, Tokens, candidate_sizes, cheapest_plan, common_length, plans_by_band

Path = tuple[int, ...]  # a text's tokens, BOS included


class TreeLayout(Layout):
    """In place of a segment's number, each slot has the last slot that sees it. Padding has -1."""

    @staticmethod
    def _in_one_text(query: Places, key: Places) -> Array:
        return (query.slots == key.slots) | (query.slots <= key.segments)


@dataclass(frozen=True)
class TreePack(Pack):
    """`previous` has the slot that predicts each of the `targets`, and `slots` has each text's targets.

    `segments` are those of a `TreeLayout`.
    """

    targets: Int[np.ndarray, " target"]

    @property
    def checksum(self) -> str:
        return f"{zlib.crc32(self.tokens.tobytes() + self.targets.tobytes()):08x}"


def _fill_trees(paths: Mapping[int, Path], size: int) -> list[list[int]]:
    """Cuts sorted `paths` into groups that each need at most `size` slots, and twice as many targets."""
    groups: list[list[int]] = []
    slots = targets = 0
    for number, path in paths.items():
        before = paths[groups[-1][-1]] if groups else ()
        slots += len(path) - 1 - common_length(before[:-1], path)
        targets += len(path) - max(common_length(before, path), 1)
        if not groups or slots > size or targets > 2 * size:
            groups.append([])
            slots = targets = len(path) - 1
        groups[-1].append(number)
    return groups


class TreePacking(Packing):
    """A text needs two tokens, BOS included. Copies of a text share all of its slots and targets."""

    def __init__(self, texts: Sequence[Tokens], bos: int | None) -> None:
        self.texts, self.bos = texts, bos
        self._texts_of: dict[Path, list[int]] = {}
        for text, tokens in enumerate(texts):
            path = tuple(map(int, tokens if bos is None else [bos, *tokens]))
            self._texts_of.setdefault(path, []).append(text)
        self._paths = sorted(self._texts_of)

        def plan(band: dict[int, int]) -> Band:
            paths = {number: self._paths[number] for number in band}
            return cheapest_plan(candidate_sizes(max(band.values())), partial(_fill_trees, paths))

        lengths = {number: len(path) - 1 for number, path in enumerate(self._paths)}
        self._follow(plans_by_band(lengths, plan), shared=0)

    def __getitem__(self, index: int) -> TreePack:
        size = self._sizes[index]
        tokens, positions = np.zeros((2, size), np.int32)
        previous, targets = np.zeros((2, 2 * size), np.int32)
        last_viewers = np.full(size, -1, np.int32)
        slot_of: dict[tuple[int, int], int] = {}  # by the slot before, and the token
        target_of: dict[tuple[int, int], int] = {}
        of_texts = {}
        for path in (self._paths[number] for number in self._groups[index]):
            chain, predicted = [-1], []
            for token, following in pairwise(path):
                chain.append(slot := slot_of.setdefault((chain[-1], token), len(slot_of)))
                predicted.append(target_of.setdefault((slot, following), len(target_of)))
            chain = chain[1:]
            tokens[chain], positions[chain] = path[:-1], range(len(chain))
            last_viewers[chain] = len(slot_of) - 1
            previous[predicted], targets[predicted] = chain, path[1:]
            of_texts |= dict.fromkeys(self._texts_of[path], np.array(predicted))
        return TreePack(tokens, positions, last_viewers, previous, of_texts, targets)
