"""Whether garden paths narrow or unsettle a mixture's choice of experts."""

import numpy as np
import pandas as pd

from ....metrics.choices import require_experts
from ....metrics.paired import holm, paired_test
from ....metrics.routing import routing_measures
from ....models.config import ModelConfig
from ..words import Spelled
from .pairs import REGIONS, Pairs, pooled, region_words

MEASURES = ("entropy", "persistence")


def _critical_tokens(pairs: Pairs, spelled: Spelled) -> list[list[slice]]:
    """In each pair, the critical region and as much spill-over as has the same tokens in both sentences."""
    spans = []
    for members, comparable in zip(pairs.members, pairs.comparable, strict=True):
        found = [slice(0, 0)] * 2
        for region in REGIONS[: np.append(comparable, False).argmin()]:
            wider = [
                slice(
                    *spelled.texts[each].edges[
                        [
                            pairs.sentences[each].critical.start,
                            region_words(pairs.sentences[each], region).stop,
                        ]
                    ]
                )
                for each in members
            ]
            if spelled.tokens[members[0]][wider[0]] == spelled.tokens[members[1]][wider[1]]:
                found = wider
        spans.append(found)
    return spans


def fixation_table(
    choices: np.ndarray, config: ModelConfig, pairs: Pairs, spelled: Spelled, seed: int
) -> pd.DataFrame:
    """`choices` are each sentence's experts, [sentence, layer, position, k]."""
    windows = {
        "critical": _critical_tokens(pairs, spelled),
        "sentence": [[slice(0, len(spelled.tokens[each])) for each in members] for members in pairs.members],
    }
    rows = []
    for window, spans in windows.items():
        counts = np.array([[span.stop - span.start for span in pair] for pair in spans])
        first = np.full((*counts.shape, choices.shape[1], max(counts.max(), 1), 1), -1)
        for (pair, role), count in np.ndenumerate(counts):
            first[pair, role, :, :count] = choices[pairs.members[pair][role], :, spans[pair][role], :1]
        measures = routing_measures(first, require_experts(config).count)
        for measure in MEASURES:
            at_end = np.take_along_axis(getattr(measures, measure), counts[..., None, None] - 1, axis=-1)[
                ..., 0
            ]
            # Rounded, or float32 noise between equal entropies would count as a difference.
            differences = pooled(pairs.keys, (at_end[:, 0] - at_end[:, 1]).astype(float).round(5))
            for layer, own in zip(config.sparse_layers, differences.T, strict=True):
                rows.append(
                    {"layer": layer, "measure": measure, "window": window}
                    | paired_test(own, seed=seed)._asdict()
                )
    table = pd.DataFrame(rows).rename(columns={"mean": "difference"})
    table.insert(table.columns.tolist().index("p") + 1, "p_holm", holm(table.p.to_numpy()))
    return table.sort_values("layer", kind="stable", ignore_index=True)
