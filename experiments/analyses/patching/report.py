"""The words of a patching report."""

from dataclasses import dataclass
from textwrap import shorten
from typing import Any

import numpy as np
import pandas as pd

from ....metrics.engine.units import patch_site
from ....metrics.statistics.intervals import MIN_FOR_INTERVAL, ratio_of_means
from ...report.section import Section
from ...report.wording import (
    counted,
    intervals,
    layer_list,
    listed,
    number,
    sentence,
    unit_name,
    with_interval,
)
from ...runs.result import Result, Tables
from ..pair_metrics import Gaps, metric_words
from . import figures
from .plan import Plan, receivers_text
from .tables import KEYS, well_covered

_SITES = {
    "head": "head outputs",
    "q": "queries",
    "k": "keys",
    "v": "values",
    "pattern": "attention patterns",
    "residual": "residual streams",
    "attention-output": "attention outputs",
    "ffn-output": "FFN outputs",
    "neuron": "FFN neurons",
    "expert": "experts",
    "routing": "routing decisions",
}
_ESTIMATES = {"attribution": "one gradient", "integrated": "integrated gradients"}
_SHOWN = 10  # rows of the short table
_CLOSE = 3  # that a finding names beside the leader
_SMALL_GAP = 0.1
_INCOMPLETE = 0.05  # of the gap


def _site_words(site: str) -> str:
    kind, _, sub_block = site.rpartition("-")
    return f"{_SITES[kind]} of sub-block {sub_block}" if sub_block.isdigit() else _SITES[site]


def _name(row: Any) -> str:
    name = (
        f"layer {row.layer}"
        if pd.isna(row.unit)
        else unit_name(patch_site(row.site).unit, row.layer, row.unit)
    )
    return name if pd.isna(row.position) else f"{name} at position {row.position}"


def _percent(row: pd.Series) -> str:
    value, _, interval = with_interval(100 * row.restored, 100 * row.ci_low, 100 * row.ci_high).partition(" ")
    return f"{value}% {interval}".strip()


def _example(pairs: pd.DataFrame) -> str:
    first = {name: shorten(str(text), 200, placeholder="…") for name, text in pairs.iloc[0].dropna().items()}
    answer = f" calls for “{first['answer']}”" if first.get("answer") else " is run"
    answer += f" and not “{first['foil']}”" if first.get("foil") else ""
    corrupted = f"The corrupted one is “{first['corrupted']}”."
    return f"In the first pair, the clean prompt “{first['clean']}”{answer}. {corrupted}"


def _error_words(row: Any) -> str:
    among = f"the {row.patches} largest" if row.checked == "largest" else f"{row.patches} others at random"
    return f"by {number(row.mean_error)} on average (at most {number(row.largest_error)}) among {among}"


def _gaps(tables: Tables) -> np.ndarray:
    return tables["pairs"].gap[tables["pairs"].counted].to_numpy()


def _shown(tables: Tables, site: str) -> pd.DataFrame:
    return well_covered(tables["patching"][tables["patching"].site == site], len(_gaps(tables)))


def _largest(rows: pd.DataFrame, count: int) -> pd.DataFrame:
    column = "restored" if rows.restored.notna().any() else "effect"
    return rows.loc[rows[column].abs().nlargest(count).index]


@dataclass(frozen=True)
class PatchingReport:
    plan: Plan

    @property
    def _unit(self) -> str:
        return metric_words(self.plan.metric)[1]

    @property
    def _share(self) -> str:
        share = (
            "share of the gap restored" if self.plan.direction == "restore" else "share of the gap removed"
        )
        return share if self.plan.method == "exact" else f"estimated {share}"

    def _all_gaps(self, tables: Tables) -> Gaps:
        return self.plan.gaps(tables["pairs"][tables["pairs"].counted])

    def finding(self, model: str, tables: Tables) -> str:
        plan, gaps, site = self.plan, _gaps(tables), next(iter(self.plan.sites))
        # From the worse prompt to the better one, in either direction; and a KL falls on that way.
        signed = gaps * (1 if (plan.direction == "restore") != (plan.metric == "kl") else -1)
        gap, low, high = ratio_of_means(signed[:, None], np.ones((len(gaps), 1)))[:, 0]
        size = f"{with_interval(gap, low, high)} {self._unit}, over {counted(len(gaps), 'pair')}"
        if not self._all_gaps(tables).exists:
            return (
                f"In {model}, the gap between clean and corrupted prompts is {size}, which is near 0: on the "
                "whole the model treats them alike, so there is nothing to restore. Check that each answer "
                "belongs to its clean prompt. The tables have the effects."
            )
        about = f"The gap, in {metric_words(plan.metric)[0]}, is {size}"
        if low <= 0 <= high:
            about += "; it cannot be told from 0, so shares of it are unreliable"
        elif gap < 0:
            about += "; the corrupted prompts favour the answer more, so check that nothing is swapped"
        rows = _shown(tables, site).dropna(subset="restored")
        if not (rows.effect.abs() > self._all_gaps(tables).rounding).any():
            return (
                f"In {model}, none of the {_site_words(site)} that were patched moves the gap between clean "
                f"and corrupted prompts. {about}."
            )
        return " ".join([*self._leaders(model, rows, len(gaps)), f"{about}."])

    def _leaders(self, model: str, rows: pd.DataFrame, pairs: int) -> list[str]:
        """Returns sentences on the largest share, on those within its interval, and on the most opposed."""
        plan, ranked = self.plan, rows.sort_values("restored", ascending=False, kind="stable")
        top, bottom = ranked.iloc[0], ranked.iloc[-1]
        patched = f"{_site_words(top.site)} of {layer_list(sorted(set(rows.layer)))}"
        path = f", along the paths into {receivers_text(plan.receivers)}" if plan.receivers else ""
        method = "" if plan.method == "exact" else f", as estimated by {_ESTIMATES[plan.method]}"
        among = "" if top.pairs == pairs else f", in the {counted(top.pairs, 'pair')} with that position"
        sentences = [
            f"In {model}, patching {_name(top)} {'restores' if plan.direction == 'restore' else 'removes'} "
            f"{_percent(top)} of the gap between clean and corrupted prompts{among}{path}{method}.",
            f"That is the most among the {patched}.",
        ]
        if pd.notna(exact := top.get("exact_restored")):
            sentences.append(f"Patched exactly, it gives {number(100 * exact)}%.")
        if len(close := ranked.iloc[1:][ranked.restored.iloc[1:] >= max(top.ci_low, 0)]):
            names = [
                f"{_name(row)} ({number(100 * row.restored)}%)" for _, row in close.head(_CLOSE).iterrows()
            ]
            others = [counted(len(close) - _CLOSE, "other")] if len(close) > _CLOSE else []
            sentences.append(f"Close behind: {listed(names + others)}.")
        if bottom.restored < -0.25 * abs(top.restored):
            sentences.append(sentence(f"{_name(bottom)} works against the answer, with {_percent(bottom)}"))
        return sentences

    def table(self, tables: Tables) -> pd.DataFrame:
        count = max(_SHOWN // len(self.plan.sites), 3)
        rows = pd.concat([_largest(_shown(tables, site), count) for site in self.plan.sites])
        names = [name for name in (*KEYS, "token") if name in rows and rows[name].notna().any()]
        if (rows.pairs < len(_gaps(tables))).any():
            names.append("pairs")
        columns = {
            self._share: intervals(rows, "restored"),
            f"effect ({self._unit})": rows.effect.map(number),
        }
        if "checked" in rows:
            columns["exact share"] = intervals(rows, "exact_restored", "exact_ci")
        headings = {"site": "patched", "unit": "number"}
        return rows[names].astype(object).fillna("").rename(columns=headings).assign(**columns)

    def notes(self, tables: Tables) -> list[str]:
        plan, gaps, pairs, notes = self.plan, _gaps(tables), tables["pairs"], [_example(tables["pairs"])]
        patching = tables["patching"]
        if copies := len(pairs) - len(gaps):
            notes.append(f"A pair that repeats an earlier one counts once; there are {copies} such rows.")
        if len(gaps) < MIN_FOR_INTERVAL:
            notes.append(f"An interval needs {MIN_FOR_INTERVAL} different pairs.")
        if len(well_covered(patching, len(gaps))) < len(patching):
            notes.append("Positions that few pairs have are only in the tables, with their number of pairs.")
        if self._all_gaps(tables).exists and abs(gaps.mean()) < _SMALL_GAP:
            notes.append(
                f"The gap is small, {number(gaps.mean())} {self._unit}, so a large share may mean little."
            )
        is_reversed = (pairs.clean_metric < pairs.corrupted_metric) & (plan.metric != "kl")
        if is_reversed.any():
            notes.append(
                f"In {counted(is_reversed.sum(), 'pair')} the corrupted prompt favours the answer more."
            )
        if "aligned" in tables:
            notes.append(
                "Where a pair's prompts differ in length, only their common suffix is patched, so early "
                "layers can be understated. aligned.csv has what the suffix carries into each layer."
            )
        if "residual" in plan.sites and not plan.by_position and "aligned" not in tables:
            notes.append("The whole residual stream carries all of the gap in any layer; try --by-position.")
        if "residual" in plan.sites and plan.by_position:
            notes.append(
                "At a token in which the prompts differ, patching an early residual stream only swaps that "
                "token. The figure shows in which layers the effect moves on to other tokens."
            )
        if (kept := len(tables["effects"])) < patching.pairs.sum():
            notes.append(
                f"effects.csv has only the largest effects, in {kept:,} rows; fewer --layers give all."
            )
        return notes + self._estimate_notes(tables)

    def _estimate_notes(self, tables: Tables) -> list[str]:
        if self.plan.method == "exact":
            return []
        notes = ["These are estimates, and none was checked; --check patches some of them exactly."]
        if "checks" in tables:
            by_site = tables["checks"].dropna().groupby("site")
            notes = [
                f"Against exact patches of the {_site_words(str(site))}, the estimated share is off "
                + listed([_error_words(row) for row in rows.itertuples()])
                + "."
                for site, rows in by_site
            ]
        if "integrated_gap" in (pairs := tables["pairs"]) and self._all_gaps(tables).exists:
            error = (pairs.integrated_gap - pairs.gap).abs().mean() / pairs.gap.abs().mean()
            advice = " Raise --steps." if error > _INCOMPLETE else ""
            notes.append(
                f"Summed at the embedding, the integrated gradients miss the gap by {error:.1%}.{advice}"
            )
        return notes

    def sections(self, result: Result) -> list[Section]:
        tables, plan = result.tables, self.plan
        into, source = ("corrupted", "clean") if plan.direction == "restore" else ("clean", "corrupted")
        column, label = (
            ("restored", self._share)
            if self._all_gaps(tables).exists
            else ("effect", f"effect ({self._unit})")
        )
        text = (
            f"Each part is patched alone, from the {source} run into the {into} one, and the model is then "
            f"scored by {metric_words(plan.metric)[0]}. A share of 1 moves that score all the way to the "
            f"{source} run's, and a share of 0 not at all."
        )
        if plan.receivers:
            text += (
                f" Only the paths into {receivers_text(plan.receivers)} that pass no other head are patched."
            )
        if plan.by_position:
            text += " Tokens are those of the longest prompt; “a → b” means that a is replaced by b."
        sections = []
        for site in plan.sites:
            words, figure = _site_words(site), figures.of_site(_shown(tables, site), column, label)
            sections.append(Section(words[0].upper() + words[1:], text, figure, f"patching-{site}"))
        text = "Intervals are 95%, over the pairs, by Fieller's method. The top values may be overestimates."
        sections.append(Section("The largest effects", text, table=result.table))
        if "checks" in tables and column == "restored":
            text = (
                "The largest estimates, and others drawn at random, were patched exactly. A good estimate "
                "lies on the line. Gradients miss what saturates, so an unchecked unit may still matter."
            )
            headings = {
                "site": "patched",
                "mean_size": "mean exact share",
                "largest_size": "largest exact share",
                "mean_error": "mean error (share)",
                "largest_error": "largest error (share)",
            }
            errors = tables["checks"].rename(columns=lambda name: headings.get(name, name.replace("_", " ")))
            errors = errors.map(lambda cell: number(cell) if isinstance(cell, float) else cell)
            figure = figures.checks(tables["patching"])
            sections.append(Section("The estimate's error", text, figure, "checks", errors))
        if "aligned" in tables:
            text = (
                "The residual stream that enters each layer, patched at all aligned tokens. The rest of the "
                "gap still lies in tokens that have no counterpart, from which this layer's heads can "
                "fetch it. Judge early layers only on pairs of equal length."
            )
            figure = figures.by_layer(tables["aligned"], column, label.removeprefix("estimated "))
            sections.append(Section("What the aligned tokens carry", text, figure, "aligned"))
        return sections
