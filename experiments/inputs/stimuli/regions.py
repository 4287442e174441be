"""From a suite's sentences, each a list of numbered regions, to stimuli."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ....models.errors import HeadwiseError
from ..cells import quoted
from ..remarks import spelling_notes
from ..scripts import are_unspaced, keeps_space
from ..texts import PUNCTUATION
from .comparison import Comparison, choose_comparison
from .factorial import factorial_contrasts
from .factors import Design
from .formulas import Prediction, Region
from .pairing import pair_sentences
from .records import Sentence, Stimuli


class Entry(NamedTuple):
    """One item in one condition."""

    item: str
    condition: str
    row: int  # in a table, the row of its first region; in JSON, the item's place
    contents: Mapping[int, str]  # by region


class Suite(NamedTuple):
    source: str  # the file's name
    place: str  # what a message calls an entry's `row`
    kind: str  # the sentences' type
    entries: Sequence[Entry]
    region_names: Mapping[str, str]  # by number
    predictions: Sequence[Prediction] = ()


def suite_stimuli(suite: Suite, layout: str, contrast: str | None, region: str | int | None) -> Stimuli:
    notes: list[str] = []
    conditions = {"condition": [entry.condition for entry in suite.entries]}
    numbered = {number for entry in suite.entries for number in entry.contents}
    clauses = [clause for prediction in suite.predictions for clause in prediction.clauses]
    comparison = choose_comparison(
        suite.source, clauses, conditions, suite.region_names, max([1, *numbered]), contrast, region, notes
    )
    read = list(dict.fromkeys(each for clause in clauses for each in clause.regions))
    _check_predictions(suite, read)
    sentences = [_sentence(suite, entry, comparison, read) for entry in suite.entries]
    design = Design(conditions, [suite.kind] * len(sentences), "condition", *comparison.sides)
    pairs = pair_sentences(f"{suite.source}, {suite.place}", sentences, design, notes, of_a_suite=True)
    contrasts = factorial_contrasts(sentences, design, notes) if len(set(comparison.regions)) == 1 else ()
    if short := [entry for entry in suite.entries if entry.contents.keys() != numbered]:
        notes.append(
            f"Sentences that lack a region which others have: {len(short):,}, such as item "
            f"{quoted(short[0].item)} in {quoted(short[0].condition)}. Such a region counts as empty."
        )
    notes += spelling_notes([each.text for each in sentences], [each.row for each in sentences])
    return Stimuli(
        source=suite.source,
        layout=layout,
        sentences=tuple(sentences),
        pairs=pairs,
        contrasts=contrasts,
        comparison=f"{design}, at {comparison.where()}",
        predictions=tuple(suite.predictions),
        notes=tuple(notes),
    )


def _check_predictions(suite: Suite, read: Sequence[Region]) -> None:
    items: dict[str, dict[str, Entry]] = {}
    for entry in suite.entries:
        items.setdefault(entry.item, {})[entry.condition] = entry
    for by_name in items.values():
        where = f"{suite.source}, {suite.place} {next(iter(by_name.values())).row}"
        for number, name in read:
            if name not in by_name:
                raise HeadwiseError(f"{where}: no condition {quoted(name)}; add it or mend the prediction")
            if number is not None and number not in by_name[name].contents:
                raise HeadwiseError(
                    f"{where}, condition {quoted(name)}: region {number} is missing; mend it or the "
                    "prediction"
                )


def _sentence(suite: Suite, entry: Entry, comparison: Comparison, read: Sequence[Region]) -> Sentence:
    """`read` holds the regions that the predictions use."""
    numbers = comparison.regions[entry.condition == comparison.sides[1]]
    predicted = {each.number for each in read if each.condition == entry.condition}
    text, regions, cuts = _join(entry.contents, predicted, numbers)
    if not text:
        raise HeadwiseError(
            f"{suite.source}, {suite.place} {entry.row}, condition {quoted(entry.condition)}: the sentence "
            "has no words; fill in its regions"
        )
    sentence = Sentence(entry.item, suite.kind, entry.condition, text, entry.row, range(0), {}, regions, cuts)
    inside = [regions[number] for number in regions if number in numbers]
    return replace(sentence, critical=range(inside[0].start, inside[-1].stop)) if inside else sentence


def _join(
    contents: Mapping[int, str], read: Collection[int | None], critical: range
) -> tuple[str, dict[int, range], tuple[int, ...]]:
    """The text, each region's words, and the text's cuts.

    Lone punctuation gets no space, and joins the word before it unless that would move it into or out of a
    region that is scored. Regions of an unspaced script get no space either.
    """
    text, count, regions, cuts, owner = "", 0, {}, [], 0
    unspaced = are_unspaced([each.strip() for each in contents.values()])
    for number in sorted(contents):
        start = count
        for at, word in enumerate(contents[number].split()):
            is_mark = bool(text) and not word.strip(PUNCTUATION)
            is_edge = owner != number and (
                owner in read or number in read or (owner in critical) != (number in critical)
            )
            if is_mark and not is_edge:
                text += word
                continue
            if is_mark or (unspaced and text and at == 0 and not keeps_space(text, word)):
                cuts.append(len(text))
            elif text:
                text += " "
            text, count, owner = text + word, count + 1, number
        regions[number] = range(start, count)
    return text, regions, tuple(cuts)
