"""The code that a caller supplies, and how a saved custom model is matched with it.

A model's folder holds only names, fingerprints and outputs. Nothing in it is ever run.
"""

import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from ...models.decoder import Decoder
from ...models.devices.placement import fetch
from ...models.errors import HeadwiseError
from ...models.own_code import Own, blaming
from ...models.own_parts import own_parts
from .fingerprints import fingerprinted

# A Python file, a module, functions and classes by name, or a list of them.
Code = str | os.PathLike[str] | ModuleType | Mapping[str, Any] | Sequence[Any] | None
Definitions = dict[str, Any]

_CHECKED_TOKENS = 256
_TOLERANCE = 1e-4  # of the final states' size


def read_code(code: Code) -> Definitions:
    """Returns what `code` defines, by name. A file is run, and may import the modules beside it."""
    if isinstance(code, str | os.PathLike):
        path = Path(code).expanduser()
        if not path.is_file():
            raise HeadwiseError(f"{code}: there is no such Python file")
        if (folder := str(path.resolve().parent)) not in sys.path:
            sys.path.append(folder)
        with blaming(path.name):
            return runpy.run_path(str(path))
    if isinstance(code, ModuleType):
        return dict(vars(code))
    if isinstance(code, Mapping):
        return dict(code)
    given = code if isinstance(code, Sequence) else [] if code is None else [code]
    return {each.name: each for each in map(as_own, given)}


def as_own(value: Any) -> Own:
    return value if isinstance(value, Own) else fingerprinted(value)


def named(name: str, value: Any) -> Own:
    """Returns `value` under the name by which the user's code defines it."""
    own = copy(as_own(value))  # a fingerprint stays that of the code before it ran
    own.name = name
    return own


@jax.jit
def final_states(model: Decoder, tokens: Array) -> Array:
    """Those of the first row of `tokens`."""
    with jax.default_matmul_precision("highest"):
        return model(tokens, capture="final").captured["final"][0]


def _outputs(model: Decoder) -> np.ndarray:
    """Returns a number for each token of a fixed text: a fixed mixture of its final state's channels."""
    at = np.arange(min(model.config.context, _CHECKED_TOKENS))
    states = fetch(final_states(model, (at[None] ** 2 * 31 + at * 7) % model.config.vocab_size))
    return states.astype(float) @ np.cos(np.arange(states.shape[1]) ** 2)


def describe_parts(model: Decoder) -> dict[str, Any]:
    """Returns what a saved model records of the user's code."""
    parts = [
        {"place": place, "name": own.name, "fingerprint": own.fingerprint}
        for place, own in own_parts(model.config).items()
    ]
    return {"parts": parts, "outputs": _outputs(model).tolist()}


def supplied_parts(described: Any, code: Definitions) -> dict[str, Own]:
    """Finds each recorded part in `code`: under its place, such as `edits.scores`, or under its name."""
    try:
        names = {str(part["place"]): str(part["name"]) for part in described["parts"]}
    except (KeyError, TypeError):
        raise HeadwiseError("its list of custom parts is damaged") from None
    if missing := [
        f"{name} (as {place})" for place, name in names.items() if not code.keys() & {place, name}
    ]:
        advice = "the given code does not define that" if code else "give it with --code FILE.py, or code="
        raise HeadwiseError(
            f"this model needs code of its own, {', '.join(missing):.200}, and headwise runs no code from a "
            f"model's folder; {advice}"
        )
    return {place: named(name, code[place if place in code else name]) for place, name in names.items()}


def check_outputs(described: Mapping[str, Any], model: Decoder) -> None:
    """Refuses code that computes something else. Code that was only reworded, or compiled anew, passes."""
    parts = own_parts(model.config)
    changed = [
        each["name"] for each in described["parts"] if parts[each["place"]].fingerprint != each["fingerprint"]
    ]
    saved = np.array(described["outputs"])
    if changed and not np.abs(_outputs(model) - saved).max() <= _TOLERANCE * np.abs(saved).max():
        raise HeadwiseError(
            f"the given {', '.join(changed)} is not the code with which this model was saved: it gives "
            "other outputs"
        )
