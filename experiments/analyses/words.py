"""Words, which as a rule are runs of non-space characters, and the tokens that spell them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ...metrics.reading.choices import surprisals_and_experts
from ...metrics.reading.surprisal import Surprisals, token_surprisals
from ...weights.tokenizers.tokenizer import Encoding, Tokenizer
from ..inputs import Texts
from ..inputs.stimuli.records import word_spans
from ..report.wording import counted
from ..runs.stages import Measured, run_metric
from .openings import open_texts

Spans = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Spelling:
    """One text. Word i has the tokens from `edges[i]` to `edges[i + 1]`, the spaces before it included."""

    words: list[str]
    tokens: list[int]
    offsets: np.ndarray  # [token, 2]: each token's span of characters, not counting a prefix
    edges: np.ndarray
    spaced: np.ndarray  # whether a plain space, or the end of the text, follows the word
    separate: np.ndarray  # false where a word has no token, or shares one with its neighbour

    @staticmethod
    def align(text: str, encoding: Encoding, spans: Spans | None = None) -> "Spelling":
        """`spans` are those of the words."""
        spans = word_spans(text) if spans is None else spans
        starts, ends = np.array(spans).T
        begin, end = (offsets := np.array(encoding.offsets)).T
        first = np.minimum(np.searchsorted(ends, begin, side="right"), len(spans) - 1)
        last = np.searchsorted(starts, end, side="left") - 1
        edges = np.searchsorted(first, np.arange(len(spans) + 1))
        separate = np.diff(edges) > 0
        for token in np.flatnonzero(last > first):
            separate[first[token] : last[token] + 1] = False
        return Spelling(
            [text[start:stop] for start, stop in spans],
            encoding.ids,
            offsets.clip(0),
            edges,
            np.array([text[end : end + 1] in " " for end in ends]),
            separate,
        )

    def sums(self, values: Float[np.ndarray, "... token"]) -> Float[np.ndarray, "... word"]:
        values = values[..., : len(self.tokens)].astype(np.float64)
        sums = np.add.reduceat(np.append(values, 0 * values[..., :1], axis=-1), self.edges, axis=-1)[..., :-1]
        return np.where(self.separate, sums, np.nan)

    def surprisals(self, scores: Surprisals, word_initial: np.ndarray) -> Float[np.ndarray, "2 word"]:
        """Returns each word's surprisal: plain, and with the boundary after the word moved into it."""
        plain = self.sums(scores.tokens)
        marked = word_initial[np.take(self.tokens, self.edges[:-1], mode="clip")]
        before = np.where(marked, scores.boundary[self.edges[:-1]], np.nan)
        if not marked[0] and word_initial.any():
            before[0] = scores.unmarked
        with np.errstate(invalid="ignore"):
            corrected = plain + scores.boundary[self.edges[1:]] - before
        return np.stack([plain, np.where(np.isfinite(corrected) & self.spaced, corrected, np.nan)])


def space_in_front(tokenizer: Tokenizer, prefix_space: bool, notes: list[str]) -> str:
    """Returns what goes before each text: a space if one is asked for, and the tokenizer adds none."""
    if prefix_space and tokenizer.adds_space:
        notes.append("--prefix-space changes nothing: this tokenizer puts a space in front itself.")
        return ""
    return " " if prefix_space else ""


class Spelled:
    """A run's texts, tokenised for measures by word."""

    def __init__(
        self,
        texts: Texts,
        tokenizer: Tokenizer,
        *,
        prefix_space: bool,
        bos: bool,
        spans: Sequence[Spans] | None = None,
    ) -> None:
        """`spans` say where each text's words lie, if spaces alone do not."""
        self.notes: list[str] = []
        self.given, self._tokenizer = texts, tokenizer
        self._opened = open_texts(texts, tokenizer, bos, space_in_front(tokenizer, prefix_space, self.notes))
        self.tokens = self._opened.tokens
        self.texts = [
            Spelling.align(text, self._opened.encodings[at], spans[at] if spans else None)
            for at, text in enumerate(texts.texts)
        ]
        if not bos:
            self.notes.append("Without BOS nothing predicts a text's first word, so its surprisal is empty.")
        if joined := sum(int((~text.separate).sum()) for text in self.texts):
            self.notes.append(
                f"Empty: {counted(joined, 'word')} that the tokenizer drops or joins to another."
            )

    @property
    def bos(self) -> int | None:
        return self._opened.bos

    @property
    def openings(self) -> object:
        """For a run's record: the token in front of all texts, or else that of each."""
        return self.bos if len(set(self._opened.openings)) == 1 else self._opened.openings

    def score(
        self, model: Measured, window: int | None = None
    ) -> tuple[list[Surprisals], Sequence[Float[np.ndarray, "2 word"]]]:
        """Returns each text's token surprisals, and both surprisals of its words."""
        scores = [Surprisals(*each) for each in self._run(model, "scoring", token_surprisals, window=window)]
        return scores, self._by_word(scores)

    def score_and_route(
        self, model: Measured
    ) -> tuple[Sequence[Float[np.ndarray, "2 word"]], Sequence[Int[np.ndarray, "layer token k"]]]:
        """Returns both surprisals of each text's words, and its tokens' experts."""
        scores, choices = zip(*self._run(model, "scoring and routing", surprisals_and_experts), strict=True)
        return self._by_word([Surprisals(*each) for each in scores]), choices

    def _run(self, model: Measured, stage: str, metric: Callable[..., Any], **options: Any) -> list[Any]:
        """Returns what `metric` gives for each text. Copies run once, and each opening on its own."""
        initial, texts = self._tokenizer.word_initial, list(map(tuple, self.tokens))
        keys, scored = list(zip(self._opened.openings, texts, strict=True)), {}
        for index, bos in enumerate(dict.fromkeys(self._opened.openings)):
            distinct = list(dict.fromkeys(tokens for opening, tokens in keys if opening == bos))
            name = f"{stage}, kind {index + 1}" if index else stage
            found = run_metric(model, name, metric, distinct, bos=bos, word_initial=initial, **options)
            scored |= {(bos, tokens): each for tokens, each in zip(distinct, found, strict=True)}
        return [scored[key] for key in keys]

    def _by_word(self, scores: Sequence[Surprisals]) -> list[Float[np.ndarray, "2 word"]]:
        initial = self._tokenizer.word_initial
        return [text.surprisals(each, initial) for text, each in zip(self.texts, scores, strict=True)]

    def all_notes(self, words: pd.DataFrame) -> list[str]:
        """Returns the notes on the spelling, and on what the table of `words` leaves empty."""
        if not (lacking := int((words.surprisal_corrected.isna() & words.surprisal.notna()).sum())):
            return self.notes
        return [
            *self.notes,
            f"The corrected surprisal is empty for {counted(lacking, 'word')} whose boundary is not a "
            "plain space, as at a tab, a line break, punctuation that is scored apart, or in text without "
            "spaces.",
        ]
