"""Runs of several processes, in which all compute and the first alone touches the run's files.

Every process must make these calls in the same order. With one process they cost nothing.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeVar

import jax
import numpy as np

from ...models.errors import HeadwiseError

T = TypeVar("T")


def is_first() -> bool:
    return jax.process_index() == 0


def on_first(work: Callable[[], T]) -> T:
    """Does `work` in the first process. Every process gets its result, or its refusal.

    `work` must not call it in turn, since the other processes would not.
    """
    if jax.process_count() == 1:
        return work()
    from jax.experimental.multihost_utils import broadcast_one_to_all

    message = b""
    if is_first():
        try:
            message = pickle.dumps((work(), None))
        except (HeadwiseError, OSError) as error:
            message = pickle.dumps((None, error))
    size = int(broadcast_one_to_all(np.int32(len(message))))
    # Padded to a power of 2, because each size is compiled; pickle ignores what follows its end.
    padded = np.frombuffer(message.ljust(max(2 ** size.bit_length(), 1024)), np.int32)
    result, error = pickle.loads(np.asarray(broadcast_one_to_all(padded)).tobytes())
    if error is not None:
        raise error
    return result


def highest_of_all(number: int) -> int:
    """The highest of the numbers that the processes give."""
    if jax.process_count() == 1:
        return number
    from jax.experimental.multihost_utils import process_allgather

    return int(process_allgather(np.int32(number)).max())


@contextmanager
def held_by_first(manager: AbstractContextManager[T]) -> Iterator[T]:
    """The first process enters `manager`, and leaves it once every process has finished the body."""
    with ExitStack() as stack:
        yield on_first(lambda: stack.enter_context(manager))
        on_first(lambda: None)
        on_first(stack.close)
