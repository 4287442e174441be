"""Estimates what a job needs, and refuses one that cannot fit."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

from ...metrics.engine.batching import packs_per_call, token_bytes, tokens_per_call
from ...metrics.engine.packing import candidate_sizes
from ...metrics.engine.vocabulary import keeps_distributions
from ...models.config import ModelConfig
from ...models.decoder import count_parameters, outline, parameters
from ...models.devices.backend import backend, device_bytes
from ...models.devices.mesh import AXES
from ...models.devices.placement import partitions
from ...models.errors import HeadwiseError
from ...models.ffn.dispatch import WEIGHTS_AT_ONCE

RUNTIME_BYTES = 600 * 10**6  # Python, JAX and the compiler
ROW_BYTES = 100  # one row of a result table, with the copies made on the way


def working_bytes(
    config: ModelConfig,
    dtype: np.dtype,
    longest: int,
    *,
    distributions: bool = True,
    mesh: Mapping[str, int] | None = None,
    batch: int = 2**16,
) -> int:
    """Returns what each device needs beside the weights, for a pass over texts of up to `longest` tokens.

    A sweep keeps their `distributions`. A call has at most `batch` rows for each pack, over the whole mesh.
    """
    mesh = mesh or mesh_sizes(None)
    parts, batch = mesh["model"], -(-batch // mesh["data"])
    slots = max(candidate_sizes(longest)) + 1
    kept = slots  # tokens of the intact run
    if distributions:
        kept *= packs_per_call(config, slots, shard_parameters(config, mesh) * dtype.itemsize)
    floats = min(max(tokens_per_call(config, slots), slots), batch * kept) * token_bytes(config, slots) // 4
    floats += kept * config.layers * config.width
    if distributions and keeps_distributions(slots, config.vocab_size):
        floats += kept * (3 * config.vocab_size // parts)
    sizes = {name: int(np.prod(each.shape)) for name, each in parameters(outline(config)).items()}
    if dtype.itemsize < 4:  # one layer is cast to float32 at a time, and of its experts only one
        layer = [size for name, size in sizes.items() if "blocks.0." in name and ".experts." not in name]
        floats += sum(layer) // parts
        floats += 3 * config.width * config.experts.width if config.experts else 0
    if config.experts and backend().fast_kernels.experts == "tiled":
        floats += WEIGHTS_AT_ONCE
    # Loading holds one tensor twice.
    return 4 * floats + max(sizes.values()) * dtype.itemsize // parts


def shard_parameters(config: ModelConfig, mesh: Mapping[str, int], *, over_data: bool = False) -> int:
    """Counts the parameters that each device holds."""
    model = outline(config)
    specs = partitions(model, mesh, over_data=over_data)
    return sum(
        each.size // math.prod(mesh[axis] for axis in jax.tree.leaves(tuple(specs[name])))
        for name, each in parameters(model).items()
    )


def mesh_sizes(mesh: Mesh | None) -> dict[str, int]:
    return dict.fromkeys(AXES, 1) if mesh is None else dict(mesh.shape)


def available_bytes() -> int:
    """Returns the bytes that this process may still take on the host."""
    limits = [psutil.virtual_memory().available]
    held = psutil.Process().memory_info().rss
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no container, or no limit
            limits.append(int(Path(file).read_text()) - held)
    return min(limits)


class Need(NamedTuple):
    """One part of a job's memory. A refusal names the largest."""

    size: int = 0
    cause: str = ""  # the size of the job from which it follows, such as "the longest text has 16,000 tokens"
    advice: str = ""


def for_model(config: ModelConfig, size: int, advice: str = "use a smaller model") -> Need:
    return Need(size, f"the model has {count_parameters(config):,} parameters", advice)


def require_memory(
    weights: Need, working: Need, *, rows: int = 0, fewer: str = "", mesh: Mesh | None = None
) -> None:
    """Refuses unless `weights` and `working` fit on each device, and `rows` of tables on the host.

    `fewer` says how to get fewer rows.
    """
    parts = {"weights": weights, "working memory": working}
    tables = {"tables": Need(rows * ROW_BYTES, f"the tables have about {rows:,} rows", fewer)}
    if memory := device_bytes():
        device = jax.local_devices()[0]
        require_host_memory(tables)
        free = memory - device.memory_stats()["bytes_in_use"]
        _check(parts, free, f"each {device.device_kind}", ", or a larger model axis in --mesh")
    else:
        copies = 1 if mesh is None else len(mesh.local_devices)
        parts = {name: each._replace(size=copies * each.size) for name, each in parts.items()}
        require_host_memory(parts | tables)


def require_host_memory(parts: dict[str, Need]) -> None:
    _check(parts, available_bytes(), "this machine")


def _check(parts: dict[str, Need], free: int, where: str, more_advice: str = "") -> None:
    if (total := sum(each.size for each in parts.values())) > free:
        split = ", ".join(f"{name} {gigabytes(each.size)}" for name, each in parts.items() if each.size)
        largest = max(parts.values())
        raise HeadwiseError(
            f"{largest.cause}, so this job needs about {gigabytes(total)} ({split}), but {where} has "
            f"{gigabytes(free)} free; {largest.advice}{more_advice}"
        )


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
