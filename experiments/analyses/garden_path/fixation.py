"""Whether garden paths narrow or unsettle a mixture's choice of experts."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int

from ....metrics.statistics.paired import holm, paired_test
from ....metrics.statistics.routing import Routing, routing_measures, shuffled_routing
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


def _same_length(first: Sequence[int], second: Sequence[int]) -> list[np.ndarray]:
    """Returns the positions that each sentence keeps, once the longer has lost its surplus of tokens.

    They go from where the two first differ, so a control that only adds words loses just those.
    """
    length = min(len(first), len(second))
    shared = np.append(np.equal(first[:length], second[:length]), False).argmin()
    return [np.r_[:shared, shared + len(each) - length : len(each)] for each in (first, second)]


def _windows(pairs: Pairs, spelled: Spelled) -> dict[str, list[list[np.ndarray]]]:
    """Returns, for each window, the positions that it holds in both sentences of each pair."""
    both = [[spelled.tokens[each] for each in members] for members in pairs.members]
    return {
        "critical": [[np.r_[span] for span in spans] for spans in _critical_tokens(pairs, spelled)],
        "same_length": [_same_length(*tokens) for tokens in both],
        "sentence": [[np.arange(len(each)) for each in tokens] for tokens in both],
    }


def fixation_table(
    choices: Sequence[Int[np.ndarray, "layer position k"]],
    layers: Sequence[int],
    experts: int,
    pairs: Pairs,
    spelled: Spelled,
    seed: int,
) -> pd.DataFrame:
    """Tests each layer's routing measures, from the experts that each sentence chose."""
    longest = max(len(spelled.tokens[each]) for members in pairs.members for each in members)
    rows, windows = [], _windows(pairs, spelled)

    def first_choices(window: str) -> Int[np.ndarray, "pair role layer position 1"]:
        first = np.full((len(pairs.members), 2, len(layers), longest, 1), -1)
        for pair, role in np.ndindex(first.shape[:2]):
            kept = windows[window][pair][role]
            first[pair, role, :, : len(kept)] = choices[pairs.members[pair][role]][:, kept, :1]
        return first

    by_layer = first_choices("sentence").reshape(-1, len(layers), longest, 1).swapaxes(0, 1)
    null = Routing(*np.stack([shuffled_routing(each, experts, seed=seed) for each in by_layer], axis=1))
    for window, positions in windows.items():
        last = np.array([[len(each) - 1 for each in pair] for pair in positions])
        measures = routing_measures(first_choices(window), experts)
        for measure in MEASURES:
            at_end = np.take_along_axis(getattr(measures, measure), last[..., None, None], axis=-1)[..., 0]
            by_chance = np.where(np.isnan(at_end), np.nan, getattr(null, measure).T[last])
            # Rounded, or float32 noise between equal entropies would count as a difference.
            differences, chances = (
                pooled(pairs.keys, (each[:, 0] - each[:, 1]).astype(float).round(5))
                for each in (at_end, by_chance)
            )
            for layer, by_item, chance in zip(
                layers, differences.T, pd.DataFrame(chances).mean(), strict=True
            ):
                test = paired_test(by_item, seed=seed)._asdict()
                rows.append(
                    {"layer": layer, "measure": measure, "window": window} | test | {"chance": chance}
                )
    table = pd.DataFrame(rows).rename(columns={"mean": "difference"})
    table.insert(table.columns.tolist().index("p") + 1, "p_holm", holm(table.p.to_numpy()))
    return table.sort_values("layer", kind="stable", ignore_index=True)
