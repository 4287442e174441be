"""`headwise redundancy`, and the function of that name."""

from typing import Annotated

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
    from .analysis import analyse, parse_removals

    removals = parse_removals(site, replace, baselines, model.model)
    given, subject = texts.read(model.model), model.open()
    return analyse(subject, given, run, removals, subject.layers(layers), lengths, bos)
