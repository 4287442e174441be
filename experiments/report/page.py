"""A result as HTML: `report.html` with its figures as PNG and PDF, and the shorter view in a notebook."""

import base64
import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from ..runs.folder import RunFolder
from ..runs.record import ALSO_RUN_ON, FROM_SCRATCH
from ..runs.result import Result
from .glossary import Glossary, Term
from .section import Section
from .style import REPORT_STYLE, drawing, png

_MAX_TABLE_ROWS = 200
_NOTEBOOK_TABLE_ROWS = 40
_WITH_INTERVAL = re.compile(r"(\S+) (\[\S+, \S+\])")


class _Part(NamedTuple):
    section: Section
    png: str | None  # in base64
    terms: list[Term]  # those that it is the first to use


def write_report(result: Result, folder: RunFolder) -> None:
    with drawing(REPORT_STYLE):
        sections = result.sections(result)
        pictures = [_save_figure(section, folder) for section in sections]
    page = _render("page.html", result, sections, pictures, protocol=_protocol(result.run))
    with folder.create("report.html") as stream:
        stream.write(page.encode(errors="replace"))


def notebook_view(result: Result) -> str:
    """Returns the finding, the short table, the notes and each figure with its explanation."""
    with drawing({}):
        figures = [
            Section(each.title, each.text, each.figure) for each in result.sections(result) if each.figure
        ]
        sections = [Section("", "", table=result.table, precedes_notes=True), *figures]
        pictures = [each.figure and png(each.figure) for each in sections]
    return _render("notebook.html", result, sections, pictures, max_rows=_NOTEBOOK_TABLE_ROWS)


def _render(
    template: str,
    result: Result,
    sections: Sequence[Section],
    pictures: Sequence[bytes | None],
    **values: Any,
) -> str:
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


def _save_figure(section: Section, folder: RunFolder) -> bytes | None:
    """Returns the PNG."""
    if section.figure is None:
        return None
    picture, pdf = png(section.figure), io.BytesIO()
    section.figure.set_layout_engine("none")  # laid out already, which is most of the time
    section.figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    for suffix, content in (("png", picture), ("pdf", pdf.getvalue())):
        with folder.create(f"figures/{section.name}.{suffix}") as stream:
            stream.write(content)
    return picture


def _protocol(run: dict[str, Any]) -> dict[str, str]:
    return {
        "model": run["model"],
        "revision": run["model_revision"],
        **{kind: f"{name} ({run['input_hashes'][kind][:19]})" for kind, name in run["inputs"].items()},
        **{name.replace("_", " "): _shown(value) for name, value in _options(run).items() if _shown(value)},
        "BOS token": run["bos_token"],
        "seed": run["seed"],
        "device": _shown(run["device"]),
        "versions": _shown(run["versions"]),
        **{f"earlier run {number}": _shown(each) for number, each in enumerate(run.get(ALSO_RUN_ON, ()), 1)},
    }


def _options(run: dict[str, Any]) -> dict[str, Any]:
    """Returns the options to show. A study that trains nothing has no use for the training settings."""
    options = run["options"]
    from_scratch = run["model_revision"] == FROM_SCRATCH
    if run["command"] != "study" or options["training"]["steps"]:
        return options
    unused = {"training", "learning_rates", "extend_search", "target_loss"}
    if not from_scratch:
        unused |= {"seeds", "max_seeds"}
    return {name: value for name, value in options.items() if name not in unused}


def _shown(value: object) -> str:
    if isinstance(value, dict):
        parts = {
            name: f"({_shown(each)})" if isinstance(each, dict) else _shown(each)
            for name, each in value.items()
        }
        return ", ".join(f"{name} {text}" for name, text in parts.items() if text not in ("", "()"))
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    return "yes" if value is True else "no" if value is False else "" if value is None else str(value)
