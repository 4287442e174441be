"""The minimal-pair measure: scores both sentences of each pair, and counts by paradigm."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ....metrics.reading.sentences import sentence_surprisals
from ....metrics.statistics.intervals import mean_draws, share_interval
from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ....models.errors import HeadwiseError, naming
from ....weights.files.checksums import digest
from ....weights.tokenizers.tokenizer import Tokenizer
from ...inputs.minimal_pairs import POOLED, UNNAMED, MinimalPairs
from ...report.section import Section
from ...report.wording import counted, number
from ...runs.stages import Measured, run_metric
from ..corpus import with_user_columns
from ..measure import SHARE, Arms, Label, Material, Measure, Reading
from ..openings import Opened
from ..words import space_in_front

_SIDES = ("good", "bad")


class Encoded(NamedTuple):
    tokens: list[list[int]]  # of each pair's good sentence and then its bad one, without BOS
    bos: int | None
    notes: list[str]


def encode_minimal_pairs(
    given: MinimalPairs, tokenizer: Tokenizer, context: int, *, prefix_space: bool, bos: bool
) -> Encoded:
    """Refuses a sentence that has no surprisal, or that the model's context cannot hold."""
    notes: list[str] = []
    prefix = space_in_front(tokenizer, prefix_space, notes)
    places = [f"{pair.file}, row {pair.row}" for pair in given.pairs for _ in _SIDES]
    texts = [getattr(pair, side) for pair in given.pairs for side in _SIDES]
    tokens = (opened := Opened(texts, places, tokenizer, bos, prefix)).tokens
    for at, ids in enumerate(tokens):
        if not 2 <= len(ids) + bos <= context:
            raise HeadwiseError(
                f"{places[at]}: the {_SIDES[at % 2]} sentence has {counted(len(ids), 'token')}, and this "
                f"model can score from {2 - bos} to {context - bos}; give pairs that fit"
            )
    if not bos and (
        unlike := sum(good[0] != bad[0] for good, bad in zip(tokens[::2], tokens[1::2], strict=True))
    ):
        notes.append(
            "Without BOS a sentence's first token is not scored, and it differs within "
            f"{counted(unlike, 'pair')}."
        )
    return Encoded(tokens, opened.bos, notes)


def measure_minimal_pairs(model: Measured, given: MinimalPairs, encoded: Encoded) -> dict[str, pd.DataFrame]:
    """Returns the tables `items` and `summary`."""
    pairs, counts = given.pairs, list(map(len, encoded.tokens))
    good, bad = (
        run_metric(model, "scoring", sentence_surprisals, encoded.tokens, bos=encoded.bos).reshape(-1, 2).T
    )
    items = pd.DataFrame(
        {
            "pair": range(len(pairs)),
            "row": [pair.row for pair in pairs],
            "paradigm": [pair.paradigm for pair in pairs],
            "good": [pair.good for pair in pairs],
            "bad": [pair.bad for pair in pairs],
            "difference": bad - good,
            "correct": bad > good,
            "good_surprisal": good,
            "bad_surprisal": bad,
            "good_tokens": counts[::2],
            "bad_tokens": counts[1::2],
        }
    )
    if len({pair.file for pair in pairs}) > 1:
        items.insert(1, "file", [pair.file for pair in pairs])
    names = dict.fromkeys(name for pair in pairs for name in pair.columns)
    columns = {name: [pair.columns.get(name, "") for pair in pairs] for name in names}
    return {"items": with_user_columns(items, columns, range(len(pairs))), "summary": _summary(items)}


def distinct_pairs(items: pd.DataFrame) -> pd.DataFrame:
    """A model answers each copy of a pair alike, so the copies are one observation."""
    return items.drop_duplicates(["good", "bad"])


def _summary(items: pd.DataFrame) -> pd.DataFrame:
    """A row for each paradigm, if the file names any, and then one for all pairs."""
    groups = [] if set(items.paradigm) == {UNNAMED} else list(items.groupby("paradigm"))
    rows = []
    for name, with_copies in [*groups, (POOLED, items)]:
        pairs = distinct_pairs(with_copies)
        count, correct = len(pairs), int(pairs.correct.sum())
        low, high = share_interval(correct, count)
        row = {"paradigm": name, "n": count, "correct": correct, "accuracy": correct / count}
        rows.append(row | {"ci_low": low, "ci_high": high, "difference": np.sort(pairs.difference).mean()})
    return pd.DataFrame(rows)


def _encoded(config: ModelConfig, material: Material) -> tuple[MinimalPairs, Encoded]:
    with naming("the measure minimal_pairs"):
        pairs, tokenizer = material.minimal_pairs(), material.corpus.tokenizer
        return pairs, encode_minimal_pairs(pairs, tokenizer, config.context, prefix_space=False, bos=True)


def _read(model: Decoder, material: Material) -> Reading:
    tables = measure_minimal_pairs(model, *_encoded(model.config, material))
    items = distinct_pairs(tables["items"])[["correct", "difference"]].astype(float)
    by_pair = {name: items[column].to_numpy() for name, column in zip(_LABELS, items, strict=True)}
    return Reading(
        {name: values.mean() for name, values in by_pair.items()},
        {"minimal_pairs": tables["summary"]},
        {name: mean_draws(values, material.seed).tolist() for name, values in by_pair.items()},
    )


def _sections(arms: Arms) -> list[Section]:
    accuracy = arms.tables["minimal_pairs"].groupby(["paradigm", "arm"], sort=False).accuracy.mean()
    table = (
        accuracy.map(number).unstack(sort=False).rename_axis(columns=None).reset_index(allow_duplicates=True)
    )
    text = (
        "The share of pairs in which the model finds the bad sentence more surprising than the good one. "
        "Chance is 0.5."
    )
    return [
        arms.between("minimal_pair_accuracy", "Minimal pairs", text),
        Section(
            "Minimal pairs by paradigm",
            "A paradigm is a group of pairs that test one thing. Each arm's accuracy is averaged over its "
            "seeds.",
            table=table,
        ),
    ]


_LABELS = {
    "minimal_pair_accuracy": Label("minimal pairs judged right", "share", SHARE, better=1),
    "minimal_pair_difference": Label("surprisal of bad minus good sentences", "bits"),
}
MEASURE = Measure("minimal_pairs", _read, _encoded, _LABELS, _sections)


def measure_on(pairs: MinimalPairs) -> Measure:
    """Returns the measure on the user's own pairs, in place of those that suit the model's data."""
    return Measure(
        f"minimal_pairs-{digest(pairs.content())[:16]}",
        lambda model, material: _read(model, material._replace(minimal_pairs=lambda: pairs)),
        lambda config, material: _encoded(config, material._replace(minimal_pairs=lambda: pairs)),
    )
