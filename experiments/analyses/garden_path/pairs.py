"""Which words of a pair are compared, and how pairs are pooled."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from ...inputs.cells import quoted
from ...inputs.stimuli import Sentence, Stimuli
from ...report.wording import counted

REGIONS = (0, 1, 2)  # the critical region, and two spill-over words
POOLED = "all"


def region_words(sentence: Sentence, region: int) -> slice:
    """Returns the words at any offset from the critical region: none, if that is beyond the sentence."""
    critical = sentence.critical
    if region == 0:
        return slice(critical.start, critical.stop)
    word = critical.start + region if region < 0 else critical.stop + region - 1
    return slice(max(word, 0), max(word + 1, 0))


def region_sum(
    values: Float[np.ndarray, "... word"], sentence: Sentence, region: int
) -> Float[np.ndarray, "..."]:
    inside = values[..., region_words(sentence, region)]
    return inside.sum(-1) if inside.shape[-1] else np.full(inside.shape[:-1], np.nan)


class Pairs:
    """A table with a row for each pair, and the differences within pairs."""

    def __init__(self, stimuli: Stimuli) -> None:
        self.stimuli, self.sentences = stimuli, stimuli.sentences
        self.members = [(pair.garden_path, pair.control) for pair in stimuli.pairs]
        self.keys = pd.DataFrame({"item": pair.item, "type": pair.type} for pair in stimuli.pairs)
        self.keys["repeats"] = repeated_items(self.keys, self.members, self.sentences)
        # By pair and region. Spill-over words must be the same; a suite's critical words may differ.
        self.comparable = np.array(
            [
                [region == 0 or self.words(a, region) == self.words(b, region) != "" for region in REGIONS]
                for a, b in self.members
            ]
        )

    def words(self, sentence: int, region: int) -> str:
        whole = self.sentences[sentence]
        words = region_words(whole, region)
        return whole.phrase(words.start, words.stop)

    def costs(
        self, by_word: Sequence[Float[np.ndarray, "... word"]], region: int
    ) -> Float[np.ndarray, "pair ..."]:
        """Returns garden path minus control, from each sentence's values by word."""

        def total(sentence: int) -> np.ndarray:
            return region_sum(by_word[sentence], self.sentences[sentence], region)

        costs = np.array([total(garden_path) - total(control) for garden_path, control in self.members])
        costs[~self.comparable[:, region]] = np.nan
        return costs

    @property
    def recurring(self) -> bool:
        return bool(self.keys["item"].duplicated().any())

    def example(self) -> str:
        """Shows what is scored, since a position that is off by one gives plausible numbers."""
        sentence = self.sentences[self.members[0][0]]
        spans, critical = sentence.spans, sentence.critical
        first, last = max(critical.start - 30, 0), min(critical.stop + 12, len(spans))
        edges = spans[first][0], spans[critical[0]][0], spans[critical[-1]][1], spans[last - 1][1]
        marked = "*".join(sentence.text[start:end] for start, end in pairwise(edges))
        shown = f"{'… ' if first else ''}{' '.join(marked.split())}{' …' if last < len(spans) else ''}"
        return f"The critical region of the first pair is {quoted(sentence.critical_words)}: “{shown}”"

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
    """Returns, for each row of `keys`, the item of its type that it repeats, or "" if there is none.

    A row repeats another if its sentences, `members`, are the same up to the end of the critical region.
    The item with the first label is the original, so that the file's order changes nothing.
    """

    def opening(sentence: Sentence) -> tuple[int, str]:
        return sentence.critical.start, sentence.text[: sentence.spans[sentence.critical[-1]][1]]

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
    """Returns each item's mean over its rows that are not NaN and repeat no other."""
    new = (keys.repeats == "").to_numpy()
    means = pd.DataFrame(values[new].reshape(new.sum(), -1)).groupby(keys["item"].to_numpy()[new]).mean()
    return means.to_numpy().reshape(-1, *values.shape[1:])


def by_type(keys: pd.DataFrame, values: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Yields each type's values without repeats, and then the pooled ones."""
    for name in sorted(keys["type"].unique()):
        yield name, values[((keys["type"] == name) & (keys.repeats == "")).to_numpy()]
    yield POOLED, pooled(keys, values)


def stimuli_content(stimuli: Stimuli) -> list[object]:
    """Returns all that the tables depend on. Row numbers are left out, so a title row changes nothing."""
    return [
        [
            [s.item, s.type, s.condition, s.text, repr(s.critical), dict(s.columns), repr(s.regions), *s.cuts]
            for s in stimuli.sentences
        ],
        list(map(repr, (*stimuli.pairs, *stimuli.contrasts))),
        [each.formula for each in stimuli.predictions],
    ]
