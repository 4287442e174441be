"""How a public function declares its options, so that the command of its name can be made from it.

A module that uses this imports neither JAX, pandas nor Matplotlib at its top, so that `--help` is quick.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass
from functools import wraps
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar, get_origin

if TYPE_CHECKING:
    from .result import Result as Result
else:
    Result = "Result"  # for annotations; the class itself would import pandas

T = TypeVar("T")

# The tasks under which `headwise --help` lists the commands.
LOOK = "Look inside a model"
SCORE = "Score sentences"
TEST = "Test an architecture idea"
FILES = "Handle model files"


@dataclass(frozen=True)
class Option:
    """Puts a parameter on the command line: `name: Annotated[int, Option("What it does.", "N")] = 4`."""

    help: str
    metavar: str | None = None
    default_text: str | None = None  # what `--help` says of the default, in place of its value
    parsed_as: Any = None  # without it: the parameter's type if that is bool, int or float, and else str
    is_argument: bool = False  # although it has a default


def input_file(description: str, default_text: str | None = None, parsed_as: Any = Path) -> Option:
    return Option(description, "FILE", default_text, parsed_as)


class Command(NamedTuple):
    """What the command line needs to know of a function, beside its signature and its docstring."""

    task: str
    options: list[tuple[Parameter, Option]]
    name: str | None = None  # if it is not the function's
    show: Callable[[Any], int | None] = print  # prints what the function returned, and gives any exit status
    keeps_buffers: bool = False  # each of many short steps would fault large buffers in anew


def command(task: str, **settings: Any) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Makes a public function, which is also a command. `settings` are those of `Command`.

    A parameter whose type is a dataclass is a group of options: callers give its fields, and the function
    gets them as one value. The field `input_files` of a group gets what was given for every `input_file`.
    The docstring is the command's help, as far as a form feed.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        declared = inspect.signature(function)
        listed = {each.name: each for outer in declared.parameters.values() for each in _spelled_out(outer)}
        options = [
            (_plain(each), each.annotation.__metadata__[0]) for each in listed.values() if _is_option(each)
        ]
        public = declared.replace(parameters=sorted(map(_plain, listed.values()), key=lambda each: each.kind))

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> T:
            try:
                bound = public.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            bound.apply_defaults()
            given = bound.arguments
            given["input_files"] = [given[each.name] for each, option in options if option.metavar == "FILE"]
            return function(**{name: _gathered(each, given) for name, each in declared.parameters.items()})

        vars(call).update(__signature__=public, command=Command(task, options, **settings))
        return call

    return decorate


def _fields(parameter: Parameter) -> list[Parameter]:
    """Returns nothing for a parameter that is not a group."""
    is_group = isinstance(group := parameter.annotation, type) and is_dataclass(group)
    return list(inspect.signature(parameter.annotation).parameters.values()) if is_group else []


def _spelled_out(parameter: Parameter) -> Iterator[Parameter]:
    """A group's field can be given by position only if both the field and the group can."""
    for each in _fields(parameter) or [parameter]:
        if each.name != "input_files":
            yield each.replace(kind=max(each.kind, parameter.kind))


def _gathered(parameter: Parameter, given: dict[str, Any]) -> Any:
    fields = {each.name: given[each.name] for each in _fields(parameter)}
    return parameter.annotation(**fields) if fields else given[parameter.name]


def _is_option(parameter: Parameter) -> bool:
    return get_origin(parameter.annotation) is Annotated


def _plain(parameter: Parameter) -> Parameter:
    """Returns the parameter with its type alone, as `help()` should show it."""
    kind = parameter.annotation.__origin__ if _is_option(parameter) else parameter.annotation
    return parameter.replace(annotation=getattr(kind, "__forward_arg__", kind))
