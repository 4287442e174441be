"""The measure `first_token`."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ....metrics.engine.batching import map_packs
from ....metrics.engine.custom_models import checked_packing
from ....metrics.engine.packing import Pack
from ....metrics.engine.passes import captures
from ....models.decoder import Decoder
from ...report.section import Section
from ..measure import SHARE, Arms, Label, Material, Measure, Reading


def _read(model: Decoder, material: Material) -> Reading:
    """The weight that a text's tokens give to BOS, averaged over layers, heads and tokens."""

    def compute(packs: Sequence[Pack]) -> Array:
        by_layer = [each["pattern"][..., 0].mean(1) for each in captures(model, packs, ("pattern",))]
        return jnp.mean(jnp.stack(by_layer), axis=0)

    packing = checked_packing(model, material.corpus.tokens, material.corpus.bos, ("pattern",))
    by_text = map_packs(compute, packing, model, None, None)
    return Reading({"first_token_attention": float(np.mean([weights[1:] for _, weights in by_text]))})


def _sections(arms: Arms) -> list[Section]:
    text = "The weight on BOS, averaged over layers, heads and tokens."
    return [arms.between("first_token_attention", "Attention on the first token", text)]


_LABEL = Label("attention to the first token", "share", SHARE, figure="first-token", in_table=True)
MEASURE = Measure("first_token", _read, labels={"first_token_attention": _LABEL}, sections=_sections)
