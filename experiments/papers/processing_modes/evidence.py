"""For each claim, what each model showed under each protocol. docs/compare.md states these criteria."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import nan
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ....metrics.statistics.cooperation import SPARE_DAMAGE
from ....metrics.statistics.intervals import interval
from ....metrics.statistics.paired import paired_test
from ....metrics.statistics.prefixes import shared_prefixes
from ....metrics.statistics.transition import short_and_long_means
from ...analyses.cooperation.measure import by_text_and_length
from ...analyses.garden_path.figures import WINDOWS
from ...report.verdicts import course
from ...report.wording import number, with_interval
from .differences import COSTS, cost_difference
from .entries import PROTOCOLS, RATIO_PROTOCOLS, Entry, having

EVERY = "every protocol"  # evidence that each of a claim's protocols needs
_LIKE_SIZE = 2  # the largest factor between two models, in all their parameters or in the active ones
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

    @property
    def only_illustrates(self) -> str:
        """Why these models cannot judge a claim about pretrained ones; empty if they can."""
        if any(each.is_tiny for each in self.models):
            return "a tiny model"
        sizes = np.array([(each.parameters, each.active_parameters) for each in self.models])
        if len(sizes) > 1 and (sizes.max(0) > _LIKE_SIZE * sizes.min(0)).all():
            return "models of unlike size"
        return ""


def _verdicts(entry: Entry) -> dict[tuple[str, str], Any]:
    """Returns, for each protocol that was measured, the transition's row in the first layer."""

    def first_layer(command: str) -> Any:
        table = entry.results[command]["transitions"]
        return table[table.layer == table.layer.min()].itertuples()

    rows = {(row.site, row.effect): row for row in first_layer("redundancy")}
    if "cooperation" in entry.results:
        by_replacement = {row.replace: row for row in first_layer("cooperation")}
        rows |= {key: by_replacement[name] for key, name in RATIO_PROTOCOLS.items() if name in by_replacement}
    return rows


def _name(protocol: tuple[str, str]) -> str:
    return f"cooperation, {RATIO_PROTOCOLS[protocol]}" if protocol in RATIO_PROTOCOLS else ", ".join(protocol)


def _can_judge(verdict: Any) -> bool:
    """Whether a row of a transitions table has a verdict that covers the short lengths of the claims."""
    return pd.notna(verdict.verdict) and (
        pd.isna(verdict.from_length) or verdict.from_length <= _LATEST_START
    )


def _transitions(entry: Entry) -> Iterator[tuple[Evidence, Any]]:
    """Yields, for each protocol, how R or the cooperation ratio changes with length, and its verdict."""
    for protocol, row in _verdicts(entry).items():
        value, draws = entry.contrasts[protocol]
        detail = row.reason if pd.isna(row.verdict) else f"{row.verdict} {row.direction}"
        if row.verdict == "none":
            factor = with_interval(row.ratio, row.ratio_low, row.ratio_high)
            detail = f"{course(row)}, by a factor of {factor}"
        if row.verdict == "step":
            detail += f" at {row.length} tokens"
            if protocol in RATIO_PROTOCOLS:
                detail += f", from {row.before} to {row.after}"
        if pd.notna(row.from_length):
            detail += f"; the texts open alike, so lengths below {row.from_length} are left out"
        measure = (
            "cooperation ratio from 8 tokens over that below 4"
            if protocol in RATIO_PROTOCOLS
            else "R from 8 tokens over R below 4"
        )
        ratios = np.exp([value, *interval(draws)]).tolist()
        yield Evidence(_name(protocol), [entry], measure, *ratios, detail=detail), row


def _judged(evidence: Evidence, row: Any, holds: bool) -> Evidence:
    return evidence._replace(holds=bool(holds)) if _can_judge(row) else evidence


def _routing_changes(entry: Entry) -> bool | None:
    rows: Any = entry.results["routing"]["transitions"].itertuples() if "routing" in entry.results else ()
    changes = [row.verdict != "none" for row in rows if _can_judge(row)]
    return bool(np.mean(changes) > 0.5) if changes else None


def mha_transition(entries: Sequence[Entry], seed: int) -> Iterator[Evidence]:
    for entry in having(entries, "redundancy"):
        if entry.kv_ratio == 1 and not entry.sparse and entry.is_small:
            for evidence, row in _transitions(entry):
                steps = row.verdict == "step" and row.direction == "up"
                # The paper's "cooperative" is the ratio's "compensating". R has no such verdict.
                cooperates = getattr(row, "after", "compensating") == "compensating"
                yield _judged(
                    evidence, row, steps and _NEAR_FOUR[0] <= row.length <= _NEAR_FOUR[1] and cooperates
                )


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
        if not all(protocol in each.contrasts for each in (eight, four)):
            continue
        judged = all(_can_judge(_verdicts(each)[protocol]) for each in (eight, four))
        (a, a_draws), (b, b_draws) = eight.contrasts[protocol], four.contrasts[protocol]
        low, high = interval(np.abs(a_draws) - np.abs(b_draws)).tolist()
        measure = "difference in the size of the length contrast"
        holds = low > 0 if judged and not np.isnan(low) else None
        yield Evidence(_name(protocol), [eight, four], measure, abs(a) - abs(b), low, high, holds)


def moe_routing(entries: Sequence[Entry], seed: int) -> Iterator[Evidence]:
    for entry in having(having(entries, "routing"), "redundancy"):
        routes = _routing_changes(entry)
        for evidence, row in _transitions(entry):
            yield evidence if routes is None else _judged(evidence, row, row.within_factor)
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
        table = entry.results["garden-path"]["fixation"].dropna(subset=["p", "ci_low"])
        for window, rows in table[table.measure == measure].groupby("window"):
            lower = rows[rows.difference < 0]
            row = (lower if len(lower) else rows).nsmallest(1, "p").iloc[0]
            holds = bool(row.difference < 0 and row.p_holm < 0.05)
            detail = f"layer {row.layer}: p = {row.p:.2g}, Holm {row.p_holm:.2g}"
            if row.chance:
                detail += f"; chance alone predicts {number(row.chance)}"
            estimate = row.difference, row.ci_low, row.ci_high
            yield Evidence(
                WINDOWS[str(window)], [entry], f"difference in {measure}", *estimate, holds, detail
            )


def moe_cost(entries: Sequence[Entry], seed: int) -> Iterator[Evidence]:
    entries = having(entries, "garden-path")
    for sparse, dense, measure in product(entries, entries, COSTS):
        if sparse.sparse and not dense.sparse and dense.kv_ratio == 1:
            test = cost_difference(sparse, dense, measure, seed)
            holds = None if np.isnan(test.ci_low) else test.ci_low > 0
            estimate = test.mean, test.ci_low, test.ci_high
            yield Evidence(measure, [sparse, dense], "difference in cost (bits)", *estimate, holds)


def layer_zero(entries: Sequence[Entry], seed: int) -> Iterator[Evidence]:
    for entry in (each for each in having(entries, "garden-path") if each.is_small):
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


def _losses_without_layer_zero(entry: Entry) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yields each protocol, with the effects of removing all of layer 0's attention under it."""
    if "redundancy" in entry.results:
        effects = entry.results["redundancy"]["effects"].query("layer == 0 and unit == 'all'")
        yield from ((f"{site}, zero", rows) for site, rows in effects.groupby("site", observed=True))
    if "cooperation" in entry.results:
        effects = entry.results["cooperation"]["effects"]
        if len(rows := effects[(effects.layer == 0) & (effects["replace"] == "mean")]):
            yield "head, mean", rows


def pruning(entries: Sequence[Entry], seed: int) -> Iterator[Evidence]:
    for entry in (each for each in having(entries, "redundancy") if each.is_small):
        for protocol, rows in _losses_without_layer_zero(entry):
            rows = rows.dropna(subset="token_loss")
            lengths = sorted(rows["length"].unique())
            texts = sorted(rows[rows["length"] == rows["length"].max()].text, key=entry.tokens.__getitem__)
            prefixes = shared_prefixes([entry.tokens[text] for text in texts], lengths)
            rises = by_text_and_length(rows, "token_loss", texts, lengths)
            (short, long), draws = short_and_long_means(rises, lengths, prefixes, seed)
            (short_low, long_low), (short_high, long_high) = interval(draws)
            evidence = Evidence(protocol, [entry], "rise in loss below 4 tokens over that from 8")
            if np.isnan(long_low):
                yield evidence._replace(
                    detail="it needs lengths below 4 and from 8, and 5 different openings"
                )
                continue
            detail = (
                f"loss rises by {with_interval(short, short_low, short_high)} bits below 4 tokens, and by "
                f"{with_interval(long, long_low, long_high)} from 8"
            )
            if long_low <= 0:
                yield evidence._replace(detail=f"{detail}; long inputs lose nothing to compare with")
                continue
            low, high = interval(draws[:, 0] / draws[:, 1]).tolist()
            yield Evidence(*evidence[:3], short / long, low, high, high < SPARE_DAMAGE, detail)
