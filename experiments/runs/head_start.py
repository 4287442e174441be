"""Opens a command's model in another thread, while the command still imports what it needs.

Importing keeps one core busy for a second or more, and reading a small model takes about as long.
"""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import jax
import psutil

from ...models.decoder import Decoder
from ...models.errors import HeadwiseError
from ...weights.checkpoint import OWN_FAMILY, Checkpoint, open_checkpoint
from ...weights.files.supplied_code import Code

_MOST_BYTES = 10**9  # of weights; a refusal of the command's options would wait too long for more
_SWITCH_SECONDS = 5e-4  # the reader needs the interpreter often, and only briefly


class Opened(NamedTuple):
    checkpoint: Checkpoint
    decoder: Decoder | None = None


_pending: dict[tuple[object, str | None], Future[Opened]] = {}


@contextmanager
def head_start(model: object, revision: str | None) -> Iterator[None]:
    """Inside, `opened` hands over what was read."""
    if not isinstance(model, str) or jax.process_count() > 1:
        yield
        return
    with ThreadPoolExecutor(1) as pool:
        _pending[model, revision] = pool.submit(_open, model, revision)
        try:
            yield
        finally:
            _pending.clear()


def _open(model: str, revision: str | None) -> Opened:
    checkpoint, usual = open_checkpoint(model, revision), sys.getswitchinterval()
    # Only what is on this disk already, and so small that no job is refused for its sake.
    file = checkpoint.source.folder / "model.safetensors"
    room = min(_MOST_BYTES, psutil.virtual_memory().available // 8)
    if (
        checkpoint.family == OWN_FAMILY
        or jax.device_count() > 1
        or not file.is_file()
        or os.path.getsize(file) > room
    ):
        return Opened(checkpoint)
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        with suppress(HeadwiseError, OSError):
            return Opened(checkpoint, checkpoint.model())
        return Opened(checkpoint)
    finally:
        sys.setswitchinterval(usual)


def opened(model: str | os.PathLike[str], revision: str | None, code: Code) -> Opened:
    """The checkpoint, with its weights if they have been read already."""
    early = _pending.pop((model, revision), None)
    return early.result() if early and code is None else Opened(open_checkpoint(model, revision, code))
