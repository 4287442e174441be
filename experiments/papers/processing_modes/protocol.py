"""What `compare` measures in every model, and on which input."""

import os
from dataclasses import replace
from typing import NamedTuple

from ...analyses.cooperation import analysis as cooperation
from ...analyses.cooperation.measure import Plan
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


class Protocol(NamedTuple):
    """What every model is measured on."""

    texts: Texts
    pairs: Pairs
    layers: str
    lengths: str | None
    prefix_space: bool
    bos: bool
    is_packaged: bool  # the texts or the stimuli


def read_protocol(
    texts: TextOptions,
    stimuli: StimulusOptions,
    layers: Numbers,
    lengths: Numbers | None,
    prefix_space: bool,
    bos: bool,
) -> Protocol:
    """`sheet` or `encoding` is for the texts, or for the stimuli if only those are in such a file."""
    is_file = isinstance(texts.texts, str | os.PathLike)
    is_workbook = is_file and str(texts.texts).lower().endswith(".xlsx")
    for name, suits_texts in {"sheet": is_workbook, "encoding": is_file and not is_workbook}.items():
        if suits_texts or stimuli.stimuli is None:
            stimuli = replace(stimuli, **{name: None})
        else:
            texts = replace(texts, **{name: None})
    given, pairs = texts.read(None), Pairs(stimuli.read(None))
    lengths = None if lengths is None else _spelled(lengths, "length")
    is_packaged = texts.texts is None or stimuli.stimuli is None
    return Protocol(given, pairs, _spelled(layers, "layer"), lengths, prefix_space, bos, is_packaged)


def _spelled(numbers: Numbers, noun: str) -> str:
    """Checks a list's form. Whether it is in range depends on the model."""
    if isinstance(numbers, str) and numbers.strip().lower() == "all":
        return numbers
    allowed = range(1 if noun == "length" else 0, 2**20)
    return format_numbers(parse_numbers(numbers, noun, allowed, "no model has it"))


def _redundancy(subject: Subject, protocol: Protocol, run: RunOptions) -> Result:
    removals, layers = redundancy.Removals(SITES), subject.layers(protocol.layers)
    return redundancy.analyse(subject, protocol.texts, run, removals, layers, protocol.lengths, protocol.bos)


def _cooperation(subject: Subject, protocol: Protocol, run: RunOptions) -> Result:
    """Uses both replacements, or zeroing alone where the texts allow no mean."""

    def replacing_by(*replacements: str) -> Result:
        plan = Plan(subject.layers(protocol.layers), ["head"], list(replacements), orders=0)
        return cooperation.analyse(subject, protocol.texts, run, plan, protocol.lengths, protocol.bos)

    try:
        return replacing_by("mean", "zero")
    except cooperation.NoSecondText:
        return replacing_by("zero")


def _routing(subject: Subject, protocol: Protocol, run: RunOptions) -> Result:
    return routing.analyse(subject, protocol.texts, run, protocol.lengths, protocol.bos)


def _garden_path(subject: Subject, protocol: Protocol, run: RunOptions) -> Result:
    return garden_path.analyse(subject, protocol.pairs, run, [0], protocol.prefix_space, protocol.bos)


# By the name of each one's command, and of its folder within a model's.
ANALYSES = {
    "redundancy": _redundancy,
    "cooperation": _cooperation,
    "routing": _routing,
    "garden-path": _garden_path,
}
