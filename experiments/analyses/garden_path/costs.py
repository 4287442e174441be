"""The tables of surprisal and cost: by word, region, item and type."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ....metrics.statistics.intervals import mean_with_interval, share_interval
from ....metrics.statistics.paired import paired_test
from ...inputs.stimuli import Stimuli, judge
from ..corpus import with_user_columns
from ..surprisal.measure import words_table
from ..words import Spelling
from .pairs import POOLED, REGIONS, Pairs, by_type, region_sum, repeated_items

MEASURES = ("surprisal", "surprisal_corrected")
ROLES = ("garden_path", "control")
_CURVE = range(-3, 4)

ByWord = Sequence[np.ndarray]  # for each sentence, [measure, word]


def cost_tables(pairs: Pairs, by_word: ByWord, seed: int) -> dict[str, pd.DataFrame]:
    costs = np.stack([pairs.costs(by_word, region) for region in REGIONS], axis=1)
    items = pairs.keys[["item", "type"]].assign(cost=costs[:, 0, 0], cost_corrected=costs[:, 0, 1])
    for region in REGIONS[1:]:
        items[f"spillover_{region}"], items[f"spillover_{region}_corrected"] = costs[:, region].T
    items["critical"] = [pairs.words(garden_path, 0) for garden_path, _ in pairs.members]
    for role, members in zip(ROLES, zip(*pairs.members, strict=True), strict=True):
        items[role] = [pairs.sentences[each].text for each in members]
    items["repeats"] = pairs.keys.repeats
    items["control_critical"] = [pairs.words(control, 0) for _, control in pairs.members]

    tests = pd.DataFrame(
        {"type": name, "region": region, "measure": measure}
        | paired_test(of_type[:, region, column], seed=seed)._asdict()
        for name, of_type in by_type(pairs.keys, costs)
        for region in REGIONS
        for column, measure in enumerate(MEASURES)
    ).rename(columns={"mean": "cost"})
    plain, corrected = (tests[(tests.region == 0) & (tests.measure == measure)] for measure in MEASURES)
    summary = plain.drop(columns=["region", "measure"]).assign(
        cost_corrected=corrected.cost.to_numpy(),
        unit=np.where((plain["type"] == POOLED) & pairs.recurring, "item", "pair"),
    )
    return {"items": items, "summary": summary.reset_index(drop=True), "costs": tests}


def sentence_tables(pairs: Pairs, spellings: Sequence[Spelling], by_word: ByWord) -> dict[str, pd.DataFrame]:
    """Returns `words` and `regions`, for a user's own statistics."""
    sentences = pairs.sentences
    paired = {
        sentence: {"type": kind, "role": role}
        for members, kind in zip(pairs.members, pairs.keys["type"], strict=True)
        for sentence, role in zip(members, ROLES, strict=True)
    }
    keys = pd.DataFrame(
        {"item": each.item, "type": each.type, "condition": each.condition, "role": "unpaired"}
        | paired.get(index, {})
        for index, each in enumerate(sentences)
    )
    columns = {name: [each.columns[name] for each in sentences] for name in sentences[0].columns}

    def labelled(table: pd.DataFrame) -> pd.DataFrame:
        rows = table.text.tolist()
        table = pd.concat([keys.iloc[rows].reset_index(drop=True), table.drop(columns="text")], axis=1)
        return with_user_columns(table, columns, rows)

    unlike = {
        (each, region) for pair, region in np.argwhere(~pairs.comparable) for each in pairs.members[pair]
    }
    rows = []
    for index, sentence in enumerate(sentences):
        for region in REGIONS if sentence.critical else ():
            sums = [np.nan] * 2 if (index, region) in unlike else region_sum(by_word[index], sentence, region)
            rows.append((index, region, pairs.words(index, region), *sums))
    regions = pd.DataFrame(rows, columns=["text", "region", "words", *MEASURES])
    words = words_table(spellings, by_word)
    offsets = [
        _offset(word, sentences[text].critical) for text, word in zip(words.text, words.position, strict=True)
    ]
    words["offset"] = pd.array(offsets, "Int64")
    return {"regions": labelled(regions), "words": labelled(words)}


def _offset(word: int, critical: range) -> int | None:
    return min(word - critical.start, 0) + max(word - critical.stop + 1, 0) if critical else None


def curves_table(pairs: Pairs, by_word: ByWord, seed: int) -> pd.DataFrame:
    """Returns the mean surprisal in each condition, by distance in words from the critical region."""
    parts = []
    # After the critical region, only the same words are compared.
    same = [[at <= 0 or pairs.words(a, at) == pairs.words(b, at) for at in _CURVE] for a, b in pairs.members]
    for role, members in zip(ROLES, zip(*pairs.members, strict=True), strict=True):
        values = [
            [region_sum(by_word[each][0], pairs.sentences[each], at) for at in _CURVE] for each in members
        ]
        for name, of_type in by_type(pairs.keys, np.where(same, values, np.nan)):
            n, mean, low, high = mean_with_interval(of_type[np.lexsort(of_type.T)], seed)
            columns = {"type": name, "role": role, "offset": _CURVE, "n": n, "surprisal": mean}
            parts.append(pd.DataFrame(columns | {"ci_low": low, "ci_high": high}))
    return pd.concat(parts, ignore_index=True)


def contrasts_table(stimuli: Stimuli, by_word: ByWord, seed: int) -> pd.DataFrame:
    """Tests a factorial design's main effects and interactions, at the critical region."""
    critical = [region_sum(words, each, 0) for words, each in zip(by_word, stimuli.sentences, strict=True)]
    weights = [each.weights for each in stimuli.contrasts]
    values = np.array([sum(weight * critical[index] for index, weight in each.items()) for each in weights])
    keys = pd.DataFrame(
        {"contrast": each.name, "item": each.item, "type": each.type} for each in stimuli.contrasts
    )

    def with_repeats(rows: pd.DataFrame) -> pd.DataFrame:
        members = [sorted(weights[row], key=lambda at: stimuli.sentences[at].condition) for row in rows.index]
        return rows.assign(repeats=repeated_items(rows, members, stimuli.sentences))

    return pd.DataFrame(
        {"contrast": contrast, "type": name, "measure": measure}
        | paired_test(of_type[:, column], seed=seed)._asdict()
        for contrast, rows in keys.groupby("contrast", sort=False)
        for name, of_type in by_type(with_repeats(rows), values[rows.index])
        for column, measure in enumerate(MEASURES)
    ).rename(columns={"mean": "effect"})


def contrast_notes(stimuli: Stimuli, pairs: Pairs) -> list[str]:
    """Names the contrasts whose weights do not cancel within each critical wording."""
    confounded = {}
    for contrast in stimuli.contrasts:
        totals = pd.Series(contrast.weights).groupby(lambda sentence: pairs.words(sentence, 0)).sum()
        if (totals.abs() > 1e-9).any():
            confounded[contrast.name] = None
    return [
        f"“{name}” compares different critical words, so it mixes the factor with the words."
        for name in confounded
    ]


def accuracy_tables(stimuli: Stimuli, by_word: ByWord) -> dict[str, pd.DataFrame]:
    """Counts how often a suite's predictions hold. Copies of an item count once."""
    judged = judge(stimuli, [plain for plain, _ in by_word])
    judgements = pd.DataFrame(map(vars, judged)).astype({"correct": "boolean"})
    contents: dict[str, set[str]] = {}
    for each in stimuli.sentences:
        contents.setdefault(each.item, set()).add(repr((each.condition, each.text, each.regions)))
    originals = {frozenset(content): item for item, content in contents.items()}
    distinct = judgements[judgements["item"].isin(originals.values())]
    groups = distinct.groupby(["prediction", "clause", "whole"], sort=False).correct
    accuracy = groups.agg(n="count", correct="sum", accuracy="mean").reset_index()
    accuracy[["ci_low", "ci_high"]] = [
        share_interval(hits, count) if count else (np.nan, np.nan)
        for hits, count in zip(accuracy.correct, accuracy.n, strict=True)
    ]
    return {"accuracy": accuracy, "judgements": judgements}
