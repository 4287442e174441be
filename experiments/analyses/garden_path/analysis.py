"""The garden-path analysis, from a stimulus file to its tables."""

import os
from collections.abc import Sequence
from dataclasses import astuple

import pandas as pd

from ....metrics.choices import chosen_experts
from ....models.errors import HeadwiseError
from ....models.mesh import MeshSpec
from ....weights.tokenizer import Tokenizer
from ...inputs import Texts
from ...inputs.lists import Numbers, format_numbers
from ...inputs.stimuli import Stimuli, read_human_effects, read_stimuli
from ...inputs.stimuli.reading import PACKAGED
from ...runs.job import Out, RunOptions, start_job
from ...runs.result import Result
from ...runs.subject import Model, Subject
from ..corpus import STIMULI_FILE, own_samples
from ..words import Spelled
from . import report
from .ablation import ablation_table
from .costs import (
    accuracy_tables,
    contrast_notes,
    contrasts_table,
    cost_tables,
    curves_table,
    sentence_tables,
)
from .fixation import fixation_table
from .human import human_tables, match_effects
from .pairs import Pairs


def garden_path(
    model: Model,
    stimuli: str | os.PathLike[str] | Stimuli | None = None,
    *,
    prefix_space: bool = False,
    bos: bool = True,
    ablate_layers: Numbers | None = 0,
    human: str | os.PathLike[str] | None = None,
    factors: str | Sequence[str] | None = None,
    contrast: str | None = None,
    region: str | int | None = None,
    revision: str | None = None,
    tokenizer: Tokenizer | None = None,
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
    given = (
        stimuli
        if isinstance(stimuli, Stimuli)
        else read_stimuli(stimuli, factors=factors, contrast=contrast, region=region)
    )
    pairs = Pairs(given)
    notes = [*given.notes, *pairs.notes(), *contrast_notes(given, pairs)]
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
        inputs["human"] = (people.source, list(map(astuple, people.rows)))

    subject = Subject(model, revision, tokenizer, mesh)
    config = subject.config
    layers = (
        []
        if ablate_layers is None or str(ablate_layers).strip().lower() == "none"
        else subject.layers(ablate_layers)
    )
    spelled = _spell(given, subject, prefix_space, bos)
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
    names = [
        "items",
        "summary",
        "costs",
        "regions",
        "words",
        "curves",
        *(name for name in optional if optional[name]),
    ]
    with start_job(
        "garden-path", subject, run, options=options, inputs=inputs, tables=names, reads=[stimuli, human]
    ) as job:
        job.describe_tokenizer(subject.tokenizer, bos=bos)
        decoder = subject.load()
        _, by_word = spelled.measure(decoder, job)
        tables: dict[str, pd.DataFrame] = cost_tables(pairs, by_word, seed)
        tables |= sentence_tables(pairs, spelled.texts, by_word)
        tables["curves"] = curves_table(pairs, by_word, seed)
        if layers:
            intact = tables["items"].cost.to_numpy()
            tables["ablation"] = ablation_table(decoder, spelled, pairs, intact, layers, job, seed)
        if config.sparse_layers:
            with job.stage("routing") as (cache, advance):
                choices = chosen_experts(
                    decoder, spelled.tokens, bos=spelled.bos, cache=cache, progress=advance
                )
            tables["fixation"] = fixation_table(choices, config, pairs, spelled, seed)
        if given.contrasts:
            tables["contrasts"] = contrasts_table(given, by_word, seed)
        if given.predictions:
            tables |= accuracy_tables(given, by_word)
        if effects is not None:
            tables |= human_tables(effects, pairs, by_word)
        if given.source == PACKAGED:
            notes.append("The packaged stimuli are model-written, and not normed on people.")
        return job.finish(
            finding=report.finding(subject.name, tables),
            tables=tables,
            overview=report.overview(tables),
            notes=notes + spelled.notes + report.notes(tables),
            sections=report.sections,
        )


def _spell(stimuli: Stimuli, subject: Subject, prefix_space: bool, bos: bool) -> Spelled:
    texts, rows = zip(*((each.text, each.row) for each in stimuli.sentences), strict=True)
    spelled = Spelled(
        Texts(stimuli.source, texts, rows, {}), subject.tokenizer, prefix_space=prefix_space, bos=bos
    )
    for row, tokens in zip(rows, spelled.tokens, strict=True):
        if len(tokens) > (room := subject.config.context - bos):
            raise HeadwiseError(
                f"{stimuli.source}, row {row}: the sentence has {len(tokens)} tokens, and the model's "
                f"context holds {room}; shorten it"
            )
    return spelled


def stimuli_content(stimuli: Stimuli) -> list[object]:
    """All that the tables depend on. Row numbers are not, so that a title row changes nothing."""
    return [
        [
            [
                each.item,
                each.type,
                each.condition,
                each.text,
                repr(each.critical),
                dict(each.columns),
                repr(each.regions),
            ]
            for each in stimuli.sentences
        ],
        list(map(repr, (*stimuli.pairs, *stimuli.contrasts))),
        [each.formula for each in stimuli.predictions],
    ]
