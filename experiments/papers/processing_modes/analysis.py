"""Runs the analyses on one model after another, and gathers their tables."""

import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from ....models.devices.mesh import MeshSpec, parse_mesh
from ....models.errors import HeadwiseError
from ....weights.checkpoint import ModelName, model_files
from ....weights.files.supplied_code import Code
from ...analyses.cooperation.analysis import NoSecondText, cooperation
from ...analyses.corpus import TextSource, load_texts, open_texts, texts_input
from ...analyses.garden_path.analysis import garden_path, stimuli_content
from ...analyses.garden_path.pairs import Pairs
from ...analyses.inspection.analysis import inspect_model
from ...analyses.redundancy.analysis import redundancy
from ...analyses.routing.analysis import routing
from ...inputs import Texts
from ...inputs.lists import Numbers, format_numbers, parse_numbers
from ...inputs.stimuli import read_stimuli
from ...report.verdicts import contrast_interval_notes, shared_opening_notes, verdict_notes
from ...report.wording import counted, listed
from ...runs.identity import DifferentRun, digest, slug
from ...runs.job import Job, Out, RunOptions, describe_run, start_job
from ...runs.result import Result, stacked
from ...runs.subject import Origin, Subject
from . import report
from .claims import claims_table
from .differences import contrasts_table, cost_differences
from .entries import SITES, Entry, add_contrasts, architecture, having

# Each of these is a command's table, stacked over the models.
_STACKED = {
    "redundancy": ("redundancy", "redundancy"),
    "transitions": ("redundancy", "transitions"),
    "cooperation": ("cooperation", "cooperation"),
    "cooperation_transitions": ("cooperation", "transitions"),
    "routing": ("routing", "summary"),
    "costs": ("garden-path", "summary"),
    "ablation": ("garden-path", "ablation"),
}
TABLES = ("claims", "models", "contrasts", "differences", *_STACKED)


def compare(
    models: Sequence[ModelName],
    texts: TextSource = None,
    stimuli: str | os.PathLike[str] | None = None,
    *,
    layers: Numbers = 0,
    lengths: Numbers | None = None,
    prefix_space: bool = False,
    bos: bool = True,
    bos_token: int | str | None = None,
    literal: bool = False,
    column: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    factors: str | Sequence[str] | None = None,
    contrast: str | None = None,
    region: str | int | None = None,
    tokenizer: ModelName | None = None,
    code: Code = None,
    seed: int = 0,
    precision: str = "highest",
    mesh: MeshSpec = None,
    out: Out = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Judges the claims by `redundancy`, `cooperation`, `garden_path` and, for mixtures, `routing`.

    A hub name may end in `@revision`. A model that fails is listed in `models`, and the others finish.
    """
    run = RunOptions(seed, precision, out, overwrite, progress)
    names = [] if isinstance(models, str | os.PathLike) else list(dict.fromkeys(map(_plain, models)))
    if not names:
        raise HeadwiseError("give a list of one model or more")
    for_texts, for_stimuli = _file_options(texts, stimuli, sheet, encoding)
    given = load_texts(texts, column, None, **for_texts)
    pairs = read_stimuli(stimuli, factors=factors, contrast=contrast, region=region, **for_stimuli)
    if isinstance(mesh, str):
        parse_mesh(mesh)
    options = {  # without the models, so that one folder can take more of them, or fewer
        "layers": _spelled(layers, "layer"),
        "lengths": _spelled(lengths, "length"),
        "prefix_space": prefix_space,
        "bos": bos,
    }
    inputs = texts_input(given, [], None) | {"stimuli": (pairs.source, stimuli_content(pairs))}
    # The digest gives each list a default folder of its own.
    title = f"{counted(len(names), 'model')}, list {digest(sorted(names))[:6]}"
    origin = Origin(title, "in each model's own run.json", None, [])
    record = describe_run("compare", origin, run, options, inputs)
    shared = {"bos": bos, "seed": seed, "precision": precision, "progress": progress}
    by_length = shared | {"texts": given, "lengths": options["lengths"]}
    analyses: dict[str, Callable[..., Result]] = {
        "redundancy": partial(redundancy, layers=options["layers"], site=SITES, **by_length),
        "cooperation": partial(_cooperation, layers=options["layers"], orders=0, **by_length),
        "routing": partial(routing, **by_length),
        "garden-path": partial(garden_path, stimuli=pairs, prefix_space=prefix_space, **shared),
    }
    reads = [texts, stimuli, *(file for name in names for file in model_files(name))]
    inner_runs = [f"models/*/{command}" for command in analyses]
    with start_job(record, run, tables=TABLES, reads=reads, inner_runs=inner_runs) as job:
        entries = [Entry(name, f"models/{slug(name)}-{digest(name)[:6]}") for name in names]
        opening = {"bos_token": bos_token, "literal": literal, "is_shared": True}
        open_model = partial(Subject, tokenizer=tokenizer, mesh=mesh, code=code, **opening)
        for entry in entries:
            _analyse(entry, analyses, given, open_model, code, job)
            gc.collect()  # the weights must be gone before the next ones load
        if not any(entry.results for entry in entries):
            raise HeadwiseError(f"no model could be analysed; {entries[0].name}: {entries[0].errors[0]}")
        add_contrasts(entries, given.texts, seed)
        entries.sort(key=lambda each: (each.config is None, each.sparse, each.kv_ratio, each.parameters))
        tables = _tables(entries, seed)
        if job.folder:  # what an earlier list of models left, and this one will not replace
            for name in ("figures", *(f"{name}.csv" for name in TABLES if name not in tables)):
                job.folder.remove(name)
        notes = [f"{entry.name} failed: {error}." for entry in entries for error in entry.errors]
        job.record["bos_token"] = "; ".join(f"{each.name}: {each.bos}" for each in entries if each.bos)
        notes += _caveats_by_model(entries)
        notes += [*pairs.notes, Pairs(pairs).example()]
        notes += report.notes(tables, packaged=texts is None or stimuli is None)
        notes += given.notes + pairs.reading
        analysed = sum(bool(each.results) for each in entries)
        return job.finish(report, counted(analysed, "model"), tables, notes)


def _file_options(
    texts: object, stimuli: object, sheet: str | None, encoding: str | None
) -> tuple[dict[str, str | None], dict[str, str | None]]:
    """Gives each option to the texts, or to the stimuli if only those are in a file of its kind."""
    is_file = isinstance(texts, str | os.PathLike)
    is_workbook = is_file and str(texts).lower().endswith(".xlsx")
    for_texts, for_stimuli = {}, {}
    (for_texts if is_workbook or stimuli is None else for_stimuli)["sheet"] = sheet
    (for_texts if (is_file and not is_workbook) or stimuli is None else for_stimuli)["encoding"] = encoding
    return for_texts, for_stimuli


def _cooperation(subject: Any, **options: Any) -> Result:
    """Uses both replacements, or zeroing alone where the texts allow no mean."""
    try:
        return cooperation(subject, **options)
    except NoSecondText:
        return cooperation(subject, replace="zero", **options)


def _tables(entries: Sequence[Entry], seed: int) -> dict[str, pd.DataFrame]:
    tables = {
        "claims": claims_table(entries, seed),
        "models": _models_table(entries),
        "contrasts": contrasts_table(entries),
        "differences": cost_differences(entries, seed),
    }
    for name, (command, table) in _STACKED.items():
        if parts := {each.name: each.results[command][table] for each in having(entries, command)}:
            tables[name] = stacked(parts, ["model"])
    return tables


def _caveats_by_model(entries: Sequence[Entry]) -> list[str]:
    """Returns each caveat once, after the names of the models that it is about."""
    names: dict[str, list[str]] = {}
    for entry in entries:
        for note in _caveats(entry):
            names.setdefault(note, []).append(entry.name)
    return [f"{listed(models)}: {note}" for note, models in names.items()]


def _caveats(entry: Entry) -> list[str]:
    """Returns what a model's own run says of its tokenizer, and of texts that open alike."""
    if "redundancy" not in entry.results:
        return []
    result = entry.results["redundancy"]
    return [
        *entry.tokenizer_notes,
        *shared_opening_notes(result["redundancy"]),
        *contrast_interval_notes(result["redundancy"]),
        *verdict_notes(result["transitions"].dropna(subset="verdict")),
    ]


def _spelled(numbers: Any, noun: str) -> str | None:
    """Checks a list's form. Whether it is in range depends on the model."""
    if numbers is None or (isinstance(numbers, str) and numbers.strip().lower() == "all"):
        return numbers
    allowed = range(1 if noun == "length" else 0, 2**20)
    return format_numbers(parse_numbers(numbers, noun, allowed, "no model has it"))


def _plain(model: ModelName) -> str:
    """Returns one spelling for a folder. `..` stays, since after a link it does not undo the step before."""
    return os.fspath(Path(model) if os.path.isdir(model) else model)


def _described(error: Exception) -> str:
    if isinstance(error, DifferentRun):
        return f"{error.args[0]}; delete that folder to redo this analysis alone"
    kind = [] if isinstance(error, HeadwiseError) else [type(error).__name__]
    return ": ".join(kind + str(error).splitlines()[:1])


@contextmanager
def _noting_failure(entry: Entry) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever it is, the other models' hours of work go on
        if jax.process_count() > 1:  # the others may not have failed, and would be left waiting
            raise
        if (message := _described(error)) not in entry.errors:
            entry.errors.append(message)


def _analyse(
    entry: Entry,
    analyses: dict[str, Callable[..., Result]],
    texts: Texts,
    open_model: Callable[[str, str | None], Subject],
    code: Code,
    job: Job,
) -> None:
    """Fills in `entry`. The analyses share one `Subject`, so the weights load once at most."""
    model, _, revision = (entry.name, "", "") if os.path.exists(entry.name) else entry.name.partition("@")
    with _noting_failure(entry):
        inspection = inspect_model(model, revision=revision or None, code=code)
        entry.config, entry.parameters = inspection.config, inspection.parameters
        entry.active_parameters = inspection.active_parameters
        subject = open_model(model, revision or None)
        for command, analysis in analyses.items():
            if not {"routing": entry.sparse, "cooperation": entry.config.heads > 1}.get(command, True):
                continue
            if job.show_progress:
                print(f"{entry.name}: {command}", file=sys.stderr)
            out = job.folder and job.folder.path / entry.folder / command
            with _noting_failure(entry):
                entry.results[command] = analysis(subject, out=out)
        if "redundancy" in entry.results:  # the contrasts need to know which texts open alike
            bos = job.record["options"]["bos"]
            entry.tokens = open_texts(texts, subject.tokenizer, bos).tokens
            entry.tokenizer_notes = subject.tokenizer.notes(bos=bos)


def _models_table(entries: Sequence[Entry]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "model": each.name,
            "architecture": architecture(each.config) if each.config else "",
            "kv_ratio": each.kv_ratio or None,
            "parameters": each.parameters or None,
            "vocab_size": each.config and each.config.vocab_size,
            "analyses": ", ".join(each.results),
            "error": "; ".join(each.errors),
            "folder": each.folder if each.results else "",
            "bos_token": each.bos,
        }
        for each in entries
    ).astype(dict.fromkeys(("kv_ratio", "parameters", "vocab_size"), "Int64"))
