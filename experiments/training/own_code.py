"""Finds the places where a config holds the user's code, or names it in the file that `--code` gives."""

from collections.abc import Collection, Mapping
from typing import Any

import optax

from ...models.errors import HeadwiseError
from ...models.own_parts import MODULES
from ...weights.files.supplied_code import Definitions, as_own, named
from ..analyses import MEASURE_NAMES
from .settings import OPTIMISERS, TASKS

# By table and key: the names that headwise itself has there.
_PLACES: dict[tuple[str, str], Collection[str]] = {
    ("data", "task"): TASKS,
    ("training", "optimiser"): OPTIMISERS,
    **{("model", module): () for module in MODULES},
}


def with_own_code(content: Mapping[str, Any], code: Definitions) -> dict[str, Any]:
    """Returns the config with an `Own` for each piece of code. What is malformed is left for the checks."""
    content = dict(content)
    for (table, key), known in _PLACES.items():
        if isinstance(content.get(table), dict) and key in content[table]:
            # The user's task or optimiser comes before one of headwise's that has its name.
            free = [name for name in known if not _is_defined(name, code)]
            content[table] = content[table] | {
                key: name_or_code(content[table][key], f"{table}.{key}", free, code)
            }
    if isinstance(model := content.get("model"), dict) and isinstance(model.get("edits"), dict):
        edits = {
            site: name_or_code(edit, "model.edits", (), code)
            for site, edit in _by_site(model["edits"]).items()
        }
        content["model"] = model | {"edits": edits}
    if isinstance(measures := content.get("measures"), list):
        content["measures"] = [
            name_or_code(each, "measures", [*MEASURE_NAMES, "speed"], code) for each in measures
        ]
    if isinstance(content.get("arms"), dict):
        content["arms"] = _of_levels(content["arms"], code)
    if isinstance(factors := content.get("factors"), dict):
        content["factors"] = {name: _of_levels(levels, code) for name, levels in factors.items()}
    return content


def _of_levels(levels: Any, code: Definitions) -> Any:
    if not isinstance(levels, dict):
        return levels
    return {
        name: with_own_code(each, code) if isinstance(each, dict) else each for name, each in levels.items()
    }


def _by_site(edits: Mapping[Any, Any]) -> dict[str, Any]:
    """TOML reads the key `0.scores`, without quotes, as a table `0`."""
    flat = {}
    for site, edit in edits.items():
        inner = {f"{site}.{name}": each for name, each in edit.items()} if isinstance(edit, dict) else None
        flat |= inner or {str(site): edit}
    return flat


def name_or_code(value: Any, place: str, known: Collection[str], code: Definitions) -> Any:
    """Returns a `known` name as it is, and code, or its name in `code`, as an `Own`."""
    if isinstance(value, str) and value not in known:
        if value not in code:
            choices = f"one of {', '.join(known)}, and not " if known else ""
            where = "the given code" if code else "any code; give the file that defines it with --code"
            raise HeadwiseError(f"{place}: {value!r:.60} is not {choices}defined in {where}")
        if not _is_code((own := named(value, code[value])).value):
            raise HeadwiseError(f"{place}: {value!r:.60} is not a function or a class")
        return own
    if isinstance(value, str) and _is_code(code.get(value)) and as_own(code[value]).modules:
        raise HeadwiseError(f"{place}: headwise and the given code both define {value!r}; rename yours")
    return as_own(value) if _is_code(value) else value


def _is_defined(name: str, code: Definitions) -> bool:
    """Whether the user's file has code of that name. An import of Optax's `adamw` leaves the default."""
    return _is_code(code.get(name)) and (name != "adamw" or bool(as_own(code[name]).modules))


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, optax.GradientTransformation)
