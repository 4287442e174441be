from itertools import product

import numpy as np
import pytest

from headwise.weights.merging.allocation import Offer, cheapest_counts


@pytest.mark.parametrize("seed", range(5))
def test_the_choice_is_the_cheapest_of_all_that_fit(seed):
    rng = np.random.default_rng(seed)
    offers = {
        layer: {count: Offer(count * size, rng.random()) for count in (1, 2, 3, 6)}
        for layer, size in zip((0, 2, 3, 5), (4, 8, 4, 6), strict=True)
    }
    room = rng.integers(22, 80)

    def totals(counts):
        return np.sum([offers[layer][count] for layer, count in counts.items()], 0)

    every = (dict(zip(offers, counts, strict=True)) for counts in product(*offers.values()))
    wanted = min((each for each in every if totals(each)[0] <= room), key=lambda each: totals(each)[1])
    assert cheapest_counts(offers, room) == wanted
