"""Head redundancy: how a layer's attention heads share their work at each input length."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from ....metrics.ablations import SITES, each_unit_and_all
from ....metrics.replacements import REPLACEMENTS
from ....metrics.sweep import Effects, ablation_sweep
from ....models.custom import require_stock
from ....models.decoder import Decoder, untrained
from ....models.errors import HeadwiseError
from ....models.mesh import MeshSpec
from ....weights.tokenizer import Tokenizer
from ...inputs.lists import Names, Numbers, format_numbers, parse_choice, parse_names
from ...runs.job import Out, RunOptions, start_job
from ...runs.result import Result
from ...runs.subject import Model, Subject
from ..corpus import TextSource, load_texts, tokenise
from . import report
from .measure import Grid, effects_table, score_tables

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
    baselines: Names | None = None,
    column: str | None = None,
    revision: str | None = None,
    tokenizer: Tokenizer | None = None,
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
    sites, baselines = parse_names(site, "site", SITES), parse_names(baselines or (), "baseline", BASELINES)
    parse_choice(replace, "replacement", REPLACEMENTS)
    given = load_texts(texts, column, model)
    if not sites:
        raise HeadwiseError(f"choose at least one site from {', '.join(SITES)}")
    if replace != "zero" and len(given.texts) < 2:
        raise HeadwiseError(f"{given.source}: {replace} replacement needs at least two texts")

    subject = Subject(model, revision, tokenizer, mesh)
    config = subject.config
    if "untrained" in baselines and isinstance(model, Decoder):
        require_stock(model, "an untrained baseline, which is built from the config,")
    layers = subject.layers(layers)
    corpus = tokenise(given, subject, lengths, bos)
    tokens, lengths = corpus.tokens, corpus.lengths
    grid = Grid(layers, [each for name in sites for each in each_unit_and_all(config, name)], lengths)
    # The sweep's arrays also have a place where a text has ended, at under half the cost of a table's row.
    reached, places = sum(map(len, tokens)), len(tokens) * lengths[-1]
    subject.require_memory(
        lengths[-1],
        rows=len(layers) * len(grid.ablations) * (reached + (places - reached) * 2 // 5),
        batch=len(grid.ablations),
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
    with start_job(
        "redundancy", subject, run, options=options, inputs=corpus.inputs(), tables=names, reads=[texts]
    ) as job:
        job.describe_tokenizer(subject.tokenizer, bos=bos)
        sweep = partial(
            ablation_sweep,
            ablations=grid.ablations,
            layers=layers,
            bos=corpus.bos,
            replace=replace,
            seed=seed,
        )

        # Texts that are the same once cut still differ in what replaces their units.
        order = sorted(range(len(tokens)), key=lambda text: (tokens[text], given.texts[text]))

        def measure(name: str, decoder: Decoder, texts: Sequence[Sequence[int]]) -> Effects:
            with job.stage(name) as (cache, advance):
                found = sweep(decoder, [texts[text] for text in order], cache=cache, progress=advance)
            return Effects(*(each[np.argsort(order)] for each in found))

        decoder = subject.load()
        effects = measure("ablating", decoder, tokens)
        tables = {
            "effects": effects_table(effects, grid, corpus.counts),
            **score_tables(effects, grid, tokens, order, seed),
        }
        tables["texts"] = corpus.table()

        scores, stored_config, dtype = [], decoder.config, decoder.unembedding.dtype
        # Copies of a text are shuffled differently, and must not become independent by that.
        without_copies = list({tuple(tokens[text]): text for text in order}.values())
        for name in reversed(baselines):
            if name == "untrained":
                del decoder  # so that two models are never in memory together
                decoder = untrained(stored_config, seed, subject.mesh, dtype=dtype)
            shown, scored = (
                (_shuffled(tokens, order, seed), without_copies) if name == "shuffled" else (tokens, order)
            )
            effects = measure(f"{name} baseline", decoder, shown)
            scores.append(
                score_tables(effects, grid, shown, scored, seed)["redundancy"].assign(baseline=name)
            )
        if scores:
            tables["baselines"] = pd.concat(scores, ignore_index=True)

        return job.finish(
            finding=report.finding(subject.name, tables),
            tables=tables,
            overview=report.overview(tables),
            notes=corpus.notes + report.notes(tables),
            sections=report.sections,
        )


def _shuffled(tokens: Sequence[Sequence[int]], order: Sequence[int], seed: int) -> list[Sequence[int]]:
    """Each text's tokens in a random order."""
    rng = np.random.default_rng(seed)
    shuffled = {text: rng.permutation(tokens[text]).tolist() for text in order}
    return [shuffled[text] for text in range(len(tokens))]
