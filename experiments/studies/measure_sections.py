"""The sections of a study's report that each show one measure."""

import pandas as pd

from ...metrics.statistics.transition import STEP_FACTOR
from ..analyses.cooperation.terms import NAMES, REPLACEMENTS
from ..analyses.garden_path.analysis import _NEURON_BLOCKS as NEURON_BLOCKS
from ..analyses.redundancy.report import EFFECTS
from ..measures.labels import is_built_in, label
from ..report.section import Section
from ..report.verdicts import course, course_rule
from ..report.wording import intervals, listed, number
from ..runs.identity import slug
from ..runs.result import Tables
from . import figures
from .verdicts import differences_table

# The names of figures' files, where they are not the measure's.
_FIGURES = {
    "contrast_kl": "contrast",
    "cooperation_log_ratio": "cooperation",
    "cooperation_contrast": "cooperation-contrast",
    "best_induction": "induction",
    "tokens_to_target": "time-to-learn",
    "first_token_attention": "first-token",
}


def means(tables: Tables, measure: str) -> list[str]:
    return intervals(tables["summary"][tables["summary"].measure == measure], "mean")


def between_arms(tables: Tables, measure: str, heading: str, text: str) -> Section:
    table = differences_table(tables["differences"], measure)
    return Section(heading, text, figures.measure(tables, measure), figure_name(measure), table)


def figure_name(measure: str) -> str:
    return _FIGURES.get(measure, measure) if is_built_in(measure) else f"own-{slug(measure)}"


def garden_paths(tables: Tables, paired: str) -> list[Section]:
    names = ("reanalysis_cost", "fixation_entropy", "fixation_persistence")
    table = tables["arms"][["arm"]].assign(**{label(name): means(tables, name) for name in names})
    text = (
        "The reanalysis cost is the surprisal of the critical word in a garden path minus that in its "
        "control, in bits. Fixation would be a lower entropy of the tokens' first-choice experts, from that "
        f"word on. In a dense model the most active of {NEURON_BLOCKS} blocks of FFN neurons stands in for "
        "the first choice."
    )
    return [
        Section("Garden paths", text, table=table),
        between_arms(tables, names[0], "Reanalysis cost between arms", paired),
        between_arms(tables, names[1], "Fixation between arms", paired),
    ]


def minimal_pairs(tables: Tables, paired: str) -> list[Section]:
    accuracy = tables["minimal_pairs"].groupby(["paradigm", "arm"], sort=False).accuracy.mean()
    table = (
        accuracy.map(number).unstack(sort=False).rename_axis(columns=None).reset_index(allow_duplicates=True)
    )
    text = (
        "The share of pairs in which the model finds the bad sentence more surprising than the good one. "
        f"Chance is 0.5. {paired}"
    )
    return [
        between_arms(tables, "minimal_pair_accuracy", "Minimal pairs", text),
        Section(
            "Minimal pairs by paradigm",
            "A paradigm is a group of pairs that test one thing. Each arm's accuracy is averaged over its "
            "seeds.",
            table=table,
        ),
    ]


def _tally(verdicts: pd.Series, arms: pd.Series) -> pd.Series:
    """Says, for each arm, how often each verdict came up."""
    return verdicts.groupby(arms, sort=False).agg(
        lambda arm: listed([f"{name} ({count})" for name, count in arm.value_counts().items()])
    )


def _verdicts(transitions: pd.DataFrame) -> pd.Series:
    names = list(map(course, transitions.itertuples()))
    return _tally(pd.Series(names, transitions.index), transitions.arm)


def cooperation(tables: Tables, paired: str, several_seeds: bool) -> list[Section]:
    pooled, transitions = tables["cooperation_layers"], tables["cooperation_transitions"]
    verdicts = {
        f"replaced by {REPLACEMENTS[str(name)]}": _tally(rows.verdict.map(NAMES), rows.arm)
        for name, rows in pooled.groupby("replace")
    }
    verdicts["as inputs grow"] = _verdicts(transitions[transitions["replace"] == "mean"])
    table = tables["arms"][["arm"]].assign(**{"spare heads": means(tables, "spare_heads")})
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
            f"lengths{', counted over its seeds' if several_seeds else ''}. The spare heads are the most "
            "that can go for under a tenth of the damage of all, at the longest length.",
            figures.cooperation(tables),
            "cooperation-by-length",
            table.join(pd.DataFrame(verdicts), on="arm", how="inner"),
        ),
        between_arms(tables, "cooperation_log_ratio", "Cooperation between arms", f"{reading} {paired}"),
        between_arms(
            tables,
            "cooperation_contrast",
            "Cooperation against length",
            f"The mean natural log of the damage ratio from 8 tokens on, minus that below 4. {paired}",
        ),
    ]


def heads(tables: Tables, paired: str) -> list[Section]:
    names = {
        "best_induction": "best induction score",
        "best_text_induction": "best induction score on held-out texts",
        "best_duplicate_token": "best duplicate-token score",
        "best_previous_token": "best previous-token score",
        "sink_share": "heads that are sinks (share)",
        "attention_entropy": "entropy of attention (bits)",
    }
    table = tables["arms"][["arm"]].assign(
        **{heading: means(tables, name) for name, heading in names.items() if means(tables, name)}
    )
    text = (
        "The best head's score of each kind, which is its attention to that token on random tokens that "
        "come twice, or on the repeats in held-out texts; the share of heads that give the first token over "
        "30% of their attention, and well over an equal share; and the mean entropy of attention."
    )
    return [
        Section("Kinds of head", text, table=table),
        between_arms(tables, "best_induction", "Induction heads", paired),
    ]


def redundancy(tables: Tables, paired: str, several_seeds: bool) -> list[Section]:
    transitions = tables["transitions"]
    verdicts = pd.DataFrame(
        {f"R by {EFFECTS[str(effect)]}": _verdicts(rows) for effect, rows in transitions.groupby("effect")}
    )
    reading = "Bands are 95% intervals over texts. The table says how each arm's R changes as inputs grow"
    if several_seeds:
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
            figures.redundancy(tables),
            "redundancy",
            verdicts.reset_index(),
        ),
        between_arms(
            tables, "contrast_kl", "The rise of redundancy with length, between arms", f"{contrast} {paired}"
        ),
    ]


def routing(tables: Tables) -> Section:
    names = {
        "active_top1": "experts used in the longest texts",
        "active_over_shuffled": "ratio to shuffled",
        "lowest_load": "lowest load (× even share)",
        "highest_load": "highest load (× even share)",
    }
    table = tables["arms"][["arm"]].assign(
        **{heading: means(tables, name) for name, heading in names.items()}
    )
    verdicts = _verdicts(tables["routing_transitions"]).rename("as inputs grow, by layer and seed")
    return Section(
        "Routing against length",
        "How many experts a text uses as first choices, averaged over layers and seeds, beside two kinds of "
        "chance. Loads are those of the least and the most used expert, as multiples of an even share.",
        figures.routing(tables),
        "routing",
        table.join(verdicts, on="arm", how="inner"),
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
        figures.frontier(tables),
        "frontier",
        arms[["arm"]].assign(
            **columns, **{"training, as a share of top speed": arms.share_of_ceiling.map("{:.0%}".format)}
        ),
    )
