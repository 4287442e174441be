"""`headwise garden-path` as a function: checks the input, and runs the measure in a job."""

import os
from collections.abc import Sequence
from dataclasses import astuple

from ....models.devices.mesh import MeshSpec
from ....models.errors import HeadwiseError
from ....weights.files.supplied_code import Code
from ...inputs.lists import Numbers, format_numbers
from ...inputs.stimuli import Stimuli, read_human_effects, read_stimuli
from ...inputs.stimuli.reading import PACKAGED
from ...runs.job import Out, RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Model, TokenizerSource, open_subject
from ..corpus import STIMULI_FILE, own_samples
from . import report
from .costs import contrast_notes
from .human import match_effects
from .measure import measure_garden_path
from .pairs import Pairs
from .spelling import spell

TABLES = ("items", "summary", "costs", "regions", "words", "curves")


def garden_path(
    model: Model,
    stimuli: str | os.PathLike[str] | Stimuli | None = None,
    *,
    prefix_space: bool = False,
    bos: bool = True,
    bos_token: int | str | None = None,
    literal: bool = False,
    ablate_layers: Numbers | None = 0,
    human: str | os.PathLike[str] | None = None,
    factors: str | Sequence[str] | None = None,
    contrast: str | None = None,
    region: str | int | None = None,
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
    """Measures the cost of garden paths over their controls. Without `stimuli`, the packaged set is used.

    `ablate_layers=None` or `"none"` skips the ablations. The tables are `items`, `summary`, `costs`,
    `regions`, `words` and `curves`, and where they apply `ablation`, `fixation`, `contrasts`,
    `accuracy`, `judgements`, `human` and `human_items`.
    """
    run = RunOptions(seed, precision, out, overwrite, progress)
    stimuli = own_samples(model, STIMULI_FILE) if stimuli is None else stimuli
    given = stimuli
    if not isinstance(given, Stimuli):
        given = read_stimuli(
            given, factors=factors, contrast=contrast, region=region, sheet=sheet, encoding=encoding
        )
    pairs = Pairs(given)
    notes = [*given.notes, *pairs.notes(), *contrast_notes(given, pairs)]
    reading = given.reading
    inputs: dict[str, tuple[str, object]] = {}
    effects = None
    if human is not None:
        people = read_human_effects(human)
        effects, unmatched = match_effects(people, pairs)
        if unmatched and stimuli is None:  # item numbers and types can coincide by chance
            raise HeadwiseError(
                f"{people.source} is not about the packaged stimuli; name its own with --stimuli"
            )
        notes += unmatched
        reading += people.notes
        inputs["human"] = (people.source, list(map(astuple, people.rows)))

    subject = open_subject(model, revision, tokenizer, mesh, code, bos_token, literal)
    config = subject.config
    layers = []
    if ablate_layers is not None and str(ablate_layers).strip().lower() != "none":
        layers = subject.layers(ablate_layers)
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
    names, reads = [*TABLES, *(name for name in optional if optional[name])], [stimuli, human]
    with start_analysis("garden-path", subject, run, options, inputs, names, reads) as (job, staged):
        tables = measure_garden_path(staged, spelled, pairs, layers=layers, human=effects, seed=seed)
        if given.source == PACKAGED:
            notes.append("The packaged stimuli are model-written, and not normed on people.")
        notes += spelled.all_notes(tables["words"])
        return job.finish(report, subject.name, tables, notes + report.notes(tables) + reading)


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
