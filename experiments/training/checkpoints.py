"""A checkpoint is a MODEL, with the optimiser's state and the log so far beside it."""

import json
import re
import shutil
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ...models.config import ModelConfig
from ...models.decoder import Decoder, parameter_values
from ...models.devices.placement import mesh_of
from ...models.errors import HeadwiseError
from ...models.own_parts import own_parts
from ...weights.checkpoint import open_checkpoint
from ...weights.files.checksums import is_damaged, with_checksum
from ...weights.files.hosts import on_first
from ...weights.files.orbax_store import check_format, read_arrays, write_arrays
from ...weights.saving import DRAFT_SUFFIX, write_model
from ..runs.folder import RunFolder
from .data.base import Data
from .settings import TrainingSettings
from .step import State, first_state

# Format 1 held only AdamW's state, under the same names, and so needs no migration.
FORMAT, FORMAT_VERSION = "headwise_checkpoint_format", 2
KEPT = "kept"  # the folder of the models that `keep_every` keeps
_RECORD = "training.json"


def write_trained(model: Decoder, data: Data, folder: Path) -> None:
    write_model(model, folder, data.tokenizer(model.config))
    for name, content in data.samples().items():
        on_first(partial((folder / name).write_text, content, "utf-8"))


def read_trained(folder: Path, config: ModelConfig, settings: TrainingSettings, mesh: Mesh | None) -> Decoder:
    return open_checkpoint(folder, code=own_parts(config)).model(mesh, over_data=settings.shard_state)


def _moments(optimiser: Any, settings: TrainingSettings) -> dict[str, Any]:
    """Returns Adam's state by flat names, such as `mu.head`, which do not depend on how Optax nests it.

    The arrays of another optimiser's state are numbered.
    """
    if settings.optimiser != "adamw":
        return {
            f"state.{number}": each for number, each in enumerate(jax.tree.leaves(optimiser)) if each.size
        }
    adam = next(each for each in jax.tree.leaves(optimiser, lambda node: hasattr(node, "mu")))
    return {"count": adam.count} | {
        f"{kind}.{name}": value for kind in ("mu", "nu") for name, value in getattr(adam, kind).items()
    }


def _restored(fresh: jax.Array, value: np.ndarray) -> jax.Array:
    """Restores `value` with the sharding of `fresh`, whose memory is freed."""
    sharding, spread = fresh.sharding, mesh_of(fresh) is not None
    fresh.delete()
    if spread:
        return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)
    return jax.device_put(value)


def read_checkpoint(
    path: Path, config: ModelConfig, settings: TrainingSettings, mesh: Mesh | None = None
) -> tuple[State, dict[str, Any]]:
    """Returns the state, and the log that was saved with it."""
    try:
        opened = open_checkpoint(path, code=own_parts(config))
        record = opened.source.json(_RECORD)
        check_format(record, FORMAT, FORMAT_VERSION)
        if is_damaged(record) or not _is_complete(record):
            raise HeadwiseError(f"{_RECORD} is damaged")
        state = first_state(parameter_values(opened.model(mesh, over_data=settings.shard_state)), settings)
        fresh, restored = _moments(state.optimiser, settings), {}
        for name, value in read_arrays(record["sha256"], path):
            # For a record without a checksum: the optimiser counts the steps too.
            if name == "count" and value != record["log"]["step"]:
                raise HeadwiseError(f"{_RECORD} is damaged")
            restored[id(fresh[name])] = _restored(fresh[name], value)
        if restored.keys() != set(map(id, fresh.values())):
            raise HeadwiseError(f"{_RECORD} is damaged")
    except HeadwiseError as error:
        cause = str(error).removeprefix(f"{path}: ")
        advice = (
            "" if "upgrade" in cause else "; restore it, or delete that folder to train again from the start"
        )
        raise HeadwiseError(f"the checkpoint {path}: {cause}{advice}") from None
    optimiser = jax.tree.map(lambda each: restored.get(id(each), each), state.optimiser)
    return State(state.values, optimiser), record["log"]


def _is_complete(record: dict[str, Any]) -> bool:
    log = record.get("log")
    return "sha256" in record and isinstance(log, dict) and log.keys() >= {"step", "rows", "figures"}


class Checkpoints:
    """The checkpoints of the run at `path` among a folder's. One is removed only when the next is whole."""

    def __init__(self, folder: RunFolder, path: str) -> None:
        self.folder, self._name = folder, str(PurePosixPath("checkpoints", path))

    def _steps(self) -> list[int]:
        pattern = re.compile(rf"{re.escape(self._name)}/step-(\d+)/")
        return sorted({int(match[1]) for match in map(pattern.match, self.folder.record["files"]) if match})

    def latest(self) -> Path | None:
        paths = [self.folder.path / self._name / f"step-{step}" for step in self._steps()]
        return next((path for path in reversed(paths) if any(path.glob("*"))), None)

    def clear_drafts(self) -> None:
        """Removes the drafts that a kill during a save left behind."""
        for draft in (self.folder.path / self._name).glob(f".step-*{DRAFT_SUFFIX}"):
            shutil.rmtree(draft, ignore_errors=True)

    def save(
        self, model: Decoder, optimiser: Any, settings: TrainingSettings, log: dict[str, Any], data: Data
    ) -> None:
        step, moments = log["step"], _moments(optimiser, settings)
        with self.folder.create_folder(f"{self._name}/step-{step}") as draft:
            write_trained(model, data, draft)
            digests = write_arrays(moments, draft, "optimiser") if moments else {}
            record = {FORMAT: FORMAT_VERSION, "sha256": digests, "log": log}
            on_first(partial((draft / _RECORD).write_text, json.dumps(with_checksum(record)) + "\n"))
        for earlier in self._steps():
            if earlier != step:
                self.folder.remove(f"{self._name}/step-{earlier}")

    def remove(self) -> None:
        self.folder.remove(self._name)
