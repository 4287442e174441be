"""Which words of a pair are compared, and how pairs are pooled."""

import re
from collections.abc import Iterable, Iterator, Sequence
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
        self.stimuli, self.sentences = stimuli, stimuli.sentences
        self.members = [(pair.garden_path, pair.control) for pair in stimuli.pairs]
        self.keys = pd.DataFrame(
            {"item": [pair.item for pair in stimuli.pairs], "type": [pair.type for pair in stimuli.pairs]}
        )
        self.keys["repeats"] = repeated_items(self.keys, self.members, self.sentences)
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

    def example(self) -> str:
        """Shows what is scored, since a position that is off by one gives plausible numbers."""
        index = self.members[0][0]
        sentence = self.sentences[index]
        words, critical = sentence.text.split(), self.words(index, 0)
        before, after = words[: sentence.critical.start], words[sentence.critical.stop :]
        shown = [*(before if len(before) <= 30 else ["…", *before[-30:]]), f"*{critical}*", *after[:12]]
        if after[12:]:
            shown.append("…")
        return f"The critical region of the first pair is {quoted(critical)}: “{' '.join(shown)}”"

    def notes(self) -> list[str]:
        notes = [self.example()]
        if len(repeats := self.keys[self.keys.repeats != ""]):
            notes.append(
                f"Left out of the statistics: {counted(len(repeats), 'pair')} whose sentences repeat another "
                f"item's up to the critical region, {quoted(*(repeats['item'] + ' ' + repeats['type']))}."
            )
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


def repeated_items(
    keys: pd.DataFrame, members: Iterable[Iterable[int]], sentences: Sequence[Sentence]
) -> list[str]:
    """For each row of `keys`, the item of its type that it repeats, or "" if there is none.

    A row repeats another if its sentences, `members`, are the same up to the end of the critical region.
    The item with the first label is the original, so that the file's order changes nothing.
    """

    def opening(sentence: Sentence) -> tuple[int, str]:
        ends = [word.end() for word in re.finditer(r"\S+", sentence.text)]
        return sentence.critical.start, sentence.text[: ends[sentence.critical.stop - 1]]

    contents = [
        (kind, *(opening(sentences[index]) for index in indices))
        for kind, indices in zip(keys["type"], members, strict=True)
    ]
    originals = {}
    for item, content in sorted(zip(keys["item"], contents, strict=True)):
        originals.setdefault(content, item)
    return [
        "" if originals[content] == item else originals[content]
        for item, content in zip(keys["item"], contents, strict=True)
    ]


def pooled(keys: pd.DataFrame, values: Float[np.ndarray, "row ..."]) -> Float[np.ndarray, "item ..."]:
    """Each item's mean over its rows that are not NaN and repeat no other."""
    new = (keys.repeats == "").to_numpy()
    means = pd.DataFrame(values[new].reshape(new.sum(), -1)).groupby(keys["item"].to_numpy()[new]).mean()
    return means.to_numpy().reshape(-1, *values.shape[1:])


def by_type(keys: pd.DataFrame, values: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Each type's values without repeats, and then the pooled ones."""
    for name in sorted(keys["type"].unique()):
        yield name, values[((keys["type"] == name) & (keys.repeats == "")).to_numpy()]
    yield POOLED, pooled(keys, values)
