"""Each garden path with its control."""

from collections.abc import Sequence

from ....models.errors import HeadwiseError
from ..cells import quoted
from .factors import Design
from .marking import MARKER_FIX
from .records import UNTYPED, Pair, Sentence


def pair_sentences(
    place: str, sentences: Sequence[Sentence], design: Design, notes: list[str], *, of_a_suite: bool = False
) -> tuple[Pair, ...]:
    """`place` starts a message and is followed by the sentence's row.

    In a table, critical words that differ within a pair are a slip. A suite may mean to compare them.
    """
    sides = (design.garden_path, design.control)
    others = [levels for name, levels in design.factors.items() if name != design.contrasted]
    groups: dict[tuple[str, str], dict[str, int]] = {}
    for index, (sentence, level) in enumerate(zip(sentences, design.factors[design.contrasted], strict=True)):
        if level not in sides:
            continue
        where = f"{place} {sentence.row}"
        typed = [] if sentence.type == UNTYPED else [sentence.type]
        parts = typed + [levels[index] for levels in others]
        kind = "/".join(parts) or UNTYPED
        if "all" in (kind.casefold(), sentence.type.casefold()):
            raise HeadwiseError(f"{where}: the type 'all' is the name of the pooled result; rename it")
        if not (sentence.critical or of_a_suite):
            raise HeadwiseError(
                f"{where}: the {quoted(level)} sentence has no marker or position; {MARKER_FIX}, or name "
                "the column of their position with --region (the first word is 1; if it is 0, call the "
                "column 'position_from_0')"
            )
        group = groups.setdefault((sentence.item, kind), {})
        if level in group:
            raise HeadwiseError(
                f"{where}: {_name(sentence.item, kind)} has a second {quoted(level)} sentence, after row "
                f"{sentences[group[level]].row}; check the item's labels, delete one, or name the column "
                "that tells them apart with --factors"
            )
        group[level] = index

    pairs, lacking = [], []
    for (item, kind), group in groups.items():
        if len(group) == 1:
            [index], [missing] = group.values(), set(sides) - set(group)
            raise HeadwiseError(
                f"{place} {sentences[index].row}: this row is unpaired, as {_name(item, kind)} has no "
                f"{quoted(missing)} sentence; add one, check its labels, or delete the row"
            )
        garden_path, control = (sentences[group[side]] for side in sides)
        if not (garden_path.critical and control.critical):
            lacking.append(item)
            continue
        pairs.append(Pair(item, kind, group[design.garden_path], group[design.control]))
        if not of_a_suite:
            _check_regions(place, garden_path, control)
    if not pairs:
        raise HeadwiseError(
            f"{place} {sentences[0].row}: the critical region is empty or missing in one of the two "
            "conditions, here and in every other item; choose one with words by --region"
        )
    if lacking:
        notes.append(f"Items with no cost, as their critical region is empty: {quoted(*lacking)}.")
    members = [(sentences[pair.garden_path], sentences[pair.control]) for pair in pairs]
    if unlike := [both for both in members if both[0].critical_words != both[1].critical_words]:
        notes.append(
            f"The critical words differ within {len(unlike)} of {len(pairs)} pairs, as in "
            f"{quoted(*(each.critical_words for each in unlike[0]))}. Their cost mixes the context with the "
            "words' own frequency and length."
        )
    if same := [pair for pair in pairs if sentences[pair.garden_path].text == sentences[pair.control].text]:
        first = _name(same[0].item, same[0].type)
        notes.append(f"Pairs whose two sentences are the same: {len(same)}, starting with {first}.")
    if unused := [level for level in design.factors[design.contrasted] if level not in sides]:
        notes.append(f"Sentences in no pair: {len(unused)}, those of {quoted(*dict.fromkeys(unused))}.")
    return tuple(pairs)


def _check_regions(place: str, garden_path: Sentence, control: Sentence) -> None:
    first, second = garden_path.critical_words, control.critical_words
    if first != second:
        elsewhere = f" (row {control.row})" if control.row != garden_path.row else ""
        raise HeadwiseError(
            f"{place} {garden_path.row}: the critical regions differ, {quoted(first)} in the garden path and "
            f"{quoted(second)} in the control{elsewhere}; choose the same words, with the same punctuation"
        )


def _name(item: str, kind: str) -> str:
    return f"item {quoted(item)}" + ("" if kind == UNTYPED else f" of type {quoted(kind)}")
