"""Which arms' losses can be compared, and the loss per byte, which needs no common tokenizer."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from ...models.decoder import Decoder
from ...weights.files.checksums import digest
from ..analyses.measure import Material, Measure, Reading
from ..training.data.base import Samples
from ..training.data.text import Text
from ..training.evaluation import evaluate_model
from ..training.recipe import Recipe

PER_BYTE = "bits_per_byte"
PER_TOKEN = ("loss", "perplexity", "accuracy", "tokens_to_target")
_PASSAGES = 8

Passage = list[str]  # documents in a row, of which the first and the last may be cut short


def _decoded(data: Text, tokens: np.ndarray) -> Passage:
    first, *others = np.split(tokens, np.flatnonzero(tokens == data.eos))
    documents = [first.tolist(), *(each[1:].tolist() for each in others)]
    return data.backend().decode_batch(documents, skip_special_tokens=False)


def _bytes(passage: Passage) -> int:
    """A document's end counts as a line break, and what is left of a character that was cut as one byte."""
    return len("\n".join(passage).replace("\ufffd", "?").encode())


class Scoring:
    """May be asked once the arms' data are prepared."""

    def __init__(self, recipes: Mapping[str, Recipe]) -> None:
        self._recipes = recipes
        self._texts = {name: each.data for name, each in recipes.items() if isinstance(each.data, Text)}

    @cached_property
    def _tokens(self) -> dict[str, str]:
        tests = {name: each.data.held_out("test") for name, each in self._recipes.items()}
        return {name: digest([each.tokens.tolist(), each.answers.tolist()]) for name, each in tests.items()}

    @cached_property
    def _vocabularies(self) -> dict[str, str]:
        distinct = {each.data for each in self._recipes.values()}
        digests = {data: digest(data.backend().get_vocab()) for data in distinct}
        return {name: digests[each.data] for name, each in self._recipes.items()}

    @cached_property
    def bytes_per_token(self) -> dict[str, float]:
        """Of the held-out sequences, for each arm that trains on text."""
        samples = {name: data.held_out("test").tokens for name, data in self._texts.items()}
        return {
            name: sum(_bytes(_decoded(self._texts[name], row)) for row in rows) / rows.size
            for name, rows in samples.items()
        }

    @property
    def have_same_tokens(self) -> bool:
        return len(set(self._tokens.values())) == 1

    @cached_property
    def passages(self) -> list[Passage]:
        """Text that every arm is scored on, if they cut one held-out text into different sequences.

        Their own sequences are different samples of it, by a chance that no number of seeds averages out.
        """
        tables = [each.plan.data for each in self._recipes.values()]
        sources = {tuple(map(str, each.held_out or each.files)) for each in tables}
        if self.have_same_tokens or len(sources) > 1 or self._texts.keys() != self._recipes.keys():
            return []
        # Test splits all reach to the text's end, so the shortest is held out from every arm.
        sizes = {name: len(data.test_rows) * data.length for name, data in self._texts.items()}
        data = self._texts[min(sizes, key=lambda name: sizes[name] * self.bytes_per_token[name])]
        count, passages = len(data.held_out("test").tokens), []
        for places in np.array_split(np.arange(count), min(_PASSAGES, count)):
            rows = data.test_rows.take(places - places[0] + places[0] * len(data.test_rows) // count)
            passages.append([document.strip("\ufffd") for document in _decoded(data, rows.ravel())])
        return passages

    def are_comparable(self, measure: str, arm: str, other: str) -> bool:
        if measure not in (*PER_TOKEN, PER_BYTE) or self._tokens[arm] == self._tokens[other]:
            return True
        return measure == PER_BYTE if self.passages else self._vocabularies[arm] == self._vocabularies[other]

    def measures(self, arm: str) -> list[Measure]:
        """Returns the measure that scores the `passages`, if there are any."""
        if not self.passages:
            return []

        def read(model: Decoder, _: Material) -> Reading:
            data, batch = self._texts[arm], self._recipes[arm].settings.batch
            scored = evaluate_model(model, data, self._samples(arm), batch)
            return Reading({PER_BYTE: scored.scored_bits / sum(map(_bytes, self.passages))})

        return [Measure(f"{PER_BYTE}-{digest(self.passages)}", read)]

    def _samples(self, arm: str) -> Samples:
        """Cuts each passage into the arm's sequences, and fills up the last with tokens that do not count."""
        data, ids = self._texts[arm], []
        tokenizer = data.tokenizer(self._recipes[arm].config)
        for passage in self.passages:
            ids += [token for each in tokenizer.encode_all(passage) for token in (data.eos, *each.ids)][1:]
            ids += [-1] * (-len(ids) % data.length)
        rows = np.reshape(ids, (-1, data.length))
        return Samples(np.maximum(rows, 0), rows >= 0)
