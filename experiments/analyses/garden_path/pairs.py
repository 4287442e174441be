"""Which words of a pair are compared, and how pairs are pooled."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from ...inputs.stimuli import Sentence, Stimuli
from ...inputs.stimuli.cells import quoted
from ...report.wording import counted

REGIONS = (0, 1, 2)  # the critical region, and two spill-over words
POOLED = "all"


def region_words(sentence: Sentence, region: int) -> slice:
    """Any offset from the critical region will do. Beyond the sentence, the slice selects nothing."""
    critical = sentence.critical
    if region == 0:
        return slice(critical.start, critical.stop)
    word = critical.start + region if region < 0 else critical.stop + region - 1
    return slice(max(word, 0), max(word + 1, 0))


def region_sum(
    values: Float[np.ndarray, "... word"], sentence: Sentence, region: int
) -> Float[np.ndarray, "..."]:
    own = values[..., region_words(sentence, region)]
    return own.sum(-1) if own.shape[-1] else np.full(own.shape[:-1], np.nan)


class Pairs:
    """A table with a row for each pair, and the differences within pairs."""

    def __init__(self, stimuli: Stimuli) -> None:
        self.sentences = stimuli.sentences
        self.members = [(pair.garden_path, pair.control) for pair in stimuli.pairs]
        self.keys = pd.DataFrame(
            {"item": [pair.item for pair in stimuli.pairs], "type": [pair.type for pair in stimuli.pairs]}
        )
        # By pair and region: whether both sentences have the same words there.
        self.comparable = np.array(
            [
                [self.words(a, region) == self.words(b, region) != "" for region in REGIONS]
                for a, b in self.members
            ]
        )

    def words(self, sentence: int, region: int) -> str:
        own = self.sentences[sentence]
        return " ".join(own.text.split()[region_words(own, region)])

    def costs(
        self, by_word: Sequence[Float[np.ndarray, "... word"]], region: int
    ) -> Float[np.ndarray, "pair ..."]:
        """Garden path minus control, from each sentence's values by word."""
        sums = np.array(
            [
                [region_sum(by_word[each], self.sentences[each], region) for each in pair]
                for pair in self.members
            ]
        )
        costs = sums[:, 0] - sums[:, 1]
        costs[~self.comparable[:, region]] = np.nan
        return costs

    @property
    def recurring(self) -> bool:
        return bool(self.keys["item"].duplicated().any())

    def notes(self) -> list[str]:
        notes = []
        for region in REGIONS[1:]:
            if len(unlike := self.keys[~self.comparable[:, region]]):
                names = quoted(*(unlike["item"] + " " + unlike["type"]))
                notes.append(
                    f"Spill-over word {region} is missing or differs within {counted(len(unlike), 'pair')}, "
                    f"and is left empty: {names}."
                )
        if self.recurring:
            notes.append(
                "Items recur across types, so the pooled row averages within item first: its unit is the "
                "item."
            )
        return notes


def pooled(keys: pd.DataFrame, values: Float[np.ndarray, "row ..."]) -> Float[np.ndarray, "item ..."]:
    """Each item's mean over its rows that are not NaN."""
    means = pd.DataFrame(values.reshape(len(values), -1)).groupby(keys["item"].to_numpy()).mean()
    return means.to_numpy().reshape(-1, *values.shape[1:])


def by_type(keys: pd.DataFrame, values: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Each type's values, and then the pooled ones."""
    for name in sorted(keys["type"].unique()):
        yield name, values[(keys["type"] == name).to_numpy()]
    yield POOLED, pooled(keys, values)
