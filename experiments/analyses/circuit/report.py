"""The words of a circuit's report."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ....metrics.causal.circuits.graph import Circuit
from ....metrics.statistics.intervals import MIN_FOR_INTERVAL
from ...report.section import Section
from ...report.wording import counted, intervals, number
from ...runs.result import Result, Tables
from ..pair_metrics import metric_words
from . import drawing
from .mib import FILE
from .plan import SAMPLED, Plan, shares_kv_heads
from .search import reaches

_METHODS = {"attribution": "one gradient", "integrated": "integrated gradients"}
_SHOWN = 10  # edges in the report's table


def _chosen(tables: Tables) -> pd.Series:
    return tables["faithfulness"][tables["faithfulness"].chosen].iloc[0]


def _rounded(tables: Tables) -> pd.DataFrame:
    """Rounding errors would show as numbers such as −1e-08."""
    rows = tables["faithfulness"]
    return rows.assign(**{name: rows[name].round(4) + 0.0 for name in ("faithfulness", "ci_low", "ci_high")})


def _gap(tables: Tables) -> float:
    return (tables["pairs"].clean_metric - tables["pairs"].corrupted_metric).mean()


@dataclass(frozen=True)
class CircuitReport:
    plan: Plan
    circuit: Circuit
    scores: np.ndarray

    @property
    def _tested_on(self) -> str:
        count = len(self.plan.testing)
        if self.plan.given:
            return counted(count, "pair")
        return (
            counted(count, "held-out pair")
            if self.plan.is_held_out
            else f"the {counted(count, 'pair')} that chose it"
        )

    @property
    def _can_have_intervals(self) -> bool:
        return len(set(self.plan.groups[self.plan.testing])) >= MIN_FOR_INTERVAL

    def finding(self, model: str, tables: Tables) -> str:
        plan, row, (metric, unit) = self.plan, _chosen(tables), metric_words(self.plan.scored.metric)
        gap = _gap(tables) * (-1 if plan.scored.metric == "kl" else 1)
        about = f"The gap between clean and corrupted prompts, in {metric}, is {number(gap)}"
        about += "" if unit in ("probability", "units") else f" {unit}"
        if pd.isna(row.faithfulness):
            return (
                f"{model} treats the clean and the corrupted prompts alike on the whole, so no circuit has a "
                f"faithfulness. {about}. Check that each answer belongs to its clean prompt."
            )
        which = f"the circuit in {plan.given.source}" if plan.given and plan.runs_given else "a circuit"
        sentences = [
            f"In {model}, {which} of {counted(row.edges, 'edge')} and {counted(row.nodes, 'node')}, which is "
            f"{number(100 * row.edges / plan.graph.size)}% of {plan.graph.size:,} edges, has a faithfulness "
            f"of {intervals(_rounded(tables).query('chosen'), 'faithfulness')[0]} on {self._tested_on}."
        ]
        if not plan.runs_given:
            sentences.append(
                f"Of the sizes that were run, it is the smallest that reaches {plan.asked.target:g}."
                if reaches(tables["faithfulness"], plan.asked.target).any()
                else f"No size that was run reaches {plan.asked.target:g}, and this one comes closest."
            )
        if pd.notna(chance := row.get("random_faithfulness")):
            sentences.append(f"Random circuits of that size have {number(round(chance, 3) + 0.0)}.")
        if pd.isna(row.ci_low) and self._can_have_intervals:
            sentences.insert(
                0, f"{model} does not clearly tell these prompts apart, so what follows is unreliable."
            )
            about += ", which cannot be told from 0"
        elif gap < 0:
            about += "; the corrupted prompts score higher, so check that nothing is swapped"
        return " ".join([*sentences, f"{about}."])

    def table(self, tables: Tables) -> pd.DataFrame:
        rows = _rounded(tables)
        columns: dict[str, Any] = {name: rows[name].map("{:,}".format) for name in ("size", "edges", "nodes")}
        columns["faithfulness"] = intervals(rows, "faithfulness")
        if "random_faithfulness" in rows:
            columns["of random circuits"] = (rows.random_faithfulness.round(3) + 0.0).map(number)
        return pd.DataFrame(columns)

    def notes(self, tables: Tables) -> list[str]:
        plan, row, notes = self.plan, _chosen(tables), []
        if not plan.given:
            notes.append(
                f"Scores come from {_METHODS[plan.asked.method]} on {counted(len(plan.choosing), 'pair')}."
            )
        if not plan.is_held_out:
            notes.append("No pair was held out, so faithfulness may be higher than it would be on new pairs.")
        if not self._can_have_intervals:
            notes.append(f"An interval needs {MIN_FOR_INTERVAL} different pairs to test on.")
        if plan.runs_given and (dropped := row["size"] - row.edges):
            notes.append(
                f"Left out: {counted(dropped, 'edge')} of nodes that have no edge in or no edge out."
            )
        if not plan.asked.split_kv and shares_kv_heads(plan.graph.config):
            notes.append(
                "A KV head is one receiver for all its heads. To compare with a model that shares none, or "
                "to open the circuit in MIB's tools, give --split-kv."
            )
        elif row.edges_by_head != row.edges:
            notes.append(
                "Some heads share a receiver that cannot be split. With an edge counted for each head that "
                f"reads it, as in MIB, the circuit has {row.edges_by_head:,}."
            )
        elif plan.asked.split_kv:
            notes.append("Edges into keys and values are counted for each head, as in MIB.")
        if not plan.runs_given and len(tables["edges"]) < plan.graph.size:
            notes.append(
                f"edges.csv has the {len(tables['edges']):,} largest scores, and {FILE} only the circuit's."
            )
        if "checks" in tables:
            for why, rows in tables["checks"].groupby("checked"):
                among = "of the largest scores" if why == "largest" else "others at random"
                notes.append(
                    f"Among {len(rows)} {among}, an edge's exact effect has a mean size of "
                    f"{number(rows.exact.abs().mean())}, and its score is off by "
                    f"{number((rows.score - rows.exact).abs().mean())} on average."
                )
        return notes

    def sections(self, result: Result) -> list[Section]:
        tables, plan, unit = result.tables, self.plan, metric_words(self.plan.scored.metric)[1]
        sections = [self._wiring(tables)] if self.circuit.any() else []
        text = (
            "A circuit of some size has so many of the largest scores, less the edges of any node that is "
            "left with none in or none out. Intervals are 95%, over the pairs, by Fieller's method."
        )
        if plan.asked.random:
            text += (
                f" The band of the random circuits is the range of {plan.asked.random}, each with at least "
                f"as many connected edges, on up to {SAMPLED} of the pairs."
            )
        if "areas" in tables and (areas := tables["areas"].iloc[0]).notna().all():
            text += (
                f" Over shares of the edges, the area between this curve and 1 is {number(areas.cmd)} (MIB's "
                f"CMD), and that under the curve of the most helpful edges is {number(areas.cpr)} (its CPR)."
            )
        drawable = tables["faithfulness"].dropna(subset="faithfulness").edges.any()
        figure = drawing.curve(tables["faithfulness"], plan.asked.target) if drawable else None
        sections.append(Section("Faithfulness", text, figure, "faithfulness", result.table))
        largest = tables["edges"].head(_SHOWN)
        shown = largest[["sender", "receiver"]].assign(**{f"score ({unit})": largest.score.map(number)})
        text = "A score estimates how far the metric falls if that edge alone carries its corrupted value."
        text = (
            f"As {plan.given.source} gives them. In MIB's own files, a helpful edge may be negative."
            if plan.given
            else text
        )
        sections.append(Section("The largest scores", text, table=shown))
        if "checks" in tables:
            text = (
                "The largest scores, and others drawn at random, beside what the clean run really loses when "
                f"that edge alone is patched. Both are over the same pairs, at most {SAMPLED}. A good score "
                "lies on the line."
            )
            if plan.steps:
                text += " Integrated gradients also count what an edge does while others are corrupted."
            sections.append(
                Section("The scores' error", text, drawing.checks(tables["checks"], unit), "checks")
            )
        return sections

    def _wiring(self, tables: Tables) -> Section:
        edges, count = drawing.drawn_edges(self.plan.graph, self.circuit, self.scores), _chosen(tables).edges
        text = (
            "Information flows upwards. a9.h1 is head 1 of layer 9, and m9 is that layer's FFN. A thicker "
            "edge has a larger score."
        )
        names = " ".join(node.name for edge in edges for node in edge[:2])
        text += " a9.kv1 is a KV head." * (".kv" in names) + " m9.e1 is an expert." * (".e" in names)
        if count > drawing.MOST_DRAWN:
            text += f" These are the {drawing.MOST_DRAWN} largest of its {count:,} edges; edges.csv has all."
        listed_edges = [(edge.start.name, edge.end.name, edge.receiver, number(edge.score)) for edge in edges]
        return Section(
            "The circuit", text, drawing.wiring(edges), "circuit", edges=listed_edges, precedes_notes=True
        )
