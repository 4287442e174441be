"""A result as HTML: the page of its report, and the shorter view in a notebook."""

import base64
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from .glossary import Glossary, Term
from .section import Section
from .style import drawing, png, svg

_MAX_TABLE_ROWS = 200
_NOTEBOOK_TABLE_ROWS = 40
_WITH_INTERVAL = re.compile(r"(\S+) (\[\S+, \S+\])")


class _Part(NamedTuple):
    section: Section
    png: str | None  # in base64
    terms: list[Term]  # those that it is the first to use


def notebook_view(result: Any) -> str:
    """Returns the finding, the short table, the notes and each figure with its explanation."""
    with drawing({}):
        figures = [
            Section(each.title, each.text, each.figure) for each in result.sections(result) if each.figure
        ]
        sections = [Section("", "", table=result.table, precedes_notes=True), *figures]
        pictures = [each.figure and png(each.figure) for each in sections]
    return render("notebook.html", result, sections, pictures, max_rows=_NOTEBOOK_TABLE_ROWS)


def render(
    template: str, result: Any, sections: Sequence[Section], pictures: Sequence[bytes | None], **values: Any
) -> str:
    """Fills a template with a run's `Result`, and with its sections and their figures as PNG."""
    glossary, notes = Glossary(), "\n".join(result.notes)
    notes_are_first = not (sections and sections[0].precedes_notes)
    first_terms = glossary.new_in(result.finding)
    note_terms = glossary.new_in(notes) if notes_are_first else []
    parts = []
    for section, picture in zip(sections, pictures, strict=True):
        encoded = base64.b64encode(picture).decode() if picture else None
        parts.append(_Part(section, encoded, glossary.new_in(section.wording())))
        if section.precedes_notes:
            note_terms = glossary.new_in(notes)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.globals["svg"] = svg
    templates.globals["split_interval"] = lambda cell: _WITH_INTERVAL.fullmatch(str(cell))
    headline, *further = re.split(r"(?<=\.) (?=[A-Z])", result.finding, maxsplit=1)
    return templates.get_template(template).render(
        {"max_rows": _MAX_TABLE_ROWS} | values,
        result=result,
        headline=headline,
        further="".join(further),
        first_terms=first_terms,
        note_terms=note_terms,
        notes_are_first=notes_are_first,
        parts=parts,
    )
