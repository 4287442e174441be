"""From a path to the reader of its layout."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ....models.errors import HeadwiseError
from ..files import File, read_file
from .layouts import read_sheet
from .records import Stimuli
from .suites import is_suite, read_suite

PACKAGED = "the packaged, model-written stimuli"  # their `source`
_PATH = Path(__file__).parents[2] / "data" / "stimuli.csv"


def read_stimuli(
    source: str | os.PathLike[str] | File | None,
    *,
    factors: str | Sequence[str] | None = None,
    contrast: str | None = None,
    region: str | int | None = None,
) -> Stimuli:
    """Read a table of sentences or a SyntaxGym suite; None gives the packaged set.

    `factors` names a table's factor columns, as in "ambiguity,length". `contrast` says what the cost
    subtracts from what, as in "ambiguity=ambiguous-unambiguous"; the factor may be left out. `region` is a
    suite's critical region: a number, a span such as "5-6", or a name.
    """
    if source is None:
        source = replace(read_file(_PATH), name=PACKAGED)
    file = source if isinstance(source, File) else read_file(source)
    if is_suite(file):
        if factors is not None:
            raise HeadwiseError(f"{file.name}: a SyntaxGym suite has no factor columns; leave --factors out")
        return read_suite(file, contrast, region)
    if region is not None:
        raise HeadwiseError(
            f"{file.name}: only a SyntaxGym suite has numbered regions; leave --region out, and put the "
            "critical words between asterisks"
        )
    return read_sheet(file, factors, contrast)
