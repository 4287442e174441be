"""A probabilistic grammar with temporary ambiguity, whose true next-word probabilities are known."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from ...analyses.corpus import MINIMAL_PAIRS_FILE, STIMULI_FILE
from ...inputs.files import File
from ...inputs.minimal_pairs import MinimalPairs, read_minimal_pairs
from ...inputs.stimuli import Stimuli, read_stimuli
from ..settings import DataSettings
from .base import Samples
from .tasks import Task

# No word is in two classes, and the words of a class are equally likely.
LEXICON = {
    "det": "the some",
    "adj": "old young tall quiet",
    "noun1": "horse boat girl judge farmer dog child clerk",
    "noun2": "horses boats girls judges farmers dogs children clerks",
    "verb1": "falls waits sinks sleeps",
    "verb2": "fall wait sink sleep",
    "past": "raced sent paid served watched moved",  # a main verb or a participle, with or without an object
    "prep": "near behind beside",
    "sub": "while when",
    "aux1": "was",
    "aux2": "were",
    "who": "who",
    "comma": ",",
    "stop": ".",
}
RULES = {
    "S": {"Clause stop": 0.5, "NP past NP stop": 0.3, "sub NP past Rest stop": 0.2},
    # After "while the girl watched", a noun phrase is the object, or else the next clause's subject.
    "Rest": {"NP comma Simple": 0.55, "comma Simple": 0.35, "Simple": 0.1},
    # After "the girl served the dog", a verb shows that "served" began a reduced relative clause.
    "Clause": {
        f"NP{n} {middle} verb{n}": share / 2
        for n in "12"
        for middle, share in {"": 0.35, "prep NP": 0.35, f"who aux{n} past NP": 0.24, "past NP": 0.06}.items()
    },
    "Simple": {"NP1 verb1": 0.5, "NP2 verb2": 0.5},
    "NP": {"NP1": 0.5, "NP2": 0.5},
    **{f"NP{n}": {f"det noun{n}": 0.7, f"det adj noun{n}": 0.3} for n in "12"},
}
# Garden paths, with what the control adds in brackets. The last class is critical.
_AMBIGUITIES = {
    "MVRR": "det noun1 [who] [aux1] past det noun2 verb1",
    "NPZ": "sub det noun1 past [comma] det noun2 verb2",
}
_ITEMS = 24
# Sentences whose verb agrees with the subject. The subject's number is {0}, and the other number is {1}.
_AGREEMENTS = {
    "adjacent": "sub det noun{1} past comma det noun{0} verb{0} stop",
    "across a prepositional phrase": "det noun{0} prep det noun{1} verb{0} stop",
    "across a relative clause": "det noun{0} who aux{0} past det noun{1} verb{0} stop",
}
_PAIRS = 64  # of each kind
_CLASS_WORDS = {name: words.split() for name, words in LEXICON.items()}


def _expansions(symbols: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], float]]:
    at = next((at for at, symbol in enumerate(symbols) if symbol in RULES), None)
    if at is None:
        yield symbols, 1.0
        return
    for body, share in RULES[symbols[at]].items():
        for classes, chance in _expansions((*symbols[:at], *body.split(), *symbols[at + 1 :])):
            yield classes, share * chance


@cache
def _agreement_pairs() -> list[tuple[str, str, str]]:
    """Returns a good sentence, the same with its verb in the other number, and their kind."""
    rng, pairs = np.random.default_rng(0), {}
    for kind, pattern in _AGREEMENTS.items():
        wanted = len(pairs) + _PAIRS
        while len(pairs) < wanted:
            number, other = "12" if len(pairs) % 2 else "21"
            *opening, verb, stop = (
                str(rng.choice(_CLASS_WORDS[each])) for each in pattern.format(number, other).split()
            )
            wrong = _CLASS_WORDS[f"verb{other}"][_CLASS_WORDS[f"verb{number}"].index(verb)]
            pairs[" ".join([*opening, verb, stop]), " ".join([*opening, wrong, stop]), kind] = None
    return list(pairs)


@cache
def _garden_paths() -> list[tuple[str, str, str, str]]:
    """Returns each item's name and type, its garden path and its control."""
    rng, items = np.random.default_rng(0), []
    for kind, pattern in _AMBIGUITIES.items():
        for item in range(_ITEMS):
            words = [
                (str(rng.choice(_CLASS_WORDS[each.strip("[]")])), "[" in each) for each in pattern.split()
            ]
            words[-1:] = [(f"*{words[-1][0]}* . the", False)]
            garden_path, control = (
                " ".join(word for word, cue in words if cue <= cued) for cued in (False, True)
            )
            items.append((f"{kind}-{item}", kind, garden_path, control))
    return items


def _held_out_openings() -> list[list[str]]:
    """Returns the words before the critical verb, for each sentence of the pairs and the garden paths."""
    openings = [good.split()[:-2] for good, _, _ in _agreement_pairs()]
    return openings + [text.partition("*")[0].split() for item in _garden_paths() for text in item[2:]]


class Grammar(Task):
    """Sentences end to end. Accuracy is on the word class, wherever only one class can follow.

    Training never meets a held-out opening. To withhold only the whole sentence would teach a model that
    its critical verb cannot follow.
    """

    def __init__(self, settings: DataSettings) -> None:
        super().__init__(settings, [word for words in _CLASS_WORDS.values() for word in words])
        self._sizes = np.array([len(words) for words in _CLASS_WORDS.values()])
        # The grammar is finite, so a class's probability is a ratio of sums over whole sentences.
        sentences, mass = list(_expansions(("S",))), Counter()
        for classes, chance in sentences:
            for end in range(len(classes) + 1):
                mass[classes[:end]] += chance  # pyright: ignore[reportArgumentType]
        self._chances = np.array([chance for _, chance in sentences])
        self._kinds = np.full((len(sentences), max(len(classes) for classes, _ in sentences)), -1)
        self._shortest = min(len(classes) for classes, _ in sentences)
        self._bits = np.zeros(self._kinds.shape)
        for row, (classes, _) in enumerate(sentences):
            self._kinds[row, : len(classes)] = [list(LEXICON).index(each) for each in classes]
            self._bits[row, : len(classes)] = -np.diff(
                np.log2([mass[classes[:end]] for end in range(len(classes) + 1)])
            )
        # A run of tokens is read as the digits of one number.
        openings = [list(map(self.words.index, opening)) for opening in _held_out_openings()]
        self._withheld = np.unique([np.polyval(opening, self.vocab_size) for opening in openings])
        self._opening_lengths = set(map(len, openings))
        self.leak = None if settings.strict_split else "training may meet the grammar's held-out pairs"

    def sample(self, rng: np.random.Generator, count: int) -> Samples:
        enough = -(-self.length // self._shortest)
        rows = rng.choice(len(self._chances), (count, enough), p=self._chances)
        kinds, bits = self._kinds[rows].reshape(count, -1), self._bits[rows].reshape(count, -1)
        kept = np.argsort(kinds < 0, axis=1, kind="stable")[:, : self.length]
        kinds, bits = np.take_along_axis(kinds, kept, 1), np.take_along_axis(bits, kept, 1)
        return Samples(self._words_of(kinds, rng), bits < 1e-9, bits + np.log2(self._sizes[kinds]))

    def training_samples(self, rng: np.random.Generator, count: int) -> Samples:
        """The last word of a held-out opening is drawn again, so every class keeps its probability."""
        samples = self.sample(rng, count)
        while not self.leak and (met := self._ends_held_out_opening(samples.tokens)).any():
            kinds = self.classes()[samples.tokens[met]]
            samples.tokens[met] = self._words_of(kinds, rng)
        return samples

    def _words_of(self, kinds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return 1 + (np.cumsum(self._sizes) - self._sizes)[kinds] + rng.integers(self._sizes[kinds])

    def _ends_held_out_opening(self, tokens: np.ndarray) -> np.ndarray:
        runs, met = tokens.astype(np.int64), np.zeros(tokens.shape, bool)
        for back in range(1, max(self._opening_lengths)):
            runs[:, back:] += tokens[:, :-back] * self.vocab_size**back
            if back + 1 in self._opening_lengths:
                met |= self._withheld.take(self._withheld.searchsorted(runs), mode="clip") == runs
        return met

    def classes(self) -> np.ndarray:
        return np.append(-1, np.repeat(np.arange(len(self._sizes)), self._sizes))

    def stimuli(self) -> Stimuli:
        return read_stimuli(File(STIMULI_FILE, ".csv", self.samples()[STIMULI_FILE].encode()))

    def minimal_pairs(self) -> MinimalPairs:
        return replace(read_minimal_pairs(_agreement_pairs()), source="the grammar task")

    def samples(self) -> dict[str, str]:
        rows = ["item,type,garden_path,control"]
        rows += ['{},{},"{}","{}"'.format(*each) for each in _garden_paths()]
        pairs = ["good,bad,paradigm", *('"{}","{}",{}'.format(*each) for each in _agreement_pairs())]
        return super().samples() | {
            STIMULI_FILE: "\n".join(rows) + "\n",
            MINIMAL_PAIRS_FILE: "\n".join(pairs) + "\n",
        }
