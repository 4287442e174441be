"""The measure `endings`, a task for any held-out text: which of four endings belongs to this opening?"""

import numpy as np
from jaxtyping import Int

from ....metrics.reading.surprisal import token_surprisals
from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ....models.errors import HeadwiseError
from ...report.section import Section
from ..measure import SHARE, Arms, Label, Material, Measure, Reading

CHOICES = 4


def ending_accuracy(model: Decoder, texts: Int[np.ndarray, "text position"], *, bos: int | None) -> float:
    """The share of openings after which the text's own last quarter is the least surprising of four.

    The other endings are those of texts far away in the list. Each ending's mean surprisal over its four
    openings is taken off, so a model gains nothing from knowing which endings are common. Chance is 1/4.
    """
    count, cut = len(texts) // CHOICES, texts.shape[1] - texts.shape[1] // 4
    groups = texts[: count * CHOICES].reshape(CHOICES, count, -1).swapaxes(0, 1)
    joined = [[*first[:cut], *second[cut:]] for group in groups for first in group for second in group]
    bits = np.array([each.tokens[cut:].sum() for each in token_surprisals(model, joined, bos=bos)], float)
    bits = bits.reshape(count, CHOICES, CHOICES)  # [group, opening, ending]
    bits -= bits.mean(1, keepdims=True)
    is_lowest = bits <= bits.min(2, keepdims=True) + 1e-4  # equal endings share the credit
    return (np.diagonal(is_lowest, axis1=1, axis2=2) / is_lowest.sum(2)).mean().item()


def _read(model: Decoder, material: Material) -> Reading:
    sequences = material.sequences[:, : model.config.context - 1]
    return Reading({"ending_accuracy": ending_accuracy(model, sequences, bos=material.corpus.bos)})


def _check(config: ModelConfig, material: Material) -> None:
    count, length = material.sequences.shape
    if count < CHOICES or min(length, config.context - 1) < 4:
        raise HeadwiseError(f"the measure endings needs {CHOICES} held-out texts of 4 tokens or more")


def _sections(arms: Arms) -> list[Section]:
    text = (
        "A downstream task: the model picks a held-out text's last quarter from among four. Chance is 0.25."
    )
    return [arms.between("ending_accuracy", "Choosing the right ending", text)]


_LABELS = {"ending_accuracy": Label("right endings", "share", SHARE, better=1)}
MEASURE = Measure("endings", _read, _check, _LABELS, _sections)
