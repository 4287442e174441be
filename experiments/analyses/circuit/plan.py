"""The options of a search for a circuit, checked and put into the terms of one graph and its pairs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ....metrics.causal.circuits.graph import Circuit, Graph
from ....metrics.causal.circuits.job import slot_bytes
from ....metrics.causal.circuits.scores import check_steps
from ....metrics.causal.patching.pairs import align
from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ....models.errors import HeadwiseError, parse_choice
from ....models.own_parts import own_parts
from ....weights.merging.pooling import regrouped, with_kv_heads
from ...inputs.lists import parse_counts
from ...runs.subject import Subject
from ..pair_metrics import ScoredPairs, shares_prefixes
from .command import CircuitOptions

METHODS = ("integrated", "attribution")
SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # of the edges, as in MIB
SAMPLED = 50  # pairs on which scores are checked, and random circuits are run
MOST_EDGES = 2_000_000  # rows of `edges`


class Given(NamedTuple):
    """What a user's file says of each of the graph's edges."""

    source: str
    scores: Float[np.ndarray, " edge"]
    circuit: Circuit


@dataclass(frozen=True)
class Plan:
    asked: CircuitOptions
    graph: Graph
    scored: ScoredPairs
    seed: int
    sizes: list[int] | None  # None: those of `SHARES`, and more where the target is reached
    groups: Int[np.ndarray, " pair"]  # pairs with the same two prompts have one number
    choosing: list[int]  # the rows of the pairs, in a random order
    testing: list[int]
    given: Given | None = None
    finer_sizes: int = 4
    has_cpr: bool = True

    @property
    def steps(self) -> int | None:
        return self.asked.steps if self.asked.method == "integrated" else None

    @property
    def runs_given(self) -> bool:
        """Whether the one circuit that is run is the file's own."""
        return self.given is not None and self.sizes is None

    @property
    def is_held_out(self) -> bool:
        return set(self.choosing).isdisjoint(self.testing)

    def table_names(self) -> list[str]:
        optional = {"checks": self.asked.check, "areas": self.sizes is None}
        return [
            "faithfulness",
            "edges",
            "pairs",
            *(name for name in optional if optional[name] and not self.given),
        ]

    def options(self) -> dict[str, object]:
        """For the run's record, without what is not used."""
        asked = self.asked
        of_scoring = {
            "method": asked.method,
            "steps": self.steps,
            "test_share": asked.test_share,
            "check": asked.check,
        }
        return ({} if self.given else of_scoring) | {
            "metric": self.scored.metric,
            "sizes": self.sizes,
            "target": asked.target,
            "random": asked.random,
            "split_kv": asked.split_kv,
            "bos": self.scored.bos is not None,
        }


def check_choices(asked: CircuitOptions) -> None:
    method = parse_choice(asked.method, "method", METHODS)
    if asked.circuit is None:
        check_steps(asked.metric, asked.steps if method == "integrated" else None)
    for name, count in (("check", asked.check), ("random", asked.random)):
        if not isinstance(count, Integral) or not 0 <= count <= 1000:
            raise HeadwiseError(f"--{name} must be a whole number from 0 to 1000, not {count!r:.40}")
    if not isinstance(asked.test_share, Real) or not 0 <= float(asked.test_share) < 1:
        raise HeadwiseError(f"--test-share must be at least 0 and below 1, not {asked.test_share!r:.40}")
    if not isinstance(asked.target, Real) or not 0 < float(asked.target) <= 1:
        raise HeadwiseError(f"--target must be above 0 and at most 1, not {asked.target!r:.40}")


def shares_kv_heads(config: ModelConfig) -> bool:
    return config.kv_ratio > 1 and not config.latent


def with_split_kv(config: ModelConfig, splits: bool) -> tuple[ModelConfig, Callable[[Decoder], Decoder]]:
    """Returns the config whose graph is used, and what turns the model into one of that config."""
    if not (splits and shares_kv_heads(config)):
        return config, lambda model: model
    if own_parts(config):
        raise HeadwiseError("KV heads can be split only in a model that has no code of its own")
    return regrouped(config, config.heads), partial(with_kv_heads, kv_heads=config.heads)


def make_plan(
    asked: CircuitOptions, graph: Graph, scored: ScoredPairs, seed: int, given: Given | None = None
) -> Plan:
    """A pair's copies, and its reverse, go to the same side of the split."""
    keys = [tuple(sorted(map(tuple, pair[:2]))) for pair in scored.tokens]
    distinct = sorted(set(keys))
    numbers = dict(
        zip(distinct, np.random.default_rng(seed).permutation(len(distinct)).tolist(), strict=True)
    )
    groups = np.array([numbers[key] for key in keys])
    rows = sorted(range(len(keys)), key=lambda row: (groups[row], scored.tokens[row].ids))
    choosing, testing = [] if given else rows, rows
    if asked.test_share and not given:
        if len(distinct) < 2:
            raise HeadwiseError(
                f"{scored.given.source}: one pair cannot both choose a circuit and be held out; add pairs, "
                "or give --test-share 0"
            )
        held_out = min(max(round(asked.test_share * len(distinct)), 1), len(distinct) - 1)
        choosing, testing = (
            [row for row in rows if (groups[row] < held_out) == side] for side in (False, True)
        )
    sizes = _sizes(asked, graph)
    if given and not (given.circuit if sizes is None else given.scores).any():
        cause = (
            "has in_graph true; --sizes keeps those with the largest scores"
            if sizes is None
            else "has a score, which --sizes needs"
        )
        raise HeadwiseError(f"{given.source}: no edge {cause}")
    return Plan(asked, graph, scored, seed, sizes, groups, choosing, testing, given)


def _sizes(asked: CircuitOptions, graph: Graph) -> list[int] | None:
    """A size beyond the graph's is the whole graph."""
    if (sizes := asked.sizes) is None:
        return None
    parts = sizes.split(",") if isinstance(sizes, str) else sizes if isinstance(sizes, Iterable) else [sizes]
    listed = ",".join(str(graph.size if str(each).strip().lower() == "all" else each) for each in parts)
    counts = np.atleast_1d(parse_counts(listed, "sizes")).tolist()
    if min(counts) < 0:
        raise HeadwiseError(f"a circuit's size cannot be {min(counts)}")
    return sorted({min(count, graph.size) for count in counts})


def require_memory(subject: Subject, plan: Plan) -> None:
    graph, asked, config = plan.graph, plan.asked, plan.graph.config
    pairs = [align(pair, plan.scored.bos, "corrupt") for pair in plan.scored.tokens]
    longest = max(pair.lengths[0] for pair in pairs)
    tail = max(pair.lengths[0] - shares_prefixes(config) * pair.prefix for pair in pairs)
    kept, in_layer = slot_bytes(graph, longest)
    circuits = max(
        len(plan.sizes or ()) * asked.random, 15 * asked.random, len(plan.sizes or ()), 2 * asked.check
    )
    subject.require_memory(
        longest,
        side_by_side=2,
        more=tail * (2 * kept + (plan.steps or 1) * in_layer),
        rows=2 * min(graph.size, MOST_EDGES) + graph.size * (100 + 2 * circuits) // 100,
        distributions=False,
        shorter="use shorter prompts, or fewer --steps",
        fewer="use a smaller model, or fewer --sizes, --random and --check",
    )
