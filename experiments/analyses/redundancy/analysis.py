"""What `headwise redundancy` does with an opened model, as `compare` does with each of its own."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import pandas as pd

from ....metrics.causal.ablations import ATTENTION_SITES, SITES, check_ablations, each_unit_and_all
from ....metrics.engine.replacements import REPLACEMENTS
from ....models.custom import require_stock
from ....models.decoder import Decoder, untrained
from ....models.errors import HeadwiseError
from ...inputs import Texts
from ...inputs.lists import Names, Numbers, format_numbers, parse_choice, parse_names
from ...runs.options import RunOptions
from ...runs.result import Result
from ...runs.stages import StagedModel, start_analysis
from ...runs.subject import Subject
from ..corpus import texts_input, texts_table, tokenise
from . import report
from .measure import Sweep, baseline_table, measure_redundancy

BASELINES = ("untrained", "shuffled")


class Removals(NamedTuple):
    sites: Sequence[str]
    replace: str = "zero"
    baselines: Sequence[str] = ()


def parse_removals(site: Names, replace: str, baselines: Names | None, model: object) -> Removals:
    if not (sites := parse_names(site, "site", SITES, all_means=ATTENTION_SITES)):
        raise HeadwiseError(f"choose at least one site from {', '.join(SITES)}")
    baselines = parse_names(baselines or (), "baseline", BASELINES)
    if "untrained" in baselines and isinstance(model, Decoder):
        require_stock(model, "an untrained baseline, which is built from the config,")
    return Removals(sites, parse_choice(replace, "replacement", REPLACEMENTS), baselines)


def analyse(
    subject: Subject,
    given: Texts,
    run: RunOptions,
    removals: Removals,
    layers: list[int],
    lengths: Numbers | None,
    bos: bool,
) -> Result:
    (sites, replace, baselines), seed = removals, run.seed
    if replace != "zero" and len(given.texts) < 2:
        raise HeadwiseError(f"{given.source}: {replace} replacement needs at least two texts")
    corpus, notes = tokenise(given, subject, lengths, bos)
    tokens, lengths = corpus.tokens, corpus.lengths
    check_ablations(subject.config, sites, layers, replace)
    ablations = [each for name in sites for each in each_unit_and_all(subject.config, name, layers)]
    sweep = Sweep(layers, ablations, replace)
    # The sweep's arrays also have a place where a text has ended, at under half the cost of a table's row.
    reached, places = sum(map(len, tokens)), len(tokens) * lengths[-1]
    subject.require_memory(
        lengths[-1],
        rows=len(layers) * len(ablations) * (reached + (places - reached) * 2 // 5),
        batch=len(ablations),
        twin="untrained" in baselines,
    )

    options = {
        "layers": format_numbers(layers),
        "lengths": format_numbers(lengths),
        "site": ",".join(sites),
        "replace": replace,
        "bos": bos,
        "baselines": ",".join(baselines),
    }
    names = ["effects", "redundancy", "transitions", "units", "texts", *(["baselines"] if baselines else [])]
    inputs = texts_input(given, tokens, corpus.bos)
    with start_analysis("redundancy", subject, run, options, inputs, names) as staged:
        tables = measure_redundancy(staged, corpus, sweep, seed=seed)
        tables["texts"] = texts_table(given, corpus.counts)
        scores = []
        for name in reversed(baselines):
            if name == "untrained":  # takes the trained model's place, so that the two are never both loaded
                config, dtype = staged.decoder.config, staged.decoder.unembedding.dtype
                staged = StagedModel(
                    staged.job, config, partial(untrained, config, seed, subject.mesh, dtype=dtype)
                )
            scores.append(baseline_table(name, staged, corpus, sweep, seed=seed))
        if scores:
            tables["baselines"] = pd.concat(scores, ignore_index=True)
        return staged.finish(report, tables, notes + report.notes(tables) + given.notes)
