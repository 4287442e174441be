"""The words of a study."""

from dataclasses import replace

import pandas as pd

from ..analyses.catalogue import MEASURES, described, is_built_in, label
from ..analyses.measure import Measure
from ..analyses.readings import RENAMED, is_taken
from ..report.section import Section
from ..report.wording import TINY, counted, listed, number
from ..runs.result import Result, Tables
from ..training.curves import measured_columns
from . import arm_sections, figures
from .arm_sections import MeasuredArms, figure_name, means
from .frontier import by_state, without_controls
from .frontier_section import frontier_section
from .ladder_section import endings_against_baseline, ladder_section, ladder_sentence
from .scoring import PER_BYTE
from .solving import SOLVED
from .task_sections import task_sections
from .verdicts import PAIRED, against_baseline, controlled_sentences, shown_differences, unlearned

_FEW_TOKENS = 2000
_UNLIKE_SIZE = 1.5
_MOST_OWN_SECTIONS = 8


def is_trained(tables: Tables) -> bool:
    return bool(tables["arms"].tokens.max() > 0)


def _primary(tables: Tables) -> str:
    return tables["differences"].query("primary").measure.iloc[0]


def _measures(tables: Tables) -> list[Measure]:
    return [each for each in MEASURES.values() if each.labels.keys() & set(tables["runs"])]


def _own_measures(tables: Tables) -> list[str]:
    """Returns the numbers that the user's functions gave."""
    names = tables["differences"].query("better == 0").measure.unique()
    return [name for name in names if not is_built_in(name)]


def is_untested(tables: Tables) -> bool:
    """Whether the arms are subject to training noise, and have only one seed to show it."""
    differences = tables["differences"]
    return bool((differences.unit == "seed").all() and tables["runs"].seed.nunique() == 1)


def finding(subject: str, tables: Tables) -> str:
    arms, differences = without_controls(tables["arms"]), tables["differences"]
    by, per = (PER_BYTE, "byte") if _primary(tables) == PER_BYTE else ("loss", "token")
    low, high = arms.iloc[arms[by].argmin()], arms.iloc[arms[by].argmax()]
    spread = f"ranges from {number(low[by])} bits per {per} ({low.arm}) to {number(high[by])} ({high.arm})"
    if number(low[by]) == number(high[by]):
        spread = f"is {number(low[by])} bits per {per} in every arm"
        spread += " that gave one" if arms[by].isna().any() else ""
    amount = "held-out text" if by == PER_BYTE else counted(int(low.held_out_tokens), "held-out token")
    scored = (
        f"On {subject}, {'' if is_trained(tables) else 'with no training, '}the loss on {amount} {spread}."
    )
    if is_untested(tables):
        sentences = [scored, "With one seed there is no verdict: training alone makes models differ."]
    else:
        is_controlled = differences.against.isin(set(tables["arms"].arm) - set(arms.arm))
        controlled, differences = differences[is_controlled], differences[~is_controlled]
        sentences = []
        named = [name for name in tables["runs"].columns if described(name).in_finding]
        for measure in dict.fromkeys([_primary(tables), *named]):
            sentences.append(shown := shown_differences(differences, measure))
            if "ladder" in tables:
                sizes = arms["size"].nunique()
                sentences[-1] = f"On average over {sizes} sizes, {shown[0].lower()}{shown[1:]}"
                sentences += [ladder_sentence(tables)] if measure == _primary(tables) else []
            if (controlled.measure == measure).any():
                sentences += controlled_sentences(differences, controlled, measure, arms.arm.iloc[0])
        sentences.append(scored)
    return " ".join([*sentences, unlearned(tables["runs"])]).strip()


def table(tables: Tables) -> pd.DataFrame:
    """Returns a row for each arm, with the primary measure first."""
    arms, primary = tables["arms"], _primary(tables)
    columns = {"weights in the layers": arms.weights.map("{:,}".format), label("loss"): means(tables, "loss")}
    for name in ("perplexity", "accuracy"):
        columns[label(name)] = tables["summary"].query("measure == @name")["mean"].map(number).tolist()
    if by_state(arms):
        columns["state (numbers)"] = arms.state.astype(object).fillna("not known")
    elif "redundancy" in tables:
        columns["KV cache (numbers per token)"] = arms.kv_cache.astype(object).fillna("not known")
    usual = [name for name in tables["runs"].columns if described(name).in_table]
    for name in [*usual, primary, *[PER_BYTE] * (PER_BYTE in arms), *_own_measures(tables)[:2]]:
        columns.setdefault(label(name), means(tables, name))
    if "learned" in arms:
        columns["learned the task"] = arms.learned.map({True: "yes", False: "NO"})
    first = {label(primary): columns[label(primary)]}
    if "ladder" in tables and not is_untested(tables):
        first[f"against {arms.kind.iloc[0]}"] = endings_against_baseline(tables)
    elif not is_untested(tables):
        first[f"against {arms.arm.iloc[0]}"] = against_baseline(tables["differences"], arms.arm)
    return arms[["arm"]].assign(**{name: cells for name, cells in first.items() if any(cells)} | columns)


def _without_meaning(tables: Tables) -> list[str]:
    """Names the numbers that are empty in an arm whose layers are not all attention."""
    runs, mixers = tables["runs"], tables["arms"].set_index("arm").reindex(columns=["mixers"]).mixers.dropna()
    names = [name for name in runs if any(name in each.labels for each in MEASURES.values())]
    empty = runs.dropna(subset="loss").groupby("arm")[names].count().reindex(mixers.index) == 0
    return [
        f"The arm {arm} has no value for {listed(list(row.index[row]))}. A recurrent layer has no entropy "
        "and no sinks, and a convolution has no heads."
        for arm, row in empty.iterrows()
        if row.any()
    ]


def notes(tables: Tables, *, from_scratch: bool) -> list[str]:
    arms, remarks = tables["arms"], []
    if from_scratch and arms.parameters.max() < TINY:
        weights = f"trained on {arms.tokens.max():,} tokens" if is_trained(tables) else "with random weights"
        remarks.append(
            f"These are tiny models, of at most {arms.parameters.max():,} parameters, {weights}. Larger ones "
            "may behave otherwise."
        )
    if not (from_scratch or is_trained(tables)):
        remarks.append("Nothing was trained, so intervals and tests are over held-out texts.")
    elif tables["runs"].seed.nunique() == 1:
        remarks.append(
            "There is one seed, so each arm's interval is over held-out texts, and says nothing of training "
            "noise. Set seeds to 2 or more to test the differences."
        )
    if (held_out := arms.held_out_tokens.min()) < _FEW_TOKENS:
        remarks.append(
            f"Loss and perplexity rest on only {held_out:,} held-out tokens. A higher data.samples, as in "
            "the larger presets, uses more."
        )
    remarks += _without_meaning(tables) + [note for each in _measures(tables) for note in each.notes(tables)]
    remarks += [
        f"Your measure {name.removeprefix(RENAMED)} is called {name}, in the tables and as the primary "
        "measure, because headwise has a column of that name."
        for name in _own_measures(tables)
        if name.startswith(RENAMED) and is_taken(name.removeprefix(RENAMED))
    ]
    weights = (arms[arms["size"] == arms["size"].iloc[-1]] if "ladder" in tables else arms).active_weights
    if from_scratch and weights.max() > _UNLIKE_SIZE * weights.min():
        has_factors = "ladder" not in tables and arms.columns.str.startswith("factor_").any()
        remarks.append(
            f"The arms differ in size, from {weights.min():,} to {weights.max():,} weights that a token "
            "uses, and size alone changes the loss. An arm's key adjust matches it to the baseline."
            + " If a factor is the size, name it as the ladder."
            * bool(has_factors)
        )
    if arms.epochs.max() > 1:
        remarks.append(f"Training went through the text {number(arms.epochs.max())} times.")
    return remarks


def sections(result: Result) -> list[Section]:
    tables = result.tables
    several_seeds = tables["runs"].seed.nunique() > 1
    how_compared = PAIRED if several_seeds else "Differences are paired bootstraps over held-out texts."
    if is_untested(tables):
        how_compared = "With one seed, differences have no interval and no test."
    arms = MeasuredArms(tables, "" if several_seeds else how_compared)
    shared = f"Each arm is scored on {tables['arms'].held_out_tokens.min():,} held-out tokens"
    shared += "." if tables["arms"].held_out_tokens.nunique() == 1 else " or more."
    if is_trained(tables):
        shared += " Arms share their seeds, and every setting that the study does not vary."
    parts = [*task_sections(tables), *([frontier_section(tables)] if "frontier" in tables else [])]
    parts += [arms.between("loss", "Loss", shared), *arm_sections.results_and_sizes(tables, table(tables))]
    if "controls" in tables:
        parts.append(arm_sections.controls(tables))
    if "curves" in tables:
        text = "Lines are means over seeds, and bands reach from the lowest seed to the highest."
        parts.append(Section("Learning curves", text, figures.curves(tables), "curves"))
        if names := measured_columns(tables["curves"]):
            parts.append(
                Section("Measures during training", text, figures.measured_curves(tables, names), "measures")
            )
    if "tokens_to_target" in tables["runs"] and tables["runs"].tokens_to_target.max() > 0:
        text = "The tokens after which the held-out loss first reaches the target, where it does."
        parts.append(arms.between("tokens_to_target", "Time to learn", text))
    for name in _own_measures(tables)[:_MOST_OWN_SECTIONS]:
        parts.append(arms.between(name, name, "Your own measure, on each trained model."))
    parts += [part for each in _measures(tables) for part in arms.sections(each)]
    if "share_of_ceiling" in tables["arms"]:
        parts.append(arm_sections.speed(tables))
    primary = _primary(tables)
    first = next((part for part in parts if part.name == figure_name(primary)), None)
    if first is None:
        text = "The study's primary measure."
        title = described(primary).title
        first = arms.between(primary, title if title == primary else title.capitalize(), text)
    others = [part for part in parts if part is not first]
    if several_seeds:  # the first comparison explains the verdicts of all
        is_share = primary.partition("_")[0] == SOLVED and primary not in _own_measures(tables)
        exact = " Shares of seeds have exact intervals and tests instead." * is_share
        first = replace(first, text=f"{first.text} {how_compared}{exact}".strip())
    return [first, *([ladder_section(tables)] if "ladder" in tables else []), *others]
