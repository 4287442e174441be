"""Writes a run's `report.html`, with its figures as PNG and PDF, and says in it how the run was made."""

import io
from typing import Any

from ..report.page import render
from ..report.section import Section
from ..report.style import REPORT_STYLE, drawing, png
from .folder import RunFolder
from .record import ALSO_RUN_ON, FROM_SCRATCH
from .result import Result


def write_report(result: Result, folder: RunFolder) -> None:
    with drawing(REPORT_STYLE):
        sections = result.sections(result)
        pictures = [_save_figure(section, folder) for section in sections]
    page = render("page.html", result, sections, pictures, protocol=_protocol(result.run))
    with folder.create("report.html") as stream:
        stream.write(page.encode(errors="replace"))


def _save_figure(section: Section, folder: RunFolder) -> bytes | None:
    """Returns the PNG."""
    if section.figure is None:
        return None
    if engine := section.figure.get_layout_engine():  # while it has one, each saving draws it twice
        engine.execute(section.figure)
        section.figure.set_layout_engine(None)
    picture, pdf = png(section.figure), io.BytesIO()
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
