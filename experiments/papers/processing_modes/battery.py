"""What `compare` measures in every model, and on which input."""

import os
from dataclasses import replace
from typing import NamedTuple

from ...analyses.cooperation import analysis as cooperation
from ...analyses.cooperation.measure import CooperationPlan
from ...analyses.garden_path import analysis as garden_path
from ...analyses.garden_path.pairs import Pairs
from ...analyses.options import StimulusOptions, TextOptions
from ...analyses.redundancy import analysis as redundancy
from ...analyses.routing import analysis as routing
from ...inputs import Texts
from ...inputs.lists import Numbers, format_numbers, parse_numbers
from ...runs.options import RunOptions
from ...runs.result import Result
from ...runs.subject import Subject
from .entries import SITES


class Battery(NamedTuple):
    """What every model is measured on."""

    texts: Texts
    pairs: Pairs
    is_packaged: bool  # the texts or the stimuli
    layers: str
    lengths: str | None
    prefix_space: bool
    bos: bool


def read_inputs(texts: TextOptions, stimuli: StimulusOptions) -> tuple[Texts, Pairs]:
    """`sheet` or `encoding` is for the texts, or for the stimuli if only those are in such a file."""
    is_file = isinstance(texts.texts, str | os.PathLike)
    is_workbook = is_file and str(texts.texts).lower().endswith(".xlsx")
    for name, suits_texts in {"sheet": is_workbook, "encoding": is_file and not is_workbook}.items():
        if suits_texts or stimuli.stimuli is None:
            stimuli = replace(stimuli, **{name: None})
        else:
            texts = replace(texts, **{name: None})
    return texts.read(None), Pairs(stimuli.read(None))


def spelled(numbers: Numbers, noun: str) -> str:
    """Checks a list's form. Whether it is in range depends on the model."""
    if isinstance(numbers, str) and numbers.strip().lower() == "all":
        return numbers
    allowed = range(1 if noun == "length" else 0, 2**20)
    return format_numbers(parse_numbers(numbers, noun, allowed, "no model has it"))


def _redundancy(subject: Subject, battery: Battery, run: RunOptions) -> Result:
    removals, layers = redundancy.Removals(SITES), subject.layers(battery.layers)
    return redundancy.analyse(subject, battery.texts, run, removals, layers, battery.lengths, battery.bos)


def _cooperation(subject: Subject, battery: Battery, run: RunOptions) -> Result:
    """Uses both replacements, or zeroing alone where the texts allow no mean."""

    def replacing_by(*replacements: str) -> Result:
        plan = CooperationPlan(subject.layers(battery.layers), ["head"], list(replacements), orders=0)
        return cooperation.analyse(subject, battery.texts, run, plan, battery.lengths, battery.bos)

    try:
        return replacing_by("mean", "zero")
    except cooperation.NoSecondText:
        return replacing_by("zero")


def _routing(subject: Subject, battery: Battery, run: RunOptions) -> Result:
    return routing.analyse(subject, battery.texts, run, battery.lengths, battery.bos)


def _garden_path(subject: Subject, battery: Battery, run: RunOptions) -> Result:
    return garden_path.analyse(subject, battery.pairs, run, [0], battery.prefix_space, battery.bos)


# By the name of each one's command, and of its folder within a model's.
ANALYSES = {
    "redundancy": _redundancy,
    "cooperation": _cooperation,
    "routing": _routing,
    "garden-path": _garden_path,
}
