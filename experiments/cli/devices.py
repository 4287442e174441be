"""Sets up JAX for a command: joins the other hosts, and keeps compiled code between runs."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from ...models.errors import HeadwiseError

_SECONDS_TO_NOTICE_A_LOST_HOST = 30
_CACHE_BYTES = 2 * 10**9


def join_hosts(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Joins the other hosts. On a TPU slice, or under Slurm, Open MPI or Kubernetes, JAX fills in a None."""
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # no Python handler runs while waiting for another host
    try:
        jax.distributed.initialize(
            coordinator, processes, process_id, heartbeat_timeout_seconds=_SECONDS_TO_NOTICE_A_LOST_HOST
        )
    except (ValueError, RuntimeError) as error:
        raise HeadwiseError(
            f"cannot join the other processes ({error}); give --coordinator, --processes and --process-id"
        ) from None


def is_distributed() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def keep_compilations() -> None:
    """JAX_COMPILATION_CACHE_DIR moves the cache, and JAX_ENABLE_COMPILATION_CACHE=false turns it off."""
    import jax

    # Hosts wait for each other while compiling, so a cache that only the first has would hang them.
    # CPU hosts cannot share one: each has keys of its own, and only the first writes.
    if is_distributed() and jax.default_backend() == "cpu":
        jax.config.update("jax_enable_compilation_cache", False)
    elif jax.config.values["jax_compilation_cache_dir"] is None and not is_distributed():
        with suppress(OSError, RuntimeError):  # no home to write in
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "headwise", "compiled")
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)
