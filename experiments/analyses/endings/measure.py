"""The measure `endings`."""

from ....metrics.reading.endings import CHOICES, ending_accuracy
from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ....models.errors import HeadwiseError
from ...report.section import Section
from ..measure import SHARE, Arms, Label, Material, Measure, Reading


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
