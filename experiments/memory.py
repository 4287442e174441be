"""Estimates what a job needs, and refuses one that cannot fit."""

from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
import psutil

from ..metrics.packing import candidate_sizes
from ..metrics.passes import tokens_per_call
from ..models.config import ModelConfig
from ..models.decoder import Decoder, parameters
from ..models.errors import HeadwiseError

RUNTIME_BYTES = 600 * 10**6  # Python, JAX and the compiler
ROW_BYTES = 100  # one row of a result table, with the copies made on the way


def working_bytes(config: ModelConfig, dtype: np.dtype, longest: int, *, distributions: bool = True) -> int:
    """Beside the weights: a pass over texts of up to `longest` tokens, keeping `distributions` or not."""
    slots = max(candidate_sizes(longest)) + 1
    tokens = max(tokens_per_call(config), slots)
    stream = 8 * max(config.width, config.heads * config.head_size)
    hidden = 3 * config.ffn_width
    if config.experts:
        hidden += 2 * config.experts.top_k * config.width
    floats = tokens * (stream + hidden + 3 * config.heads * slots)
    floats += slots * (3 * config.vocab_size * distributions + config.layers * config.width)
    sizes = {name: int(np.prod(each.shape)) for name, each in parameters(Decoder(config, rngs=None)).items()}
    if dtype.itemsize < 4:  # one layer is widened at a time, and of its experts only one
        floats += sum(size for name, size in sizes.items() if "blocks.0." in name and ".experts." not in name)
    # Loading holds one tensor twice.
    return 4 * floats + max(sizes.values()) * dtype.itemsize


def available_bytes() -> int:
    """What this process may still take on the host."""
    limits = [psutil.virtual_memory().available]
    held = psutil.Process().memory_info().rss
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no container, or no limit
            limits.append(int(Path(file).read_text()) - held)
    return min(limits)


def require_memory(
    *,
    weights: int,
    working: int,
    rows: int,
    advice: str = "use a smaller model, shorter lengths or fewer texts",
) -> None:
    """`rows` is the size of the result tables, which stay on the host."""
    device = jax.local_devices()[0]
    stats = (device.memory_stats() or {}) if device.platform != "cpu" else {}
    parts = {"weights": weights, "working memory": working, "tables": rows * ROW_BYTES}
    if "bytes_limit" in stats:
        _check({"tables": parts.pop("tables")}, available_bytes(), "the host", advice)
        _check(parts, stats["bytes_limit"] - stats["bytes_in_use"], f"the {device.device_kind}", advice)
    else:
        _check(parts, available_bytes(), "this machine", advice)


def _check(parts: dict[str, int], free: int, where: str, advice: str) -> None:
    if sum(parts.values()) > free:
        split = ", ".join(f"{name} {gigabytes(size)}" for name, size in parts.items())
        raise HeadwiseError(
            f"this job needs about {gigabytes(sum(parts.values()))} ({split}), but {where} has "
            f"{gigabytes(free)} free; {advice}"
        )


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
