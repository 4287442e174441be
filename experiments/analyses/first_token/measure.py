"""The measure `first_token`."""

import numpy as np

from ....metrics.engine.reading import read_sites
from ....metrics.engine.units import UNITS
from ....metrics.reading.head_scores import is_recurrent
from ....models.decoder import Decoder
from ...report.section import Section
from ..measure import SHARE, Arms, Label, Material, Measure, Reading


def _read(model: Decoder, material: Material) -> Reading:
    """The weight that a text's tokens give to BOS, averaged over layers, heads and tokens."""
    texts, bos = material.corpus.tokens, material.corpus.bos
    layers = [at for at in UNITS["pattern"].layers_in(model.config) if not is_recurrent(model.config)[at]]
    if not layers:
        return Reading({"first_token_attention": np.nan})
    reads = dict.fromkeys(layers, lambda seen, *_: seen["pattern"][..., 0].mean(1))
    by_text = read_sites(model, texts, bos, ("pattern",), reads)
    return Reading({"first_token_attention": float(np.mean([weights[1:] for _, weights in by_text]))})


def _sections(arms: Arms) -> list[Section]:
    text = "The weight on BOS, averaged over the layers of attention, their heads, and tokens."
    return [arms.between("first_token_attention", "Attention on the first token", text)]


_LABEL = Label("attention to the first token", "share", SHARE, figure="first-token", in_table=True)
MEASURE = Measure("first_token", _read, labels={"first_token_attention": _LABEL}, sections=_sections)
