"""The texts of a run: the user's or the packaged ones, their tokens, and the lengths to measure."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from importlib.resources import as_file, files
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ...metrics.statistics.transition import MIN_TEXTS
from ...models.errors import HeadwiseError
from ...weights.tokenizers.tokenizer import Encoding, Tokenizer
from ..inputs import Texts, read_texts
from ..inputs.files import refuse_file_options
from ..inputs.lists import Numbers, parse_numbers
from ..report.wording import counted
from ..runs.subject import Subject

TextSource = str | os.PathLike[str] | Sequence[str] | Texts | None

DEFAULT_LONGEST = 32
# In the folder of a model that was trained on a synthetic task.
TEXTS_FILE, STIMULI_FILE = "held-out-texts.txt", "held-out-stimuli.csv"
MINIMAL_PAIRS_FILE = "held-out-minimal-pairs.csv"
SCORED_FILE = "held-out-scored.json"  # of a model that was trained on some tokens alone


def own_samples(model: object, name: str) -> Path | None:
    """Returns the file `name` in a model's folder, if there is one."""
    if isinstance(model, str | os.PathLike) and os.path.isfile(path := Path(os.path.expanduser(model), name)):
        return path
    return None


def load_texts(
    source: TextSource,
    column: str | None,
    model: object,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Texts:
    """Reads `source`. Without one it reads the model's own held-out samples, or else the packaged texts."""
    if isinstance(source, Texts):
        return source
    source = own_samples(model, TEXTS_FILE) if source is None else source
    if source is not None:
        return read_texts(source, column=column, sheet=sheet, encoding=encoding)
    refuse_file_options("a file of texts (--texts)", column=column, sheet=sheet, encoding=encoding)
    with as_file(files("headwise.experiments") / "data" / "texts.txt") as path:
        return replace(read_texts(path), source="the packaged, model-written texts", place="")


class Opened(NamedTuple):
    """Texts as tokens, each apart from the token at its position 0."""

    given: Texts
    tokenizer: Tokenizer
    encodings: list[Encoding]
    openings: list[int | None]  # the BOS, or the special token with which the text starts itself

    @property
    def tokens(self) -> list[list[int]]:
        return [each.ids for each in self.encodings]

    @property
    def bos(self) -> int | None:
        places = (f"{self.given.source}, row {row}" for row in self.given.rows)
        return one_opening(zip(places, self.openings, strict=True), self.tokenizer)


def one_opening(openings: Iterable[tuple[str, int | None]], tokenizer: Tokenizer) -> int | None:
    """Returns the opening of all texts, each given with its place, for a measure that runs it once."""
    (_, first), *others = openings
    for place, opening in others:
        if opening != first and opening is not None and first is not None:
            raise HeadwiseError(
                f"{place}: this text starts with {tokenizer.describe(opening)} and the first with "
                f"{tokenizer.describe(first)}, but the analysis needs one opening for all; run each kind of "
                "text on its own, or use --no-bos"
            )
    return first


def open_texts(texts: Texts, tokenizer: Tokenizer, bos: bool, prefix: str = "") -> Opened:
    """`prefix` goes before each text that does not start itself. Offsets leave it out."""
    prefixes = ["" if tokenizer.starts_itself(text) else prefix for text in texts.texts]
    whole = [before + text for before, text in zip(prefixes, texts.texts, strict=True)]
    opened = Opened(texts, tokenizer, [], [])
    for row, before, text, encoding in zip(
        texts.rows, prefixes, whole, tokenizer.encode_all(whole), strict=True
    ):
        opening, (ids, offsets) = tokenizer.split_opening(text, encoding) if bos else (None, encoding)
        if not ids:
            raise HeadwiseError(
                f"{texts.source}, row {row}: the model's tokenizer gives no tokens for this text"
                + (", but for its BOS" if encoding.ids else "")
            )
        if before:
            offsets = [(start - len(before), stop - len(before)) for start, stop in offsets]
        opened.encodings.append(Encoding(ids, offsets))
        opened.openings.append(opening)
    return opened


def _choose_lengths(
    asked: Numbers | None, counts: Sequence[int], context: int, bos: bool
) -> tuple[list[int], list[str]]:
    """Returns the lengths to measure in texts of `counts` tokens, and notes on them."""
    room, longest = context - bos, max(counts)
    if room < 1:
        raise HeadwiseError(f"the model's context of {context} leaves no room for text")
    notes = []
    if asked is None:
        enough = sorted(counts)[-MIN_TEXTS] if len(counts) >= MIN_TEXTS else longest  # for a verdict
        asked = range(1, min(DEFAULT_LONGEST, room, enough) + 1)
        if len(asked) < DEFAULT_LONGEST:
            notes.append(
                f"Lengths stop at {len(asked)}, the most that enough texts and the model's context allow."
            )
    why = f"the model's context holds 1-{room} text tokens" + (" after BOS" if bos else "")
    if longest < room:
        why = f"the longest text has {counted(longest, 'token')}, and {why}"
    lengths = parse_numbers(asked, "length", range(1, min(room, longest) + 1), why)
    reaching = sum(count >= lengths[-1] for count in counts)
    if reaching < len(counts):
        notes.append(
            f"{reaching} of {len(counts)} texts reach length {lengths[-1]}. A text counts at the lengths "
            "that it reaches, and verdicts use only the texts that reach the longest."
        )
    if reaching < MIN_TEXTS <= len(counts):
        notes.append(
            f"For a verdict, stop at length {sorted(counts)[-MIN_TEXTS]}, which {MIN_TEXTS} texts reach."
        )
    return lengths, notes


def with_user_columns(
    table: pd.DataFrame, columns: Mapping[str, Sequence[str]], rows: Sequence[int]
) -> pd.DataFrame:
    """Adds the user's columns, taken at `rows`. One whose name is in use gets `input_` in front."""
    added = {}
    for name, cells in columns.items():
        free = name
        while free in table or free in added or (free != name and free in columns):
            free = f"input_{free}"
        added[free] = pd.Series(cells, dtype="str").to_numpy()[rows]
    return pd.concat([table, pd.DataFrame(added, index=table.index)], axis=1)


class Corpus(NamedTuple):
    """Tokenised texts, as a measure takes them."""

    tokenizer: Tokenizer
    tokens: list[list[int]]  # without BOS, and cut at the longest length
    counts: list[int]  # of each whole text's tokens
    bos: int | None
    lengths: list[int]  # those to measure
    order: list[int]  # in which the texts are resampled

    def in_order(self) -> list[list[int]]:
        return [self.tokens[text] for text in self.order]


def tokenise(texts: Texts, subject: Subject, lengths: Numbers | None, bos: bool) -> tuple[Corpus, list[str]]:
    """Returns the corpus, and notes on its lengths. The order of the file's rows changes no result."""
    opened = open_texts(texts, subject.tokenizer, bos)
    whole, bos_id = opened.tokens, opened.bos
    counts = [len(text) for text in whole]
    chosen, notes = _choose_lengths(lengths, counts, subject.config.context, bos)
    tokens = [text[: chosen[-1]] for text in whole]
    # Texts that are the same once cut still differ in what replaces their units.
    order = sorted(range(len(tokens)), key=lambda text: (tokens[text], texts.texts[text]))
    return Corpus(subject.tokenizer, tokens, counts, bos_id, chosen, order), notes


def texts_input(texts: Texts, tokens: list[list[int]], bos: object) -> dict[str, tuple[str, object]]:
    """Returns what identifies the texts in a run's record."""
    return {"texts": (texts.source, [texts.texts, dict(texts.columns), tokens, bos])}


def texts_table(texts: Texts, counts: Sequence[int], **measures: Sequence[object]) -> pd.DataFrame:
    """Returns a row for each text, which says what the numbers in a `text` column stand for."""
    numbers = range(len(counts))
    table = pd.DataFrame(
        {"text": numbers, "row": texts.rows, "tokens": counts, **measures, "content": texts.texts}
    )
    return with_user_columns(table, texts.columns, numbers)
