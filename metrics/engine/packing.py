"""Packs texts of any lengths end to end into rows of one size.

A whole job then needs one compiled shape and computes almost no padding, and the texts of a pack
share their BOS. Attention costs the square of a row's size, so texts that are far longer than the rest
go into a band of larger rows of their own.
"""

import zlib
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from jaxtyping import Int

Tokens = Sequence[int] | np.ndarray

# Text tokens in a pack. Few sizes, so that separate jobs share compilations too.
SIZES = (16, 32, 48, 64, 96, 128, 160, 192, 256)
# In units of one token's arithmetic: a compiled call's overhead, and attention across a pack.
_CALL_COST = 4
_PAIR_COST = 1 / 1000
COMPILATION_COST = 2000  # of one more shape


@dataclass(frozen=True)
class Pack:
    tokens: Int[np.ndarray, " slot"]
    positions: Int[np.ndarray, " slot"]
    segments: Int[np.ndarray, " slot"]  # 0 for the shared BOS, -1 for padding
    previous: Int[np.ndarray, " slot"]  # the slot that predicts this one, where there is one
    slots: dict[int, Int[np.ndarray, " position"]]  # by text: where its tokens lie, BOS included

    @cached_property
    def texts(self) -> Int[np.ndarray, " slot"]:
        """The text that each slot belongs to. A shared BOS and padding count as the first."""
        return np.array(list(self.slots))[np.maximum(self.segments - 1, 0)]

    @property
    def checksum(self) -> str:
        """Part of a cache key, so that a result is never reused for a pack that was filled differently."""
        return f"{zlib.crc32(self.tokens.tobytes()):08x}"


def stacked(packs: Sequence[Pack], field: str) -> Int[np.ndarray, "pack slot"]:
    """One of the packs' arrays, such as "tokens", as a batch."""
    return np.stack([getattr(pack, field) for pack in packs])


def common_length(first: Tokens, second: Tokens) -> int:
    """Returns how many tokens two texts start with alike."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))


def windows_of(length: int, window: int) -> list[tuple[int, int]]:
    """Where each window over a text starts, half a window after the last; and how many tokens they share."""
    stride = window // 2
    return [
        (start, window - stride if start else 0)
        for start in range(0, max(length - window + stride, 1), stride)
    ]


def canonical_order(texts: Sequence[Tokens]) -> list[int]:
    """An order that depends on the texts alone, so that a file's order changes no result."""
    return sorted(range(len(texts)), key=lambda text: tuple(texts[text]))


def _filling(counts: Mapping[int, int], room: int) -> Counter[int]:
    """Those of `counts`' lengths that fill most of `room`. Long ones go first, being hard to place."""
    lengths = [
        length for length in sorted(counts, reverse=True) for _ in range(min(counts[length], room // length))
    ]
    sums = [1]  # bit n of sums[i]: whether some of the first i lengths add up to n
    for length in lengths:
        sums.append((sums[-1] | sums[-1] << length) & (2 << room) - 1)
        if sums[-1] >> room:
            break
    left, chosen = sums[-1].bit_length() - 1, Counter()
    for index in reversed(range(len(sums) - 1)):
        if not sums[index] >> left & 1:
            chosen[lengths[index]] += 1
            left -= lengths[index]
    return chosen


def _fill_packs(lengths: dict[int, int], size: int) -> list[list[int]]:
    """Each pack takes the longest text left, and those that best fill the rest."""
    waiting: dict[int, deque[int]] = {}
    for text, length in lengths.items():
        waiting.setdefault(length, deque()).append(text)
    counts, groups = Counter(lengths.values()), []
    while counts:
        longest = Counter([max(counts)])
        pattern = longest + _filling(counts - longest, size - max(counts))
        repeats = min(counts[length] // pattern[length] for length in pattern)
        for _ in range(repeats):
            groups.append([waiting[length].popleft() for length in pattern.elements()])
        counts -= Counter({length: repeats * count for length, count in pattern.items()})
    return groups


def candidate_sizes(longest: int) -> list[int]:
    return [size for size in SIZES if size >= longest] or [-(-longest // 64) * 64]


def split_by_length(
    lengths: dict[int, int], cost: Callable[[dict[int, int]], float], *, shortest_limit: int
) -> list[dict[int, int]]:
    """Splits texts, given with their lengths, into bands that are each computed in one shape.

    The limits of the bands double from `shortest_limit`, and a band joins the next longer one unless that
    raises the total `cost`. The longest band comes first, and texts keep their order.
    """
    rank = {text: ((length - 1) // shortest_limit).bit_length() for text, length in lengths.items()}

    def band(ranks: list[int]) -> dict[int, int]:
        return {text: length for text, length in lengths.items() if rank[text] in ranks}

    joined: list[list[int]] = []
    for new in sorted(set(rank.values()), reverse=True):
        if joined and cost(band([*joined[-1], new])) <= cost(band(joined[-1])) + cost(band([new])):
            joined[-1].append(new)
        else:
            joined.append([new])
    return list(map(band, joined))


Band = tuple[float, int, list[list[int]]]  # the cost, the size of a pack, and the texts of each pack


def cheapest_plan(sizes: Sequence[int], fill: Callable[[int], list[list[int]]]) -> Band:
    """`fill` gives the texts of each pack, for a size."""
    plans = ((size, fill(size)) for size in sizes)
    return min(
        (len(groups) * (_CALL_COST + size + _PAIR_COST * size**2), size, groups) for size, groups in plans
    )


def plans_by_band(lengths: dict[int, int], plan: Callable[[dict[int, int]], Band]) -> list[Band]:
    bands = split_by_length(lengths, lambda band: plan(band)[0] + COMPILATION_COST, shortest_limit=SIZES[-1])
    return list(map(plan, bands))


def _cheapest_packs(lengths: dict[int, int], size: int | None = None) -> Band:
    sizes = candidate_sizes(max(lengths.values())) if size is None else [size]
    return cheapest_plan(sizes, partial(_fill_packs, lengths))


class Packing:
    """The packs of a job, made on demand. `texts` have no BOS; `bos` is its id, or None for none.

    `bands` are the ranges of packs that have one size. `size` is the largest, and `width` includes BOS.
    Unless a pack `shares_bos`, each text gets its own, which then counts as one of the text's tokens.
    """

    def __init__(
        self, texts: Sequence[Tokens], bos: int | None, *, size: int | None = None, shares_bos: bool = True
    ) -> None:
        if bos is not None and not shares_bos:
            texts, bos = [np.r_[bos, text] for text in texts], None
        self.texts, self.bos = texts, bos
        lengths = {text: len(texts[text]) for text in canonical_order(texts)}
        plans = plans_by_band(lengths, _cheapest_packs) if size is None else [_cheapest_packs(lengths, size)]
        self._follow(plans, shared=int(bos is not None))

    def _follow(self, plans: Sequence[Band], *, shared: int) -> None:
        """Takes a plan for each band. Each pack has `shared` slots in front of its texts."""
        self.bands: list[range] = []
        self._groups: list[list[int]] = []
        self._sizes: list[int] = []
        for _, size, groups in plans:
            self.bands.append(range(len(self._groups), len(self._groups) + len(groups)))
            self._groups += groups
            self._sizes += [size] * len(groups)
        self.size = self._sizes[0]
        self.width = self.size + shared
        self.total_slots = sum(self._sizes) + len(self._sizes) * shared

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: int) -> Pack:
        shared = np.arange(self.width - self.size)
        width = len(shared) + self._sizes[index]
        tokens, positions, previous = np.zeros((3, width), np.int32)
        segments = np.full(width, -1, np.int32)
        tokens[shared], segments[shared] = self.bos or 0, 0
        slots, start = {}, len(shared)
        for segment, text in enumerate(self._groups[index], 1):
            filled = np.arange(start, start + len(self.texts[text]))
            slots[text] = chain = np.concatenate([shared, filled])
            tokens[filled], segments[filled] = self.texts[text], segment
            positions[chain], previous[chain[1:]] = np.arange(len(chain)), chain[:-1]
            start += len(filled)
        return Pack(tokens, positions, segments, previous, slots)
