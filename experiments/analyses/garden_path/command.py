"""`headwise garden-path`, and the function of that name."""

from dataclasses import astuple
from typing import Annotated

from ...runs.commands import SCORE, Option, Result, command, input_file
from ...runs.options import ModelOptions, PathName, RunOptions
from ..options import Bos, Numbers, PrefixSpace, StimulusOptions

_TABLES = ("items", "summary", "costs", "regions", "words", "curves")


@command(SCORE)
def garden_path(
    model: ModelOptions,
    stimuli: StimulusOptions,
    *,
    prefix_space: PrefixSpace = False,
    bos: Bos = True,
    ablate_layers: Annotated[
        Numbers | None,
        Option(
            "Remove the attention of these layers, one at a time, to see if the effect goes: such as 0,5,11 "
            "or all or none.",
            "LIST",
        ),
    ] = 0,
    human: Annotated[
        PathName | None,
        input_file(
            "A table of each item's effect on people, such as a slowdown in reading, to correlate with."
        ),
    ] = None,
    run: RunOptions,
) -> Result:
    """Measure how surprising misleading sentences are where their reading must change.

    Compares each garden-path sentence with its control at the critical word. Also runs SyntaxGym suites.
    \f
    `ablate_layers=None` also skips the ablations. The tables are `items`, `summary`, `costs`, `regions`,
    `words` and `curves`, and where they apply `ablation`, `fixation`, `contrasts`, `accuracy`,
    `judgements`, `human` and `human_items`.
    """
    from ...inputs.lists import format_numbers
    from ...inputs.stimuli.reading import PACKAGED
    from ...runs.stages import start_analysis
    from ..corpus import load_stimuli
    from . import report
    from .costs import contrast_notes
    from .human import read_human
    from .measure import measure_garden_path, spell
    from .pairs import Pairs, stimuli_content

    pairs = Pairs(given := load_stimuli(stimuli, model.model))
    people = None if human is None else read_human(human, pairs)
    subject, is_none = model.open(), str(ablate_layers).strip().lower() == "none"
    config, layers = subject.config, [] if ablate_layers is None or is_none else subject.layers(ablate_layers)
    notes, reading = [*given.notes, *pairs.notes(), *contrast_notes(given, pairs)], given.reading
    inputs: dict[str, tuple[str, object]] = {}
    if people:
        notes += people.unmatched
        reading += people.given.notes
        inputs["human"] = (people.given.source, list(map(astuple, people.given.rows)))
    spelled = spell(given, subject.tokenizer, config.context, prefix_space=prefix_space, bos=bos)
    longest = max(map(len, spelled.tokens))
    subject.require_memory(
        longest, rows=len(spelled.tokens) * longest * (2 + (len(layers) + len(config.sparse_layers)) // 2)
    )

    options = {
        "prefix_space": prefix_space,
        "bos": bos,
        "ablate_layers": format_numbers(layers),
        "cost": given.comparison,
    }
    inputs["stimuli"] = (given.source, [stimuli_content(given), spelled.tokens, spelled.bos])
    optional = {
        "ablation": layers,
        "fixation": config.sparse_layers,
        "contrasts": given.contrasts,
        **dict.fromkeys(("accuracy", "judgements"), given.predictions),
        **dict.fromkeys(("human", "human_items"), people),
    }
    names = [*_TABLES, *(name for name in optional if optional[name])]
    with start_analysis("garden-path", subject, run, options, inputs, names) as staged:
        effects = people.effects if people else None
        tables = measure_garden_path(staged, spelled, pairs, layers=layers, human=effects, seed=run.seed)
        if given.source == PACKAGED:
            notes.append("The packaged stimuli are model-written, and not normed on people.")
        notes += spelled.all_notes(tables["words"])
        return staged.finish(report, tables, notes + report.notes(tables) + reading)
