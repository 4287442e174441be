"""Builds interventions into a model, where they hold in a plain call, in generation and in every measure."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.core import Tracer

from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ...models.errors import HeadwiseError
from ...models.mixers.scoring import PAIR_SITES
from ...models.sites import Edit, expand_site, unit_shape
from ...models.standing import Standing, StandingEdit, stage_modules
from ...models.token_functions import TokenFunction, require_each_token_alone, token_shape
from .custom_models import require_sites
from .interventions import (
    Intervention,
    OtherRun,
    Variant,
    as_numbers,
    check_intervention,
    layers_of,
    marked,
    positions_by_text,
    site_layers,
    unit_mask,
)

Edits = Mapping[str, Edit] | Variant
_TRIED_TOKENS = 128


def with_edits(model: Decoder, edit: Edits) -> Decoder:
    """A model with the same weights, in which `edit` always holds: in a call, and under every measure.

    `edit` is an `Intervention` or a list of them, or maps sites to functions, as in a call. A function must
    be written in JAX, and treat each token alone; the values that it reads are fixed now. Positions count
    from the start of a text, with BOS as 0.
    """
    return edited_for_texts(model, edit, None, [model.config.context])


def edited_for_texts(
    model: Decoder, edit: Edits, prompts: Sequence[int] | None, ends: Sequence[int]
) -> Decoder:
    """For texts that have a row each, and `ends` positions, of which the first `prompts` are given."""
    if not isinstance(model, Decoder):
        raise HeadwiseError(f"edits need a model from load_model, not {model!r:.60}")
    config, edited = model.config, nnx.clone(model)
    modules, known = stage_modules(edited), site_layers(config)
    for intervention in _interventions(edit, config):
        site, by_shape = intervention.site, {}
        layers = layers_of(intervention, config, known)
        if site in (*PAIR_SITES, "state"):
            raise HeadwiseError(
                f"{site} spans several tokens, so it takes no standing edit, and no Intervention in "
                f"generation; change q, k or v, or give the call edit={{'{layers[0]}.{site}': function}}"
            )
        require_sites(model, [site])
        positions = _positions(intervention, config, prompts, ends)
        for layer in layers:
            if not isinstance(standing := getattr(modules[layer], "standing", None), Standing):
                raise HeadwiseError(f"{type(modules[layer]).__name__} is a custom module that takes no edits")
            if (shape := unit_shape(config, site, layer)) not in by_shape:
                units = unit_mask(intervention, shape[0], len(ends)).reshape(-1, 1, shape[0])
                value = _value(intervention, config, layer, len(ends))
                by_shape[shape] = StandingEdit(
                    value, *jax.device_put((np.bool(intervention.add), units, positions))
                )
            more = Standing((*standing.edits, by_shape[shape]), (*standing.sites, site))
            modules[layer].standing = nnx.data(more)
    return edited


def _interventions(edit: Edits, config: ModelConfig) -> Iterator[Intervention]:
    if not isinstance(edit, Mapping):
        yield from map(check_intervention, edit if isinstance(edit, Sequence) else [edit])
        return
    for name, function in edit.items():
        if not callable(function):
            raise HeadwiseError(f"the edit of {name!r} must be a function of the site's value")
        expand_site(name, config)
        layer, _, site = name.rpartition(".")
        yield Intervention(site, layers=int(layer) if layer else None, value=function)


def _positions(
    intervention: Intervention, config: ModelConfig, prompts: Sequence[int] | None, ends: Sequence[int]
) -> np.ndarray:
    if intervention.positions is not None and intervention.site == "final":
        raise HeadwiseError("final takes no positions here; choose them at the last layer's residual_post")
    mask = np.zeros((len(ends), config.context), bool)
    for text, chosen in enumerate(positions_by_text(intervention.positions, len(ends))):
        counted = _from_start(chosen, None if prompts is None else prompts[text])
        mask[text, : ends[text]] = marked(
            counted, ends[text], "position", "" if prompts is None else f" of text {text}"
        )
    return mask


def _from_start(positions: Any, prompt: int | None) -> Any:
    """Negative positions count back from the end of a prompt of so many tokens."""
    if isinstance(positions, slice):
        limits = [positions.start, positions.stop]
        if prompt is not None:  # a slice may reach beyond the start
            limits = [None if each is None else max(each, -prompt) for each in limits]
        return slice(_from_start(limits[0], prompt), _from_start(limits[1], prompt), positions.step)
    if positions is None or not ((numbers := as_numbers(positions, "the positions")) < 0).any():
        return positions
    if prompt is None:
        raise HeadwiseError("a standing edit's positions count from a text's start, so none can be negative")
    if numbers.min() < -prompt:
        raise HeadwiseError(f"position {numbers.min()} lies before the start of a prompt of {prompt} tokens")
    return np.where(numbers < 0, numbers + prompt, numbers)


def _value(intervention: Intervention, config: ModelConfig, layer: int, texts: int) -> Any:
    site, value = intervention.site, intervention.value
    shape = unit_shape(config, site, layer)
    if callable(value):
        shape = token_shape(config, site, layer)
        require_each_token_alone(site, value, shape, min(config.context, _TRIED_TOKENS))
        return TokenFunction.of(site, value, shape)
    if isinstance(value, OtherRun | str) and value != "zero":
        raise HeadwiseError(
            "outside a sweep there are no other texts or runs to take values from; value must be 'zero', a "
            "number, an array or a function"
        )
    array = (
        value if isinstance(value, Tracer) else as_numbers(0 if isinstance(value, str) else value, "value")
    )
    rows = texts if array.ndim == len(shape) + 2 and len(array) > 1 else 1
    try:
        return jnp.broadcast_to(jnp.array(array, np.float32), (rows, 1, *shape))
    except ValueError:
        raise HeadwiseError(
            f"a value for {site} must broadcast to {shape}, its shape at one token, not {array.shape}"
        ) from None
