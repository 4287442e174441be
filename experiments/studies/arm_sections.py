"""The sections of a study's report that set its arms side by side."""

from collections.abc import Mapping
from functools import partial

import pandas as pd

from ..analyses.catalogue import described, is_built_in, label
from ..analyses.measure import Measure
from ..report.section import Section
from ..report.wording import intervals, number
from ..runs.identity import slug
from ..runs.result import Tables
from . import figures
from .verdicts import differences_table


def means(tables: Tables, name: str) -> list[str]:
    return intervals(tables["summary"][tables["summary"].measure == name], "mean")


def figure_name(name: str) -> str:
    return described(name).figure or name if is_built_in(name) else f"own-{slug(name)}"


class MeasuredArms:
    """The `Arms` from which a measure makes its sections. `paired` ends the text of each comparison."""

    def __init__(self, tables: Tables, paired: str) -> None:
        self.tables, self.paired, self.several_seeds = tables, paired, tables["runs"].seed.nunique() > 1
        self.styles = partial(figures.arm_styles, tables)
        self.ratio_by_length = partial(figures.ratio_by_length, tables)

    def between(self, name: str, heading: str, text: str = "") -> Section:
        figure = figures.measure(self.tables, name)
        table = differences_table(self.tables["differences"], name)
        return Section(heading, f"{text} {self.paired}".strip(), figure, figure_name(name), table)

    def means(self, headings: Mapping[str, str]) -> pd.DataFrame:
        columns = {
            heading: cells for name, heading in headings.items() if (cells := means(self.tables, name))
        }
        return self.tables["arms"][["arm"]].assign(**columns)

    def sections(self, measure: Measure) -> list[Section]:
        if measure.sections:
            return list(measure.sections(self))
        names = [name for name in measure.labels if means(self.tables, name)]
        return [self.between(name, described(name).title.capitalize()) for name in names]


def results_and_sizes(tables: Tables, results: pd.DataFrame) -> list[Section]:
    """`results` is the study's short table."""
    arms = tables["arms"]
    sizes = arms[["arm"]].join(results.filter(regex="^(weights in|KV cache)"))
    results = results.drop(columns=sizes.columns[1:])
    counts = {
        "weights that a token uses": arms.active_weights,
        "all parameters": arms.parameters,
        "FLOPs per token": arms.flops,
    }
    sizes = sizes.assign(**{name: each.map("{:,}".format) for name, each in counts.items()})
    text = "Each mean has its own interval. In a built-in task, accuracy counts only what can be known."
    if "reached_target" in arms:
        text += " Tokens to the target are averaged over the seeds that reach it."
        results = results.assign(**{label("tokens_to_target"): means(tables, "tokens_to_target")})
        sizes = sizes.assign(**{"learning rate": arms.learning_rate})
    about_sizes = (
        "Weights are those of the layers' matrices, without embeddings. arms.csv has each architecture."
    )
    return [
        Section("The arms' results", text, table=results),
        Section("The arms' sizes", about_sizes, table=sizes),
    ]


def controls(tables: Tables) -> Section:
    names = {
        "noise": "noise (share)",
        "loss": "its loss (bits per token)",
        "target_loss": "the arm's loss (bits per token)",
    }
    table = tables["controls"].groupby(["arm", "same_loss_as"], sort=False)[list(names)].mean().map(number)
    return Section(
        "Controls with the same loss",
        "A model may change because it is damaged, and not because of how. Each control is the baseline with "
        "as much noise in its key and value weights as gives it another arm's loss. What that arm does "
        "beyond its control is not explained by this damage. The noise is a share of each matrix's root "
        "mean square.",
        table=table.reset_index().rename(columns=names | {"arm": "control", "same_loss_as": "same loss as"}),
    )


def speed(tables: Tables) -> Section:
    arms = tables["arms"]
    columns = {heading: arms[name].map(number) for name, heading in figures.SPEEDS.items()}
    return Section(
        "Quality against speed",
        f"On this device ({arms.device.iloc[0]}), whose top speed in matrix products was "
        f"{number(arms.ceiling_gflops.iloc[0])} GFLOP/s. The line joins the arms that no other beats in "
        "both loss and speed, by their means alone. Timings are the best of eight rounds, and need a quiet "
        "machine; the same command repeats them without retraining.",
        figures.loss_by_speed(tables),
        "speed",
        arms[["arm"]].assign(
            **columns, **{"training, as a share of top speed": arms.share_of_ceiling.map("{:.0%}".format)}
        ),
    )
