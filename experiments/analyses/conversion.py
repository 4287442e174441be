"""Saves any MODEL in another format."""

import os
from pathlib import Path

from ...models.decoder import count_parameters
from ...weights.checkpoint import OWN_FAMILY, ModelName, open_checkpoint
from ...weights.export import SHARD_BYTES
from ...weights.saving import check_destination, save_model
from ...weights.tokenizer_files import tokenizer_files
from ...weights.translation import write_config
from ..memory import require_memory


def convert(
    model: ModelName,
    destination: str | os.PathLike[str],
    *,
    format: str = "orbax",
    revision: str | None = None,
) -> Path:
    """Copies the config, the weights and any tokenizer. An export keeps the model's family."""
    check_destination(destination, format)
    checkpoint = open_checkpoint(model, revision)
    family = None if checkpoint.family == OWN_FAMILY else checkpoint.family
    if format == "safetensors":
        write_config(checkpoint.config, family)  # refuses before the weights load
    tokenizer = checkpoint.tokenizer() if tokenizer_files(checkpoint.source) else None
    weights = count_parameters(checkpoint.config) * checkpoint.dtype.itemsize
    require_memory(weights=weights, working=min(weights, 2 * SHARD_BYTES), rows=0)
    return save_model(checkpoint.model(), destination, tokenizer=tokenizer, format=format, family=family)
