"""`headwise study`: from options to a definition, and from its runs to a result."""

import os
import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import pandas as pd

from ...models.errors import HeadwiseError
from ...models.mesh import MeshSpec
from ...weights.checkpoint import ModelName, open_checkpoint
from ..inputs.configs import ConfigSource, merged, validated
from ..runs.job import Configured, Out, RunOptions, start_job
from ..runs.result import Result
from ..training.architecture import head_option
from . import gating, gating_report
from . import report as study_report
from .definition import StudyConfig, overlaid, read_definition
from .language import TABLES, LanguageStudy

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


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
    plan = validated(StudyConfig, content, title)
    run = RunOptions(plan.seed if seed is None else seed, precision, out or True, overwrite, progress)
    try:
        language = LanguageStudy(plan, base, run.seed, mesh)
    except HeadwiseError as error:
        raise HeadwiseError(f"{title}: {error}") from None
    for arm, own in language.configs.items() if name == "kv-sharing" else ():
        if (named := re.match(r"ratio-(\d+)", arm)) and int(named[1]) != own.kv_ratio:
            raise HeadwiseError(
                f"{title}: arm {arm} would have a KV ratio of {own.kv_ratio}; give [arms] of your own"
            )
    language.require_memory()
    language.keep_stored_head()

    options = plan.model_dump(
        exclude={"seed": True, "data": {"files", "held_out", "tokenizer"}, "training": {"shard_state"}}
    )
    options["model"].pop("from", None)
    options["order"] = [arm.name for arm in language.arms]  # the first is the baseline
    options |= head_option(language.start)
    data = language.data
    inputs, names = {"text": (data.name, data.identity())}, TABLES + gating.TABLES * bool(plan.classifiers)
    with start_job(
        "study",
        Configured(title, language.start, language.mesh),
        run,
        options=options,
        inputs=inputs,
        tables=names,
        reads=[config, *data.files()],
    ) as job:
        toys = plan.classifiers and gating.run_gating(plan.classifiers, run.seed, job)
        tables, notes = language.run(job)
        notes = study_report.notes(tables, from_scratch=language.start is None) + notes
        if toys:
            tables, notes = _joined({"classifiers": toys[0], "language": tables}), toys[1] + notes
        report = gating_report if toys else study_report
        return job.finish(
            finding=report.finding(
                f"{language.start.name} with {data.name}" if language.start else data.name, tables
            ),
            tables=tables,
            overview=report.overview(tables),
            notes=notes,
            sections=report.sections,
        )


def _joined(parts: dict[str, dict[str, pd.DataFrame]]) -> dict[str, pd.DataFrame]:
    """A table that both parts have gets the column `part`."""
    first, second = parts.values()
    shared = (name for name in first if name in second)
    return (
        first
        | second
        | {
            name: pd.concat([own[name].assign(part=part) for part, own in parts.items()], ignore_index=True)
            for name in shared
        }
    )


def _paths(given: Any) -> list[str]:
    return [
        str(Path(each).expanduser().absolute())
        for each in ([given] if isinstance(given, str | os.PathLike) else given)
    ]


def _pooling(content: dict[str, Any], model: ModelName, revision: str | None, uptrain: int) -> dict[str, Any]:
    """An arm for each KV ratio that pooling can give. The first is the model as it is."""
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
