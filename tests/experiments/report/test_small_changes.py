"""A small change, none, and too little evidence are three findings."""

from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from headwise.experiments.analyses.redundancy.measure import transitions_table
from headwise.experiments.papers.processing_modes.evidence import EVERY, moe_routing
from headwise.experiments.report.verdicts import course_columns, verdict_phrase
from headwise.metrics.statistics.transition import fit_transition

LENGTHS = np.arange(1, 17)
ALONG = np.log(LENGTHS) / np.log(16)


def fitted(curve, spread, factor):
    """The draws' end-to-end ratios have a log standard deviation of `spread`."""
    draws = curve * np.exp(np.random.default_rng(0).normal(0, spread, (2000, 1)) * ALONG[None])
    draws *= np.exp(np.random.default_rng(1).normal(0, 1e-3, draws.shape))
    return transitions_table([asdict(fit_transition(LENGTHS, curve, draws, texts=64, factor=factor))])


@pytest.mark.parametrize(
    ("ratio", "spread", "short", "phrase"),
    [
        (0.74, 0.045, "fall without a clear transition", "falls without a clear transition"),
        (0.9, 0.01, "small fall", "falls a little"),
        (1.1, 0.01, "small rise", "rises a little"),
        (1, 0.01, "little or no change", "changes little or not at all"),
        (0.9, 0.3, "no clear change", "shows no clear change"),
    ],
)
def test_the_words_agree_with_the_interval_beside_them(ratio, spread, short, phrase):
    table = fitted(ratio**ALONG, spread, 1.25)
    assert table.verdict[0] == "none"
    assert course_columns(table)["as inputs grow"] == [short]
    assert verdict_phrase(pd.concat([table, table])) == f"{phrase} in 2 layers"


@pytest.mark.parametrize(
    ("curve", "spread", "holds"),
    [
        (1.2**ALONG, 0.05, True),
        (1.2**ALONG, 1, False),
        (0.45**ALONG * np.where(LENGTHS < 4, 1, 2.0), 0.01, False),  # a decline hides a twofold jump
    ],
)
def test_heads_have_no_transition_only_if_their_change_is_shown_to_be_small(curve, spread, holds):
    at = {"length": [2], "measure": "active_top1", "text": 0, "active_top1": 2, "shuffled": 2, "uniform": 2}
    routing = {"summary": pd.DataFrame(at), "routing": pd.DataFrame(at)}
    heads = fitted(curve, spread, 2)
    assert heads.verdict[0] == "none"
    entry = SimpleNamespace(
        results={
            "redundancy": {"transitions": heads.assign(layer=0, site="head", effect="kl")},
            "routing": routing | {"transitions": fitted(3**ALONG, 0.01, 1.25)},
        },
        contrasts={("head", "kl"): (0, np.zeros(2))},
        tokens=[[1, 2]],
    )
    assert {each.protocol: each.holds for each in moe_routing([entry], 0)} == {"head, kl": holds, EVERY: True}
