"""What each kind of device does differently. Nothing else asks which device it is on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import jax


class Backend(NamedTuple):
    vocabulary_chunk: int  # on a CPU, one chunk's logits stay in cache
    ceiling_size: int  # of a square matmul that runs at full speed
    cheap_branches: bool  # on an accelerator, a branch on a computed value stalls the device
    # These two have no forward derivative or no batching rule, so they apply only within `fused_kernels`.
    attention: Literal["cudnn", "xla"] | None = None
    grouped_matmul: bool = False
    # This doubles a matmul's work to round less, so it applies only outside `fused_kernels`.
    outliers_apart: bool = False


BACKENDS = {
    "cpu": Backend(512, 2048, cheap_branches=True, outliers_apart=True),
    "gpu": Backend(8192, 8192, cheap_branches=False, attention="cudnn"),
    "tpu": Backend(8192, 8192, cheap_branches=False, attention="xla", grouped_matmul=True),
}

# `with compiling_for("tpu")` takes that backend's paths, to export for it or to test them elsewhere.
compiling_for = jax.make_user_context()
_fused = ContextVar("fused", default=False)


def backend() -> Backend:
    found = BACKENDS.get(compiling_for.value or jax.default_backend(), BACKENDS["cpu"])
    if found.attention == "cudnn" and re.match(
        r"[0-7]\.", getattr(jax.local_devices()[0], "compute_capability", "")
    ):
        found = found._replace(attention=None)  # cards before Ampere have no such kernel
    return (
        found._replace(outliers_apart=False)
        if _fused.get()
        else found._replace(attention=None, grouped_matmul=False)
    )


@contextmanager
def fused_kernels() -> Iterator[None]:
    """For use inside a compiled function of headwise's own, which is never put under `vmap` or `jvp`."""
    token = _fused.set(True)
    try:
        yield
    finally:
        _fused.reset(token)


def matmul_precision() -> str:
    """Single-head effects are near 1e-4, which TF32 and TPU defaults drown.

    So only an explicit `jax.default_matmul_precision` lowers the precision.
    """
    return jax.config.values["jax_default_matmul_precision"] or "highest"


def device_bytes() -> int | None:
    """One accelerator's memory. None on a CPU, whose devices share the host's."""
    device = jax.local_devices()[0]
    return None if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit")


def host_device() -> Any:
    """The CPU; or None, which stands for the default device, if JAX_PLATFORMS leaves it out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None
