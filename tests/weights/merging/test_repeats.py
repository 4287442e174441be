from dataclasses import replace

import numpy as np
import pytest
from cases import CASES

from headwise.weights.families.translation import read_config
from headwise.weights.merging.windows import cut_windows, token_count

CONFIG = replace(read_config(CASES["llama"]), vocab_size=10**6, context=1024)


@pytest.mark.parametrize("share", [0.25, 0.5])
def test_that_share_of_each_window_is_runs_that_come_twice_both_near_and_far(share):
    batches, distances = cut_windows([[7] * 20_000], CONFIG, 0, 8192, repeats=share), []
    assert token_count(batches) == 8192
    for row in np.vstack([each.tokens for each in batches]):
        places = np.flatnonzero(row[1:] != 7) + 1
        assert row[0] == 0
        assert len(places) / 1023 == pytest.approx(share, abs=0.01)
        first, second = places[np.argsort(row[places], kind="stable")].reshape(-1, 2).T
        assert (row[first] == row[second]).all()
        distances += (second - first).tolist()
    assert np.quantile(distances, 0.15) < 64
    assert np.quantile(distances, 0.85) > 400


def test_a_short_text_is_kept_whole_beside_its_repeats():
    (batch,) = cut_windows([range(1, 301)], CONFIG, 0, 8192, repeats=0.25)
    assert batch.tokens.shape == (1, 401)
    assert batch.tokens[batch.tokens <= 300].tolist() == list(range(301))


def test_windows_too_short_for_their_own_share_take_turns():
    batches = cut_windows([[7] * 15] * 100, CONFIG, 0, 8192, window=16, repeats=0.25)
    assert np.mean(batches[0].tokens[:, 1:] != 7) == pytest.approx(0.25, abs=0.01)
