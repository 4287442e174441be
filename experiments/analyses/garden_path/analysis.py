"""What `headwise garden-path` does with an opened model, as `compare` does with each of its own."""

from dataclasses import astuple

from ...inputs.lists import format_numbers
from ...inputs.stimuli import Stimuli
from ...inputs.stimuli.reading import PACKAGED
from ...runs.options import RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Subject
from . import report
from .costs import contrast_notes
from .human import Human
from .measure import measure_garden_path
from .pairs import Pairs
from .spelling import spell

TABLES = ("items", "summary", "costs", "regions", "words", "curves")


def analyse(
    subject: Subject,
    pairs: Pairs,
    run: RunOptions,
    layers: list[int],
    prefix_space: bool,
    bos: bool,
    human: Human | None = None,
) -> Result:
    given, config = pairs.stimuli, subject.config
    notes, reading = [*given.notes, *pairs.notes(), *contrast_notes(given, pairs)], given.reading
    inputs: dict[str, tuple[str, object]] = {}
    if human:
        notes += human.unmatched
        reading += human.given.notes
        inputs["human"] = (human.given.source, list(map(astuple, human.given.rows)))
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
        **dict.fromkeys(("human", "human_items"), human),
    }
    names = [*TABLES, *(name for name in optional if optional[name])]
    with start_analysis("garden-path", subject, run, options, inputs, names) as staged:
        effects = human.effects if human else None
        tables = measure_garden_path(staged, spelled, pairs, layers=layers, human=effects, seed=run.seed)
        if given.source == PACKAGED:
            notes.append("The packaged stimuli are model-written, and not normed on people.")
        notes += spelled.all_notes(tables["words"])
        return staged.finish(report, tables, notes + report.notes(tables) + reading)


def stimuli_content(stimuli: Stimuli) -> list[object]:
    """Returns all that the tables depend on. Row numbers are left out, so a title row changes nothing."""
    return [
        [
            [s.item, s.type, s.condition, s.text, repr(s.critical), dict(s.columns), repr(s.regions), *s.cuts]
            for s in stimuli.sentences
        ],
        list(map(repr, (*stimuli.pairs, *stimuli.contrasts))),
        [each.formula for each in stimuli.predictions],
    ]
