"""Optax's optimisers by name, and which keys of `[training]` each one takes."""

import inspect
from collections.abc import Callable
from typing import Any

import optax
from optax import contrib

# By key of a config: what Optax may call it.
_ARGUMENTS = {
    "beta1": ("b1",),
    "beta2": ("b2",),
    "momentum": ("momentum",),
    "weight_decay": ("weight_decay", "weight_decay_rate"),
    "decay_mask": ("mask", "weight_decay_mask"),
}

OPTAX_OPTIMISERS: dict[str, Callable[..., Any]] = {
    name: function
    for module in (contrib, optax)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if not name.startswith(("_", "scale_by_"))
    and list(inspect.signature(function).parameters)[:1] == ["learning_rate"]
}


def arguments_of(optimiser: str) -> dict[str, str]:
    """Returns the name of the optimiser's argument for each key that it takes."""
    parameters = inspect.signature(OPTAX_OPTIMISERS[optimiser]).parameters
    return {key: name for key, names in _ARGUMENTS.items() for name in names if name in parameters}


def defaults_of(optimiser: str) -> dict[str, Any]:
    """Returns Optax's own value for each of the numbers that a config may set."""
    parameters = inspect.signature(OPTAX_OPTIMISERS[optimiser]).parameters
    keys = arguments_of(optimiser).items()
    return {key: parameters[name].default for key, name in keys if key != "decay_mask"}
