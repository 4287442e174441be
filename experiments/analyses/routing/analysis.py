"""What `headwise routing` does with an opened model, and the measure `routing`."""

import numpy as np
import pandas as pd

from ....metrics.reading.choices import require_experts
from ....metrics.reading.expert_dynamics import coactivation
from ....models.decoder import Decoder
from ...inputs import Texts
from ...inputs.lists import Numbers, format_numbers
from ...runs.options import RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Subject
from ..corpus import texts_input, texts_table, tokenise
from ..measure import POSITIVE, SHARE, Label, Material, Measure, Reading
from . import report
from .measure import measure_routing

TABLES = ("routing", "summary", "transitions", "load", "choices", "texts")


def analyse(subject: Subject, given: Texts, run: RunOptions, lengths: Numbers | None, bos: bool) -> Result:
    require_experts(subject.config, subject.name)
    corpus, notes = tokenise(given, subject, lengths, bos)
    longest, layers = corpus.lengths[-1], subject.config.sparse_layers
    subject.require_memory(longest, rows=3 * len(corpus.tokens) * len(layers) * longest, distributions=False)

    options = {"lengths": format_numbers(corpus.lengths), "bos": bos}
    inputs = texts_input(given, corpus.tokens, corpus.bos)
    with start_analysis("routing", subject, run, options, inputs, TABLES) as (job, staged):
        tables = measure_routing(staged, corpus, seed=run.seed)
        tables["texts"] = texts_table(given, corpus.counts)
        return job.finish(report, subject.name, tables, notes + report.notes(tables) + given.notes)


def _read(model: Decoder, material: Material) -> Reading:
    experts = model.config.experts
    if experts is None or not model.config.sparse_layers:
        return Reading()
    tables = measure_routing(model, material.corpus, seed=material.seed)
    active = tables["summary"].query("measure == 'active_top1' and length == length.max()")
    numbers = {
        "active_top1": active["mean"].mean(),
        "active_over_shuffled": (active["mean"] / active.shuffled).mean(),
    }
    reading = Reading(numbers, {"routing": tables["summary"], "routing_transitions": tables["transitions"]})
    if experts.top_k > 1:
        reading.tables["coactivation"] = pairs = _coactivation_table(tables["choices"], experts.count)
        numbers["coactivation"] = pairs.groupby(["layer", "expert"]).share.max().mean()
    return reading


def _coactivation_table(choices: pd.DataFrame, count: int) -> pd.DataFrame:
    expert, other = np.nonzero(~np.eye(count, dtype=bool))
    parts = []
    for layer, rows in choices.groupby("layer"):
        shares = coactivation(rows.filter(like="expert_").to_numpy(), count)[expert, other]
        parts.append(pd.DataFrame({"layer": layer, "expert": expert, "other": other, "share": shares}))
    return pd.concat(parts, ignore_index=True)


_LABELS = {
    "active_top1": Label("first-choice experts in a text", "count", POSITIVE),
    "active_over_shuffled": Label("experts in a text, over shuffled tokens'", "ratio", POSITIVE),
    "coactivation": Label("strongest co-activation", "share", SHARE),
    # These two are from `track` alone, since they set a checkpoint against the last one.
    "saturation_top1": Label("router saturation, first choices", "share", SHARE),
    "saturation_topk": Label("router saturation, all choices", "share", SHARE),
}
MEASURE = Measure("routing", _read, labels=_LABELS, sections=report.study_sections)
