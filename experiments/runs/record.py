"""Reads `run.json`, and tells whether it describes the run that is about to start."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ...models.errors import HeadwiseError

Record = dict[str, Any]

RECORD_FILE = "run.json"
FORMAT_VERSION = 1
FROM_SCRATCH = "trained from scratch"  # the `model_revision` of a run that starts from no model
# Two runs that agree in these are the same run.
IDENTITY = ("command", "options", "model_revision", "input_hashes", "seed")


class DifferentRun(HeadwiseError):
    """The folder holds another run. The first argument is the message without the advice."""

    def __init__(self, message: str, advice: str) -> None:
        super().__init__(message, advice)

    def __str__(self) -> str:
        return "; ".join(self.args)


def read_record(path: Path) -> Record | None:
    """The record of the run in the folder `path`, if there is one."""
    if not os.path.lexists(path / RECORD_FILE):
        return None
    try:
        record = json.loads((path / RECORD_FILE).read_bytes())
        version = int(record["headwise_run_format"])
        if version > FORMAT_VERSION:
            raise HeadwiseError(
                f"{path} was written by a newer headwise (format {version}); upgrade to use it"
            )
        inside = all(
            (path / name).parent.resolve().is_relative_to(path.resolve()) for name in record["files"]
        )
        if inside and isinstance(record["command"], str) and isinstance(record.get("sha256", {}), dict):
            return record
    except HeadwiseError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        pass
    raise HeadwiseError(
        f"{path / RECORD_FILE} is damaged or is not headwise's; move it, or choose another --out"
    )


def _difference(key: str, was: Any, now: Any) -> tuple[str, Any, Any] | None:
    """The first value that differs, with its name. An absent key is one without a value."""
    if key == "input_hashes" or not (isinstance(was, dict) and isinstance(now, dict)):
        return None if was == now else (key, was, now)
    return next(filter(None, (_difference(name, was.get(name), now.get(name)) for name in now | was)), None)


def refuse_different(path: Path, earlier: Record, record: Record, *, holds_weights: bool) -> None:
    for key, was, now in filter(None, (_difference(key, earlier.get(key), record[key]) for key in IDENTITY)):
        if key in ("input_hashes", "model_revision"):
            change = f"its {key.replace('_', ' ')} changed"
        else:
            change = f"{key} was {was!s:.80}, now {now!s:.80}"
        advice = "add --overwrite or choose another --out"
        if holds_weights:
            advice = "choose another --out, or add --overwrite, which deletes the weights trained there"
        same_name = earlier.get("model") == record.get("model")
        if key == "model_revision" and same_name and re.fullmatch(r"[0-9a-f]{40}", str(was)):
            advice = f"resume it at revision {was}, {advice}"
        raise DifferentRun(f"{path} holds a different run ({change})", advice)
