"""`headwise study`: from options to a definition, and from its runs to a result."""

import os
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from ...models.devices.mesh import MeshSpec
from ...models.errors import HeadwiseError
from ...weights.checkpoint import ModelName
from ...weights.files.supplied_code import Code, read_code
from ...weights.merging.windows import DEFAULT_TOKENS
from ..inputs.configs import ConfigSource, naming, validated
from ..papers.gating import report as gating_report
from ..papers.gating import study as gating
from ..papers.kv_sharing.latent_arm import without_impossible_latent_arm
from ..papers.kv_sharing.pooling import Pooling, check_pooling, with_pooling
from ..report.wording import listed
from ..runs.folder import RunFolder
from ..runs.identity import CORRECTIONS, UNUSED, digest, with_stored_defaults
from ..runs.job import Out, RunOptions, describe_run, start_job
from ..runs.record import Record
from ..runs.result import Result
from ..runs.subject import config_origin
from ..training.architecture import head_option
from ..training.logs import Callback, LogFolder, Logs
from ..training.own_code import with_own_code
from ..training.settings import UNRECORDED_DATA
from . import report as study_report
from .definition import StudyConfig, overlaid, read_definition
from .designs import refuse_unused_keys
from .language import LanguageStudy
from .language_run import run_language_study, study_load
from .language_tables import TABLES
from .scheduling import Schedule, check_parallel, choose_schedule

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
# Left out of a run's options: the inputs and the seed have keys of their own, and the rest changes no result.
_UNRECORDED: dict[str, Any] = {
    "seed": True,
    "model": {"from"},
    "data": UNRECORDED_DATA,
    "training": {"shard_state"},
    "arms": {"__all__": {"kv_ratio": True, "data": UNRECORDED_DATA}},
    "factors": {"__all__": {"__all__": {"data": UNRECORDED_DATA}}},
}


def study(
    name: str | None = None,
    *,
    preset: str | None = None,
    config: ConfigSource | None = None,
    texts: Files = None,
    held_out: Files = None,
    pool: ModelName | None = None,
    uptrain: int = 0,
    distil: bool = False,
    kv_method: str = "mean",
    max_tokens: int = DEFAULT_TOKENS,
    revision: str | None = None,
    code: Code = None,
    parallel: int | None = None,
    tensorboard: LogFolder = None,
    callback: Callback | None = None,
    seed: int | None = None,
    precision: str = "highest",
    mesh: MeshSpec = None,
    out: Out = True,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Runs a packaged study at the size `preset`, or the study in `config`, a TOML file or a dict.

    With both, `config` holds changes to the packaged study. `texts` and `held_out` are plain text
    files or folders. `pool` is a MODEL for `kv-sharing` to merge by `kv_method`, `mean` or `fitted` on
    `max_tokens`, and then train for `uptrain` steps: on the text, or with `distil` towards the unmerged
    model. `parallel` is how many runs train at once. `code`, `tensorboard` and `callback` are as in
    `train`; the callback's rows also have `arm`, `seed` and `peak_rate`.
    """
    check_parallel(parallel)
    title, content, base = read_definition(
        name, preset, config, pooled=pool is not None, has_texts=bool(texts)
    )
    content, left_out = without_impossible_latent_arm(content) if name else (content, [])
    definitions, logs = read_code(code), Logs(tensorboard, callback)
    paths = {key: _paths(given) for key, given in (("files", texts), ("held_out", held_out)) if given}
    if not isinstance(content.setdefault("data", {}), dict):
        raise HeadwiseError(f"{title}: data must be a table")
    content = overlaid(content, {"data": paths})
    check_pooling(pool, pooling := Pooling(revision or None, uptrain, distil, kv_method, max_tokens))
    if pool is not None:
        content = with_pooling(content, pool, pooling, definitions)
    if name and not content["data"].keys() & {"task", "files", "tokens", "held_out"}:
        raise HeadwiseError(f"{title} trains on text; give it with --texts")
    with naming(title):
        content = with_own_code(content, definitions)
    seed = validated(StudyConfig, content, title).seed if seed is None else seed
    run = RunOptions(seed, precision, out or True, overwrite, progress)
    language, record = with_stored_defaults(
        partial(_prepare, title, base, run, mesh, definitions), content, run.out, overwrite
    )
    with naming(title):  # `data`, and a preset's `training`, also serve --texts and other changes
        refuse_unused_keys(language.designs.values(), ["model"] if name else ["model", "training"])
    on_mesh = mesh is not None and language.mesh is not None
    schedule = choose_schedule(parallel, study_load(language), on_mesh=on_mesh)
    if schedule != Schedule():  # each run then has one device
        language.mesh = None
        language.require_memory()
    plan, start = language.plan, language.start
    data = list({id(each.data): each.data for each in language.designs.values()}.values())
    reads = [
        config,
        code,
        *(file for each in data for file in each.files()),
        *(start.origin.files if start else ()),
    ]
    names = TABLES + gating.TABLES if plan.classifiers else TABLES
    with start_job(record, run, tables=names, reads=reads) as job, closing(logs):
        toys = plan.classifiers and gating.run_gating(
            plan.classifiers, seed, plan.extend_search, parallel, job
        )
        tables, notes, crash = run_language_study(language, schedule, logs, job)
        notes = study_report.notes(tables, from_scratch=start is None) + left_out + notes
        if toys:
            tables, notes = _joined({"classifiers": toys[0], "language": tables}), toys[1] + notes
        _remove_earlier_tables(job.storage())
        subject = listed(
            list(dict.fromkeys(each.name if language.trains else each.scored_name for each in data))
        )
        subject = f"{start.name} with {subject}" if start else subject
        result = job.finish(gating_report if toys else study_report, subject, tables, notes)
        if crash:
            job.record["complete"] = False
            job.storage().save_record()
            raise HeadwiseError(
                f"{crash}. The other arms' tables and report are in {result.folder}; once that is mended, "
                "the same command runs what is missing"
            )
        return result


def _prepare(
    title: str, base: Path, run: RunOptions, mesh: MeshSpec, code: Code, content: dict[str, Any]
) -> tuple[LanguageStudy, Record]:
    """Checks the definition and the memory, and describes the run."""
    plan = validated(StudyConfig, content, title)
    with naming(title):
        language = LanguageStudy(plan, base, run.seed, mesh, code)
    language.require_memory()
    language.keep_stored_head()
    order = [arm.name for arm in language.arms]  # the first is the baseline
    options = plan.model_dump(exclude=_UNRECORDED) | {"order": order} | head_option(language.start)
    shelf = language.shelf
    inputs = {"text": (shelf.shared.name, shelf.shared_identity)}
    record = describe_run("study", config_origin(title, language.start, language.mesh), run, options, inputs)
    own_data = {name: each.data for name, each in language.designs.items() if each.data is not shelf.shared}
    record[CORRECTIONS] = sorted({why for each in language.designs.values() for why in each.data.corrections})
    record[UNUSED] = sorted(set.intersection(*(set(each.unused) for each in language.designs.values())))
    return language, record | {
        "arm_inputs": {name: digest(each.identity()) for name, each in own_data.items()}
    }


def _remove_earlier_tables(folder: RunFolder) -> None:
    """The folder may have held this study with other measures, whose tables would now mislead."""
    folder.remove("figures")
    for name in [name for name in folder.record["files"] if name.endswith(".csv") and "/" not in name]:
        folder.remove(name)


def _joined(parts: dict[str, dict[str, pd.DataFrame]]) -> dict[str, pd.DataFrame]:
    """Returns both parts' tables. A table that both have gets the column `part`."""
    first, second = parts.values()
    joined = first | second
    for name in first.keys() & second.keys():
        joined[name] = pd.concat(
            [each[name].assign(part=part) for part, each in parts.items()], ignore_index=True
        )
    return joined


def _paths(given: Any) -> list[str]:
    return [
        str(Path(each).expanduser().absolute())
        for each in ([given] if isinstance(given, str | os.PathLike) else given)
    ]
