"""Brings a stored run up to today's format, so that no other code knows of earlier releases."""

import io
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...weights.files.hub import file_digest
from ..inputs.configs import flat, merged, nested
from . import parts

Record = dict[str, Any]

FORMAT_VERSION = 2

_OF_TRAINING = {
    "data.token_type": "uint16",
    "data.strict_split": False,
    "training.optimiser": "adamw",
    "training.initialisation": "fixed",
    "training.parametrisation": "standard",
    "training.base_width": 64,
    "training.base_layers": 2,
    "training.distil": 0.0,
    "training.schedule": "cosine",
    "training.decay_share": 0.2,
    "training.choice_bias_rate": 0.001,
}
_OF_A_MERGE = {"kv_method": "mean", "calibration_tokens": 8192, "calibration_repeats": 0.0}
# By command: each option that is newer than some stored runs, or whose default has changed, with the value
# that those runs had. One whose value was None needs no line.
EARLIER_VALUES: dict[str, dict[str, Any]] = {
    "train": _OF_TRAINING | flat(_OF_A_MERGE, "architecture.") | {"measures": [], "ablate_layer": 0},
    "study": _OF_TRAINING | flat(_OF_A_MERGE, "model.") | {"extend_search": 0},
}
# In a migrated record: why the same input may give other tokens today. It explains a refusal.
READ_OTHERWISE = "read_otherwise"
_IN_TRAINING = (
    "special tokens in the text are now read as those tokens, token files as their index or header says, "
    "and no marker of a chat's turns opens or ends a document"
)
_IN_ANALYSES = (
    "special tokens in a text are now read as those tokens (--literal spells them out), and added tokens "
    "and a prompt's spaces count"
)
# By command, how the table that release 0.1.0 wrote first begins.
_FIRST_HEADERS = {
    "redundancy": b"site,text,layer,",
    "routing": b"text,layer,length,",
    "surprisal": b"text,position,word,",
    "garden-path": b"item,type,cost,",
    "curvature": b"text,plane,layer,",
    "compare": b"claim,statement,",
    "train": b"step,tokens,",
    "study": b"arm,seed,",
}


def config_key(option: str) -> str:
    """Returns the config's name for an option. `train` records the table `model` as `architecture`."""
    table, dot, rest = option.partition(".")
    return f"model{dot}{rest}" if table == "architecture" else option


def migrate(path: Path, record: Record) -> Record:
    """Returns the record of the folder `path` as today's headwise would have written it."""
    earlier = EARLIER_VALUES.get(record["command"], {})
    if record["headwise_run_format"] == 1:
        release = record["versions"]["headwise"]
        if release == "0.1.0":
            record = _with_config_keys(_with_checksums(path, record), earlier)
        if release in ("0.1.0", "0.2.0"):
            record[READ_OTHERWISE] = _IN_TRAINING if record["command"] in parts.ARE_DATA else _IN_ANALYSES
        # Release 0.1.0 kept no checksum of a learned tokenizer, and a release that resumed it added none.
        if (name := "data/tokenizer.json") in record["files"] and (path / name).is_file():
            record["sha256"].setdefault(name, file_digest(path / name))
        record[parts.CACHE] = 0
    return record | {"options": merged(nested(earlier), record["options"])}


def _with_config_keys(record: Record, defaults: dict[str, Any]) -> Record:
    """Release 0.1.0 did not list what a config set, so all counts as set but the `defaults` that it had."""
    chosen = flat(record["options"]).items()
    keys = [config_key(name) for name, value in chosen if name not in defaults or value != defaults[name]]
    return {"config_keys": keys} | record


def _with_checksums(path: Path, record: Record) -> Record:
    """Release 0.1.0 kept no checksums, and listed its tables and figures before it wrote them."""
    present = [name for name in record["files"] if (path / name).is_file()]
    outputs = [name for name in present if "/" not in name or name.startswith("figures/")]
    if not record.get("complete") and not _wrote_its_first_table(path, record):
        present, outputs = [name for name in present if name not in outputs], []
    return {"sha256": {name: file_digest(path / name) for name in outputs}} | record | {"files": present}


def _wrote_its_first_table(path: Path, record: Record) -> bool:
    if not record["files"] or not (first := path / record["files"][0]).is_file():
        return False
    header = _FIRST_HEADERS.get(record["command"], b"")
    with first.open("rb") as stream:
        return stream.read(len(header)) == header


def migrate_parts(path: Path, record: Record) -> None:
    """Rewrites the parts that are data, for the run that is about to resume from `record`."""
    if record["headwise_run_format"] > 1 or record["command"] not in parts.ARE_DATA:
        return
    folder = path / parts.FOLDER
    for file in sorted(folder.glob("*.npy")):
        if (stored := _without_checksum(file)) is not None:
            is_outcome = record["command"] == "study"  # those had no version
            parts.write(file, parts.as_array({"version": 1} | stored if is_outcome else stored))
    if record["command"] == "study":
        _add_curves(folder)
        _add_looks(path, record)


def _without_checksum(file: Path) -> Any:
    """Returns what the part holds if it ends with its array, as those of release 0.1.0 do."""
    stream = io.BytesIO(file.read_bytes())
    with suppress(Exception):  # NumPy raises many types for a damaged header
        stored = json.loads(np.load(stream, allow_pickle=False).tobytes())
        return None if stream.read() else stored
    return None


def _add_curves(folder: Path) -> None:
    """A run that release 0.1.0 trained has its curve only in its outcome: as a table, or later as rows."""
    for file in sorted(folder.glob("training-*.npy")):
        target, array = file.with_name(file.name.replace("training", "curves", 1)), parts.read(file)
        if array is not None and not target.exists():
            outcome = json.loads(array.tobytes())
            columns = outcome["tables"].get("curves", {}).items()
            table = pd.DataFrame({name: pd.Series(cells, dtype=kind) for name, (kind, cells) in columns})
            if rows := outcome.get("rows") or table.to_dict("records"):
                parts.write(target, parts.as_array(rows))


def _add_looks(path: Path, record: Record) -> None:
    """Up to release 0.2.0 a study kept no list of its looks, but its tables show the last one."""
    if "runs.csv" in record["files"] and (path / "runs.csv").is_file():
        runs = pd.read_csv(path / "runs.csv")
        for kind, rows in (runs if "part" in runs else runs.assign(part="language")).groupby("part"):
            file, seeds = path / parts.FOLDER / f"looks-{kind}.npy", rows.seed.nunique()
            if seeds > 1 and not file.exists():
                parts.write(file, parts.as_array([seeds]))
