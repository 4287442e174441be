"""`headwise redundancy` as a function: checks the input, and runs the measure in a job."""

from functools import partial

import pandas as pd

from ....metrics.causal.ablations import ATTENTION_SITES, SITES, check_ablations, each_unit_and_all
from ....metrics.engine.replacements import REPLACEMENTS
from ....models.custom import require_stock
from ....models.decoder import Decoder, untrained
from ....models.devices.mesh import MeshSpec
from ....models.errors import HeadwiseError
from ....weights.files.supplied_code import Code
from ...inputs.lists import Names, Numbers, format_numbers, parse_choice, parse_names
from ...runs.job import Out, RunOptions
from ...runs.result import Result
from ...runs.stages import StagedModel, start_analysis
from ...runs.subject import Model, TokenizerSource, open_subject
from ..corpus import TextSource, load_texts, texts_input, texts_table, tokenise
from . import report
from .measure import Sweep, baseline_table, measure_redundancy

BASELINES = ("untrained", "shuffled")


def redundancy(
    model: Model,
    texts: TextSource = None,
    *,
    layers: Numbers = 0,
    lengths: Numbers | None = None,
    site: Names = ("head", "channels"),
    replace: str = "zero",
    bos: bool = True,
    bos_token: int | str | None = None,
    literal: bool = False,
    baselines: Names | None = None,
    column: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    revision: str | None = None,
    tokenizer: TokenizerSource = None,
    code: Code = None,
    seed: int = 0,
    precision: str = "highest",
    mesh: MeshSpec = None,
    out: Out = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Ablates each unit of each `site` in each of `layers`, and scores the effects by length.

    `model` is a hub name, a folder, or a `Decoder` with its `tokenizer`. `texts` is a file or a
    list of strings; without it the packaged texts are used. `lengths` defaults to 1-32, or to as
    much of that as the texts reach. With `out` (a folder, or True for one under `runs/`), the run
    can resume and writes its tables and report there.

    The tables are `effects`, `redundancy`, `transitions`, `units`, `texts` and, if any were asked
    for, `baselines`.
    """
    run = RunOptions(seed, precision, out, overwrite, progress)
    sites = parse_names(site, "site", SITES, all_means=ATTENTION_SITES)
    baselines = parse_names(baselines or (), "baseline", BASELINES)
    parse_choice(replace, "replacement", REPLACEMENTS)
    given = load_texts(texts, column, model, sheet, encoding)
    if not sites:
        raise HeadwiseError(f"choose at least one site from {', '.join(SITES)}")
    if replace != "zero" and len(given.texts) < 2:
        raise HeadwiseError(f"{given.source}: {replace} replacement needs at least two texts")

    subject = open_subject(model, revision, tokenizer, mesh, code, bos_token, literal)
    if "untrained" in baselines and isinstance(model, Decoder):
        require_stock(model, "an untrained baseline, which is built from the config,")
    layers = subject.layers(layers)
    corpus, notes = tokenise(given, subject, lengths, bos)
    tokens, lengths = corpus.tokens, corpus.lengths
    sweep = Sweep(
        layers, [each for name in sites for each in each_unit_and_all(subject.config, name)], replace
    )
    check_ablations(subject.config, sites, layers, replace)
    # The sweep's arrays also have a place where a text has ended, at under half the cost of a table's row.
    reached, places = sum(map(len, tokens)), len(tokens) * lengths[-1]
    subject.require_memory(
        lengths[-1],
        rows=len(layers) * len(sweep.ablations) * (reached + (places - reached) * 2 // 5),
        batch=len(sweep.ablations),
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
    with start_analysis("redundancy", subject, run, options, inputs, names, [texts]) as (job, staged):
        tables = measure_redundancy(staged, corpus, sweep, seed=seed)
        tables["texts"] = texts_table(given, corpus.counts)
        scores = []
        for name in reversed(baselines):
            if name == "untrained":  # takes the trained model's place, so that the two are never both loaded
                config, dtype = staged.decoder.config, staged.decoder.unembedding.dtype
                staged = StagedModel(job, config, partial(untrained, config, seed, subject.mesh, dtype=dtype))
            scores.append(baseline_table(name, staged, corpus, sweep, seed=seed))
        if scores:
            tables["baselines"] = pd.concat(scores, ignore_index=True)
        return job.finish(report, subject.name, tables, notes + report.notes(tables) + given.notes)
