"""Expert routing: how many experts a text uses, how evenly and how steadily, by layer and length."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd

from ...metrics.choices import chosen_experts, require_experts
from ...metrics.packing import canonical_order
from ...metrics.routing import (
    Routing,
    routing_measures,
    routing_transition,
    shuffled_routing,
    uniform_routing,
)
from ...metrics.statistics import mean_with_interval
from ...models.config import Experts
from ...weights.tokenizer import Tokenizer
from ..corpus import TextSource, load_texts, tokenise
from ..inputs.lists import Numbers, format_numbers
from ..job import Out, RunOptions, start_job
from ..memory import require_memory, working_bytes
from ..report import routing as report
from ..result import Result
from ..subject import Model, Subject
from .redundancy_tables import transitions_table

TABLES = ("routing", "summary", "transitions", "load", "choices", "texts")


def routing(
    model: Model,
    texts: TextSource = None,
    *,
    lengths: Numbers | None = None,
    bos: bool = True,
    column: str | None = None,
    revision: str | None = None,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    precision: str = "highest",
    out: Out = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Measures routing in every layer that has experts. The options mean what they do in `redundancy`.

    The tables are `routing`, `summary`, `transitions`, `load`, `choices` and `texts`.
    """
    run = RunOptions(seed, precision, out, overwrite, progress)
    given = load_texts(texts, column)
    subject = Subject(model, revision, tokenizer)
    config = subject.config
    experts, layers = require_experts(config, subject.name), config.sparse_layers
    corpus = tokenise(given, subject, lengths, bos)
    longest = corpus.lengths[-1]
    require_memory(
        weights=subject.bytes_to_load,
        working=working_bytes(config, subject.dtype, longest),
        rows=3 * len(corpus.tokens) * len(layers) * longest,
    )

    options = {"lengths": format_numbers(corpus.lengths), "bos": bos}
    with start_job("routing", subject, run, options=options, inputs=corpus.inputs(), tables=TABLES) as job:
        decoder = subject.load()
        with job.stage("routing") as (cache, advance):
            choices = chosen_experts(decoder, corpus.tokens, bos=corpus.bos, cache=cache, progress=advance)
        del decoder
        ordered = dict(zip(layers, choices[canonical_order(corpus.tokens)].swapaxes(0, 1), strict=True))
        verdicts = [
            {"layer": layer, "measure": "active_top1"}
            | asdict(routing_transition(own, experts.count, corpus.lengths, seed=seed))
            for layer, own in ordered.items()
        ]
        tables = {
            "routing": _routing_table(routing_measures(choices, experts.count), layers, corpus.lengths),
            "summary": _summary_table(ordered, experts, corpus.lengths, seed),
            "transitions": transitions_table(verdicts),
            "load": _load_table(ordered, experts.count),
            "choices": _choices_table(choices, layers, corpus.tokens, subject.tokenizer),
            "texts": corpus.table(),
        }
        return job.finish(
            finding=report.finding(subject.name, tables),
            tables=tables,
            overview=report.overview(tables),
            notes=corpus.notes + report.notes(tables),
            sections=report.sections,
        )


def _routing_table(measures: Routing, layers: Sequence[int], lengths: list[int]) -> pd.DataFrame:
    asked = np.array(lengths)
    text, layer, length = np.nonzero(~np.isnan(measures.entropy[..., asked - 1]))
    keys = {"text": text, "layer": np.array(layers)[layer], "length": asked[length]}
    values = {name: each[text, layer, asked[length] - 1] for name, each in measures._asdict().items()}
    return pd.DataFrame(keys | values).astype({"active_top1": int, "active_topk": int})


def _summary_table(
    by_layer: dict[int, np.ndarray], experts: Experts, lengths: list[int], seed: int
) -> pd.DataFrame:
    at = np.array(lengths) - 1
    uniform = uniform_routing(lengths[-1], experts.count, experts.top_k)
    parts = []
    for layer, choices in by_layer.items():
        measures = routing_measures(choices, experts.count)
        shuffled = shuffled_routing(choices, experts.count, seed=seed)
        for name, values, by_chance, by_shuffle in zip(
            Routing._fields, measures, uniform, shuffled, strict=True
        ):
            texts, mean, low, high = mean_with_interval(values[:, at], seed)
            columns = {"layer": layer, "measure": name, "length": lengths, "texts": texts, "mean": mean}
            nulls = {"uniform": by_chance[at], "shuffled": by_shuffle[at]}
            parts.append(pd.DataFrame(columns | {"ci_low": low, "ci_high": high} | nulls))
    return pd.concat(parts, ignore_index=True)


def _load_table(by_layer: dict[int, np.ndarray], count: int) -> pd.DataFrame:
    def shares(choices: np.ndarray) -> np.ndarray:
        return np.bincount(choices[choices >= 0], minlength=count) / (choices >= 0).sum()

    parts = [
        pd.DataFrame(
            {
                "layer": layer,
                "expert": range(count),
                "share_top1": shares(own[..., 0]),
                "share_topk": shares(own),
            }
        )
        for layer, own in by_layer.items()
    ]
    return pd.concat(parts, ignore_index=True)


def _choices_table(
    choices: np.ndarray, layers: Sequence[int], tokens: Sequence[Sequence[int]], tokenizer: Tokenizer
) -> pd.DataFrame:
    text, layer, position = np.nonzero(choices[..., 0] >= 0)
    spelling = {token: tokenizer.decode([token]) for token in {token for own in tokens for token in own}}
    spelled = [spelling[tokens[each][at]] for each, at in zip(text.tolist(), position.tolist(), strict=True)]
    keys = {"text": text, "layer": np.array(layers)[layer], "position": position, "token": spelled}
    ranks = {f"expert_{rank + 1}": own for rank, own in enumerate(choices[text, layer, position].T)}
    return pd.DataFrame(keys | ranks)
