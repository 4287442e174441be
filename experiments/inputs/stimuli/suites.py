"""SyntaxGym's JSON suites (github.com/cpllab/syntactic-generalization)."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....models.errors import HeadwiseError
from ..decoding import decode
from ..files import File
from ..json_files import load_json
from ..workbooks import is_archive
from .cells import labels, match_name, quoted, span, whole_number
from .factorial import factorial_contrasts
from .factors import Design, parse_contrast
from .formulas import Prediction, Region, parse_formula
from .pairing import pair_sentences
from .records import UNTYPED, Sentence, Stimuli

_PUNCTUATION = ",.;:!?"
_KINDS = {list: "a list", dict: "an object", str: "text"}


def is_suite(file: File) -> bool:
    """Known by its keys, since JSON may also hold a table, and a broken suite deserves a suite's message."""
    text = "" if is_archive(file) else decode(file).lstrip()
    keys = set(re.findall(r'"(items|conditions|predictions|region_meta)"\s*+:', text))
    return text.startswith("{") and len(keys) > 1


def read_suite(file: File, contrast: str | None, region: str | int | None) -> Stimuli:
    suite, source = load_json(file), file.name
    meta = _field(suite, "meta", dict, source, {})
    if meta.get("metric") not in (None, "sum", ["sum"]):
        raise HeadwiseError(
            f"{source}: the metric is {quoted(str(meta['metric']))}, but a region's surprisal is only ever "
            "summed here; set it to 'sum' if the predictions hold for sums"
        )
    predictions = []
    for number, entry in enumerate(_field(suite, "predictions", list, source, []), 1):
        where = f"{source}, prediction {number}"
        formula = entry if isinstance(entry, str) else _field(entry, "formula", str, where)
        predictions.append(parse_formula(formula, where))
    clauses = (clause for prediction in predictions for clause in prediction.clauses)
    read = list(dict.fromkeys(each for clause in clauses for each in clause.regions))
    notes: list[str] = []
    kind = _field(meta, "name", str, source, "").strip() or UNTYPED
    sentences = _sentences(source, _field(suite, "items", list, source), kind, read, notes)

    conditions = {"condition": [sentence.condition for sentence in sentences]}
    sides, numbers = _first_comparison(predictions)
    if contrast is not None:
        sides = parse_contrast(source, contrast, conditions)[1:]
    if region is not None:
        numbers = _chosen_regions(source, str(region), _field(suite, "region_meta", dict, source, {}))
    if sides is None or numbers is None:
        names, options = quoted(*dict.fromkeys(conditions["condition"])), []
        if sides is None:
            options.append(f"--contrast GARDEN_PATH-CONTROL, from {names}")
        if numbers is None:
            options.append("--region with a number")
        raise HeadwiseError(
            f"{source}: the suite's first comparison is not between two conditions at one region; add "
            + ", and ".join(options)
        )
    sentences = [_with_critical(source, each, numbers, each.condition in sides) for each in sentences]
    design = Design(conditions, [kind] * len(sentences), "condition", *sides)
    pairs = pair_sentences(f"{source}, entry", sentences, design, notes)
    contrasts = factorial_contrasts(sentences, design, notes)
    at = f"region {numbers[0]}" if len(numbers) == 1 else f"regions {numbers[0]} to {numbers[-1]}"
    return Stimuli(
        source=source,
        layout="SyntaxGym suite",
        sentences=tuple(sentences),
        pairs=pairs,
        contrasts=contrasts,
        comparison=f"{design}, at {at}",
        predictions=tuple(predictions),
        notes=tuple(notes),
    )


def _field(owner: Any, key: str, kind: type, where: str, default: Any = None) -> Any:
    value = owner.get(key) if isinstance(owner, dict) else None
    value = default if value is None else value
    if kind is str and type(value) in (int, float):
        return str(value)
    if not isinstance(value, kind):
        raise HeadwiseError(
            f"{where}: {key!r} is missing or is not {_KINDS[kind]}; follow SyntaxGym's format"
        )
    return value


def _sentences(
    source: str, entries: Sequence[Any], kind: str, read: Sequence[Region], notes: list[str]
) -> list[Sentence]:
    """`read` holds the regions that the predictions use."""
    if not entries:
        raise HeadwiseError(f"{source}: 'items' is empty; add at least one")
    sentences: list[Sentence] = []
    places: dict[str, int] = {}
    shifted: set[int] = set()
    for place, entry in enumerate(entries, 1):
        where = f"{source}, entry {place}"
        [item] = labels([_field(entry, "item_number", str, where, place)])
        if places.setdefault(item, place) != place:
            raise HeadwiseError(f"{where}: item {quoted(item)} repeats entry {places[item]}; renumber one")
        by_name: dict[str, Sentence] = {}
        for condition in _field(entry, "conditions", list, where):
            name = _field(condition, "condition_name", str, where).strip()
            within = f"{where}, condition {quoted(name)}"
            if name in by_name:
                raise HeadwiseError(f"{within}: the item has this condition twice; delete or rename one")
            text, regions, moved = _join(_field(condition, "regions", list, within), within)
            for number in (
                each.number for each in read if each.condition == name and each.number is not None
            ):
                if number not in regions or (number in moved and not regions[number]):
                    cause = (
                        "is only punctuation, part of the word before" if number in regions else "is missing"
                    )
                    raise HeadwiseError(f"{within}: region {number} {cause}; mend it or the prediction")
                shifted |= moved & {number}
            by_name[name] = Sentence(item, kind, name, text, place, range(0), {}, regions)
        if missing := [each.condition for each in read if each.condition not in by_name]:
            raise HeadwiseError(f"{where}: no condition {quoted(missing[0])}; add it or mend the prediction")
        if not by_name:
            raise HeadwiseError(f"{where}: 'conditions' is empty; add them or delete the item")
        sentences += by_name.values()
    for number in sorted(shifted):
        notes.append(
            f"Punctuation at an edge of region {number} is scored with the word before it, so accuracy may "
            "differ from SyntaxGym's."
        )
    return sentences


def _join(entries: Sequence[Any], where: str) -> tuple[str, dict[int, range], set[int]]:
    """The text, each region's words, and the regions that gave or took punctuation."""
    contents: dict[int, str] = {}
    for entry in entries:
        number = whole_number(_field(entry, "region_number", str, where).strip())
        if number is None or number in contents:
            raise HeadwiseError(f"{where}: a region's number is repeated or not whole; number them 1, 2, 3")
        # An empty region may be null, but a misspelt key must not empty one.
        contents[number] = _field(entry, "content", str, where, "" if "content" in entry else None)
    words: list[str] = []
    regions, moved, owner = {}, set(), 0
    for number in sorted(contents):
        start = len(words)
        for word in contents[number].split():
            if words and not word.strip(_PUNCTUATION):
                words[-1] += word
                moved |= {owner, number} if owner != number else set()
            else:
                words.append(word)
                owner = number
        regions[number] = range(start, len(words))
    if not words:
        raise HeadwiseError(f"{where}: the sentence has no words; fill in its regions")
    return " ".join(words), regions, moved


def _first_comparison(predictions: Sequence[Prediction]) -> tuple[tuple[str, str] | None, range | None]:
    """The conditions, the more surprising first, and the adjacent regions; None for what is not plain."""
    if not predictions:
        return None, None
    clause = predictions[0].clauses[0]
    signed: dict[tuple[bool, str], list[int]] = {}
    for side, terms in ((1, clause.left), (-1, clause.right)):
        for sign, term in terms:
            if isinstance(term, Region):
                greater = (side * sign > 0) == (clause.operator == ">")
                signed.setdefault((greater, term.condition), []).append(
                    -1 if term.number is None else term.number
                )
    conditions = dict(signed.keys())
    sides = None
    if clause.operator != "=" and len(signed) == len(set(conditions.values())) == 2:
        sides = conditions[True], conditions[False]
    used = [sorted(numbers) for numbers in signed.values()] or [[-1]]
    numbers = range(used[0][0], used[0][0] + len(used[0]))
    return sides, numbers if numbers[0] >= 0 and all(each == list(numbers) for each in used) else None


def _chosen_regions(source: str, region: str, names: Mapping[str, Any]) -> range:
    numbers = {str(name): number for number, name in names.items()}
    if chosen := span(region) or span(numbers.get(match_name(region, numbers) or "", "")):
        return chosen
    raise HeadwiseError(
        f"{source}: there is no region {quoted(region)}; give a number, a span such as 5-6"
        + (f", or one of {quoted(*numbers)}" if numbers else "")
    )


def _with_critical(source: str, sentence: Sentence, numbers: range, compared: bool) -> Sentence:
    first, last = sentence.regions.get(numbers[0]), sentence.regions.get(numbers[-1])
    critical = range(0) if first is None or last is None else range(first.start, last.stop)
    if compared and not critical:
        raise HeadwiseError(
            f"{source}, entry {sentence.row}, condition {quoted(sentence.condition)}: the critical region is "
            f"empty or missing; choose one with words by --region, from 1 to {max(sentence.regions)}"
        )
    return replace(sentence, critical=critical)
