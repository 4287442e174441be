"""The test of expert fixation, on routing whose answer is known."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from tiny import checkpoint_folder

from headwise.experiments.analyses.corpus import load_stimuli
from headwise.experiments.analyses.garden_path.fixation import _same_length, fixation_table
from headwise.experiments.analyses.garden_path.measure import spell
from headwise.experiments.analyses.garden_path.pairs import Pairs
from headwise.experiments.analyses.garden_path.report import _routing
from headwise.experiments.analyses.options import StimulusOptions
from headwise.weights import load_tokenizer

NOUNS = ["deer", "soup", "boat", "rain", "coat", "door"]


@pytest.fixture(scope="module")
def fixation_of(tmp_path_factory):
    """Gives the table of two layers of 64 experts, from a function of a sentence's role and length."""
    rows = [
        {"garden_path": f"{a} {b} *fell*", "control": f"{a} {b} that was *fell*"}
        for a, b in itertools.product(NOUNS, NOUNS)
    ]
    pd.DataFrame(rows).to_csv(path := tmp_path_factory.mktemp("long") / "pairs.csv", index=False)
    folder = checkpoint_folder(tmp_path_factory.mktemp("gpt2"), "gpt2", tokenizer=True, bos_token_id=0)
    pairs = Pairs(load_stimuli(StimulusOptions(stimuli=path), None))
    spelled = spell(pairs.stimuli, load_tokenizer(folder), 128, prefix_space=False, bos=True)
    garden_paths = {first for first, _ in pairs.members}

    def table(route):
        choices = [route(at in garden_paths, len(each))[..., None] for at, each in enumerate(spelled.tokens)]
        return fixation_table(choices, [0, 1], 64, pairs, spelled, 0)

    return table, np.array([[len(spelled.tokens[each]) for each in pair] for pair in pairs.members])


@pytest.mark.slow
def test_random_routing_fixates_only_over_whole_sentences_and_as_much_as_chance_predicts(fixation_of):
    (table_of, lengths), rng = fixation_of, np.random.default_rng(0)
    table = table_of(lambda _, length: rng.integers(64, size=(2, length)))
    by_length = {
        length: stats.entropy(rng.multinomial(length, np.ones(64) / 64, 5000), base=2, axis=1).mean()
        for length in np.unique(lengths)
    }
    wanted = np.mean([by_length[short] - by_length[long] for short, long in lengths])
    whole = table.query("measure == 'entropy' and window == 'sentence'")
    assert wanted < -0.2
    np.testing.assert_allclose(whole.chance, wanted, atol=0.02)
    headline = _routing(table, "a garden path")
    assert "the entropy of its routing in a garden path is not shown to differ in any of 2 layers" in headline
    assert "Over whole sentences the entropy is lower in 2 of 2 layers" in headline


@pytest.mark.slow
def test_the_gap_in_a_control_is_not_taken_for_fixation_where_neighbours_share_experts(fixation_of):
    def in_twos(_, length):
        return rng.permuted(np.tile(np.arange(64), (2, 1)), axis=1).repeat(2, 1)[:, rng.integers(2) :][
            :, :length
        ]

    rng = np.random.default_rng(0)
    rows = fixation_of[0](in_twos).query("window == 'same_length' and measure == 'entropy'")
    assert (rows.ci_high < 0).all()
    assert (rows.p_holm > 0.05).all()


def test_a_sentence_loses_only_tokens_that_the_other_lacks():
    kept = _same_length([1, 2, 3, 4, 5], [1, 9, 3, 4, 7, 8, 5])
    assert [each.tolist() for each in kept] == [[0, 1, 2, 3, 4], [0, 2, 3, 5, 6]]


@pytest.mark.slow
def test_a_layer_that_fixates_is_found_at_the_same_length(fixation_of):
    rng = np.random.default_rng(0)
    table = fixation_of[0](
        lambda fixates, length: rng.integers([[64], [2 if fixates else 64]], size=(2, length))
    )
    shown = table.query("window == 'same_length' and p_holm < 0.05")
    assert shown.layer.tolist() == [1, 1]
    headline = _routing(table, "a garden path")
    assert "is lower in 1 of 2 layers, and persistence is longer in 1 of 2 layers" in headline
