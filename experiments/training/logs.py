"""Hands each row of a learning curve to TensorBoard and to the user's callback."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ...models.errors import HeadwiseError
from ...weights.files.hosts import is_first
from ...weights.saving import refuse_url
from ..runs.options import PathName

Callback = Callable[[dict[str, Any]], object]


class Logs:
    """Of several hosts, the first alone logs."""

    def __init__(self, tensorboard: PathName | None, callback: Callback | None) -> None:
        if callback is not None and not callable(callback):
            raise HeadwiseError(f"callback must be a function of a row, not {callback!r:.40}")
        if tensorboard is not None:
            refuse_url(tensorboard)
            if os.path.isfile(os.path.expanduser(tensorboard)):
                raise HeadwiseError(f"{tensorboard} is a file; --tensorboard takes a folder")
        self._folder = Path(tensorboard).expanduser() if tensorboard is not None and is_first() else None
        self._callback = callback if is_first() else None
        self._writers: dict[str, Any] = {}

    def add(self, name: str, keys: Mapping[str, Any], row: Mapping[str, float]) -> None:
        """`name` is the run's folder among the logs, and `keys` tell the callback which run this is."""
        self._write(name, row)
        if self._callback:
            self._callback({**keys, **row})

    def finish(self, name: str, rows: Iterable[Mapping[Any, float]]) -> None:
        """Closes a run's log. A run that was trained without one gets it now, from its stored `rows`."""
        if self._folder and not (self._folder / name).exists():
            for row in rows:
                self._write(name, row)
        if name in self._writers:
            self._writers.pop(name).close()

    def close(self) -> None:
        for name in list(self._writers):
            self.finish(name, [])

    def _write(self, name: str, row: Mapping[str, float]) -> None:
        if self._folder is None:
            return
        if name not in self._writers:
            from tensorboardX import SummaryWriter  # slow to import

            # TensorBoard hides what an earlier attempt logged from `purge_step` on.
            self._writers[name] = SummaryWriter(
                str(self._folder / name), purge_step=int(row["step"]), flush_secs=5
            )
        for column, value in row.items():
            if column != "step" and not math.isnan(value):
                self._writers[name].add_scalar(column, value, int(row["step"]))
