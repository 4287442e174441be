"""What `headwise garden-path` does with an opened model, and the measure `garden_path`."""

from dataclasses import astuple

from ....metrics.reading.choices import chosen_experts, strongest_neuron_blocks
from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ...inputs.configs import naming
from ...inputs.lists import format_numbers
from ...inputs.stimuli import Stimuli
from ...inputs.stimuli.reading import PACKAGED
from ...report.section import Section
from ...runs.options import RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Subject
from ..measure import Arms, Label, Material, Measure, Reading
from ..words import Spelled
from . import report
from .costs import contrast_notes, cost_tables
from .fixation import fixation_table
from .human import Human
from .measure import measure_garden_path
from .pairs import POOLED, Pairs
from .spelling import spell

TABLES = ("items", "summary", "costs", "regions", "words", "curves")
_NEURON_BLOCKS = 8  # in a dense model, which stand in for experts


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
    with start_analysis("garden-path", subject, run, options, inputs, names) as (job, staged):
        effects = human.effects if human else None
        tables = measure_garden_path(staged, spelled, pairs, layers=layers, human=effects, seed=run.seed)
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


def _spelled(config: ModelConfig, material: Material) -> Spelled:
    with naming("the measure garden_path"):
        return spell(
            material.stimuli(), material.corpus.tokenizer, config.context, prefix_space=False, bos=True
        )


def _read(model: Decoder, material: Material) -> Reading:
    """Fixation is garden path minus control, on the critical tokens, averaged over the layers."""
    config, pairs, spelled = model.config, Pairs(material.stimuli()), _spelled(model.config, material)
    summary = cost_tables(pairs, spelled.score(model)[1], material.seed)["summary"]
    numbers = {
        "reanalysis_cost" + ("" if kind == POOLED else f"_{kind}"): cost
        for kind, cost in zip(summary["type"], summary.cost, strict=True)
    }
    if config.experts and config.sparse_layers:
        layers, count = config.sparse_layers, config.experts.count
        choices = chosen_experts(model, spelled.tokens, bos=spelled.bos)
    else:
        layers, count = range(config.layers), min(_NEURON_BLOCKS, config.ffn_width)
        choices = strongest_neuron_blocks(model, spelled.tokens, count, bos=spelled.bos)
    fixation = fixation_table(choices, layers, count, pairs, spelled, material.seed)
    for measure, rows in fixation[fixation.window == "critical"].groupby("measure"):
        numbers[f"fixation_{measure}"] = rows.difference.mean()
    return Reading(numbers, {"garden_path": summary, "fixation": fixation})


_LABELS = {
    "reanalysis_cost": Label("reanalysis cost", "bits"),
    "reanalysis_cost_?*": Label(),  # of one type
    "fixation_entropy": Label("routing entropy, garden path − control", "bits"),
    "fixation_persistence": Label("routing persistence, garden path − control", "tokens"),
}


def _sections(arms: Arms) -> list[Section]:
    text = (
        "The reanalysis cost is the surprisal of the critical word in a garden path minus that in its "
        "control, in bits. Fixation would be a lower entropy of the tokens' first-choice experts, from that "
        f"word on. In a dense model the most active of {_NEURON_BLOCKS} blocks of FFN neurons stands in for "
        "the first choice."
    )
    return [
        Section(
            "Garden paths", text, table=arms.means({name: each.heading for name, each in _LABELS.items()})
        ),
        arms.between("reanalysis_cost", "Reanalysis cost between arms"),
        arms.between("fixation_entropy", "Fixation between arms"),
    ]


MEASURE = Measure("garden_path", _read, _spelled, _LABELS, _sections)
