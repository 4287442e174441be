"""Whether garden paths narrow or unsettle a mixture's choice of experts."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ....metrics.statistics.paired import holm, paired_test
from ....metrics.statistics.routing import routing_measures
from ..words import Spelled
from .pairs import REGIONS, Pairs, pooled, region_words

MEASURES = ("entropy", "persistence")


def _critical_tokens(pairs: Pairs, spelled: Spelled) -> list[list[slice]]:
    """Returns each pair's critical tokens, with as much spill-over as is the same in both sentences."""

    def through(sentence: int, region: int) -> slice:
        edges, words = spelled.texts[sentence].edges, pairs.sentences[sentence]
        return slice(edges[words.critical.start], edges[region_words(words, region).stop])

    spans = []
    for (first, second), comparable in zip(pairs.members, pairs.comparable, strict=True):
        widest = [slice(0, 0)] * 2
        for region in REGIONS[: np.append(comparable, False).argmin()]:
            wider = [through(first, region), through(second, region)]
            if spelled.tokens[first][wider[0]] == spelled.tokens[second][wider[1]]:
                widest = wider
        spans.append(widest)
    return spans


def fixation_table(
    choices: np.ndarray, layers: Sequence[int], experts: int, pairs: Pairs, spelled: Spelled, seed: int
) -> pd.DataFrame:
    """Tests each layer's routing measures, from the experts in `choices`, [sentence, layer, position, k]."""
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
        measures, last = routing_measures(first, experts), counts[..., None, None] - 1
        for measure in MEASURES:
            at_end = np.take_along_axis(getattr(measures, measure), last, axis=-1)[..., 0]
            # Rounded, or float32 noise between equal entropies would count as a difference.
            differences = pooled(pairs.keys, (at_end[:, 0] - at_end[:, 1]).astype(float).round(5))
            for layer, by_item in zip(layers, differences.T, strict=True):
                test = paired_test(by_item, seed=seed)._asdict()
                rows.append({"layer": layer, "measure": measure, "window": window} | test)
    table = pd.DataFrame(rows).rename(columns={"mean": "difference"})
    table.insert(table.columns.tolist().index("p") + 1, "p_holm", holm(table.p.to_numpy()))
    return table.sort_values("layer", kind="stable", ignore_index=True)
