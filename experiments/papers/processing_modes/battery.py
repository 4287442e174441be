"""What `compare` measures in every model, and on which input."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ...analyses.cooperation.command import NoSecondText, cooperation
from ...analyses.corpus import load_stimuli, load_texts
from ...analyses.garden_path.command import garden_path
from ...analyses.garden_path.pairs import Pairs
from ...analyses.options import StimulusOptions, TextOptions
from ...analyses.redundancy.command import redundancy
from ...analyses.routing.command import routing
from ...inputs import Texts
from ...inputs.lists import Numbers, format_numbers, parse_numbers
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
    return load_texts(texts, None), Pairs(load_stimuli(stimuli, None))


def spelled(numbers: Numbers, noun: str) -> str:
    """Checks a list's form. Whether it is in range depends on the model."""
    if isinstance(numbers, str) and numbers.strip().lower() == "all":
        return numbers
    allowed = range(1 if noun == "length" else 0, 2**20)
    return format_numbers(parse_numbers(numbers, noun, allowed, "no model has it"))


def analyses(subject: Subject, battery: Battery, *, is_small: bool) -> dict[str, Callable[..., Result]]:
    """Returns those that suit the model, by their commands' names. Each takes the options of a run.

    Ablating layer 0 takes most of the time of `garden-path`, and only a claim on small models uses it.
    """
    by_length = {"texts": battery.texts, "lengths": battery.lengths, "bos": battery.bos}
    by_word = {"stimuli": battery.pairs.stimuli, "prefix_space": battery.prefix_space, "bos": battery.bos}

    def with_any_mean(**run: Any) -> Result:
        replacing = partial(cooperation, subject, layers=battery.layers, orders=0, **by_length, **run)
        try:
            return replacing(replace="mean,zero")
        except NoSecondText:
            return replacing(replace="zero")

    return {
        "redundancy": partial(redundancy, subject, layers=battery.layers, site=SITES, **by_length),
        **({"cooperation": with_any_mean} if subject.config.heads > 1 else {}),
        **({"routing": partial(routing, subject, **by_length)} if subject.config.sparse_layers else {}),
        "garden-path": partial(garden_path, subject, ablate_layers=0 if is_small else None, **by_word),
    }
