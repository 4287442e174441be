"""A corpus's tokens, held compactly, and their table."""

import hashlib
from dataclasses import replace
from itertools import pairwise
from typing import BinaryIO, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from ....metrics.engine.packing import common_length
from ....weights.tokenizers.tokenizer import Tokenizer
from ...inputs import Texts
from ...runs.files import write_csv
from ..encoded import prompted_texts
from ..openings import open_texts

_TEXTS_AT_ONCE, _ROWS_AT_ONCE = 1024, 2**16


class TokenRows(NamedTuple):
    """The tokens of all texts end to end, without their openings. Each has that row in every array."""

    ids: Int[np.ndarray, " row"]
    starts: Int[np.ndarray, " text+1"]
    bos: int | None
    notes: list[str]

    @staticmethod
    def of(given: Texts, tokenizer: Tokenizer, *, bos: bool, chat: bool) -> "TokenRows":
        parts, counts, opening, notes = [], [0], None, []
        for start in range(0, len(given.texts), _TEXTS_AT_ONCE):
            # The first text goes along, so that all are held to its opening.
            chosen = [0, *range(start, min(start + _TEXTS_AT_ONCE, len(given.texts)))]
            some = replace(
                given,
                texts=tuple(given.texts[at] for at in chosen),
                rows=tuple(given.rows[at] for at in chosen),
            )
            opened = open_texts(some := prompted_texts(some, tokenizer, chat), tokenizer, bos)
            opening, notes = opened.bos, notes or list(some.remarks[len(given.remarks) :])
            parts.append(np.concatenate(opened.tokens[1:], dtype=np.int32))
            counts += map(len, opened.tokens[1:])
        return TokenRows(np.concatenate(parts), np.cumsum(counts), opening, notes)

    @property
    def texts(self) -> list[np.ndarray]:
        return np.split(self.ids, self.starts[1:-1])

    @property
    def digest(self) -> list[object]:
        return [self.bos, *(hashlib.sha256(each.data).hexdigest() for each in (self.ids, self.starts))]

    def places(self, rows: Int[np.ndarray, " some"]) -> tuple[np.ndarray, np.ndarray]:
        """Each row's text, and its place among that text's rows."""
        texts = np.searchsorted(self.starts, rows, side="right") - 1
        return texts, rows - self.starts[texts]

    def copied_rows(self) -> Int[np.ndarray, " text"]:
        """How many of each text's first rows repeat another's, because the two texts start alike."""
        texts = self.texts
        order, counts = (
            sorted(range(len(texts)), key=lambda text: texts[text].tobytes()),
            np.zeros(len(texts), int),
        )
        counts[order[1:]] = [common_length(texts[a], texts[b]) for a, b in pairwise(order)]
        return counts

    def write_table(self, stream: BinaryIO, tokenizer: Tokenizer) -> None:
        for start in range(0, len(self.ids), _ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_AT_ONCE, len(self.ids)))
            (texts, places), (distinct, at) = (
                self.places(rows),
                np.unique(self.ids[rows], return_inverse=True),
            )
            table = {"text": texts, "position": places + (self.bos is not None), "id": self.ids[rows]}
            labels = np.array(tokenizer.labels(distinct), object)[at]
            write_csv(pd.DataFrame(table | {"token": labels}), stream, has_header=start == 0)
