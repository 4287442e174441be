"""The words of a garden-path run."""

from typing import Any

import pandas as pd

from ....metrics.statistics.intervals import MIN_FOR_INTERVAL
from ...report.passages import SHADING, passages
from ...report.section import Section
from ...report.wording import counted, holm_tests, intervals, listed, number, p_value
from ...runs.result import Result, Tables
from . import figures

_MOST_FIXATION_TESTS = 18  # fixation.csv holds all

_TYPES = {
    "MVRR": "the ambiguity between a main verb and a reduced relative clause",
    "NPS": "the ambiguity between a verb's object and the start of a clause",
    "NPZ": "the ambiguity between a verb with an object and one without",
}


def _is_suite(tables: Tables) -> bool:
    """Whether the stimuli are a SyntaxGym suite. Most of those are not about garden paths."""
    return "accuracy" in tables


def _role_names(tables: Tables) -> dict[str, str]:
    if _is_suite(tables):
        return {str(role): name for role, name in tables["words"].groupby("role").condition.first().items()}
    return {"garden_path": "garden path", "control": "control"}


def finding(model: str, tables: Tables) -> str:
    row = tables["summary"].iloc[-1]
    if not row.n:
        return f"In {model}, no pair has a cost at its critical region."
    details = [counted(row.n, row.unit)]
    if pd.notna(row.ci_low):
        details.insert(0, f"95% interval {number(row.ci_low)} to {number(row.ci_high)}")
    if pd.notna(row.p):
        details += [f"d = {number(row.d)}", f"p {'' if row.p < 1e-4 else '= '}{p_value(row.p)}"]
    first, second = "a garden path", "its control"
    if _is_suite(tables):
        first, second = f"the condition {_role_names(tables)['garden_path']}", _role_names(tables)["control"]
    sentence = (
        f"In {model}, {first} is {number(abs(row.cost))} bits {'less' if row.cost < 0 else 'more'} "
        f"surprising than {second} at the critical region ({'; '.join(details)})."
    )
    if _is_suite(tables):
        whole = tables["accuracy"].query("whole").iloc[0]
        sentence += f" The suite's first prediction holds for {whole.correct} of {counted(whole.n, 'item')}."
    return sentence + (_routing(tables["fixation"], first) if "fixation" in tables else "")


def _routing(fixation: pd.DataFrame, where: str) -> str:
    """Says in how many layers routing differs, with the windows that length cannot explain first."""
    tested = fixation[fixation.n >= MIN_FOR_INTERVAL]
    if tested.empty:
        return " There are too few items to say what its routing does."

    def layers(measure: str, window: str, less: str, more: str) -> str:
        shown = tested[(tested.measure == measure) & (tested.window == window) & (tested.p_holm < 0.05)]
        counts = {less: (shown.difference < 0).sum(), more: (shown.difference > 0).sum()}
        parts = [f"{way} in {count}" for way, count in counts.items() if count]
        parts = parts or ["not shown to differ in any"]
        return f"{listed(parts)} of {counted(fixation.layer.nunique(), 'layer')}"

    text = (
        f" At the same length, the entropy of its routing in {where} is "
        f"{layers('entropy', 'same_length', 'lower', 'higher')}, and persistence is "
        f"{layers('persistence', 'same_length', 'shorter', 'longer')}."
    )
    if (tested.window == "critical").any():
        text += f" On identical tokens the entropy is {layers('entropy', 'critical', 'lower', 'higher')}."
    whole = tested.query("measure == 'entropy' and window == 'sentence'")
    return text + (
        f" Over whole sentences the entropy is {layers('entropy', 'sentence', 'lower', 'higher')}: the "
        f"mean difference is {number(whole.difference.mean())} bits, and their lengths alone predict "
        f"{number(whole.chance.mean())}."
    )


def _tests(rows: pd.DataFrame, value: str) -> dict[str, Any]:
    return {
        f"{value} (bits)": intervals(rows, value),
        "effect size d": rows.d.map(number),
        "p, t test": rows.p.map(p_value),
        "p, sign-flip test": rows.p_permutation.map(p_value),
    }


def table(tables: Tables) -> pd.DataFrame:
    rows = tables["summary"]
    columns = {"based on": list(map(counted, rows.n, rows.unit)), **_tests(rows, "cost")}
    columns["cost corrected for word boundaries (bits)"] = rows.cost_corrected.map(number)
    return rows[["type"]].assign(**columns)


def notes(tables: Tables) -> list[str]:
    remarks = []
    if empty := int(tables["items"].cost.isna().sum()):
        remarks.append(
            f"The critical region has no surprisal in {counted(empty, 'pair')}, so the cost is empty."
        )
    if (tables["summary"].n < MIN_FOR_INTERVAL).any():
        remarks.append(f"A cost has no interval if it rests on fewer than {MIN_FOR_INTERVAL} items.")
    if "ablation" in tables:
        if "bias" not in tables["ablation"].site.tolist():
            remarks.append("There is no bias-only control: this model's output projection has no bias.")
        pooled = tables["summary"].iloc[-1]
        if not pooled.t_low * pooled.t_high > 0:
            remarks.append(
                "The pooled cost is not shown to differ from 0, so a share of it that is removed means "
                "little."
            )
    return remarks


def sections(result: Result) -> list[Section]:
    tables, words = result.tables, result["words"]
    labels = words["item"] + " " + words["type"] + " " + words.condition
    return [
        Section(
            "The cost at the critical region" if _is_suite(tables) else "Reanalysis cost",
            f"The cost is surprisal at the critical region, {result.run['options']['cost']}. Grey ticks are "
            "single pairs, and bars are 95% t intervals of their mean. Both tests are paired."
            + "".join(
                f" {name} is {meaning}." for name, meaning in _TYPES.items() if name in set(words["type"])
            ),
            figures.costs(tables),
            "costs",
            result.table,
        ),
        Section(
            "Word by word",
            "Mean surprisal, with the sentences lined up at the critical region, which is word 0. Elsewhere "
            "the two sentences need not hold the same words.",
            figures.curves(result["curves"], _role_names(tables)),
            "curves",
        ),
        *(section(tables) for name, section in _OPTIONAL.items() if name in tables),
        Section(
            "The sentences",
            f"{SHADING} The critical region is underlined.",
            passages=passages(words, labels, (words.offset == 0).fillna(False)),
        ),
    ]


def _accuracy(tables: Tables) -> Section:
    rows = tables["accuracy"]
    columns = {
        "part": rows.whole.map({True: "whole formula", False: "clause"}),
        "correct": rows.correct,
        "of": rows.n,
        "accuracy (%)": intervals(rows, "accuracy", scale=100),
        "formula": rows.clause,
    }
    return Section(
        "The suite's predictions",
        "Each clause, and each whole formula, is judged on every item. Copies of an item count once, and the "
        "intervals are Wilson's, at 95%.",
        table=pd.DataFrame(columns),
    )


def _contrasts(tables: Tables) -> Section:
    rows = tables["contrasts"].query("measure == 'surprisal'")
    if rows["type"].nunique() == 2:  # one type, and its copy as the pooled row
        rows = rows[rows["type"] != "all"]
    return Section(
        "Main effects and interactions",
        "Contrasts within item, at the critical region.",
        table=rows[["contrast", "type"]].assign(items=rows.n, **_tests(rows, "effect")),
    )


def _ablation(tables: Tables) -> Section:
    rows = tables["ablation"]
    columns = {
        "removed": rows.site.map(figures.CUTS),
        "replaced by": rows["replace"],
        "share of the cost that goes (%)": intervals(rows, "removed", "removed", 100),
        "cost when intact (bits)": rows.cost_intact.map(number),
        "cost when ablated (bits)": rows.cost.map(number),
        "rise in loss (bits per token)": rows.loss_change.map(number),
        "items": rows.n,
    }
    return Section(
        "What ablation removes",
        "The share of the pooled cost that goes when a layer's attention is cut, beside the rise in loss "
        "over all tokens of the stimuli. A cut that damages the whole model removes the cost too, without "
        "having carried it. Two controls help to tell: replacing by the mean, and removing only the output "
        "projection's bias, with every head intact. The attention output is cut after that projection, bias "
        "included. With the mean, that and the heads are the same cut, and a pair drops out if no other "
        "sentence is as long.",
        figures.ablation(rows),
        "ablation",
        rows[["layer"]].assign(**columns),
    )


def _fixation(tables: Tables) -> Section:
    rows = tables["fixation"]
    top = rows.sort_values("p", kind="stable").head(_MOST_FIXATION_TESTS).sort_index()
    return Section(
        "Expert fixation",
        "Fixation would be a lower entropy of the tokens' first-choice experts in a garden path. "
        f"{(rows.p_holm < 0.05).sum()} of {counted(rows.p.count(), 'test')} pass 0.05 after Holm's "
        "correction. A shorter sentence has a lower entropy even if its tokens are routed at random: “by "
        "chance” is the difference between stretches as long as the two, taken anywhere in the stimuli. "
        "Two comparisons are free of that. For the same length, the tokens that the longer sentence adds are "
        "not counted, and p also allows for skipping them. Identical tokens are the critical region and "
        f"its spill-over. The table has the {len(top)} tests with the smallest p.",
        figures.fixation(rows),
        "fixation",
        top[["layer"]].assign(
            measure=top.measure.map({"entropy": "entropy (bits)", "persistence": "persistence (tokens)"}),
            over=top.window.map(figures.WINDOWS),
            **holm_tests(top),
            **{"by chance": top.chance.map(number)},
            items=top.n,
        ),
    )


def _human(tables: Tables) -> Section:
    rows = tables["human"].query("measure == 'surprisal'")
    columns = {
        "Pearson's r": intervals(rows, "r"),
        "p": rows.p.map(p_value),
        "Spearman's ρ": rows.rho.map(number),
    }
    return Section(
        "Against human effects",
        "Correlations over items, within type and region: pooling types would inflate them. Region 0 is "
        "critical, and 1 and 2 are the words after it. The intervals are Fisher's, and the p values are not "
        "corrected.",
        figures.human(tables["human_items"]),
        "human",
        rows[["type", "region"]].assign(**columns, items=rows.n),
    )


_OPTIONAL = {
    "accuracy": _accuracy,
    "contrasts": _contrasts,
    "ablation": _ablation,
    "fixation": _fixation,
    "human": _human,
}
