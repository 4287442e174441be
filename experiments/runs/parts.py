"""The finished pieces of a computation, kept in the run's folder so that the run can resume."""

import hashlib
import io
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...weights.files.hosts import is_first, on_first
from .files import whole_file

FOLDER = ".headwise-parts"
_MARK = b"headwise-sha256:"


def _trailer(path: Path, content: bytes) -> bytes:
    """Returns the checksum that ends a part's file. It covers the name, so no part can pass for another."""
    return _MARK + hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path) -> np.ndarray | None:
    """Returns None if the part is absent or damaged. A part from release 0.1.0 ends without a trailer."""
    with suppress(Exception):  # NumPy raises many types for a damaged header
        content = path.read_bytes()
        stream = io.BytesIO(content)
        array = np.load(stream, allow_pickle=False)
        if content[stream.tell() :] in (b"", _trailer(path, content[: stream.tell()])):
            return array
    return None


class Parts:
    """Finished pieces of one computation, a file each. A damaged one counts as absent."""

    holds_one_job = True  # the folder's record has established that

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        # Listed once, so that the processes of a run need not agree on each part that is absent.
        self._present = on_first(lambda: {path.name for path in folder.glob("*.npy")})

    def _path(self, key: str) -> Path:
        return self._folder / f"{self._name}-{key}.npy"

    def get(self, key: str, /) -> np.ndarray | None:
        path = self._path(key)
        return on_first(lambda: _read(path)) if path.name in self._present else None

    def __setitem__(self, key: str, value: np.ndarray, /) -> None:
        path = self._path(key)
        self._present.add(path.name)
        if is_first():
            np.save(content := io.BytesIO(), value, allow_pickle=False)
            with whole_file(path) as stream:
                stream.write(content.getvalue() + _trailer(path, content.getvalue()))

    def recall(self, key: str) -> Any:
        """Returns what `remember` stored, or None."""
        if (kept := self.get(key)) is not None:
            with suppress(ValueError):  # damaged, and without a checksum
                return json.loads(kept.tobytes())
        return None

    def remember(self, key: str, compute: Callable[[], Any], *, stale: bool = False) -> Any:
        """Returns the stored result of `compute`, or computes and stores it. JSON must be able to hold it."""
        if not stale and (kept := self.recall(key)) is not None:
            return kept
        text = json.dumps(compute())
        self[key] = np.frombuffer(text.encode(), np.uint8)
        return json.loads(text)
