"""TOML configs: reading them, and refusing a wrong one by the name of the key."""

import difflib
import os
import tomllib
from collections.abc import Collection, Mapping
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from ...models.errors import HeadwiseError
from . import limits
from .decoding import decode
from .files import read_file

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

# By format: the earlier defaults that a config which states that format keeps, by dotted key.
FORMAT_DEFAULTS: dict[int, dict[str, Any]] = {1: {"model.kv_method": "mean"}, 2: {}}
FORMAT, FORMAT_VERSION = "format", max(FORMAT_DEFAULTS)


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known(cls, given: object) -> object:
        if isinstance(given, dict):
            cls.refuse_misplaced([key for key in given if key not in cls.model_fields])
            refuse_unknown(given, cls.model_fields)
        return given

    @classmethod
    def refuse_misplaced(cls, unknown: Collection[str]) -> None:
        """A section that holds tables can say here in which of them an `unknown` key belongs."""


S = TypeVar("S", bound=Section)


def refuse_unknown(given: Mapping[str, Any], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(str(key)[:100], known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"
            raise HeadwiseError(f"unknown key {key!r:.60}; {hint}")


def read_config(source: ConfigSource) -> tuple[str, dict[str, Any], Path]:
    """Returns the config's name, its content, and the folder from which its paths count."""
    if isinstance(source, Mapping):
        name, content, base = "the given config", dict(source), Path()
    else:
        file = read_file(source)
        name, base = file.name, Path(source).expanduser().parent
        limits.CONFIG_BYTES.check(len(file.data), name)
        try:
            content = tomllib.loads(decode(file))
        except HeadwiseError:
            raise
        except (ValueError, RecursionError) as error:
            raise HeadwiseError(f"{name}: this is not TOML ({str(error)[:200]})") from None
        if not content:
            raise HeadwiseError(
                f"{name}: the config is empty; a first one needs the line [data], and below it a line such "
                'as task = "grammar"'
            )
    version = content.get(FORMAT, FORMAT_VERSION)
    if isinstance(version, str):
        raise HeadwiseError(
            f"{name}: format must be a number, not the text {version!r:.20}; write format = "
            f"{FORMAT_VERSION}, without quotes"
        )
    if version not in list(FORMAT_DEFAULTS):
        raise HeadwiseError(
            f"{name}: it has format {version!r:.20}, and this headwise reads formats 1 to {FORMAT_VERSION}"
        )
    return name, content, base


def validated(kind: type[S], content: Mapping[str, Any], name: str) -> S:
    try:
        return kind.model_validate({key: value for key, value in content.items() if key != FORMAT})
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ")
        if first["type"] not in ("value_error", "missing"):
            cause = f"{cause[0].lower()}{cause[1:]}, not {first['input']!r:.40}"
        raise HeadwiseError(
            ": ".join(filter(None, [name, ".".join(map(str, first["loc"]))[:100], cause]))
        ) from None


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge key by key; anything else is replaced."""
    return dict(base) | {
        key: merged(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in changes.items()
    }


def flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the values in nested tables by dotted keys, such as `training.steps`."""
    values = {}
    for name, value in table.items():
        values |= flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return values


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `flat`."""
    tables = (
        reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value)
        for key, value in values.items()
    )
    return reduce(merged, tables, {})
