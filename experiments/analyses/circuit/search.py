"""Scores the edges, runs circuits of several sizes beside random ones, and checks the largest scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from ....metrics.causal.circuits.graph import Circuit, Graph
from ....metrics.causal.circuits.runs import CircuitMetrics, run_circuits
from ....metrics.causal.circuits.scores import edge_scores
from ....metrics.statistics.intervals import ratio_of_means
from ...runs.stages import Measured, run_metric
from ..pair_metrics import ROUNDING, Gaps, to_check
from .plan import MOST_EDGES, SAMPLED, SHARES, Plan

Scores = Float[np.ndarray, " edge"]


class Found(NamedTuple):
    tables: dict[str, pd.DataFrame]
    scores: Scores
    circuit: Circuit  # the one that is drawn and saved


class _Runs:
    """Runs circuits on some of the pairs."""

    def __init__(self, model: Measured, plan: Plan, rows: list[int]) -> None:
        self._model, self._arguments, self._groups = model, plan.scored.arguments(rows), plan.groups[rows]

    def __call__(self, stage: str, circuits: Sequence[Circuit]) -> CircuitMetrics:
        return CircuitMetrics(
            *run_metric(self._model, stage, run_circuits, circuits=circuits, **self._arguments)
        )

    def ratios(self, values: np.ndarray, scales: np.ndarray) -> Float[np.ndarray, "3 column"]:
        """Ratios of means, with intervals in which pairs that have the same two prompts are one item."""
        sums = (pd.DataFrame(each).groupby(self._groups).sum().to_numpy() for each in (values, scales))
        return ratio_of_means(*sums) + 0.0  # no −0

    def faithfulness(self, found: CircuitMetrics) -> Float[np.ndarray, "3 circuit"]:
        gaps = Gaps.of(self._arguments["metric"], found.corrupted, found.clean)
        ratios = self.ratios(found.circuits - found.corrupted[:, None], gaps.values)
        return ratios if gaps.exists else np.full_like(ratios, np.nan)


def find_circuit(model: Measured, plan: Plan) -> Found:
    graph, runs, tables = plan.graph, _Runs(model, plan, plan.testing), {}
    scores, of_sample = (plan.given.scores, None) if plan.given else _scores(model, plan)
    by_share = [int(share * graph.size) for share in SHARES]
    circuits, by_size = {}, {}

    def run_sizes(stage: str, sizes: list[int]) -> tuple[pd.DataFrame, CircuitMetrics]:
        own = plan.given.circuit if plan.given and plan.runs_given else None
        chosen = [
            graph.largest(scores, size) if own is None else graph.pruned(np.flatnonzero(own))
            for size in sizes
        ]
        found = runs(stage, chosen)
        circuits.update(zip(sizes, chosen, strict=True))
        by_size.update(zip(sizes, found.circuits.T, strict=True))
        counts = {
            "edges": [each.sum() for each in chosen],
            "nodes": [len(graph.nodes(each)) for each in chosen],
        }
        ratios = dict(zip(("faithfulness", "ci_low", "ci_high"), runs.faithfulness(found), strict=True))
        return pd.DataFrame({"size": sizes, **counts, "metric": found.circuits.mean(0), **ratios}), found

    sizes = plan.sizes or ([int(plan.given.circuit.sum())] if plan.given else by_share)
    curve, intact = run_sizes("running circuits", sizes)
    if "areas" in plan.table_names():
        areas = {"cmd": np.trapezoid(np.abs(1 - curve.faithfulness), SHARES)}
        if plan.has_cpr:
            order = np.argsort(-scores, kind="stable")
            helping = runs("running the helping edges", [graph.pruned(order[:size]) for size in by_share])
            areas["cpr"] = np.trapezoid(runs.faithfulness(helping)[0], SHARES)
        tables["areas"] = pd.DataFrame([areas])
        if finer := _finer_sizes(curve, plan):
            curve = pd.concat([curve, run_sizes("running more sizes", finer)[0]])
        curve = curve[curve["size"] > 0].drop_duplicates("size").sort_values("size", ignore_index=True)
    if plan.asked.random:
        curve = curve.assign(**_of_random(_Runs(model, plan, plan.testing[:SAMPLED]), plan, curve.edges))
    curve["edges_by_head"] = [graph.edges_by_head(circuits[size]) for size in curve["size"]]
    size = _chosen_size(curve, plan.asked.target)
    tables["faithfulness"] = curve.assign(chosen=curve["size"] == size)

    order = np.argsort(-np.abs(scores), kind="stable")
    listed = order[circuits[size][order]] if plan.runs_given else order[:MOST_EDGES]
    tables["edges"] = _named(graph, listed).assign(score=scores[listed], in_circuit=circuits[size][listed])
    by_pair = {
        "clean_metric": intact.clean,
        "corrupted_metric": intact.corrupted,
        "circuit_metric": by_size[size],
    }
    every = np.arange(len(plan.groups))
    sides = {"chooses": np.isin(every, plan.choosing), "tests": np.isin(every, plan.testing)}
    tables["pairs"] = pd.DataFrame(sides).join(pd.DataFrame(by_pair, plan.testing))
    if of_sample is not None and plan.asked.check:
        tables["checks"] = _checks(_Runs(model, plan, plan.choosing[:SAMPLED]), plan, scores, of_sample)
    return Found({name: tables[name] for name in plan.table_names()}, scores, circuits[size])


def _scores(model: Measured, plan: Plan) -> tuple[Scores, Scores]:
    """Returns those on all the pairs that choose, and on the ones that checks are run on."""
    cut = SAMPLED if plan.asked.check else len(plan.choosing)
    parts = {"scoring edges": plan.choosing[:cut], "scoring on more pairs": plan.choosing[cut:]}
    parts = {stage: rows for stage, rows in parts.items() if rows}
    scores = [
        run_metric(model, stage, edge_scores, steps=plan.steps, **plan.scored.arguments(rows))
        for stage, rows in parts.items()
    ]
    return np.average(scores, 0, list(map(len, parts.values()))) + 0.0, scores[0]


def reaches(curve: pd.DataFrame, target: float) -> pd.Series:
    return curve.faithfulness >= target - ROUNDING


def _finer_sizes(curve: pd.DataFrame, plan: Plan) -> list[int]:
    """Returns sizes between the first that reaches the target and the one before. Some may be equal."""
    if not (reached := curve["size"][reaches(curve, plan.asked.target)]).size:
        return []
    low = max(curve["size"][curve["size"] < reached.min()], default=0) or max(reached.min() // 4, 1)
    return np.geomspace(low, reached.min(), plan.finer_sizes + 2)[1:-1].round().astype(int).tolist()


def _chosen_size(curve: pd.DataFrame, target: float) -> int:
    """The smallest that reaches the target; else the most faithful; with no gap, the first with edges."""
    merit = (
        reaches(curve, target)
        if reaches(curve, target).any()
        else curve.faithfulness.fillna(curve.edges.clip(upper=1))
    )
    return int(curve["size"].iloc[np.argmax(merit)])


def _of_random(runs: _Runs, plan: Plan, edges: pd.Series) -> dict[str, np.ndarray]:
    """Returns the mean over the random circuits of each size, and the range of their faithfulness."""
    draws = [
        np.random.default_rng([plan.seed, count, draw])
        for count in edges
        for draw in range(plan.asked.random)
    ]
    circuits = list(map(plan.graph.random, edges.repeat(plan.asked.random), draws))
    found = runs.faithfulness(runs("running random circuits", circuits))[0].reshape(len(edges), -1)
    counts = np.sum(circuits, 1).reshape(found.shape)
    columns = {
        "edges": counts.mean(1),
        "faithfulness": found.mean(1),
        "low": found.min(1),
        "high": found.max(1),
    }
    return {f"random_{name}": values for name, values in columns.items()}


def _named(graph: Graph, edges: np.ndarray) -> pd.DataFrame:
    names = (np.array([each.name for each in parts], object) for parts in (graph.senders, graph.receivers))
    ends = (each[numbers] for each, numbers in zip(names, graph.ends[:, edges], strict=True))
    return pd.DataFrame(dict(zip(("sender", "receiver"), ends, strict=True)), dtype=str)


def _checks(runs: _Runs, plan: Plan, scores: Scores, of_sample: Scores) -> pd.DataFrame:
    """An edge's exact effect is what the clean run loses when that edge alone is cut."""
    why = to_check(pd.Series(scores), plan.asked.check, plan.seed)
    edges = why.index.to_numpy(int)
    found = runs("checking scores", list(np.arange(plan.graph.size) != edges[:, None]))
    losses = (found.clean[:, None] - found.circuits) * (-1 if plan.scored.metric == "kl" else 1)
    exact = dict(zip(("exact", "ci_low", "ci_high"), runs.ratios(losses, np.ones(len(losses))), strict=True))
    return _named(plan.graph, edges).assign(checked=why.to_numpy(), score=of_sample[edges], **exact)
