"""Estimates what a job needs, and refuses one that cannot fit."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

from ...metrics.batching import token_bytes, tokens_per_call
from ...metrics.packing import candidate_sizes
from ...models.backend import device_bytes
from ...models.config import ModelConfig
from ...models.decoder import Decoder, parameters
from ...models.errors import HeadwiseError
from ...models.mesh import AXES
from ...models.placement import partition

RUNTIME_BYTES = 600 * 10**6  # Python, JAX and the compiler
ROW_BYTES = 100  # one row of a result table, with the copies made on the way


def working_bytes(
    config: ModelConfig,
    dtype: np.dtype,
    longest: int,
    *,
    distributions: bool = True,
    parts: int = 1,
    batch: int = 2**16,
) -> int:
    """Beside the weights: a pass over texts of up to `longest` tokens, keeping `distributions` or not.

    On each device, where the model is split into `parts`, and a call has at most `batch` rows.
    """
    slots = max(candidate_sizes(longest)) + 1
    floats = min(max(tokens_per_call(config, slots), slots), batch * slots) * token_bytes(config, slots) // 4
    floats += slots * (3 * config.vocab_size * distributions // parts + config.layers * config.width)
    sizes = {name: int(np.prod(each.shape)) for name, each in parameters(Decoder(config, rngs=None)).items()}
    if dtype.itemsize < 4:  # one layer is widened at a time, and of its experts only one
        floats += (
            sum(size for name, size in sizes.items() if "blocks.0." in name and ".experts." not in name)
            // parts
        )
        floats += 3 * config.width * config.experts.width if config.experts else 0
    # Loading holds one tensor twice.
    return 4 * floats + max(sizes.values()) * dtype.itemsize // parts


def shard_parameters(config: ModelConfig, mesh: Mapping[str, int], *, over_data: bool = False) -> int:
    """The parameters that each device holds."""
    total = 0
    for name, each in parameters(Decoder(config, rngs=None)).items():
        axes = jax.tree.leaves(tuple(partition(name, each.shape, config, mesh, over_data=over_data)))
        total += each.size // math.prod(mesh[axis] for axis in axes)
    return total


def mesh_sizes(mesh: Mesh | None) -> dict[str, int]:
    return dict.fromkeys(AXES, 1) if mesh is None else dict(mesh.shape)


def available_bytes() -> int:
    """What this process may still take on the host."""
    limits = [psutil.virtual_memory().available]
    held = psutil.Process().memory_info().rss
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no container, or no limit
            limits.append(int(Path(file).read_text()) - held)
    return min(limits)


def require_memory(*, weights: int, working: int, rows: int, advice: str, mesh: Mesh | None = None) -> None:
    """`weights` and `working` are bytes on each device. `rows` are of tables, which stay on the host."""
    parts, tables = {"weights": weights, "working memory": working}, {"tables": rows * ROW_BYTES}
    if memory := device_bytes():
        device = jax.local_devices()[0]
        require_host_memory(tables, advice)
        _check(
            parts,
            memory - device.memory_stats()["bytes_in_use"],
            f"each {device.device_kind}",
            f"{advice}, or a larger model axis in --mesh",
        )
    else:
        copies = 1 if mesh is None else len(mesh.local_devices)
        require_host_memory({name: copies * size for name, size in parts.items()} | tables, advice)


def require_host_memory(parts: dict[str, int], advice: str) -> None:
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
