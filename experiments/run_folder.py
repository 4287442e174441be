"""A run's folder: who owns it, which files are headwise's, and the parts that let a run resume."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np

from ..models.errors import HeadwiseError
from ..weights.hosts import held_by_first, is_first, on_first
from ..weights.saving import whole_folder
from .files import draft_of, whole_file

FORMAT_VERSION = 1
# Two runs that agree in these are the same run.
IDENTITY = ("command", "options", "model_revision", "input_hashes", "seed")
_RECORD, _PARTS, _LOCK = "run.json", ".headwise-parts", ".headwise-lock"


class DifferentRun(HeadwiseError):
    """The folder holds another run. Its argument is the message without the advice."""

    def __str__(self) -> str:
        return f"{self.args[0]}; add --overwrite or choose another --out"


class Parts:
    """Finished pieces of one computation, a file each."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        # Listed once, so that the processes of a run need not agree on each part that is absent.
        self._present = on_first(lambda: {path.name for path in folder.glob("*.npy")})

    def _path(self, key: str) -> Path:
        return self._folder / f"{self._name}-{key}.npy"

    def get(self, key: str, /) -> np.ndarray | None:
        def read() -> np.ndarray | None:
            try:
                return np.load(self._path(key), allow_pickle=False)
            except (OSError, ValueError, EOFError):  # not made yet, or damaged: compute it
                return None

        return on_first(read) if self._path(key).name in self._present else None

    def __setitem__(self, key: str, value: np.ndarray, /) -> None:
        self._present.add(self._path(key).name)
        if is_first():
            with whole_file(self._path(key)) as stream:
                np.save(stream, value, allow_pickle=False)

    def remember(self, key: str, compute: Callable[[], Any], *, stale: bool = False) -> Any:
        """A piece that JSON can hold."""
        if (kept := self.get(key)) is None or stale:
            self[key] = kept = np.frombuffer(json.dumps(compute()).encode(), np.uint8)
        return json.loads(kept.tobytes())


class RunFolder:
    """`run.json` lists a file before it is written, so that a killed run leaves none unaccounted for.

    Of several processes, only the first writes; for the others, claims and removals do nothing.
    """

    def __init__(self, path: Path, record: dict[str, Any]) -> None:
        self.path, self.record = path, record

    def parts(self, name: str) -> Parts:
        return Parts(self.path / _PARTS, name)

    def claim(self, names: Iterable[str]) -> None:
        if not is_first():
            return
        new = [name for name in names if name not in self.record["files"]]
        _refuse_foreign(self.path, new)
        self.record["files"] += new
        self.save_record()

    def reserve(self, name: str) -> None:
        """Refuses, before any long work, a folder that exists and is not headwise's."""
        ours = any(each.startswith(f"{name}/") for each in self.record["files"])
        on_first(lambda: _refuse_foreign(self.path, [] if ours else [name]))

    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        self.claim([name])
        return whole_file(self.path / name)

    @contextmanager
    def create_folder(self, name: str) -> Iterator[Path]:
        """Yields an empty draft, which becomes `name` when it is whole."""
        self.remove(name)
        on_first(lambda: _refuse_foreign(self.path, [name]))
        with whole_folder(self.path / name) as draft:
            yield draft
            files = sorted(filter(Path.is_file, draft.rglob("*")))
            self.claim(f"{name}/{file.relative_to(draft).as_posix()}" for file in files)

    def remove(self, name: str) -> None:
        """Removes what headwise wrote as the file, or in the folder, `name`."""
        inside = {each for each in self.record["files"] if f"{each}/".startswith(f"{name}/")}
        if inside and is_first():
            _unlink(self.path, inside)
            self.record["files"] = [each for each in self.record["files"] if each not in inside]
            self.save_record()

    def save_record(self) -> None:
        if not is_first():
            return
        with whole_file(self.path / _RECORD) as stream:
            stream.write(json.dumps(self.record, indent=2).encode() + b"\n")


@contextmanager
def open_run_folder(
    path: Path, record: dict[str, Any], names: list[str], overwrite: bool
) -> Iterator[RunFolder]:
    """Takes the folder for the run that `record` describes, which will write at least `names`."""
    with held_by_first(_locked(path, record, names, overwrite)) as files:
        record["files"] = files
        yield RunFolder(path, record)


@contextmanager
def _locked(path: Path, record: dict[str, Any], names: list[str], overwrite: bool) -> Iterator[list[str]]:
    lock = filelock.FileLock(path / _LOCK, blocking=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise HeadwiseError(f"{path} is in use by another headwise run") from None
    except OSError as error:
        raise HeadwiseError(f"cannot use {path} as the output folder: {error.strerror}") from None
    try:
        earlier = _read_record(path)
        record["files"] = earlier["files"] if earlier else []
        _refuse_foreign(path, [name for name in names if name not in record["files"]])
        if earlier and (overwrite or _holds_nothing(path, earlier)):
            _clear(path, earlier["files"])
            record["files"] = []
        elif earlier:
            _refuse_different(path, earlier, record)
        else:
            _clear(path, [])  # parts of an unknown run
        RunFolder(path, record).claim(names)
        yield record["files"]
    finally:
        lock.release()


def _holds_nothing(path: Path, record: dict[str, Any]) -> bool:
    """As after a run that stopped while its weights were loading."""
    return not any((path / _PARTS).glob("*.npy")) and not any(
        (path / name).exists() for name in record["files"]
    )


def _read_record(path: Path) -> dict[str, Any] | None:
    if not os.path.lexists(path / _RECORD):
        return None
    try:
        record = json.loads((path / _RECORD).read_bytes())
        version = int(record["headwise_run_format"])
        if version > FORMAT_VERSION:
            raise HeadwiseError(
                f"{path} was written by a newer headwise (format {version}); upgrade to use it"
            )
        if all((path / name).parent.resolve().is_relative_to(path.resolve()) for name in record["files"]):
            return record
    except HeadwiseError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        pass
    raise HeadwiseError(f"{path / _RECORD} is damaged or is not headwise's; move it, or choose another --out")


def _refuse_foreign(path: Path, names: Iterable[str]) -> None:
    for name in names:
        if os.path.lexists(path / name):
            raise HeadwiseError(
                f"{path / name} was not written by headwise; move it, or choose another --out"
            )


def _difference(key: str, was: Any, now: Any) -> tuple[str, Any, Any] | None:
    """The first value that differs, with its name. An absent key is one without a value."""
    if key == "input_hashes" or not (isinstance(was, dict) and isinstance(now, dict)):
        return None if was == now else (key, was, now)
    return next(filter(None, (_difference(name, was.get(name), now.get(name)) for name in now | was)), None)


def _refuse_different(path: Path, earlier: dict[str, Any], record: dict[str, Any]) -> None:
    for key, was, now in filter(None, (_difference(key, earlier.get(key), record[key]) for key in IDENTITY)):
        short = key not in ("input_hashes", "model_revision")
        change = (
            f"{key} was {was!s:.80}, now {now!s:.80}" if short else f"its {key.replace('_', ' ')} changed"
        )
        raise DifferentRun(f"{path} holds a different run ({change})")


def _clear(path: Path, names: Iterable[str]) -> None:
    _unlink(path, [*names, *(f"{_PARTS}/{file.name}" for file in (path / _PARTS).glob("*.npy"))])


def _unlink(path: Path, names: Iterable[str]) -> None:
    for name in names:
        (path / name).unlink(missing_ok=True)
        draft_of(path / name).unlink(missing_ok=True)
        with suppress(OSError):  # stops at the first folder that is not empty
            for parent in Path(name).parents[:-1]:
                (path / parent).rmdir()


def remove_run(root: Path, name: str) -> None:
    """Removes what the run in `root / name` wrote, and the folders that this leaves empty."""
    if record := _read_record(root / name):
        _clear(root / name, record["files"])
        _unlink(root, [f"{name}/{_RECORD}", f"{name}/{_LOCK}"])
