"""The fingerprint of a function or class of the user's, which changes when what it computes may have.

It covers the bytecode, and the values and the user's other functions that the code reads. So it needs no
source file, and comments and line numbers do not change it; but another minor version of Python does.
Stored runs are recognised by it, so what it makes of the same code must stay as it is.
"""

import dis
import hashlib
import importlib
import inspect
import re
import sys
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...models.own_code import Own, is_library

_ADDS_TO_A_LOG = ("append", "extend", "add")
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")
_BOOKKEEPING = re.compile(r"_abc_|_pytree_|_sphinx|__")  # a class's attributes, unless they are methods


def fingerprinted(value: Any) -> Own:
    reader = _Reader(value)
    return Own(value, hashlib.sha256(repr(reader.describe_given()).encode()).hexdigest(), reader.modules)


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
    return type(value) in (list, set, deque) or (isinstance(value, ModuleType) and is_library(value.__name__))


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
        if isinstance(module, ModuleType) and not is_library(module.__name__) and module not in seen:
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
        if isinstance(value, tuple | list | Mapping) and not is_library(type(value).__module__):
            kinds = [kind for kind in type(value).__mro__ if not is_library(kind.__module__)]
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
            if not is_library(value.__name__):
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
            return inspect.unwrap(value), *([] if is_library(type(value).__module__) else [type(value)])
        try:  # what pickle would store
            reduced = value.__reduce_ex__(4)
        except Exception:  # such as an open file
            return (type(value),)
        if isinstance(reduced, str):
            return (reduced,)
        return (*reduced[:3], *(list(each or ()) for each in reduced[3:5]))

    def _definition(self, value: FunctionType | type) -> tuple:
        is_installed = is_library(value.__module__)
        if not is_installed:
            self.modules.add(value.__module__ or "")  # code from `exec` may have none
        if is_installed and value is not self._given:
            name = value.__module__.partition(".")[0], value.__qualname__
            if isinstance(value, type):
                return name
            if "<locals>" not in value.__qualname__:
                return name, getattr(value, "__wrapped__", None)
            # What a library's closure was made from, such as the rate of an optimiser.
            free = value.__code__.co_freevars
            return name, {key: each for key, each in _inputs(value).items() if key in free}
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
            _attributes([*inputs.values(), *([] if is_installed else _imports(value))], names)
        )
        # By its globals, since a wrapper such as jax.vmap's takes the module of the function that it wraps.
        if value is self._given or not is_library(value.__globals__.get("__name__")):
            self._dotted.update(step.argval for step in _steps(value) if step.opname in _ATTRIBUTE_READS)
        return value.__code__, value.__defaults__, value.__kwdefaults__, inputs, of_modules
