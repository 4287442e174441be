"""The words of a cooperation run."""

from typing import Any

import pandas as pd

from ....metrics.statistics.cooperation import RATIO_BOUND, SHARE_BOUND
from ....metrics.statistics.intervals import MIN_FOR_INTERVAL
from ....metrics.statistics.transition import STEP_FACTOR
from ...inputs.lists import format_numbers
from ...report.section import Section
from ...report.verdicts import (
    course,
    course_columns,
    course_rule,
    courses_by_arm,
    shared_opening_notes,
    tally,
    verdict_notes,
)
from ...report.wording import counted, intervals, layer_list, sentence
from ...runs.result import Result, Tables
from ..measure import Arms
from . import figures
from .terms import GLOSSES, MEANINGS, NAMES, PHRASES, REPLACED, REPLACEMENTS, UNITS

_UNDECIDED, _VARYING = PHRASES["undecided"], "work differently at different lengths"
_ROUNDING_SHARE = 1e-6


def finding(model: str, tables: Tables) -> str:
    """Returns a few sentences for each site, on the replacement that leads."""
    replace = tables["cooperation"]["replace"].iloc[0]
    sites = tables["cooperation"].site.unique()
    return " ".join(_site_finding(model, tables, replace, site) for site in sites)


def _site_finding(model: str, tables: Tables, replace: str, site: str) -> str:
    scores, pooled, tests = (
        table[(table["replace"] == replace) & (table.site == site)]
        for table in (tables["cooperation"], tables["layers"], tables["transitions"])
    )
    judged, layers = scores[~_nothing_removed(scores)], dict[str, list[int]]()
    for layer, verdict, test in zip(tests.layer, pooled.verdict, tests.itertuples(), strict=True):
        layers.setdefault(_behaviour(judged[judged.layer == layer].verdict, verdict, test), []).append(layer)
    (phrase, numbers), *others = sorted(
        layers.items(), key=lambda each: (each[0] == _UNDECIDED, -len(each[1]))
    )
    gloss = GLOSSES.get(phrase.removeprefix("mostly "), "")
    clauses = [f"In {layer_list(numbers)} of {model}, the {UNITS[site]}s {phrase}{gloss}"]
    clauses += [f"in {layer_list(numbers)} they {phrase}" for phrase, numbers in others]
    if gradual := tests[tests.verdict == "gradual"].layer.tolist():
        clauses.append(f"in {layer_list(gradual)} this shifts with length, but not in one step")
    elif tests.verdict.notna().all() and (tests.verdict == "none").all():
        fitted = sorted(set(judged[judged["length"] >= tests.from_length.fillna(0).max()]["length"]))
        # A step needs two lengths on each side.
        if candidates := fitted[2:-1]:
            span = " to ".join(map(str, dict.fromkeys([candidates[0], candidates[-1]])))
            clauses.append(f"no abrupt change shows at input lengths of {span} tokens")
    return " ".join(map(sentence, [*clauses, f"this was tested by {REPLACED[replace]}"]))


def _nothing_removed(scores: pd.DataFrame) -> pd.Series:
    """Marks the cells in which all texts are still the same, so that a unit is replaced by its own value."""
    return (scores["replace"] != "zero") & (scores.distinct_prefixes == 1) & (scores.verdict == "no effect")


def _behaviour(by_length: pd.Series, pooled: str, test: Any) -> str:
    """Says what one layer's units do: on each side of a step, or else as far as its lengths agree."""
    if test.verdict == "step":
        if test.before == test.after:
            return f"{PHRASES[test.after]} on both sides of an abrupt change at {test.length} tokens"
        return f"{PHRASES[test.before]} below {test.length} tokens but {PHRASES[test.after]} from there on"
    decided, half = by_length[by_length != "undecided"], len(by_length) / 2
    if pooled == "undecided" or by_length.empty:
        if decided.nunique() > 1:
            return _VARYING
        return f"{PHRASES[decided.iloc[0]]} at most single lengths" if len(decided) > half else _UNDECIDED
    dissenting = (decided != pooled).sum()
    return _VARYING if dissenting >= half else f"{'mostly ' if dissenting else ''}{PHRASES[pooled]}"


def table(tables: Tables) -> pd.DataFrame:
    """Returns each layer's figures over all lengths together, and its spare units at the longest."""
    scores, pooled, transitions = tables["cooperation"], tables["layers"], tables["transitions"]
    columns = {
        "verdict": pooled.verdict.map(NAMES),
        "damage ratio": intervals(pooled, "ratio"),
        "share of damage that does not add": intervals(pooled, "nonadditive_share", "share"),
        "lengths (tokens)": pooled.lengths,
    }
    if "damage" in tables:
        rows = scores[scores["length"] == (longest := _longest(scores))]
        columns[f"spare at {counted(longest, 'token')}"] = [
            "" if pd.isna(spare) else f"{spare} of {units}"
            for spare, units in zip(rows.spare, rows.units, strict=True)
        ]
    columns["as inputs grow"] = list(map(course, transitions.itertuples()))
    return _row_names(transitions).assign(**columns)


def _row_names(rows: pd.DataFrame) -> pd.DataFrame:
    names = {"removed": rows.site.map(UNITS) + "s", "replaced by": rows["replace"].map(REPLACEMENTS)}
    return pd.DataFrame(names).assign(layer=rows.layer)


def _longest(scores: pd.DataFrame) -> int:
    """Returns the longest length at which every replacement has an effect."""
    return int(scores.dropna(subset="kl_all").groupby("replace")["length"].max().min())


def notes(tables: Tables) -> list[str]:
    scores, remarks = tables["cooperation"], []
    if (vacuous := _nothing_removed(scores)).any():
        remarks.append(
            f"Up to {counted(scores[vacuous]['length'].max(), 'token')} all texts are the same, so a mean "
            "or another text's value is the unit's own, and nothing is removed. “No effect” there says "
            "nothing about the model; zeroing does."
        )
    verdicts = scores[(scores.verdict != "undecided") & ~vacuous].pivot(
        index=["site", "layer", "length"], columns="replace", values="verdict"
    )
    if {"mean", "zero"} <= set(verdicts.columns):
        both = verdicts[["mean", "zero"]].dropna()
        if differing := (both["mean"] != both["zero"]).sum():
            remarks.append(
                f"Zeroing gives another verdict than mean replacement in {differing:,} of the {len(both):,} "
                "cells, of one layer and length, where both decide. Zeroing also removes each unit's "
                "constant output, on which later layers rely, so the finding rests on mean replacement."
            )
    if (scores.distinct_prefixes < MIN_FOR_INTERVAL).any():
        lengths = format_numbers(
            sorted(scores[scores.distinct_prefixes < MIN_FOR_INTERVAL]["length"].unique())
        )
        remarks.append(
            f"There is no interval at lengths {lengths}: that needs {MIN_FOR_INTERVAL} texts that differ."
        )
    if undecided := (scores.verdict == "undecided").sum():
        remarks.append(
            f"{undecided:,} of {counted(len(scores), 'cell')} {'is' if undecided == 1 else 'are'} "
            "undecided, since an interval is too wide or is missing. More texts narrow the intervals, and "
            "as a rule so does pooling the lengths, as layers.csv does."
        )
    if len(carried := scores[scores.ci_low.notna() & (scores.effective_texts < MIN_FOR_INTERVAL)]):
        remarks.append(
            f"Few texts carry the mean in {len(carried):,} of {counted(len(scores), 'cell')}, so more "
            "texts are needed there: the effective number of texts is as low as "
            f"{carried.effective_texts.min():.1f}. cooperation.csv gives it as effective_texts."
        )
    pooled = tables["layers"]
    for site, rows in pooled[pooled.nonadditive_share < _ROUNDING_SHARE].groupby("site"):
        remarks.append(
            f"In {layer_list(sorted(set(rows.layer)))}, the {UNITS[str(site)]}s add to within rounding "
            "error. That holds by construction if nothing follows them but the final norm, as for the last "
            "layer's FFN or experts, and for its heads where the residual is parallel."
        )
    if (scores.site == "expert").any():
        remarks.append(
            "A token uses only some of the experts, and the others have no direct effect on it. That makes "
            "more of them spare, and does not move the ratio."
        )
    return remarks + shared_opening_notes(scores) + verdict_notes(tables["transitions"])


def sections(result: Result) -> list[Section]:
    scores, transitions = result["cooperation"], result["transitions"]
    unit = UNITS[scores.site.iloc[0]] if scores.site.nunique() == 1 else "unit"
    longest = _longest(scores)
    at_longest = counted(longest, "token")
    parts = [
        Section(
            "Verdicts by layer and length",
            f"Each {unit} of a layer is removed alone, and then all together. If they worked alone, their "
            "single effects would add up to the effect of removing all. A removed output is replaced by "
            "something neutral, which each panel names.",
            figures.verdict_maps(scores),
            "verdicts",
            pd.DataFrame({"verdict": NAMES, "meaning": MEANINGS}).assign(**{"in the CSV files": list(NAMES)}),
            prose=True,
            precedes_notes=True,
        ),
        Section(
            "The damage ratio at each length",
            f"The damage ratio is the damage of removing all {unit}s, over the damage that adding their "
            "single effects predicts. Damage is the KL divergence of the next token's distribution. Within "
            f"the grey band, a factor of {RATIO_BOUND} around 1, the effects add; above it the {unit}s stand "
            "in for each other, and below it they need each other. The lower row is the share of the damage "
            "that does not add. It catches interactions that leave the ratio near 1, and is below "
            f"{SHARE_BOUND} where {unit}s work alone. "
            "Coloured bands are 95% intervals over texts. The table pools the lengths, which narrows the "
            f"intervals. Spare {unit}s can be removed together for under a tenth of the damage of all.",
            figures.ratios(scores),
            "ratio",
            result.table,
        ),
        Section(
            "Does the way of working change with length?",
            f"This is about the damage ratio. {course_rule(STEP_FACTOR)} For a step, the last columns give "
            "the verdict on each side of it. “Long against short” is the mean natural log of the ratio from "
            "8 tokens on, minus that below 4.",
            table=_transitions(transitions),
        ),
    ]
    if "damage" in result.tables:
        parts += [
            Section(
                f"How many {unit}s are spare?",
                f"The damage as {unit}s are removed in random order, as a share of the damage of removing "
                f"all, at {at_longest}. The spare {unit}s are the most that can go while the curve is under "
                "the line at a tenth. Equal effects that simply add leave some spare too: one in ten if "
                "they are orthogonal, and three in ten if they are aligned.",
                figures.damage(result["damage"], longest),
                "damage",
            ),
            Section(
                f"Which {unit}s matter?",
                f"Each {unit}'s Shapley value is the damage that removing it adds, averaged over orders of "
                "removal. A layer's values sum to the damage of removing all, and are shown as shares of "
                "that, over all lengths. A negative one undoes damage. shapley.csv has them by length, with "
                "intervals.",
                figures.shapley(result["shapley"]),
                "shapley",
            ),
        ]
    if "pairs" in result.tables:
        text = (
            f"The damage of removing two {unit}s, minus what adding their single effects predicts, at "
            f"{at_longest}. It is positive where they stand in for each other, and negative where they need "
            f"each other. At most {figures.MOST_PAIR_MAPS} maps are drawn; pairs.csv has all, with "
            "intervals."
        )
        parts.append(Section(f"Pairs of {unit}s", text, figures.pairs(result["pairs"], longest), "pairs"))
    return parts


def _transitions(transitions: pd.DataFrame) -> pd.DataFrame:
    columns: dict[str, Any] = course_columns(transitions)
    columns["long against short (log ratio)"] = intervals(transitions, "contrast", "contrast")
    if transitions.before.notna().any():
        for side in ("before", "after"):
            columns[f"{side} the step"] = transitions[side].map(NAMES).fillna("")
    return _row_names(transitions).assign(**columns)


def study_sections(arms: Arms) -> list[Section]:
    scores = arms.tables["cooperation"]
    pooled, transitions = arms.tables["cooperation_layers"], arms.tables["cooperation_transitions"]
    verdicts = {
        f"replaced by {REPLACEMENTS[str(name)]}": tally(rows.verdict.map(NAMES), rows.arm)
        for name, rows in pooled.groupby("replace")
    }
    verdicts["as inputs grow"] = courses_by_arm(transitions[transitions["replace"] == "mean"])
    reading = (
        "This is the natural log of the damage ratio, over all lengths together; 0 means that effects add."
    )
    return [
        Section(
            "Do the heads work alone?",
            f"The damage ratio is the damage of removing all heads of layer {pooled.layer.iloc[0]}, over "
            "what their single effects predict. At 1 the heads work alone, above it they stand in for each "
            "other, and below it they need each other. In the figure a removed head is replaced by its mean. "
            "The table has each arm's verdicts over all "
            f"lengths{', counted over its seeds' if arms.several_seeds else ''}. The spare heads are the "
            "most that can go for under a tenth of the damage of all, at the longest length.",
            arms.ratio_by_length(
                scores[scores["replace"] == "mean"], "ratio", "damage ratio (measured / sum of singles)"
            ),
            "cooperation-by-length",
            arms.means({"spare_heads": "spare heads"}).join(pd.DataFrame(verdicts), on="arm", how="inner"),
        ),
        arms.between("cooperation_log_ratio", "Cooperation between arms", reading),
        arms.between(
            "cooperation_contrast",
            "Cooperation against length",
            "The mean natural log of the damage ratio from 8 tokens on, minus that below 4.",
        ),
    ]
