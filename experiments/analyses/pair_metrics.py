"""What `patch` and `circuit` share: the metric, the token ids that it scores, and when it has a gap."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from ...metrics.causal.patching.pairs import METRICS, PairMetric, PromptPair, align, refusal
from ...models.config import ModelConfig
from ...models.errors import HeadwiseError, parse_choice
from ...models.own_parts import own_parts
from ...weights.files.supplied_code import Code, as_own, named, read_code
from ...weights.tokenizers.tokenizer import Tokenizer
from ..inputs.prompt_pairs import PromptPairs
from . import prompts
from .encoded import prompted_pairs

ROUNDING = 1e-4  # of a logit, or as a share
_LEAST_SHARE = 0.01  # of the pairs' own gaps: a mean gap below this is none
_WORDS = {
    "logit-diff": ("the answer's logit minus the foil's", "logits"),
    "prob-diff": ("the answer's probability minus the foil's", "probability"),
    "log-prob": ("the answer's log-probability", "bits"),
    "kl": ("the KL from the clean run's prediction", "bits"),
}


def metric_words(metric: PairMetric) -> tuple[str, str]:
    """Returns what it is, and its unit."""
    return _WORDS[metric] if isinstance(metric, str) else (f"your metric {as_own(metric).name}", "units")


class Gaps(NamedTuple):
    """Each pair's difference in the metric between its two prompts."""

    values: Float[np.ndarray, " pair"]
    rounding: float  # an effect or a gap below this is none

    @staticmethod
    def of(metric: PairMetric, start: Any, end: Any) -> "Gaps":
        """Logits and their logs are rounded at one size, and other metrics in proportion to their own."""
        start, end = np.asarray(start, float), np.asarray(end, float)
        size = 1 if metric in ("logit-diff", "log-prob", "kl") else np.abs([start, end]).mean()
        return Gaps(end - start, float(ROUNDING * size))

    @property
    def least(self) -> float:
        return max(self.rounding, _LEAST_SHARE * float(np.abs(self.values).mean()))

    @property
    def exists(self) -> bool:
        """Whether the mean is far enough from 0 to take shares of."""
        return bool(abs(self.values.mean()) > self.least)


def shares_prefixes(config: ModelConfig) -> bool:
    """Whether an estimate of memory may count on a pair's common prefix being computed once."""
    return not (own_parts(config) or config.mixers or config.canon)


def to_check(estimates: pd.Series, count: int, seed: int) -> pd.Series:
    """Says by row why it is checked: as one of the largest estimates, or as drawn at random from the rest."""
    order = estimates.abs().sort_values(ascending=False, kind="stable").index.to_numpy()
    largest, rest = order[:count], np.sort(order[count:])
    drawn = np.random.default_rng(seed).choice(rest, min(count, len(rest)), replace=False)
    return pd.Series(["largest"] * len(largest) + ["random"] * len(drawn), [*largest, *drawn], "str")


def chosen_metric(asked: PairMetric, code: Code) -> PairMetric:
    """Returns a built-in metric's name, or the user's function with its fingerprint."""
    if callable(asked):
        return as_own(asked)
    if asked not in METRICS and callable(function := read_code(code).get(asked)):
        return named(asked, function)
    return parse_choice(asked, "metric", METRICS)


def require_columns(given: PromptPairs, metric: PairMetric) -> None:
    for name in ("corrupted",) if metric == "kl" or callable(metric) else ("corrupted", "answer"):
        if not getattr(given.pairs[0], name):
            other = ", or use --metric kl" if name == "answer" else ""
            raise HeadwiseError(
                f"{given.source}: there is no column {name!r} with text in it; give --{name}{other}"
            )


class ScoredPairs(NamedTuple):
    """The pairs that can be used, as texts and as tokens, with the metric that suits them."""

    given: PromptPairs
    tokens: list[PromptPair]
    bos: int | None
    metric: PairMetric
    data: dict[str, list[Any]]  # for a metric of the user's

    def scored_note(self, tokenizer: Tokenizer) -> list[str]:
        """Shows the tokens that the first pair is scored on, if it has any."""
        first = self.tokens[0]._replace(foil=[]) if self.metric == "log-prob" else self.tokens[0]
        return [prompts.scored_note(first, tokenizer)] if first.answer else []

    def arguments(self, rows: Sequence[int]) -> dict[str, Any]:
        """Returns the keywords by which a metric takes these of the pairs."""
        data = {name: [cells[row] for row in rows] for name, cells in self.data.items()}
        return {
            "pairs": [self.tokens[row] for row in rows],
            "bos": self.bos,
            "metric": self.metric,
            "data": data,
        }

    def distinct(self) -> tuple[list[int], list[int]]:
        """Returns a row for each different pair, in a fixed order; and each row's place among those."""
        keys = [
            (*map(tuple, pair.ids), *(cells[row] for cells in self.data.values()))
            for row, pair in enumerate(self.tokens)
        ]
        rows = {key: row for row, key in enumerate(keys)}
        places = {key: place for place, key in enumerate(sorted(rows))}
        return [rows[key] for key in places], [places[key] for key in keys]


def scored_pairs(
    given: PromptPairs,
    tokenizer: Tokenizer,
    metric: PairMetric,
    *,
    answer_space: bool = True,
    bos: bool = True,
    chat: bool = False,
    needs_equal: str = "",
) -> ScoredPairs:
    """`needs_equal` names what needs a pair's prompts to have one length, if anything does."""
    given = prompted_pairs(given, tokenizer, chat)
    tokens, bos_id = prompts.encode_pairs(given, tokenizer, answer_space, bos)
    contrasted = list(map(prompts.at_first_difference, tokens))
    metric, given = _possible_metric(metric, given, contrasted)
    if metric == "kl":
        tokens = [PromptPair(*pair[:2], [], []) for pair in tokens]
    elif metric != "log-prob":
        tokens = contrasted
    given, tokens = prompts.usable_pairs(
        given,
        tokens,
        tokenizer.config.context - (bos_id is not None),
        lambda pair: refusal(align(pair, bos_id, "corrupt"), metric, needs_equal=needs_equal),
    )
    return ScoredPairs(given, tokens, bos_id, metric, _numbers(given) if callable(metric) else {})


def _possible_metric(
    metric: PairMetric, given: PromptPairs, tokens: list[PromptPair]
) -> tuple[PairMetric, PromptPairs]:
    """Returns the metric to use, and the pairs with a note if that is not the one asked for."""
    if metric != "logit-diff":
        return metric, given
    if not given.pairs[0].foil:
        cause = "There is no column 'foil', and --foil names none"
    elif given.may_leave_out and any(len(pair.answer) + len(pair.foil) > 2 for pair in tokens):
        cause = "This tokenizer splits some answers"
    else:
        return metric, given
    return "log-prob", replace(given, notes=(*given.notes, f"{cause}, so the metric is log-prob."))


def _numbers(given: PromptPairs) -> dict[str, list[Any]]:
    """Returns the user's other columns that hold only numbers, truth values, or lists of one length."""
    columns = {}
    for name in given.pairs[0].columns:
        for read in (
            int,
            float,
            lambda cell: ["false", "true"].index(cell.lower()),
            lambda cell: tuple(each + 0 for each in json.loads(cell)),
        ):
            with suppress(ValueError, TypeError, RecursionError):
                cells = [read(pair.columns[name]) for pair in given.pairs]
                columns |= {name: cells} if np.asarray(cells).dtype.kind in "if" else {}
                break
    return columns
