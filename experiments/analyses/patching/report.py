"""The words of a patching report."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ....metrics.patching.sites import patch_site
from ....metrics.statistics import MIN_FOR_INTERVAL, ratio_of_means
from ...report.page import Section
from ...report.wording import counted, intervals, listed, number, with_interval
from ...runs.result import Result, Tables
from . import figures
from .plan import Plan, receivers_text
from .tables import KEYS, ROUNDING, has_gap, well_covered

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
_METRICS = {
    "logit-diff": ("the answer's logit minus the foil's", "logits"),
    "log-prob": ("the answer's log-probability", "bits"),
    "kl": ("the KL from the clean run's prediction", "bits"),
}
_ESTIMATES = {"attribution": "attribution", "integrated": "integrated gradients"}
_SHOWN = 10  # rows of the overview
_SMALL_GAP = 0.1
_INCOMPLETE = 0.05  # of the gap


def _site_words(site: str) -> str:
    kind, _, sub_block = site.rpartition("-")
    return f"{_SITES[kind]} of sub-block {sub_block}" if sub_block.isdigit() else _SITES[site]


def _name(row: Any) -> str:
    name = (
        f"layer {row.layer}" if pd.isna(row.unit) else f"{patch_site(row.site).unit} {row.layer}.{row.unit}"
    )
    return name if pd.isna(row.position) else f"{name} at position {row.position}"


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
class Report:
    plan: Plan

    @property
    def _unit(self) -> str:
        return _METRICS[self.plan.metric][1]

    @property
    def _share(self) -> str:
        share = "share restored" if self.plan.direction == "restore" else "share removed"
        return share if self.plan.method == "exact" else f"estimated {share}"

    def finding(self, model: str, tables: Tables) -> str:
        plan, gaps, site = self.plan, _gaps(tables), next(iter(self.plan.sites))
        # From the worse prompt to the better one, in either direction; and a KL falls on that way.
        signed = gaps * (1 if (plan.direction == "restore") != (plan.metric == "kl") else -1)
        gap, low, high = ratio_of_means(signed[:, None], np.ones((len(gaps), 1)))[:, 0]
        about = f"In {model}, the gap between the prompts of {counted(len(gaps), 'pair')} is "
        about += f"{with_interval(gap, low, high)} {self._unit}"
        if not has_gap(gaps):
            return (
                f"{about}, which is near 0: on the whole the model treats them alike, so there is nothing to "
                "restore. Check that each answer belongs to its clean prompt. The tables have the effects."
            )
        if low <= 0 <= high:
            about += ", which cannot be told from 0, so shares of it are unreliable"
        rows = _shown(tables, site).dropna(subset="restored")
        if not (rows.effect.abs() > ROUNDING).any():
            return f"{about}. None of the {_site_words(site)} that were patched moves it."
        top, bottom = rows.iloc[rows.restored.argmax()], rows.iloc[rows.restored.argmin()]
        verb = "restores" if plan.direction == "restore" else "removes"
        path = f" along the paths into {receivers_text(plan.into)}" if plan.into else ""
        method = "" if plan.method == "exact" else f", as estimated by {_ESTIMATES[plan.method]}"
        text = f"{about}. Of the {_site_words(site)}, {_name(top)} {verb} the largest share of it{path}"
        text += f"{method}: {self._value(top)}"
        text += (
            "." if top.pairs == len(gaps) else f", in the {counted(top.pairs, 'pair')} with that position."
        )
        if bottom.restored < -0.25 * abs(top.restored):
            text += f" Against it works {_name(bottom)}, with {self._value(bottom)}."
        return text

    def _value(self, row: pd.Series) -> str:
        value, exact = with_interval(row.restored, row.ci_low, row.ci_high), row.get("exact_restored")
        return (
            value if exact is None or pd.isna(exact) else f"{value}, and {number(exact)} when patched exactly"
        )

    def overview(self, tables: Tables) -> pd.DataFrame:
        count = max(_SHOWN // len(self.plan.sites), 3)
        rows = pd.concat([_largest(_shown(tables, site), count) for site in self.plan.sites])
        names = [name for name in (*KEYS, "token") if name in rows and rows[name].notna().any()]
        if (rows.pairs < len(_gaps(tables))).any():
            names.append("pairs")
        columns = {
            f"effect ({self._unit})": rows.effect.map(number),
            self._share: intervals(rows, "restored"),
        }
        if "checked" in rows:
            columns["exact"] = list(
                map(with_interval, rows.exact_restored, rows.exact_ci_low, rows.exact_ci_high)
            )
        return rows[names].astype(object).fillna("").assign(**columns)

    def notes(self, tables: Tables) -> list[str]:
        plan, gaps, pairs, notes = self.plan, _gaps(tables), tables["pairs"], []
        patching = tables["patching"]
        if copies := len(pairs) - len(gaps):
            notes.append(f"A pair that repeats an earlier one counts once; there are {copies} such rows.")
        if len(gaps) < MIN_FOR_INTERVAL:
            notes.append(f"An interval needs {MIN_FOR_INTERVAL} different pairs.")
        if len(well_covered(patching, len(gaps))) < len(patching):
            notes.append("Positions that few pairs have are only in the tables, with their number of pairs.")
        if has_gap(gaps) and abs(gaps.mean()) < _SMALL_GAP:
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
        if "integrated_gap" in (pairs := tables["pairs"]) and has_gap(_gaps(tables)):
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
            ("restored", self._share) if has_gap(_gaps(tables)) else ("effect", f"effect ({self._unit})")
        )
        text = (
            f"Each is put into the {into} run from the {source} one, alone. The metric is "
            f"{_METRICS[plan.metric][0]}. A share of 1 moves it all the way to the {source} run's."
        )
        if plan.into:
            text += f" Only the paths into {receivers_text(plan.into)} that pass no other head are patched."
        if plan.by_position:
            text += " Tokens are those of the longest prompt, and an arrow leads to its counterpart's."
        sections = [
            Section(_site_words(site)[0].upper() + _site_words(site)[1:], text, figure, f"patching-{site}")
            for site in plan.sites
            for figure in [figures.of_site(_shown(tables, site), column, label)]
        ]
        text = (
            "The 95% intervals are Fieller's, over the pairs, and are not corrected for picking the largest."
        )
        sections.append(Section("The largest effects", text, table=result.overview))
        if "checks" in tables and column == "restored":
            text = (
                "The largest estimates, and others drawn at random, were patched exactly. A good estimate "
                "lies on the line. Gradients miss what saturates, so an unchecked unit may still matter."
            )
            errors = tables["checks"].rename(columns=lambda name: name.replace("_", " "))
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
