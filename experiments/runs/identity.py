"""What makes two runs the same, in a way that outlasts new settings and new defaults."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

from ...models.errors import HeadwiseError
from ...weights.files.hosts import on_first
from ..inputs.configs import merged
from . import growth
from .record import Record, read_record

T = TypeVar("T")
Config = dict[str, Any]
Key = tuple[str, ...]  # the path to a value in nested tables

# Each setting that is newer than release 0.1.0, or whose default has changed since, with the value that
# reproduces that release. A name is the command and the path in the record's options; `*` is any one part.
RELEASE_VALUES: dict[str, object] = {
    "*.output_head": None,  # the release dropped the stored head of a model that is marked as tied
    "*.data.token_type": "uint16",
    "*.data.loss_on": None,
    "*.data.test_share": None,
    "*.data.strict_split": False,
    "*.training.optimiser": "adamw",
    "*.training.initialisation": "fixed",
    "*.training.parametrisation": "standard",
    "*.training.base_width": 64,
    "*.training.base_layers": 2,
    "*.training.measure_every": None,
    "*.training.keep_every": None,
    "*.training.distil": 0.0,
    "*.training.choice_bias_rate": 0.001,
    "train.measures": [],
    "train.ablate_layer": 0,
    "study.minimal_pairs": None,
    "study.extend_search": 0,
    "study.primary": "loss",
    "study.margin": None,
    "study.half_width": None,
    "study.max_seeds": 40,
    "study.arms.*.same_loss_as": None,
    **{
        f"study.{arm}.{key}": value
        for arm in ("arms.*", "factors.*.*")
        for key, value in {"data": {}, "training": {}, "learning_rates": [], "draws": 0}.items()
    },
}
# Two runs that agree in these are the same run.
IDENTITY = ("command", "options", "model_revision", "input_hashes", "seed")
# In a record: why an earlier release read the same inputs otherwise. They explain a conflict, and cause none.
CORRECTIONS = "corrections"
UNUSED = "unused_keys"  # in a record: the keys of a config that do nothing in its run
_UNLISTED = object()


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _release_value(key: Key, default: object = _UNLISTED) -> object:
    for name, value in RELEASE_VALUES.items():
        parts = name.split(".")
        if len(parts) == len(key) and all(part in ("*", each) for part, each in zip(parts, key, strict=True)):
            return value
    return default


def _without_release_values(table: dict[str, Any], key: Key) -> dict[str, Any]:
    return {
        name: _without_release_values(value, (*key, name)) if isinstance(value, dict) else value
        for name, value in table.items()
        if value != _release_value((*key, name))
    }


def differences(earlier: Record, record: Record) -> Iterator[tuple[Key, Any, Any]]:
    """Yields where two runs' identities differ, with the earlier value and the present one.

    An option that a record lacks has its value from `RELEASE_VALUES`, or else None. In a model's table,
    None is a choice of its own: `rotary=None` turns off what is on by default.
    """

    def within(key: Key, was: Any, now: Any) -> Iterator[tuple[Key, Any, Any]]:
        if key[0] == "options" and isinstance(was, dict) and isinstance(now, dict):
            for name in now | was:
                unset = "not set" if {"model", "architecture"} & set(key) else None
                absent = _release_value((record["command"], *key[1:], name), unset)
                yield from within((*key, name), was.get(name, absent), now.get(name, absent))
        elif was != now:
            yield key, was, now

    for name in IDENTITY:
        yield from within((name,), earlier.get(name), record[name])


def _config_key(option: Sequence[str]) -> str:
    """Returns the config's name for a path in a record's options. `train` records `model` by another."""
    return re.sub(r"^architecture\b", "model", ".".join(option))


def conflicts(earlier: Record, record: Record) -> Iterator[tuple[Key, Any, Any]]:
    """Yields the `differences` that keep a run from using the earlier one's work. A study may grow."""
    for difference in differences(earlier, record):
        key = difference[0]
        if not growth.is_free(record["command"], key) and _config_key(key[1:]) not in record.get(UNUSED, []):
            yield difference
    arms = growth.arm_definitions(earlier)
    for name, now in growth.arm_definitions(record).items():
        if (was := arms.get(name, now)) != now:
            part = next(part for part in now | was if was.get(part) != now.get(part))
            yield ("arms", f"arm {name}: {part}"), was.get(part, "not set"), now.get(part, "not set")


def _continues(earlier: Record, record: Record, out: Any) -> bool:
    """Whether the run belongs in the earlier one's folder. It takes a default one only if it adds to it."""
    return not any(conflicts(earlier, record)) and (out is not True or growth.contains(record, earlier))


def slug(name: str) -> str:
    """Returns a model's or a file's name in a form that can be part of a folder's name."""
    return re.sub(r"[^\w.]+", "-", Path(name).name or "model")[:60]


def _stored_runs(record: Record, out: Any) -> dict[Path, Record]:
    """Returns the run in `out`, or for True those in the default folders of the same command and name."""
    pattern, runs = f"{record['command']}-{slug(record['model'])}-{'[0-9a-f]' * 8}", {}
    for path in sorted(Path("runs").glob(pattern)) if out is True else [Path(out).expanduser()]:
        with suppress(HeadwiseError):  # a damaged record is refused only if its folder is taken
            if stored := read_record(path):
                runs[path] = stored
    return runs


def default_folder(record: Record) -> Path:
    """Names the folder after the run's identity, without the settings that have their release values.

    A run that began under another name, before a default changed or before it grew, keeps its folder.
    """
    identity = record | {"options": _without_release_values(record["options"], (record["command"],))}
    suffix = digest([identity[name] for name in IDENTITY])[:8]
    path = Path("runs", f"{record['command']}-{slug(record['model'])}-{suffix}")
    stored = {} if path.exists() else _stored_runs(record, True)
    return next((each for each in stored if _continues(stored[each], record, True)), path)


def _config_keys(config: Config, prefix: str = "") -> Iterator[str]:
    for name, value in config.items():
        yield from _config_keys(value, f"{prefix}{name}.") if isinstance(value, dict) else [f"{prefix}{name}"]


def _filled(config: Config, earlier: Record, record: Record) -> Config:
    """Adds to `config` the keys that it omits and that had other defaults when the `earlier` run began.

    A value that the earlier config chose is no default: to leave it out is to ask for another run.
    """
    for (_, *path), was, _ in differences(earlier, record):
        if (released := _release_value((record["command"], *path))) is _UNLISTED or path[0] in (
            "arms",
            "factors",
        ):
            continue
        name, chosen = _config_key(path), earlier.get("config_keys")  # release 0.1.0 did not list them
        if name not in record["config_keys"] and (was == released if chosen is None else name not in chosen):
            config = merged(config, reduce(lambda inner, outer: {outer: inner}, name.split(".")[::-1], was))
    return config


def with_stored_defaults(
    prepare: Callable[[Config], tuple[T, Record]], config: Config, out: Any, overwrite: bool
) -> tuple[T, Record]:
    """Returns `prepare(config)`, which checks a config and describes its run.

    If a stored run is this one but for defaults that have changed since, its values fill the config first.
    """
    keys = {"config_keys": sorted(_config_keys(config))}
    prepared, record = prepare(config)
    record |= keys
    stored = [] if overwrite else on_first(lambda: list(_stored_runs(record, out).values()))
    if any(_continues(earlier, record, out) for earlier in stored):
        return prepared, record
    for earlier in stored:
        if (filled := _filled(config, earlier, record)) is not config:
            with suppress(HeadwiseError):  # those defaults do not suit this config, so it is another run
                as_begun, begun_record = prepare(filled)
                if _continues(earlier, begun_record, out):
                    return as_begun, begun_record | keys
    return prepared, record


class DifferentRun(HeadwiseError):
    """The folder holds another run. The first argument is the message without the advice."""

    def __str__(self) -> str:
        return "; ".join(self.args)


def _reasons(name: str, was: object, corrections: list[str]) -> list[str]:
    """Says why an earlier release's run may differ in `name`, although the user has changed nothing."""
    if "(code " in str(was):
        return ["the code has changed, or it reads something that the earlier fingerprint missed"]
    if not corrections and name.endswith(("input_hashes", ": input")):
        return ["if the file is the same, its tokens differ: added tokens and a prompt's spaces now count"]
    return corrections


def refuse_different(path: Path, earlier: Record, record: Record, *, holds_weights: bool) -> None:
    def is_a_new_default(conflict: tuple[Key, Any, Any]) -> bool:
        """Alone it would have been filled in, so another conflict is the cause."""
        (_, *path), was, _ = conflict
        is_chosen = _config_key(path) in record.get("config_keys", ())
        return was == _release_value((record["command"], *path)) and not is_chosen

    for (*within, name), was, now in sorted(conflicts(earlier, record), key=is_a_new_default):
        then, present = earlier.get("bos_token"), record.get("bos_token")
        is_bos = name == "input_hashes" and then and present and then != present
        if is_bos:
            change = f"its BOS was {then}, now {present}; --bos-token chooses one"
        elif name in ("input_hashes", "model_revision"):
            change = f"its {name.replace('_', ' ')} changed"
        else:
            change = f"{name} was {was!s:.80}, now {now!s:.80}"
        if CORRECTIONS in record and CORRECTIONS not in earlier:  # it is of a release before those
            reasons = record[CORRECTIONS] if is_bos else _reasons(name, was, record[CORRECTIONS])
            change = "; ".join([change, *reasons])
        advice = "add --overwrite or choose another --out"
        if holds_weights:
            advice = "choose another --out, or add --overwrite, which deletes the weights trained there"
        if within == ["arms"]:
            advice = "give the changed arm another name, which keeps the runs of the others"
        same_name = earlier.get("model") == record.get("model")
        if name == "model_revision" and same_name and re.fullmatch(r"[0-9a-f]{40}", str(was)):
            advice = f"resume it at revision {was}, {advice}"
        raise DifferentRun(f"{path} holds a different run ({change})", advice)
