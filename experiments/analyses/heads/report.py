"""The words and figures of a run of head scores."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ....metrics.reading.head_scores import ODDS, SEQUENCES, SINK, favours
from ...report import plots
from ...report.section import Section
from ...report.wording import listed, number, with_interval
from ...runs.result import Result, Tables

_KINDS = {"induction": "induction", "duplicate_token": "duplicate-token", "previous_token": "previous-token"}
_NAMED_ABOVE = 0.5  # a head is of a kind if it gives that token most of its attention
_LISTED = 5


def _names(rows: pd.DataFrame) -> list[str]:
    return [f"{layer}.{head}" for layer, head in zip(rows.layer, rows["head"], strict=True)]


def _leading(heads: pd.DataFrame, score: str) -> pd.DataFrame:
    """Returns the heads with the highest score; or, for entropy, with the lowest."""
    return (
        heads.dropna(subset=score)
        .sort_values(score, ascending=score == "entropy", kind="stable")
        .head(_LISTED)
    )


def _counted(rows: pd.DataFrame, score: str, kind: str) -> str:
    names = listed(_names(_leading(rows, score)))
    if len(rows) > 1:
        return f"{len(rows)} {kind} heads ({'led by ' if len(rows) > _LISTED else ''}{names})"
    return f"one {kind} head ({names})" if len(rows) else f"no {kind} head"


def _inductive_on_texts(heads: pd.DataFrame) -> pd.DataFrame:
    """Goes by the interval, since ordinary texts may hold only a few repeats."""
    low, uniform = heads.text_induction_low.to_numpy(), heads.uniform_text_induction.to_numpy()
    return heads[favours(low, uniform, _NAMED_ABOVE)]


@dataclass(frozen=True)
class HeadsReport:
    repeated: int  # how many random tokens come twice
    probed: str  # what `text_induction` was measured on
    viewer: dict[str, Any] | None

    def finding(self, model: str, tables: Tables) -> str:
        heads = tables["heads"]
        clauses = [
            _counted(heads[heads[score] > _NAMED_ABOVE], score, kind) for score, kind in _KINDS.items()
        ]
        if ((on_texts := _inductive_on_texts(heads)).induction <= _NAMED_ABOVE).any():
            on_random = f"on random tokens it has {listed(clauses)}"
            clauses = [f"{_counted(on_texts, 'text_induction', 'induction')} on {self.probed}; {on_random}"]
        if (recurrent := int(heads.sink.isna().sum())) == len(heads):
            return f"Of its {len(heads):,} recurrent heads, {model} has {listed(clauses)}."
        kinds = f"heads, of which {recurrent:,} are recurrent" if recurrent else "attention heads"
        count = int(heads.sink.sum())
        sinks = {0: "none is a sink", 1: "one is a sink"}.get(count, f"{count:,} are sinks")
        counts = f"Of its {len(heads):,} {kinds}, {model} has {listed(clauses)}; {sinks}."
        rule = (
            f"A sink gives over {SINK:.0%} of its attention, and well over an equal share, to the first token"
        )
        if "learned_sink" in heads:
            return (
                f"{counts} {rule} and to its learned sink, which stands for no token. On average, those get "
                f"{heads.first_token.mean():.0%} and {heads.learned_sink.mean():.0%}."
            )
        return f"{counts} {rule}; equal attention would give it {heads.uniform_first_token.mean():.0%}."

    def table(self, tables: Tables) -> pd.DataFrame:
        columns = {}
        headings = {score: f"top {kind} scores" for score, kind in _KINDS.items()}
        headings |= {"first_token": "most attention to the first token", "entropy": "lowest entropy (bits)"}
        if len(_inductive_on_texts(tables["heads"])):
            headings["text_induction"] = f"top induction scores on {self.probed}"
        for score, title in headings.items():
            rows = _leading(tables["heads"], score)
            cells = [
                f"head {name} ({value:.2f})" for name, value in zip(_names(rows), rows[score], strict=True)
            ]
            columns |= {title: pd.Series(cells)} if cells else {}
        return pd.DataFrame(columns).fillna("")

    def sections(self, result: Result) -> list[Section]:
        heads = result["heads"]
        best = heads.iloc[int(heads.induction.argmax())]
        first_shown = heads.iloc[int(heads.previous_token.argmax())]  # any text shows what it does
        more = ""
        if len(_inductive_on_texts(heads)):
            more = (
                f"Induction is also scored on {self.probed}, at the tokens where copying what followed "
                f"before is right. There the whole interval must lie above {_NAMED_ABOVE}, and well over an "
                "equal share. "
            )
        if "learned_sink" in heads:
            more += "The last panel is the attention to each head's learned sink. "
        if heads.entropy.notna().any():
            more = (
                "The next two are from the texts: the attention to the first token, and the entropy of the "
                "attention as a share of that of equal attention, which is "
                f"{number(heads.uniform_entropy.mean())} bits. Well over an equal share means {ODDS} times "
                f"its odds. {more}"
            )
        return [
            Section(
                "What each head attends to",
                f"The first three scores are from {SEQUENCES} runs of {self.repeated} random tokens, each "
                "given twice. They are a head's mean attention to the token that followed this token before "
                "(induction), to the earlier copy of this token (duplicate), and to the token just before. "
                f"A head gets that label if it scores above {_NAMED_ABOVE}. {more}"
                "The table lists heads with their scores. heads.csv has intervals; the "
                "highest induction score is "
                f"{with_interval(best.induction, best.induction_low, best.induction_high)}.",
                _score_maps(heads),
                "scores",
                result.table,
            ),
            Section(
                "Attention patterns",
                "Choose a text, a layer and a head. Each row is a token, and its cells show how much it "
                "attends to each token up to itself. Point at a cell for its weight. --show chooses the "
                "texts.",
                attention=self.viewer
                and self.viewer | {"layer": int(first_shown.layer), "head": int(first_shown["head"])},
            ),
        ]


def _score_maps(heads: pd.DataFrame) -> Figure:
    heads = heads.assign(entropy=heads.entropy / heads.uniform_entropy.where(heads.uniform_entropy > 0))
    titles = dict(_KINDS)
    if heads.first_token.notna().any():
        titles |= {"first_token": "first token", "entropy": "entropy"}
    if len(_inductive_on_texts(heads)):
        titles["text_induction"] = "induction on texts"
    if "learned_sink" in heads:
        titles["learned_sink"] = "learned sink"
    figure, cells = plots.wrapped(len(titles), 3, "head", "layer")
    for axes, (score, title) in zip(cells, titles.items(), strict=True):
        label = "share of the largest possible" if score == "entropy" else "mean attention"
        plots.heat_map(
            axes, heads.pivot(index="layer", columns="head", values=score), label, log=False, limits=(0, 1)
        )
        axes.set_title(title)
    return figure
