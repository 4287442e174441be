"""The edits that switch heads off during generation."""

from collections.abc import Mapping, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ....metrics.engine.interventions import Intervention
from ....metrics.engine.standing import Edits
from ....models.config import ModelConfig
from ....models.errors import HeadwiseError
from ....models.sites import Edit
from ...inputs.lists import parse_heads


def with_heads_zeroed(edits: Edits | None, asked: str | None, config: ModelConfig) -> Edits:
    marks: dict[int, np.ndarray] = {}
    for layer, head in [] if asked is None else parse_heads(asked):
        count = config.layer(min(layer, config.layers - 1)).heads
        if layer >= config.layers or head >= count:
            raise HeadwiseError(
                f"there is no head {layer}.{head}: the model has layers 0-{config.layers - 1}, with heads "
                f"0-{count - 1}" + " in that one" * bool(config.mixers and layer < config.layers)
            )
        marks.setdefault(layer, np.zeros(count, bool))[head] = True
    if isinstance(edits, Mapping):
        by_site = {f"{layer}.head_output": heads for layer, heads in marks.items()}
        return {
            **edits,
            **{site: partial(_zeroed, heads, edits.get(site)) for site, heads in by_site.items()},
        }
    given = [] if edits is None else edits if isinstance(edits, Sequence) else [edits]
    return [
        *given,
        *(Intervention("head_output", layers=at, units=np.flatnonzero(marks[at])) for at in marks),
    ]


def _zeroed(heads: np.ndarray, earlier: Edit | None, value: Array) -> Array:
    return jnp.where(heads[None, None, :, None], 0, value if earlier is None else earlier(value))
