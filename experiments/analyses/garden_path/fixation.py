"""Whether garden paths narrow or unsettle a mixture's choice of experts."""

from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ....metrics.statistics.intervals import DRAWS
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


def _same_length(first: Sequence[int], second: Sequence[int]) -> list[np.ndarray]:
    """Returns the positions that each sentence keeps, once the longer has lost its surplus of tokens.

    It loses the first of those that the other lacks, so a control that only adds words loses just those.
    """
    blocks = SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    kept = []
    for role, length in enumerate((len(first), len(second))):
        shared = [at for block in blocks for at in range(block[role], block[role] + block.size)]
        surplus = np.setdiff1d(np.arange(length), shared)[: length - min(len(first), len(second))]
        kept.append(np.delete(np.arange(length), surplus))
    return kept


def _windows(pairs: Pairs, spelled: Spelled) -> dict[str, list[list[np.ndarray]]]:
    """Returns, for each window, the positions that it holds in both sentences of each pair."""
    both = [[spelled.tokens[each] for each in members] for members in pairs.members]
    return {
        "critical": [[np.r_[span] for span in spans] for spans in _critical_tokens(pairs, spelled)],
        "same_length": [_same_length(*tokens) for tokens in both],
        "sentence": [[np.arange(len(each)) for each in tokens] for tokens in both],
    }


def _differences(
    stream: Int[np.ndarray, "layer token"],
    starts: Int[np.ndarray, "draw pair #role"],
    positions: list[list[np.ndarray]],
    experts: int,
) -> Float[np.ndarray, "measure pair layer"]:
    """Garden path minus control, with their `positions` counted from `starts`, as a mean over the draws."""
    counts = np.array([[len(each) for each in pair] for pair in positions])
    places = np.zeros((*counts.shape, max(counts.max(), 1)), int)
    real = np.arange(places.shape[-1]) < counts[..., None]
    places[real] = np.concatenate([each for pair in positions for each in pair])
    places = (starts[..., None] + places) % stream.shape[1]
    by_layer = []
    for of_layer in stream:
        measures = routing_measures(np.where(real, of_layer[places], -1)[..., None], experts)
        by_length = np.stack([getattr(measures, measure) for measure in MEASURES])
        at_end = np.take_along_axis(by_length, counts[None, None, ..., None] - 1, axis=-1)[..., 0]
        # Rounded, or float32 noise between equal entropies would count as a difference.
        by_layer.append((at_end[..., 0] - at_end[..., 1]).astype(float).round(5).mean(1))
    return np.stack(by_layer, axis=-1)


def _test(by_item: Float[np.ndarray, " item"], chance: float, seed: int) -> dict[str, float]:
    """The p values are against whichever value from 0 to `chance` lies nearest to the mean."""
    test = paired_test(by_item, seed=seed)
    if null := np.nan_to_num(np.median([0, test.mean, chance])):
        beyond = paired_test(by_item - null, seed=seed)
        test = test._replace(p=beyond.p, t=beyond.t, p_permutation=beyond.p_permutation)
    return test._asdict()


def fixation_table(
    choices: Sequence[Int[np.ndarray, "layer position k"]],
    layers: Sequence[int],
    experts: int,
    pairs: Pairs,
    spelled: Spelled,
    seed: int,
) -> pd.DataFrame:
    """Tests each layer's routing measures, from the experts that each sentence chose.

    For `chance`, a pair's windows are laid at random places over all the sentences' choices, end to end.
    """
    lengths = list(map(len, spelled.tokens))
    stream = np.hstack([each[:, :length, 0] for each, length in zip(choices, lengths, strict=True)])
    own, count = np.cumsum([0, *lengths])[np.array(pairs.members)][None], len(pairs.members)
    anywhere = np.random.default_rng(seed).integers(stream.shape[1], size=(-(-DRAWS // count), count, 1))
    rows = []
    for window, positions in _windows(pairs, spelled).items():
        firsts = np.array([[each[0] if len(each) else 0 for each in pair] for pair in positions])
        measured = _differences(stream, own, positions, experts)
        by_chance = _differences(stream, anywhere - firsts, positions, experts)
        for measure, differences, chances in zip(MEASURES, measured, by_chance, strict=True):
            means = pd.DataFrame(pooled(pairs.keys, chances)).mean()
            for layer, by_item, chance in zip(layers, pooled(pairs.keys, differences).T, means, strict=True):
                # Whole sentences get the published test, which takes no account of their lengths.
                test = _test(by_item, 0 if window == "sentence" else chance, seed)
                rows.append({"layer": layer, "measure": measure, "window": window, **test, "chance": chance})
    table = pd.DataFrame(rows).rename(columns={"mean": "difference"})
    table.insert(table.columns.tolist().index("p") + 1, "p_holm", holm(table.p.to_numpy()))
    return table.sort_values("layer", kind="stable", ignore_index=True)
