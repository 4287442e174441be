"""The words and figures of a redundancy run."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ....metrics.statistics.intervals import MIN_FOR_INTERVAL
from ....metrics.statistics.transition import STEP_FACTOR
from ...inputs.lists import format_numbers
from ...report import plots
from ...report.section import Section
from ...report.verdicts import (
    contrast_interval_notes,
    course_columns,
    course_rule,
    courses_by_arm,
    shared_opening_notes,
    verdict_notes,
    verdict_phrase,
)
from ...report.wording import counted, intervals, layer_list, listed, number
from ...runs.result import Result, Tables
from ..cooperation.terms import UNITS
from ..measure import Arms

EFFECTS = {"kl": "KL", "loss": "mean loss", "token_loss": "last-token loss"}
SITES = {
    "head": "heads",
    "kv-group": "KV groups",
    "channels": "runs of channels",
    "ffn": "blocks of neurons",
    "expert": "experts",
}
_CUTS = {
    "head": "their outputs before the output projection",
    "kv-group": "the outputs of all heads that share a KV head",
    "channels": "slices of the attention's output after the output projection, which are not heads",
    "ffn": "those neurons of the FFN",
    "expert": "their weighted outputs, and leaves the routing as it is",
}
_BASELINES = {"untrained": ("untrained model", "--"), "shuffled": ("shuffled tokens", ":")}


def finding(model: str, tables: Tables) -> str:
    scores, transitions = (tables[name].query("effect == 'kl'") for name in ("redundancy", "transitions"))
    layers = sorted(set(scores.layer))
    where = f"{layer_list(layers)} of {model}"
    sentences = []
    for site, rows in scores.dropna(subset="score").groupby("site", sort=False):
        units, verdict = SITES[str(site)], verdict_phrase(transitions[transitions.site == site])
        if sentences:
            sentences.append(
                f"For {units}, R is {_at_both_ends(rows, '')}{f'; it {verdict}' if verdict else ''}."
            )
            continue
        where = f"{layer_list(sorted(set(scores.layer[scores.site == site])))} of {model}"
        sentences += [
            f"In {where}, removing all {units} changes the prediction "
            f"{_at_both_ends(rows, ' times as much as removing one')}.",
            f"That ratio is the redundancy R{f'; as inputs grow longer, it {verdict}' if verdict else ''}.",
        ]
    if not sentences:
        return f"In {where}, redundancy cannot be scored: {scores.reason.iloc[-1]}."
    if len(layers) > 1:
        sentences.append("Ranges are across layers.")
    verdicts = tables["transitions"].dropna(subset="verdict").groupby(["site", "layer"]).verdict.nunique()
    if (verdicts > 1).any():
        sentences.append(
            "How R changes depends on whether the effect is measured by KL, as here, or by loss."
        )
    return " ".join(sentences)


def _at_both_ends(rows: pd.DataFrame, unit: str) -> str:
    """Describes R at the shortest and the longest length, as a range if there are several layers."""
    shortest, longest = (rows[rows["length"] == end] for end in (rows["length"].min(), rows["length"].max()))
    first, last = shortest.iloc[0], longest.iloc[0]

    def span(end: pd.DataFrame) -> str:
        return " to ".join(dict.fromkeys([number(end.score.min()), number(end.score.max())]))

    values = f"{span(shortest)}{unit} on inputs of {counted(first['length'], 'token')}"
    if last["length"] > first["length"]:
        values += f", and {span(longest)}{' times' if unit else ''} at {last['length']} tokens"
    if last.texts < first.texts:
        values += f", which {last.texts} of {first.texts} texts reach"
    return values


def table(tables: Tables) -> pd.DataFrame:
    scores, transitions, ends = tables["redundancy"], tables["transitions"], {}
    for length in dict.fromkeys([scores["length"].min(), scores["length"].max()]):
        rows, at = scores[scores["length"] == length], counted(length, "token")
        ends[f"R at {at}"] = intervals(rows, "score")
        ends[f"R if effects added, at {at}"] = rows.additive_null.map(number).tolist()
    names = pd.DataFrame({"removed": transitions.site.map(SITES), "effect": transitions.effect.map(EFFECTS)})
    return names.assign(layer=transitions.layer, **ends, **course_columns(transitions))


def notes(tables: Tables) -> list[str]:
    scores, remarks = tables["redundancy"], []
    for reason, rows in scores.query("reason != ''").groupby("reason"):
        what = "R is empty" if rows.score.isna().any() else "R has no interval"
        sites, effects = (
            listed(each.unique().tolist()) for each in (rows.site.map(SITES), rows.effect.map(EFFECTS))
        )
        lengths = format_numbers(sorted(rows["length"].unique()))
        remarks.append(f"{what} for {sites}, by {effects}, at lengths {lengths}: {reason}.")
    if (scores.site == "expert").any():
        remarks.append(
            "For experts, the mean single effect includes the experts that a token did not choose. R "
            "therefore grows with their number: with top-1 routing, in the last layer, it is that number."
        )
    remarks += shared_opening_notes(scores) + few_texts_notes(scores)
    return remarks + verdict_notes(tables["transitions"])


def few_texts_notes(scores: pd.DataFrame) -> list[str]:
    """Says where a handful of texts carries one of R's two means, which makes its interval wide."""
    scores = scores.dropna(subset="ci_low")
    carried = scores[scores.effective_texts < MIN_FOR_INTERVAL]
    if carried.empty:
        return []
    worst = carried.iloc[carried.effective_texts.argmin()]
    return [
        f"Few texts carry the mean in {len(carried):,} of {len(scores):,} values of R, so more texts are "
        f"needed there: the effective number of texts is below {MIN_FOR_INTERVAL}, and as low as "
        f"{worst.effective_texts:.1f} (by {EFFECTS[worst.effect]} for {SITES[worst.site]}, layer "
        f"{worst.layer}, length {worst['length']}). redundancy.csv gives it as effective_texts."
    ]


def sections(result: Result) -> list[Section]:
    scores, units = result["redundancy"], result["units"]
    single = units[units.unit != "all"].astype({"unit": int})
    cuts = "; ".join(f"removing {SITES[site]} cuts {_CUTS[site]}" for site in scores.site.unique())
    return [
        Section(
            "Redundancy against length",
            "A large R alone does not show that units cooperate, so read it against the dash-dotted line: "
            "the R that these same units would give if their effects simply added. On that line they work "
            "alone, however large R is. Above it they stand in for each other, and below it they need each "
            "other; “headwise cooperation” tests that. The grey lines show what H small effects that add "
            "would give: H if they point in unrelated directions, and H² if in the same. Bands are 95% "
            "intervals over texts. Each row of panels measures the effect in another way: by the KL of the "
            "next token's prediction, by the mean loss of all tokens so far, or by the last token's loss. "
            f"What is removed decides the result: {cuts}.",
            _score_figure(result),
            "redundancy",
        ),
        Section(
            "Does R change with length?",
            f"{course_rule(STEP_FACTOR)} Mean loss averages over tokens, which can raise R with length by "
            "itself; last-token loss cannot.",
            table=result.table,
        ),
        Section(
            "The two effects behind R",
            "R can rise because the effect of all units grows, or because single effects shrink.",
            _parts_figure(scores),
            "effects",
        ),
        Section(
            "R by layer and length",
            "R in each layer that was ablated; --layers chooses them. Grey cells are empty.",
            _heat_maps(scores, "length", "score", "R"),
            "layer-by-length",
        ),
        Section(
            f"Which {'units' if scores.site.isin(['ffn', 'expert']).any() else 'heads'} matter?",
            "The size of each unit's effect, averaged over texts and lengths.",
            _heat_maps(single, "unit", "mean_size", "size of effect (bits)"),
            "layer-by-head",
        ),
    ]


def panel_title(effect: str, site: str) -> str:
    return f"{SITES[site]}, by {EFFECTS[effect]}"


def _finish_curves(figure: Figure, scores: pd.DataFrame, label: str, styles: dict[str, Any]) -> None:
    columns = scores.site.nunique()
    for start in range(0, len(figure.axes), columns):
        row = figure.axes[start : start + columns]
        plots.log_y(row)
        row[0].set_ylabel(label)
        for axes in row:
            plots.length_axis(axes, scores["length"])
    plots.legend(figure, styles, scores.layer.unique().tolist())


def _score_figure(result: Result) -> Figure:
    scores, baselines = result["redundancy"], result.tables.get("baselines")
    figure, cells = plots.facets(scores, "effect", "site", panel_title, sharey="row")
    null: dict[str, Any] = {"linestyle": "-.", "linewidth": 1.2}
    styles: dict[str, Any] = {"R if effects added": null} if scores.additive_null.notna().any() else {}
    for axes, effect, site, rows in cells:
        plots.layer_bands(axes, rows, "score")
        for colour, line in plots.by_layer(rows):
            axes.plot(
                line["length"], line.additive_null, color=colour, marker="_" if len(line) == 1 else "", **null
            )
        if baselines is not None:
            controls = baselines[(baselines.site == site) & (baselines.effect == effect)]
            for name, control in controls.groupby("baseline"):
                label, dashes = _BASELINES[str(name)]
                styles[label] = style = null | {"linestyle": dashes}
                plots.layer_bands(axes, control, "score", alpha=0.07, marker="", **style)
        counts = result["units"].query("site == @site").groupby("layer").unit.nunique() - 1
        count = counts.max() if counts.nunique() == 1 else 0  # layers of different sizes have no one H
        if effect == "kl" and count > 1 and site != "expert":  # a token uses only some of the experts
            for level, name in ((count, f"H = {count}"), (count**2, f"H² = {count**2}")):
                axes.axhline(level, color=plots.GREY, linewidth=0.7)
                at_level = axes.get_yaxis_transform()
                axes.text(1.01, level, name, transform=at_level, color=plots.GREY, va="center", size="small")
    _finish_curves(figure, scores, "R (all units / one unit)", styles)
    return figure


def _parts_figure(scores: pd.DataFrame) -> Figure:
    figure, cells = plots.facets(scores, "effect", "site", panel_title, sharey="row", height=2.1)
    for axes, _, _, rows in cells:
        for colour, line in plots.by_layer(rows):
            axes.plot(line["length"], line.numerator, ".-", color=colour, markersize=3)
            axes.plot(line["length"], line.denominator, ".--", color=colour, markersize=3)
    _finish_curves(
        figure, scores, "mean size of effect (bits)", {"all units": {}, "one unit": {"linestyle": "--"}}
    )
    return figure


def _heat_maps(table: pd.DataFrame, across: str, value: str, label: str) -> Figure:
    figure, cells = plots.facets(
        table, "effect", "site", panel_title, height=min(1.5 + 0.1 * table.layer.nunique(), 3.2)
    )
    for axes, _, site, rows in cells:
        plots.heat_map(axes, rows.pivot(index="layer", columns=across, values=value), label)
        axes.set(xlabel=plots.LENGTH if across == "length" else UNITS[site], ylabel="layer")
    return figure


def study_sections(arms: Arms) -> list[Section]:
    transitions = arms.tables["transitions"]
    verdicts = pd.DataFrame(
        {
            f"R by {EFFECTS[str(effect)]}": courses_by_arm(rows)
            for effect, rows in transitions.groupby("effect")
        }
    )
    reading = "Bands are 95% intervals over texts. The table says how each arm's R changes as inputs grow"
    if arms.several_seeds:
        reading = (
            "Lines are geometric means over seeds, and bands span them. The table says how each arm's R "
            "changes as inputs grow, counted over its seeds"
        )
    contrast = (
        "The rise, fixed beforehand, is the mean natural log of R from 8 tokens on, minus that below 4."
    )
    return [
        Section(
            "Head redundancy against length",
            f"R by KL in layer {transitions.layer.iloc[0]}, with heads set to zero. {reading}. "
            f"{course_rule(STEP_FACTOR)} Two arms that differ here are not thereby shown to differ; the "
            "next section tests that.",
            arms.ratio_by_length(
                arms.tables["redundancy"].query("effect == 'kl'"), "score", "R (all heads / one head)"
            ),
            "redundancy",
            verdicts.reset_index(),
        ),
        arms.between("contrast_kl", "The rise of redundancy with length, between arms", contrast),
    ]


def study_notes(tables: Tables) -> list[str]:
    scores, has_one_seed = tables["redundancy"], tables["runs"].seed.nunique() == 1
    return shared_opening_notes(scores) + (contrast_interval_notes(scores) if has_one_seed else [])
