"""Decides how many of a study's runs train at once. It changes no result beyond rounding."""

from typing import NamedTuple

import jax
import loky

from ...models.devices.backend import backend, device_bytes
from ...models.errors import HeadwiseError
from ..runs.memory import RUNTIME_BYTES, available_bytes

# Rough costs on one core. They only decide whether a study is long enough to repay starting workers.
_SECONDS_AN_ARM, _SECONDS_A_RUN, _SECONDS_A_STEP, _FLOPS_A_SECOND = 4, 1, 1e-3, 5e10
_SECONDS_THAT_REPAY_WORKERS = 25
_FLOPS_THAT_FILL_A_STEP = 1e12  # on an accelerator: some milliseconds
_MOST_TOGETHER = 64


class Load(NamedTuple):
    """A whole study's size, finished runs included, so that it resumes on the schedule that it began with."""

    arms: int
    runs: int
    steps: int  # of all runs
    flops: float  # of one step of the largest arm
    run_bytes: int  # that the largest arm needs on one device


class Schedule(NamedTuple):
    processes: int = 1
    together: int = 1  # runs in one compiled step


def choose_schedule(parallel: int | None, load: Load, *, on_mesh: bool) -> Schedule:
    """`parallel` is the user's choice. `on_mesh` says that the user has split each run over devices."""
    if parallel is not None and (type(parallel) is not int or parallel < 1):
        raise HeadwiseError(f"parallel must be a whole number from 1, not {parallel!r:.40}")
    if on_mesh or jax.process_count() > 1:
        if parallel not in (None, 1):
            raise HeadwiseError(
                "--parallel cannot go with a --mesh of several devices, or with several hosts"
            )
        return Schedule()
    if not backend().is_cpu:
        return Schedule(together=parallel or _runs_in_a_step(load))
    if parallel:
        return Schedule(processes=min(parallel, load.runs))
    seconds = load.arms * _SECONDS_AN_ARM + load.runs * _SECONDS_A_RUN
    seconds += load.steps * (_SECONDS_A_STEP + load.flops / _FLOPS_A_SECOND)
    if not load.steps or seconds < _SECONDS_THAT_REPAY_WORKERS or jax.device_count() > 1:
        return Schedule()
    fitting = available_bytes() // (2 * (RUNTIME_BYTES + load.run_bytes))  # half is left for the measures
    return Schedule(processes=max(min(loky.cpu_count(), load.runs, fitting), 1))


def _runs_in_a_step(load: Load) -> int:
    if not load.steps:
        return 1
    fitting = (device_bytes() or available_bytes()) // (4 * load.run_bytes)
    each = int(min(_FLOPS_THAT_FILL_A_STEP // load.flops, fitting, _MOST_TOGETHER))
    # A run that fills a device is split over all of them instead. One device first holds every state.
    return max(min(each * jax.local_device_count(), fitting), 1) if each > 1 else 1
