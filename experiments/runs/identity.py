"""What makes two runs the same, in a way that outlasts new settings and new defaults."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...models.errors import HeadwiseError
from .record import Record

Key = tuple[str, ...]  # the path to a value in nested tables

# Each setting that is newer than release 0.1.0, or whose default has changed since, with the value that
# reproduces that release. A name is the command and the path in the record's options; `*` is any one part.
RELEASE_VALUES: dict[str, object] = {
    "*.output_head": None,  # the release dropped the stored head of a model that is marked as tied
}
# Two runs that agree in these are the same run.
IDENTITY = ("command", "options", "model_revision", "input_hashes", "seed")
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


def identity_digest(record: Record) -> str:
    """Leaves out each setting that has its value from `RELEASE_VALUES`, so a new one renames no folder."""
    essential = record | {"options": _without_release_values(record["options"], (record["command"],))}
    return digest([essential[name] for name in IDENTITY])


def differences(earlier: Record, record: Record) -> Iterator[tuple[Key, Any, Any]]:
    """Yields where two runs' identities differ, with the earlier value and the present one.

    An option that a record lacks has its value from `RELEASE_VALUES`, or else None.
    """

    def within(key: Key, was: Any, now: Any) -> Iterator[tuple[Key, Any, Any]]:
        if key[0] == "options" and isinstance(was, dict) and isinstance(now, dict):
            for name in now | was:
                absent = _release_value((record["command"], *key[1:], name), None)
                yield from within((*key, name), was.get(name, absent), now.get(name, absent))
        elif was != now:
            yield key, was, now

    for name in IDENTITY:
        yield from within((name,), earlier.get(name), record[name])


def config_keys(config: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yields the dotted name of each value that a config sets."""
    for name, value in config.items():
        yield from config_keys(value, f"{prefix}{name}.") if isinstance(value, dict) else [f"{prefix}{name}"]


def earlier_defaults(earlier: Record, record: Record) -> Iterator[tuple[Key, Any]]:
    """Yields each key that `record`'s config omits and that had another default in `earlier`, with that.

    A value that the earlier config chose is no default: to leave it out is to ask for another run.
    """
    for (section, *path), was, _ in differences(earlier, record):
        released = _release_value((record["command"], *path))
        if section != "options" or released is _UNLISTED:
            continue
        key = ("model" if path[0] == "architecture" else path[0], *path[1:])  # `train` records it so
        name, chosen = ".".join(key), earlier.get("config_keys")  # release 0.1.0 did not list them
        if name not in record["config_keys"] and (was == released if chosen is None else name not in chosen):
            yield key, was


class DifferentRun(HeadwiseError):
    """The folder holds another run. The first argument is the message without the advice."""

    def __str__(self) -> str:
        return "; ".join(self.args)


def refuse_different(path: Path, earlier: Record, record: Record, *, holds_weights: bool) -> None:
    for (*_, name), was, now in differences(earlier, record):
        if name in ("input_hashes", "model_revision"):
            change = f"its {name.replace('_', ' ')} changed"
        else:
            change = f"{name} was {was!s:.80}, now {now!s:.80}"
        advice = "add --overwrite or choose another --out"
        if holds_weights:
            advice = "choose another --out, or add --overwrite, which deletes the weights trained there"
        same_name = earlier.get("model") == record.get("model")
        if name == "model_revision" and same_name and re.fullmatch(r"[0-9a-f]{40}", str(was)):
            advice = f"resume it at revision {was}, {advice}"
        raise DifferentRun(f"{path} holds a different run ({change})", advice)
