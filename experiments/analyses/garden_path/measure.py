"""The garden-path measure: scores the sentences, and makes every table that applies."""

import numpy as np
import pandas as pd

from ....metrics.reading.choices import chosen_experts, require_experts
from ...runs.stages import Measured, run_metric
from ..words import Spelled
from .ablation import ablation_table
from .costs import accuracy_tables, contrasts_table, cost_tables, curves_table, sentence_tables
from .fixation import fixation_table
from .human import human_tables
from .pairs import Pairs


def measure_garden_path(
    model: Measured, spelled: Spelled, pairs: Pairs, *, layers: list[int], human: np.ndarray | None, seed: int
) -> dict[str, pd.DataFrame]:
    """Returns the tables that `garden_path` lists. `spelled` holds the sentences of `pairs`.

    `layers` are those to ablate, and `human` holds human effects by pair and region.
    """
    _, by_word = spelled.score(model)
    tables = cost_tables(pairs, by_word, seed) | sentence_tables(pairs, spelled.texts, by_word)
    tables["curves"] = curves_table(pairs, by_word, seed)
    if layers:
        intact = tables["items"].cost.to_numpy()
        tables["ablation"] = ablation_table(model, spelled, pairs, intact, layers)
    if model.config.sparse_layers:
        choices = run_metric(model, "routing", chosen_experts, spelled.tokens, bos=spelled.bos)
        tables["fixation"] = fixation_table(
            choices, model.config.sparse_layers, require_experts(model.config).count, pairs, spelled, seed
        )
    if pairs.stimuli.contrasts:
        tables["contrasts"] = contrasts_table(pairs.stimuli, by_word, seed)
    if pairs.stimuli.predictions:
        tables |= accuracy_tables(pairs.stimuli, by_word)
    if human is not None:
        tables |= human_tables(human, pairs, by_word)
    return tables
