"""A function or class of the user's, and how its errors are told."""

import site
import sys
import sysconfig
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from .errors import HeadwiseError

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class Own:
    """A run is known by the fingerprint, and a compilation by the object, so code defined anew compiles anew.

    `modules` are the names of the user's modules that the code comes from.
    """

    def __init__(self, value: Any, fingerprint: str = "", modules: Collection[str] = ()) -> None:
        self.value, self.name, self.fingerprint, self.modules = value, _name_of(value), fingerprint, modules

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Own) and self.value is other.value and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return f"{self.name} (code {self.fingerprint[:16]})"

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        with blaming(self.name):
            return self.value(*arguments, **keywords)


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turns an error in the user's code into a refusal that gives its place there."""
    try:
        yield
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        places = [
            f" ({_file_of(frame)}, line {line})"
            for frame, line in frames
            if not is_library(frame.f_globals.get("__name__"))
        ]
        cause = (str(error).splitlines() or [""])[0][:300]
        kind = "" if isinstance(error, HeadwiseError) else f"{type(error).__name__}: "
        raise HeadwiseError(f"{name} failed{''.join(places[-1:])}: {kind}{cause}") from error


def _file_of(frame: FrameType) -> str:
    """Code that cloudpickle has sent to another process keeps its file only among its globals."""
    file = frame.f_code.co_filename
    return Path(frame.f_globals.get("__file__", file) if file == "<dynamic-code>" else file).name


def _name_of(value: Any) -> str:
    if isinstance(value, partial):
        return _name_of(value.func)
    return getattr(value, "__name__", type(value).__name__).strip("<>")


def is_library(module: str | None) -> bool:
    """Whether the module is Python's, headwise's or an installed package's."""
    name = module or ""
    if name.partition(".")[0] in ("headwise", *sys.builtin_module_names):
        return True
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name != "__main__" and file.startswith(_LIBRARY_FOLDERS)
