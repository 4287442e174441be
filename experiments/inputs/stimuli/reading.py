"""From a path to the reader of its layout."""

import os
from collections.abc import Sequence
from dataclasses import replace

from ....models.errors import HeadwiseError
from ..files import DATA, File, read_file, refuse_file_options
from ..tables import check_sheet, read_table
from .layouts import HEADER_NAMES, table_stimuli
from .records import Stimuli
from .regions import suite_stimuli
from .suites import REGION_NUMBER, is_suite, json_suite, table_suite

PACKAGED = "the packaged, model-written stimuli"  # their `source`


def read_stimuli(
    source: str | os.PathLike[str] | File | None,
    *,
    factors: str | Sequence[str] | None = None,
    contrast: str | None = None,
    region: str | int | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Stimuli:
    """Read a table of sentences or a SyntaxGym suite; None gives the packaged set.

    `factors` names a table's factor columns, as in "ambiguity,length". `contrast` says what the cost
    subtracts from what, as in "ambiguity=ambiguous-unambiguous"; the factor may be left out. `region` is a
    suite's critical region: a number, a span such as "5-6", or a name. In a table with a sentence a row, it
    names the column of the critical word's position.
    """
    if source is None:
        refuse_file_options("a file of stimuli", sheet=sheet, encoding=encoding)
        source = replace(read_file(DATA / "stimuli.csv"), name=PACKAGED)
    file = source if isinstance(source, File) else read_file(source, sheet=sheet, encoding=encoding)
    if is_suite(file):
        check_sheet(file)
        file_notes: list[str] = []
        suite, layout = json_suite(file, file_notes), "SyntaxGym suite"
    else:
        table = read_table(file, expect=(*HEADER_NAMES, REGION_NUMBER))
        if not (table.find(REGION_NUMBER) and table.find("content")):
            column = None if region is None else str(region)
            return replace(table_stimuli(table, factors, contrast, column), file_notes=table.notes)
        suite, layout, file_notes = table_suite(table), "SyntaxGym suite, a region a row", list(table.notes)
    if factors is not None:
        raise HeadwiseError(f"{file.name}: a SyntaxGym suite has no factor columns; leave --factors out")
    return replace(suite_stimuli(suite, layout, contrast, region), file_notes=tuple(file_notes))
