"""`headwise study`: from options to a definition, and from its runs to a result."""

import os
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import pandas as pd

from ...models.errors import HeadwiseError
from ...models.mesh import MeshSpec
from ...weights.checkpoint import ModelName, open_checkpoint
from ..inputs.configs import ConfigSource, merged, naming, validated
from ..runs.identity import with_stored_defaults
from ..runs.job import Out, RunOptions, describe_run, start_job
from ..runs.record import Record
from ..runs.result import Result
from ..runs.subject import config_origin
from ..training.architecture import head_option
from . import gating, gating_report
from . import report as study_report
from .definition import StudyConfig, overlaid, read_definition
from .language import TABLES, LanguageStudy

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
# Left out of a run's options: the inputs and the seed have keys of their own, and the rest changes no result.
_UNRECORDED: dict[str, Any] = {
    "seed": True,
    "model": {"from"},
    "data": {"files", "held_out", "tokenizer"},
    "training": {"shard_state"},
    "arms": {"__all__": {"kv_ratio"}},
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
    revision: str | None = None,
    seed: int | None = None,
    precision: str = "highest",
    mesh: MeshSpec = None,
    out: Out = True,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Runs a packaged study at the size `preset`, or the study in `config`, a TOML file or a dict.

    With both, `config` holds changes to the packaged study. `texts` and `held_out` are plain text
    files or folders. `pool` is a MODEL for `kv-sharing` to pool and then train for `uptrain` steps.
    """
    title, content, base = read_definition(name, preset, config, pool is not None)
    paths = {key: _paths(given) for key, given in (("files", texts), ("held_out", held_out)) if given}
    if not isinstance(content.setdefault("data", {}), dict):
        raise HeadwiseError(f"{title}: data must be a table")
    content = overlaid(content, {"data": paths})
    if pool is not None:
        content = _pooling(content, pool, revision, uptrain)
    elif uptrain or revision:
        raise HeadwiseError("--uptrain and --revision go with --pool MODEL")
    if name and not content["data"].keys() & {"task", "files", "held_out"}:
        raise HeadwiseError(f"{title} trains on text; give it with --texts")
    seed = validated(StudyConfig, content, title).seed if seed is None else seed
    run = RunOptions(seed, precision, out or True, overwrite, progress)
    language, record = with_stored_defaults(
        partial(_prepare, title, base, run, mesh), content, run.out, overwrite
    )
    classifiers, start, data = language.plan.classifiers, language.start, language.data
    reads = [config, *data.files(), *(start.origin.files if start else ())]
    with start_job(record, run, tables=TABLES + gating.TABLES if classifiers else TABLES, reads=reads) as job:
        toys = classifiers and gating.run_gating(classifiers, seed, job)
        tables, notes = language.run(job)
        notes = study_report.notes(tables, from_scratch=start is None) + notes
        if toys:
            tables, notes = _joined({"classifiers": toys[0], "language": tables}), toys[1] + notes
        subject = f"{start.name} with {data.name}" if start else data.name
        return job.finish(gating_report if toys else study_report, subject, tables, notes)


def _prepare(
    title: str, base: Path, run: RunOptions, mesh: MeshSpec, content: dict[str, Any]
) -> tuple[LanguageStudy, Record]:
    """Checks the definition and the memory, and describes the run."""
    plan = validated(StudyConfig, content, title)
    with naming(title):
        language = LanguageStudy(plan, base, run.seed, mesh)
    language.require_memory()
    language.keep_stored_head()
    order = [arm.name for arm in language.arms]  # the first is the baseline
    options = plan.model_dump(exclude=_UNRECORDED) | {"order": order} | head_option(language.start)
    inputs = {"text": (language.data.name, language.data.identity())}
    return language, describe_run(
        "study", config_origin(title, language.start, language.mesh), run, options, inputs
    )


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


def _pooling(content: dict[str, Any], model: ModelName, revision: str | None, uptrain: int) -> dict[str, Any]:
    """Adds an arm for each KV ratio that pooling can give. The first is the model as it is."""
    config = open_checkpoint(model, revision).config
    counts = [count for count in range(config.kv_heads, 0, -1) if config.kv_heads % count == 0]
    if len(counts) == 1:
        raise HeadwiseError(f"{model} has one KV head, so there is nothing to pool")
    data = {"length": min(content["data"]["length"], config.context)}
    if not content["data"].keys() & {"task", "files"}:
        if uptrain:
            raise HeadwiseError("--uptrain needs text to train on; give it with --texts")
        packaged = str(files("headwise.experiments") / "data" / "texts.txt")
        data["held_out"] = content["data"].get("held_out", packaged)
    start = {"from": _paths(model)[0] if os.path.isdir(os.path.expanduser(model)) else os.fspath(model)}
    arms = {f"ratio-{config.heads // count}": {"model": {"kv_heads": count}} for count in counts}
    changes = {
        "model": start | ({"revision": revision} if revision else {}),
        "data": data,
        "training": {"steps": uptrain},
    }
    return {"arms": arms} | merged(content, changes)
