"""For each claim, what each model showed under each protocol. docs/compare.md states these criteria."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import nan
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ....metrics.paired import paired_test
from ....metrics.prefixes import shared_prefixes
from ....metrics.statistics import interval
from ...report.verdicts import verdict_name
from .differences import COSTS, cost_difference
from .entries import PROTOCOLS, Entry, having

EVERY = "every protocol"  # evidence that each of a claim's protocols needs
SMALL = 10**9  # parameters
_NEAR_FOUR = (3, 6)
_LATEST_START = 2  # of the fitted lengths, for a step at 4 tokens to be seen


class Evidence(NamedTuple):
    protocol: str
    models: Sequence[Entry]  # one, or the two whose difference is measured
    measure: str
    measured: float = nan
    ci_low: float = nan
    ci_high: float = nan
    holds: bool | None = None  # None: it cannot be judged, or is there only to be read beside the rest
    detail: str = ""

    @property
    def model(self) -> str:
        return " − ".join(each.name for each in self.models)


def _verdicts(entry: Entry) -> pd.DataFrame:
    table = entry.results["redundancy"]["transitions"]
    return table[table.layer == table.layer.min()].set_index(["site", "effect"])


def _can_judge(verdict: Any) -> bool:
    """Whether a row of a transitions table has a verdict that covers the short lengths of the claims."""
    return pd.notna(verdict.verdict) and (
        pd.isna(verdict.from_length) or verdict.from_length <= _LATEST_START
    )


def _transitions(entry: Entry) -> Iterator[tuple[Evidence, Any]]:
    """Yields, for each protocol, how R changes with length, and the verdict's row."""
    table = _verdicts(entry)
    for protocol in PROTOCOLS:
        row: Any = table.loc[protocol]
        value, draws = entry.contrasts[protocol]
        detail = row.reason if pd.isna(row.verdict) else verdict_name(row)
        if row.verdict == "step":
            detail += f" at {row['length']} tokens"
        if pd.notna(row.from_length):
            detail += f"; the texts open alike, so lengths below {row.from_length} are left out"
        ratios = np.exp([value, *interval(draws)]).tolist()
        yield (
            Evidence(", ".join(protocol), [entry], "R from 8 tokens over R below 4", *ratios, detail=detail),
            row,
        )


def _judged(evidence: Evidence, row: Any, holds: bool) -> Evidence:
    return evidence._replace(holds=bool(holds)) if _can_judge(row) else evidence


def _routing_changes(entry: Entry) -> bool | None:
    rows: Any = entry.results["routing"]["transitions"].itertuples() if "routing" in entry.results else ()
    changes = [row.verdict != "none" for row in rows if _can_judge(row)]
    return bool(np.mean(changes) > 0.5) if changes else None


def mha_transition(entries: Sequence[Entry], seed: int) -> Iterator[Evidence]:
    for entry in having(entries, "redundancy"):
        if entry.kv_ratio == 1 and not entry.sparse and entry.parameters < SMALL:
            for evidence, row in _transitions(entry):
                steps = row.verdict == "step" and row.direction == "up"
                yield _judged(evidence, row, steps and _NEAR_FOUR[0] <= row["length"] <= _NEAR_FOUR[1])


def every_architecture(entries: Sequence[Entry], seed: int) -> Iterator[Evidence]:
    for entry in having(entries, "redundancy"):
        routes = bool(_routing_changes(entry))
        for evidence, row in _transitions(entry):
            if routes:
                evidence = evidence._replace(detail=f"{evidence.detail}; routing changes")
            yield _judged(evidence, row, row.verdict != "none" or routes)


def kv_sharing(entries: Sequence[Entry], seed: int) -> Iterator[Evidence]:
    eights, fours = (
        [each for each in having(entries, "redundancy") if each.kv_ratio == ratio and not each.sparse]
        for ratio in (8, 4)
    )
    for eight, four, protocol in product(eights, fours, PROTOCOLS):
        judged = all(_can_judge(_verdicts(each).loc[protocol]) for each in (eight, four))
        (a, a_draws), (b, b_draws) = eight.contrasts[protocol], four.contrasts[protocol]
        low, high = interval(np.abs(a_draws) - np.abs(b_draws)).tolist()
        measure = "difference in the size of the length contrast"
        holds = low > 0 if judged and not np.isnan(low) else None
        yield Evidence(", ".join(protocol), [eight, four], measure, abs(a) - abs(b), low, high, holds)


def moe_routing(entries: Sequence[Entry], seed: int) -> Iterator[Evidence]:
    for entry in having(having(entries, "routing"), "redundancy"):
        routes = _routing_changes(entry)
        for evidence, row in _transitions(entry):
            yield evidence if routes is None else _judged(evidence, row, row.verdict == "none")
        result = entry.results["routing"]
        active = result["summary"].query("measure == 'active_top1'")
        verdicts = result["transitions"].verdict.dropna()
        by_text = result["routing"].groupby(["length", "text"]).active_top1.mean()
        lengths = active["length"].unique()
        for length in dict.fromkeys([lengths[min(1, len(lengths) - 1)], lengths[-1]]):
            counts = by_text.loc[length]
            by_prefix = counts.groupby(shared_prefixes(entry.tokens, [length])[counts.index, 0]).mean()
            test = paired_test(by_prefix.to_numpy(), seed=seed)
            nulls = active[active["length"] == length][["shuffled", "uniform"]].mean()
            detail = f"shuffled null {nulls.shuffled:.1f}, uniform {nulls.uniform:.1f}"
            last = length == lengths[-1]
            if last and routes is not None:
                detail += f"; a transition in {(verdicts != 'none').sum()} of {len(verdicts)} layers"
            measure, holds = f"active experts at {length} tokens", routes if last else None
            yield Evidence(EVERY, [entry], measure, test.mean, test.ci_low, test.ci_high, holds, detail)


def fixation(measure: str, entries: Sequence[Entry], seed: int) -> Iterator[Evidence]:
    for entry in (each for each in having(entries, "garden-path") if each.sparse):
        table = entry.results["garden-path"]["fixation"].dropna(subset="p")
        for window, rows in table[table.measure == measure].groupby("window"):
            lower = rows[rows.difference < 0]
            row = (lower if len(lower) else rows).nsmallest(1, "p").iloc[0]
            protocol = "identical tokens" if window == "critical" else "whole sentence"
            holds = bool(row.difference < 0 and row.p_holm < 0.05)
            detail = f"layer {row.layer}: p = {row.p:.2g}, Holm {row.p_holm:.2g}"
            estimate = row.difference, row.ci_low, row.ci_high
            yield Evidence(protocol, [entry], f"difference in {measure}", *estimate, holds, detail)


def moe_cost(entries: Sequence[Entry], seed: int) -> Iterator[Evidence]:
    entries = having(entries, "garden-path")
    for sparse, dense, measure in product(entries, entries, COSTS):
        if sparse.sparse and not dense.sparse and dense.kv_ratio == 1:
            test = cost_difference(sparse, dense, measure, seed)
            holds = None if np.isnan(test.ci_low) else test.ci_low > 0
            estimate = test.mean, test.ci_low, test.ci_high
            yield Evidence(measure, [sparse, dense], "difference in cost (bits)", *estimate, holds)


def layer_zero(entries: Sequence[Entry], seed: int) -> Iterator[Evidence]:
    for entry in (each for each in having(entries, "garden-path") if each.parameters < SMALL):
        result = entry.results["garden-path"]
        has_effect = result["summary"].ci_low.iloc[-1] > 0
        for _, row in result["ablation"].query("layer == 0").iterrows():
            control = row.site == "bias"
            can_judge = has_effect and not control and pd.notna(row.removed_low)
            holds = bool(row.removed_low > 0.5) if can_judge else None
            detail = f"loss changes by {row.loss_change:+.2f} bits"
            if not has_effect:
                detail += "; there is no cost to remove"
            protocol = "bias alone (a control)" if control else f"{row.site}, {row['replace']}"
            estimate = row.removed, row.removed_low, row.removed_high
            yield Evidence(protocol, [entry], "share removed", *estimate, holds, detail)
