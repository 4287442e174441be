"""Runs a CPU's calls two at a time.

XLA splits each operation over the cores, which wait for each other at its end and idle during small ones. A
second call fills those gaps. Calls that one thread starts run in turn, so two threads start them.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import jax

from ...models.config import ModelConfig
from ...models.devices.backend import backend
from .packing import SIZES

T = TypeVar("T")
# A label, a cache key, and a function that starts work on the devices.
Call = tuple[T, str, Callable[[], Any]]

_WIDEST = 1024  # a wider model's matmuls leave few gaps, and a second call would take much memory


def has_room_for_two(config: ModelConfig, slots: int) -> bool:
    """Whether two calls on rows of `slots` tokens are worth running at once."""
    is_small = config.width <= _WIDEST and slots <= SIZES[-1] + 1 and not config.sparse_layers
    return is_small and backend().is_cpu and jax.device_count() == 1


def in_two_lanes(calls: Iterable[Call[T]]) -> Iterator[Call[T]]:
    settings = jax.config.values

    def start_there(start: Callable[[], Any]) -> Any:
        with jax.default_matmul_precision(settings["jax_default_matmul_precision"]):
            # JAX's contexts hold for one thread alone, and the caller may be inside others than this one.
            return start() if jax.config.values == settings else None

    with ThreadPoolExecutor(1) as other:

        def start_elsewhere(start: Callable[[], Any]) -> Any:
            started = other.submit(start_there, start).result()
            return start() if started is None else started

        for index, (label, key, start) in enumerate(calls):
            yield label, key, partial(start_elsewhere, start) if index % 2 else start
