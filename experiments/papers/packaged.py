"""Reads the study that the options choose: a packaged preset, the user's config, or one over the other."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...models.errors import HeadwiseError, parse_choice
from ...weights.files.supplied_code import read_code
from ..inputs.configs import FORMAT, read_config
from ..inputs.files import DATA
from ..studies.definition import overlaid
from ..studies.study import Definition
from ..training.command import TrainingOptions
from .command import STUDIES, Pooling, StudyChoice
from .gating.settings import WithClassifiers
from .gating.study import CLASSIFIERS
from .kv_sharing.latent_arm import without_impossible_latent_arm
from .kv_sharing.pooling import with_pooling

PRESETS = ("quick", "cpu", "full", "verdict")  # a study need not have all


def packaged(name: str, preset: str, *, has_texts: bool = False) -> dict[str, Any]:
    """A preset's table `on_task` holds what suits only its own task, and not the user's text."""
    content = read_config(DATA / "studies" / f"{name}.toml")[1]
    del content[FORMAT]  # a packaged study always has today's defaults
    presets = content.pop("presets")
    chosen = presets[parse_choice(preset, "preset", [each for each in PRESETS if each in presets])]
    on_task = chosen.pop("on_task", {})
    return overlaid(overlaid(content, chosen), {} if has_texts else on_task)


def read_study(
    choice: StudyChoice, pooling: Pooling, options: TrainingOptions
) -> tuple[Definition, TrainingOptions]:
    """Also returns the options, with the user's code read, so that it is run only once."""
    title, content, base = _chosen(choice, pooled=pooling.pool is not None)
    content, notes = without_impossible_latent_arm(content) if choice.name else (content, [])
    options = replace(options, code=read_code(options.code))
    if not isinstance(content.setdefault("data", {}), dict):
        raise HeadwiseError(f"{title}: data must be a table")
    texts = {"files": choice.texts, "held_out": choice.held_out}
    content = overlaid(content, {"data": {key: _paths(given) for key, given in texts.items() if given}})
    content = with_pooling(content, pooling, options.code)
    if choice.name and not content["data"].keys() & {"task", "files", "tokens", "held_out"}:
        raise HeadwiseError(f"{title} trains on text; give it with --texts")
    addition = None if content.get("classifiers") is None else CLASSIFIERS
    return Definition(title, content, base, bool(choice.name), notes, WithClassifiers, addition), options


def _paths(given: Any) -> list[str]:
    paths = [given] if isinstance(given, str | os.PathLike) else given
    return [str(Path(each).expanduser().absolute()) for each in paths]


def _chosen(choice: StudyChoice, *, pooled: bool) -> tuple[str, dict[str, Any], Path]:
    """Returns the study's title, its content, and the folder from which its paths count."""
    name, preset, config = choice.name, choice.preset, choice.config
    if pooled and name != "kv-sharing":
        raise HeadwiseError("--pool belongs to the study kv-sharing")
    if name is None:
        if config is None or preset is not None:
            raise HeadwiseError(
                f"name a study ({', '.join(STUDIES)}), or give --config FILE without --preset"
            )
        return read_config(config)
    if str(name).endswith(".toml"):
        raise HeadwiseError(f"a study in a file is given with --config, as in --config {name}")
    parse_choice(name, "study", STUDIES)
    preset = preset or PRESETS[0]
    title, changes, base = (f"{name} {preset}", {}, Path()) if config is None else read_config(config)
    data = changes.get("data")
    has_texts = bool(choice.texts or (isinstance(data, dict) and data.keys() & {"files", "tokens"}))
    content = packaged("kv-pooling" if pooled else name, preset, has_texts=has_texts)
    return title, overlaid(content, changes), base
