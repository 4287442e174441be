"""Whether a model's surprisals bear out a suite's predictions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .formulas import Clause, Junction, Region, Sum
from .records import Stimuli

# The tolerances of "=" in github.com/cpllab/syntaxgym-core, syntaxgym/prediction.py.
_ABSOLUTE, _RELATIVE = 1e-3, 1e-5


@dataclass(frozen=True)
class Judgement:
    prediction: int  # an index into the predictions
    clause: str  # the text of one comparison, or of the whole formula
    whole: bool
    item: str
    correct: bool | None  # None if a surprisal that it needs is NaN


def judge(stimuli: Stimuli, surprisals: Sequence[Sequence[float]]) -> list[Judgement]:
    """For each prediction and item, each clause and then the whole formula, from word surprisals in bits.

    A formula of one clause is judged once, as the whole.
    """
    items: dict[str, dict[Region, float]] = {}
    for sentence, words in zip(stimuli.sentences, surprisals, strict=True):
        totals = items.setdefault(sentence.item, {})
        for number, span in (*sentence.regions.items(), (None, range(len(sentence.spans)))):
            totals[Region(number, sentence.condition)] = sum(float(words[index]) for index in span)
    judgements = []
    for index, prediction in enumerate(stimuli.predictions):
        for item, totals in items.items():
            for clause in prediction.clauses if len(prediction.clauses) > 1 else ():
                judgements.append(Judgement(index, clause.text, False, item, _holds(clause, totals)))
            judgements.append(
                Judgement(index, prediction.formula, True, item, _holds(prediction.tree, totals))
            )
    return judgements


def _holds(node: Clause | Junction, totals: Mapping[Region, float]) -> bool | None:
    if isinstance(node, Junction):
        parts = [_holds(part, totals) for part in node.parts]
        # Counting an item only where its other clauses settle the formula would bias the accuracy.
        return None if None in parts else all(parts) if node.operator == "&" else any(parts)
    left, right = _value(node.left, totals), _value(node.right, totals)
    if math.isnan(left) or math.isnan(right):
        return None
    if node.operator == "=":
        return abs(left - right) <= _ABSOLUTE + _RELATIVE * abs(right)
    return left > right if node.operator == ">" else left < right


def _value(terms: Sum, totals: Mapping[Region, float]) -> float:
    return sum(sign * (totals[term] if isinstance(term, Region) else term) for sign, term in terms)
