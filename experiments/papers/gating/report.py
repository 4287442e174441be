"""The words and figures of the gating study."""

from dataclasses import replace
from typing import Any

import pandas as pd
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from ...report import plots
from ...report.section import Section
from ...report.wording import intervals, number, p_value, with_interval
from ...runs.result import Result, Tables
from ...studies import report as study
from ...studies.arm_sections import means
from ...studies.verdicts import PAIRED, differences_table, shown_differences
from .settings import CONTROLS, TASKS, ClassifierArm, ClassifierSettings, arm_rows, classifier_arms

_MEASURES = {
    "accuracy": "accuracy (share correct)",
    "scale_free": "size of scale-free\ncurvature (no unit)",
    "proxy": "size of second derivative\n(output / input²)",
}


_HEADINGS = {name: label.replace("\n", " ") for name, label in _MEASURES.items()} | {
    "positive": "points with positive curvature (share)"
}


def _part(tables: Tables, name: str) -> dict[str, pd.DataFrame]:
    return {key: table[table.part == name] if "part" in table else table for key, table in tables.items()}


def finding(subject: str, tables: Tables) -> str:
    rows = tables["differences"].query("measure == 'accuracy'").set_index(["arm", "against"])

    def gain(task: str, against: str) -> str:
        row: Any = rows.loc[(f"{task}/alpha-1", f"{task}/{against}")]
        points = with_interval(*(100 * row[name] for name in ("difference", "ci_low", "ci_high")))
        return f"{points} (though {row.reason})" if row.reason else points

    differences = _part(tables, "language")["differences"]
    language = shown_differences(differences, differences.query("primary").measure.iloc[0])
    return (
        "In tiny classifiers, a gate on the attention's output changes accuracy by "
        f"{gain('curved', 'alpha-0')} percentage points where the classes have a curved boundary, and by "
        f"{gain('linear', 'alpha-0')} where it is straight. Against a plain nonlinearity in the gate's "
        f"place, the gain on the curved task is {gain('curved', 'ungated-nonlinear')} points. In language "
        f"models on {subject}: {language[0].lower()}{language[1:]}"
    )


def table(tables: Tables) -> pd.DataFrame:
    classifiers = _part(tables, "classifiers")
    arms = classifiers["summary"].query("measure == 'accuracy'")[["arm"]]
    names = ("accuracy", "scale_free", "positive", "proxy")
    return arms.assign(**{_HEADINGS[name]: means(classifiers, name) for name in names})


def sections(result: Result) -> list[Section]:
    tables, correlations, depth = _part(result.tables, "classifiers"), result["correlations"], result["depth"]
    language = _part(result.tables, "language")
    arms = classifier_arms(ClassifierSettings(**result.run["options"]["classifiers"]))
    return [
        Section(
            "Accuracy and curvature against the gate's strength",
            "A classifier embeds 8 noisy copies of a point, attends with one head, gates the output, "
            "averages it, and reads the class out linearly. The gate's strength α runs from 0, no gate, to "
            "1. Curvature is that of the pooled representation over the point, with the noise held fixed. "
            "The controls have no gate: one is wider by a gate's parameters, and one has a plain "
            "nonlinearity (SiLU) in its place. Without either, one layer is flat by construction. Intervals "
            "are 95% t intervals over seeds.",
            _strengths(tables["summary"], arms),
            "strength",
            result.table,
        ),
        Section(
            "Differences in accuracy",
            PAIRED,
            table=differences_table(tables["differences"], "accuracy"),
        ),
        Section(
            "Curvature against accuracy",
            "Correlations over runs, at every strength α. Across α, the strength drives both. Within α only "
            "the seed differs. Runs share seeds, so the intervals and p values, which take them as "
            "independent, are approximate.",
            table=correlations[["task", "scope"]].assign(
                **{
                    "accuracy against": correlations.measure.replace(_HEADINGS),
                    "Pearson's r": intervals(correlations, "r"),
                    "p": correlations.p.map(p_value),
                    "Spearman's ρ": correlations.rho.map(number),
                    "runs": correlations.n,
                }
            ),
        ),
        Section(
            "Decision boundaries",
            "Shading is the first seed's prediction, and the black line the true boundary.",
            _boundaries(result["boundaries"]),
            "boundaries",
        ),
        Section(
            "Curvature against depth",
            "The constructed stack is built so that its layers' curvatures add along one normal, which gives "
            "depth². The trained stacks are residual, on the curved task. Exponents are fitted within seed.",
            _depth(result["constructions"], tables["summary"], arms),
            "depth",
            depth[["stack", "measure"]]
            .replace({"measure": _HEADINGS})
            .assign(**{"grows as depth to the power": intervals(depth, "exponent")}),
        ),
        *(
            replace(each, title=f"Language models: {each.title[0].lower()}{each.title[1:]}")
            for each in study.sections(replace(result, tables=language))
        ),
    ]


def _strengths(summary: pd.DataFrame, arms: dict[str, ClassifierArm]) -> Figure:
    figure, grid = plots.panels(len(TASKS), len(_MEASURES))
    grid[1, 0].sharey(grid[0, 0])  # or the linear task's tiny differences would look large
    styles = {name: plots.series_style(place) for place, name in enumerate(("alpha", *CONTROLS))}
    for row, task in zip(grid, TASKS, strict=True):
        for axes, (measure, label) in zip(row, _MEASURES.items(), strict=True):
            for place, (name, style) in enumerate(styles.items()):
                rows = arm_rows(summary[summary.measure == measure], arms, task, name)
                if name == "alpha":
                    plots.interval_band(axes, rows, "strength", "mean", **style)
                else:
                    plots.interval_points(axes, [-0.1 * place], rows, "mean", **style)
            axes.set(title=f"{task} task", xlabel="gate strength α", ylabel=label, xticks=[0, 0.5, 1])
    labels = {"alpha": "gated"} | {name: name.replace("-", ", ") for name in CONTROLS}
    plots.legend(figure, {labels[name]: style for name, style in styles.items()})
    return figure


def _boundaries(table: pd.DataFrame) -> Figure:
    shown = ("alpha-0", "alpha-1", "ungated-wider", "ungated-nonlinear")
    figure, cells = plots.wrapped(len(TASKS) * len(shown), len(shown), "x", "y", sharex=True, sharey=True)
    for axes, arm in zip(cells, (f"{task}/{name}" for task in TASKS for name in shown), strict=True):
        if len(rows := table[table.arm == arm]):
            logit, label = (
                rows.pivot(index="y", columns="x", values=name).astype(float) for name in ("logit", "label")
            )
            reach = 1 + logit.abs().to_numpy().max()
            shades = ListedColormap(["#bfe0f5", "#f5c97a"])
            axes.contourf(logit.columns, logit.index, logit, [-reach, 0, reach], cmap=shades)
            axes.contour(label.columns, label.index, label, [0.5], colors="black", linewidths=0.8)
        axes.set(title=arm, aspect="equal")
    return figure


def _depth(constructions: pd.DataFrame, summary: pd.DataFrame, arms: dict[str, ClassifierArm]) -> Figure:
    figure, (built, *trained) = plots.row(3)
    stack = constructions[constructions.surface == "stack"]
    built.plot(stack.layers, stack.curvature, "o-", color=plots.GREY, markersize=3)
    built.set(title="constructed", ylabel="curvature (1 / output²)")
    styles = {kind: plots.series_style(place) for place, kind in enumerate(("gated", "ungated"))}
    for axes, measure in zip(trained, ("scale_free", "proxy"), strict=True):
        for kind, style in styles.items():
            rows = arm_rows(summary[summary.measure == measure], arms, "depth", kind)
            plots.interval_band(axes, rows, "layers", "mean", **style)
        axes.set(title="trained", ylabel=_MEASURES[measure], xlabel="layers")
        plots.whole_ticks(axes.xaxis)
    plots.log_y([built])
    plots.length_axis(built, stack.layers)
    built.set_xlabel("layers")
    plots.legend(figure, styles)
    return figure
