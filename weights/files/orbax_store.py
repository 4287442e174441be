"""headwise's own model folder: `headwise.json`, the parameters under `weights/`, and a tokenizer."""

import json
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ...models.config import ModelConfig
from ...models.decoder import Decoder, parameter_values, parameters
from ...models.devices.placement import putting
from ...models.errors import HeadwiseError
from ...models.own_parts import own_parts, with_parts
from ..families.translation import validate_config
from . import checksums
from .hosts import on_first
from .hub import file_digest
from .interrupts import held_signals
from .supplied_code import check_outputs, describe_parts
from .tensor_files import in_parts

# A new setting of the config needs no new format: if absent it has its default, and if unknown it is refused.
FORMAT, FORMAT_VERSION = "headwise_model_format", 4
CUSTOM = "custom"
RECORD, WEIGHTS, TOKENIZER = "headwise.json", "weights", "tokenizer.json"
TOKENIZER_CHECKSUM = "tokenizer_sha256"
_IF_EDITED = f"if you changed it yourself, delete the entry {checksums.KEY!r} from {RECORD}"
_COMMIT_NOTE = "commit_success.txt"  # Orbax's; it holds only the path at the time of saving
# Orbax holds copies of all that it writes or reads at once, so a large model is several checkpoints.
PART_BYTES = 5 * 10**8
_SECONDS_FOR_STRAY_WRITES = 1


@contextmanager
def _checkpointer() -> Iterator[Any]:
    """Orbax works in threads, which print tracebacks if it is interrupted, and log the errors it raises."""
    import orbax.checkpoint as ocp  # takes a second, which only these folders should cost

    def drop(_: logging.LogRecord) -> bool:
        return False

    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    with held_signals(), ExitStack() as stack:
        for logger in loggers:
            logger.addFilter(drop)
            stack.callback(logger.removeFilter, drop)
        yield stack.enter_context(ocp.Checkpointer(ocp.PyTreeCheckpointHandler()))


def write_arrays(arrays: Mapping[str, jax.Array], folder: Path, name: str) -> dict[str, str]:
    """Writes Orbax checkpoints `name/0`, `name/1` and so on. Returns each file's SHA-256."""
    on_first((folder / name).mkdir)
    # Several processes each write their own shards.
    stored = np.asarray if jax.process_count() == 1 else lambda array: array
    for index, part in enumerate(in_parts(arrays.items(), PART_BYTES)):
        with _checkpointer() as checkpointer:
            try:
                checkpointer.save(folder.resolve() / name / str(index), jax.tree.map(stored, part))
            except Exception:
                # The other arrays' writes cannot be awaited, and would make a removed draft again.
                time.sleep(_SECONDS_FOR_STRAY_WRITES)
                raise

    def digests() -> dict[str, str]:
        files = (
            file
            for file in sorted((folder / name).rglob("*"))
            if file.is_file() and file.name != _COMMIT_NOTE
        )
        return {file.relative_to(folder).as_posix(): file_digest(file) for file in files}

    return on_first(digests)


def _restore(path: Path) -> dict[str, np.ndarray]:
    """As host arrays, so that it does not matter how many devices wrote them."""
    import orbax.checkpoint as ocp

    with _checkpointer() as checkpointer:
        names = checkpointer.metadata(path).item_metadata.tree
        return checkpointer.restore(
            path, restore_args=dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
        )


def read_arrays(digests: Mapping[str, str], folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    # Orbax can read altered bytes as other weights, and leaves reads running when one fails.
    for name, digest in digests.items():
        if not (folder / name).is_file() or file_digest(folder / name) != digest:
            raise HeadwiseError(f"{name} is missing, truncated or damaged")
    for part in dict.fromkeys(Path(*Path(name).parts[:2]) for name in digests):
        try:
            tree = _restore(folder.resolve() / part)
        except Exception as error:  # Orbax and TensorStore raise many types
            raise HeadwiseError(f"Orbax cannot read {part} ({type(error).__name__})") from None
        while tree:
            yield tree.popitem()


def write_orbax(model: Decoder, folder: Path, bos: int | None) -> None:
    """`bos` takes the place of the config's, since the files that decided between them are not kept."""
    custom = {CUSTOM: describe_parts(model)} if own_parts(model.config) else {}
    config = with_parts(model.config, {})
    config = config if bos is None else replace(config, bos_token=bos)
    record = {
        FORMAT: FORMAT_VERSION,
        "dtype": model.unembedding.dtype.name,
        "config": asdict(config),
        "sha256": write_arrays(parameter_values(model), folder, WEIGHTS),
    } | custom

    def write_record() -> None:
        tokenizer = folder / TOKENIZER
        record[TOKENIZER_CHECKSUM] = file_digest(tokenizer) if tokenizer.exists() else None
        (folder / RECORD).write_text(json.dumps(checksums.with_checksum(record), indent=2) + "\n")

    on_first(write_record)


def check_format(record: Mapping[str, Any], key: str, newest: int) -> None:
    version = record.get(key)
    if not isinstance(version, int):
        raise HeadwiseError(f"it lacks {key}")
    if version > newest:
        raise HeadwiseError(f"it has format {version}, and this headwise reads up to {newest}; upgrade")


def read_record(record: dict[str, Any]) -> ModelConfig:
    check_format(record, FORMAT, FORMAT_VERSION)
    if not all(isinstance(record.get(key), dict) for key in ("config", "sha256")):
        raise HeadwiseError("it lacks config or sha256")
    return validate_config(record["config"])


def read_orbax(
    record: dict[str, Any], config: ModelConfig, folder: Path, mesh: Mesh | None, *, over_data: bool
) -> Decoder:
    model = Decoder(config, rngs=None)
    slots, put = parameters(model), putting(model, mesh, over_data=over_data)
    for name, value in read_arrays(record["sha256"], folder):
        expected = slots[name].shape if name in slots else "absent"
        if value.shape != expected:
            raise HeadwiseError(
                f"parameter {name} is {value.shape} in the weights, but {expected} by the config"
            )
        slots.pop(name).set_value(put(name, value))
    if slots:
        raise HeadwiseError(f"parameter {min(slots)} is absent in the weights, but the config has it")
    if checksums.is_damaged(record):
        raise HeadwiseError(f"{RECORD} is damaged: it is not as it was saved; {_IF_EDITED}")
    if CUSTOM in record:
        check_outputs(record[CUSTOM], model)
    return model


def check_tokenizer(record: Mapping[str, Any], folder: Path) -> None:
    saved, file = record.get(TOKENIZER_CHECKSUM), folder / TOKENIZER
    if saved and checksums.KEY in record and file.is_file() and file_digest(file) != saved:
        raise HeadwiseError(f"{TOKENIZER} is damaged: it is not as it was saved; {_IF_EDITED}")
