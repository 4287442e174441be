"""headwise's own model folder: `headwise.json`, the parameters under `weights/`, and a tokenizer."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..models.config import ModelConfig
from ..models.decoder import Decoder, parameters
from ..models.errors import HeadwiseError
from .hub import file_digest
from .translation import validate_config

FORMAT_VERSION = 1
RECORD, WEIGHTS = "headwise.json", "weights"
_COMMIT_NOTE = "commit_success.txt"  # Orbax's; it holds only the path at the time of saving


def _checkpointer(model: Decoder) -> Any:
    import orbax.checkpoint as ocp  # takes a second, which only these folders should cost

    # Orbax would otherwise hold a second copy of every tensor at once.
    in_flight = 1 + math.ceil(4 * max(leaf.size for leaf in jax.tree.leaves(model)) / 1e9)
    return ocp.Checkpointer(
        ocp.PyTreeCheckpointHandler(save_concurrent_gb=in_flight, restore_concurrent_gb=in_flight)
    )


def write_orbax(model: Decoder, folder: Path) -> None:
    # A flat tree of host arrays with string keys opens on any number of devices.
    tree = {name: np.asarray(each[...]) for name, each in parameters(model).items()}
    with _checkpointer(model) as checkpointer:
        checkpointer.save(folder.resolve() / WEIGHTS, tree)
    record = {
        "headwise_model_format": FORMAT_VERSION,
        "dtype": model.unembedding.dtype.name,
        "config": asdict(model.config),
        "sha256": {
            file.relative_to(folder).as_posix(): file_digest(file)
            for file in sorted((folder / WEIGHTS).rglob("*"))
            if file.is_file() and file.name != _COMMIT_NOTE
        },
    }
    (folder / RECORD).write_text(json.dumps(record, indent=2) + "\n")


def read_record(record: dict[str, Any]) -> ModelConfig:
    version = record.get("headwise_model_format")
    if not isinstance(version, int):
        raise HeadwiseError("it lacks headwise_model_format")
    if version > FORMAT_VERSION:
        raise HeadwiseError(
            f"it has format {version}, and this headwise reads up to {FORMAT_VERSION}; upgrade"
        )
    if not all(isinstance(record.get(key), dict) for key in ("config", "sha256")):
        raise HeadwiseError("it lacks config or sha256")
    return validate_config(record["config"])


def read_orbax(record: dict[str, Any], folder: Path) -> Decoder:
    # Orbax can read altered bytes as other weights, and leaves reads running when one fails.
    for name, digest in record["sha256"].items():
        if not (folder / name).is_file() or file_digest(folder / name) != digest:
            raise HeadwiseError(f"{name} is missing, truncated or damaged")
    model = Decoder(read_record(record), rngs=None)
    try:
        with _checkpointer(model) as checkpointer:
            tree = checkpointer.restore(folder.resolve() / WEIGHTS)
    except Exception as error:  # Orbax and TensorStore raise many types
        raise HeadwiseError(f"Orbax cannot read the weights ({type(error).__name__})") from None
    slots = parameters(model)
    for name in sorted(slots.keys() | tree.keys()):
        stored, expected = (each[name].shape if name in each else "absent" for each in (tree, slots))
        if stored != expected:
            raise HeadwiseError(f"parameter {name} is {stored} in the weights, but {expected} by the config")
        slots[name].set_value(jax.device_put(tree.pop(name)).block_until_ready())
    return model
