"""Shares out a cache among layers, so that their merges cost least."""

from collections.abc import Mapping
from typing import NamedTuple


class Offer(NamedTuple):
    """One number of KV heads for a layer."""

    size: int  # of the layer's cache for a token
    cost: float


def cheapest_counts(offers: Mapping[int, Mapping[int, Offer]], room: int) -> dict[int, int]:
    """Picks a number of KV heads for each layer, with the least total cost whose sizes fit into `room`.

    `offers` are by layer and number, and their smallest must fit. It is an exact knapsack over the sizes.
    """
    best: dict[int, tuple[float, dict[int, int]]] = {0: (0.0, {})}  # by the size so far
    for layer, by_count in offers.items():
        earlier, best = best, {}
        for used, (cost, chosen) in earlier.items():
            for count, offer in by_count.items():
                size, total = used + offer.size, cost + offer.cost
                if size <= room and (size not in best or total < best[size][0]):
                    best[size] = total, chosen | {layer: count}
    return min(best.values(), key=lambda each: each[0])[1]
