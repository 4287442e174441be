"""A function or class of the user's, with a fingerprint that changes when its code does."""

import dis
import hashlib
import importlib
import inspect
import re
import site
import sys
import sysconfig
import traceback
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .errors import HeadwiseError

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_ADDS_TO_A_LOG = ("append", "extend", "add")
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")
_BOOKKEEPING = re.compile(r"_abc_|_pytree_|_sphinx|__")  # a class's attributes, unless they are methods


class Own:
    """A run is known by the fingerprint, and a compilation by the object, so code defined anew compiles anew.

    The fingerprint covers the bytecode, and the values and the user's other functions that the code
    reads. It needs no source file, and comments and line numbers do not change it.
    """

    def __init__(self, value: Any) -> None:
        self.value, self.name = value, _name_of(value)
        reader = _Reader(value)
        self.fingerprint = hashlib.sha256(repr(reader.describe_given()).encode()).hexdigest()
        self.modules = reader.modules  # the names of the user's modules that the code comes from

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Own) and self.value is other.value and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return f"{self.name} (code {self.fingerprint[:16]})"

    def __call__(self, *arguments: Any) -> Any:
        with blaming(self.name):
            return self.value(*arguments)


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turns an error in the user's code into a refusal that gives its place there."""
    try:
        yield
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        places = [
            f" ({Path(frame.f_code.co_filename).name}, line {line})"
            for frame, line in frames
            if not _is_library(frame.f_globals.get("__name__"))
        ]
        cause = (str(error).splitlines() or [""])[0][:300]
        kind = "" if isinstance(error, HeadwiseError) else f"{type(error).__name__}: "
        raise HeadwiseError(f"{name} failed{''.join(places[-1:])}: {kind}{cause}") from error


def _name_of(value: Any) -> str:
    if isinstance(value, partial):
        return _name_of(value.func)
    return getattr(value, "__name__", type(value).__name__).strip("<>")


def _is_library(module: str | None) -> bool:
    """Whether the module is Python's, headwise's or an installed package's."""
    name = module or ""
    if name.partition(".")[0] in ("headwise", *sys.builtin_module_names):
        return True
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name != "__main__" and file.startswith(_LIBRARY_FOLDERS)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _steps(function: FunctionType) -> list[dis.Instruction]:
    codes = _with_nested(function.__code__)
    return [step for code in codes for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _inputs(function: FunctionType) -> dict[str, Any]:
    """Returns the outer variables that it reads. A log that it only fills is none, nor is a mere counter."""
    outer, free = dict(function.__globals__), function.__code__.co_freevars
    for name, cell in zip(free, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            outer[name] = cell.cell_contents
    steps, reads = _steps(function), Counter[str]()
    local = {step.argval for step in steps if step.opname == "STORE_DEREF"} - set(free)

    def is_outer(step: dis.Instruction, action: str) -> bool:
        return step.opname == f"{action}_GLOBAL" or (
            step.opname == f"{action}_DEREF" and step.argval not in local
        )

    for step, following in pairwise(steps):
        if step.opname == "BINARY_OP" and step.argrepr.endswith("=") and is_outer(following, "STORE"):
            reads[following.argval] -= 1  # the read in `calls += 1` goes nowhere else
        elif is_outer(step, "LOAD") or step.opname == "LOAD_NAME":
            adds = following.opname in _ATTRIBUTE_READS and following.argval in _ADDS_TO_A_LOG
            reads[step.argval] += not (adds and _has_no_say(outer.get(step.argval)))
    return {name: outer[name] for name in sorted(+reads) if name in outer}


def _has_no_say(value: Any) -> bool:
    """Whether `value.add` and its like only fill a container, or are a library's, as `jnp.add` is."""
    return type(value) in (list, set, deque) or (
        isinstance(value, ModuleType) and _is_library(value.__name__)
    )


def _imports(function: FunctionType) -> list[ModuleType]:
    """Returns the modules that its own `import` statements name, and the packages that hold them."""
    modules, steps = [], _steps(function)
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):  # the function may never come to that line
                name = "." * level.argval + step.argval
                module = importlib.import_module(name, function.__globals__.get("__package__"))
                modules += [sys.modules[module.__name__.partition(".")[0]], module]
    return modules


def _attributes(values: list[Any], names: list[str]) -> list[tuple[ModuleType, str]]:
    """Returns each module and name that `names` reach, at any depth, from the user's modules in `values`."""
    reached, waiting, seen = [], list(values), set()
    while waiting:
        module = waiting.pop(0)
        if isinstance(module, ModuleType) and not _is_library(module.__name__) and module not in seen:
            seen.add(module)
            reached += [(module, name) for name in names if name in vars(module)]
            waiting += [vars(module)[name] for name in names if name in vars(module)]
    return reached


class _Reader:
    """Describes an object by plain values. Of a library's functions and classes it takes only the names."""

    def __init__(self, given: Any) -> None:
        self.modules: set[str] = set()
        self._given = given  # read in full, even if it is installed
        self._seen: dict[int, tuple[int, Any]] = {}
        self._holders: dict[int, Any] = {}  # the functions, and the user's modules and containers, met so far
        self._dotted: set[str] = set()  # the attributes that the user's code reads, of whatever object
        self._covered: set[tuple[int, str]] = set()  # the holders' attributes that have been described

    def describe_given(self) -> Any:
        """Adds what is read from a function, as `edit.scale` is, or from a module that is passed around."""
        described, more = self.describe(self._given), []
        while waiting := [
            (holder, name)
            for holder in self._holders.values()
            for name in sorted(self._dotted & vars(holder).keys())
            if (id(holder), name) not in self._covered and not name.startswith("__")
        ]:
            more += [
                (name, self.describe(each))
                for (_, name), each in zip(waiting, self._take(waiting), strict=True)
            ]
        return (described, more) if more else described

    def _take(self, attributes: list[tuple[Any, str]]) -> list[Any]:
        self._covered.update((id(holder), name) for holder, name in attributes)
        return [vars(holder)[name] for holder, name in attributes]

    def describe(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | complex | str | bytes):
            return value
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype != object:
            content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return str(value.dtype), value.shape, hashlib.sha256(content.data).hexdigest()
        if isinstance(value, tuple | list | Mapping) and not _is_library(type(value).__module__):
            kinds = [kind for kind in type(value).__mro__ if not _is_library(kind.__module__)]
            self._holders |= {id(each): each for each in (value, *kinds) if hasattr(each, "__dict__")}
            self._covered.update(
                (id(kind), field) for kind in kinds for field in getattr(kind, "_fields", ())
            )
        if isinstance(value, tuple):
            return [self.describe(each) for each in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe(each)) for each in value)
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_argcount, self.describe(value.co_consts)
        if isinstance(value, ModuleType):
            if not _is_library(value.__name__):
                self._holders[id(value)] = value
            return value.__name__
        if id(value) in self._seen:
            return "as before", self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return self.describe(self._parts(value))

    def _parts(self, value: Any) -> tuple:
        is_wrapper = callable(value) and hasattr(value, "__wrapped__")  # as by jax.jit or functools.cache
        if isinstance(value, FunctionType | partial) or (is_wrapper and hasattr(value, "__dict__")):
            self._holders[id(value)] = value
        if isinstance(value, list):
            return tuple(value)
        if isinstance(value, Mapping):
            return tuple(value.items())
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, property):
            return (value.fget,)
        if isinstance(value, cached_property):
            return (value.func,)
        if isinstance(value, classmethod):
            return (value.__func__,)
        if isinstance(value, jax.custom_vjp | jax.custom_jvp):
            return tuple(getattr(value, part, None) for part in ("fun", "fwd", "bwd", "jvp"))
        if isinstance(value, FunctionType | type):
            return self._definition(value)
        if is_wrapper:
            return inspect.unwrap(value), *([] if _is_library(type(value).__module__) else [type(value)])
        try:  # what pickle would store
            reduced = value.__reduce_ex__(4)
        except Exception:  # such as an open file
            return (type(value),)
        if isinstance(reduced, str):
            return (reduced,)
        return (*reduced[:3], *(list(each or ()) for each in reduced[3:5]))

    def _definition(self, value: FunctionType | type) -> tuple:
        is_library = _is_library(value.__module__)
        if not is_library:
            self.modules.add(value.__module__)
        if is_library and value is not self._given:
            name = value.__module__.partition(".")[0], value.__qualname__
            if isinstance(value, type):
                return name
            # What a library's closure was made from, such as the rate of an optimiser.
            made_from = {
                key: each for key, each in _inputs(value).items() if key in value.__code__.co_freevars
            }
            return name, (
                made_from if "<locals>" in value.__qualname__ else getattr(value, "__wrapped__", None)
            )
        if isinstance(value, type):
            members = {
                key: each
                for key, each in sorted(vars(value).items())
                if isinstance(each, FunctionType) or key == "__call__" or not _BOOKKEEPING.match(key)
            }
            return value.__bases__, members
        inputs = _inputs(value)
        names = sorted({name for code in _with_nested(value.__code__) for name in code.co_names})
        of_modules = self._take(
            _attributes([*inputs.values(), *([] if is_library else _imports(value))], names)
        )
        if value is self._given or not _is_library(
            value.__globals__.get("__name__")
        ):  # so not jax.vmap's own
            self._dotted.update(step.argval for step in _steps(value) if step.opname in _ATTRIBUTE_READS)
        return value.__code__, value.__defaults__, value.__kwdefaults__, inputs, of_modules
