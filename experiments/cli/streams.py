"""Makes the command's output streams safe to write to, whatever has become of them."""

import io
import os
import sys
from typing import Any

_STDERR = 2


def _discard_stderr() -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    if null != _STDERR:
        os.dup2(null, _STDERR)
        os.close(null)


class _Expendable(io.FileIO):
    """Progress is not worth a run: once its reader is gone, what is written here is dropped."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            _discard_stderr()
            return len(data)


def prepare_streams() -> None:
    if sys.stderr is sys.__stderr__:
        if sys.stderr is None:  # closed from the start; the next file to be opened would take its number
            _discard_stderr()
        raw = _Expendable(_STDERR, "w", closefd=False)
        sys.stderr = io.TextIOWrapper(raw, getattr(sys.stderr, "encoding", None), write_through=True)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a user's text in an ASCII locale
