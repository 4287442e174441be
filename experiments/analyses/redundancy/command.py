"""`headwise redundancy`, and the function of that name."""

from functools import partial
from typing import Annotated

from ....models.errors import HeadwiseError, parse_choice
from ...runs.commands import LOOK, Option, Result, command
from ...runs.options import ModelOptions, RunOptions
from ..options import REPLACE_HELP, Bos, Layers, Lengths, Names, Sites, TextOptions


@command(LOOK)
def redundancy(
    model: ModelOptions,
    texts: TextOptions,
    *,
    layers: Layers = 0,
    lengths: Lengths = None,
    site: Sites = ("head", "channels"),
    replace: Annotated[str, Option(REPLACE_HELP, "zero|mean|resample")] = "zero",
    bos: Bos = True,
    baselines: Annotated[
        Names | None,
        Option(
            "Controls to measure too: untrained (random weights), shuffled (tokens in random order).", "LIST"
        ),
    ] = None,
    run: RunOptions,
) -> Result:
    """Compare removing all of a layer's heads with removing one.

    The ratio of the two effects is the redundancy R. It is measured at each input length.
    \f
    `model` is a hub name, a folder, or a `Decoder` with its `tokenizer`. `texts` is a file or a
    list of strings; without it the packaged texts are used. `lengths` defaults to 1-32, or to as
    much of that as the texts reach. With `out` (a folder, or True for one under `runs/`), the run
    can resume and writes its tables and report there.

    The tables are `effects`, `redundancy`, `transitions`, `units`, `texts` and, if any were asked
    for, `baselines`.
    """
    import pandas as pd

    from ....metrics.engine.replacements import REPLACEMENTS
    from ....models.custom import require_stock
    from ....models.decoder import Decoder, untrained
    from ...inputs.lists import format_numbers, parse_names
    from ...runs.stages import StagedModel, start_analysis
    from ..corpus import load_texts, texts_input, texts_table, tokenise
    from ..layers import alike_layers
    from . import report
    from .measure import Sweep, baseline_table, measure_redundancy, parse_sites

    sites, replace = parse_sites(site), parse_choice(replace, "replacement", REPLACEMENTS)
    baselines = parse_names(baselines or (), "baseline", ("untrained", "shuffled"))
    if "untrained" in baselines and isinstance(model.model, Decoder):
        require_stock(model.model, "an untrained baseline, which is built from the config,")
    given, subject = load_texts(texts, model.model), model.open()
    layers = subject.layers(layers)
    if replace != "zero" and len(given.texts) < 2:
        raise HeadwiseError(f"{given.source}: {replace} replacement needs at least two texts")
    corpus, notes = tokenise(given, subject, lengths, bos)
    tokens, lengths = corpus.tokens, corpus.lengths
    groups, left_out = alike_layers(subject.config, sites, layers)
    sweeps = [Sweep.of(subject.config, group, replace) for group in groups]
    # The sweep's arrays also have a place where a text has ended, at under half the cost of a table's row.
    reached, places = sum(map(len, tokens)), len(tokens) * lengths[-1]
    subject.require_memory(
        lengths[-1],
        rows=sum(len(each.layers) * len(each.ablations) for each in sweeps)
        * (reached + (places - reached) * 2 // 5),
        batch=max(len(each.ablations) for each in sweeps),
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
        tables = measure_redundancy(staged, corpus, *sweeps, seed=run.seed)
        tables["texts"] = texts_table(given, corpus.counts)
        scores = []
        for name in reversed(baselines):
            if name == "untrained":  # takes the trained model's place, so that the two are never both loaded
                config, dtype = staged.decoder.config, staged.decoder.unembedding.dtype
                staged = StagedModel(
                    staged.job, config, partial(untrained, config, run.seed, subject.mesh, dtype=dtype)
                )
            scores.append(baseline_table(name, staged, corpus, *sweeps, seed=run.seed))
        if scores:
            tables["baselines"] = pd.concat(scores, ignore_index=True)
        return staged.finish(report, tables, left_out + notes + report.notes(tables) + given.notes)
