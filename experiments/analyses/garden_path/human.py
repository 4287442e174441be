"""Sets a model's costs beside human effects, item by item."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ....metrics.statistics.paired import correlation
from ....models.errors import HeadwiseError
from ...inputs.cells import quoted
from ...inputs.stimuli import HumanEffects, read_human_effects
from ...inputs.stimuli.reading import PACKAGED
from ...report.wording import counted
from ...runs.options import PathName
from .costs import MEASURES, ByWord
from .pairs import REGIONS, Pairs


class Human(NamedTuple):
    given: HumanEffects
    effects: np.ndarray  # by pair and region
    unmatched: list[str]  # a note on the rows that match no pair


def read_human(file: PathName, pairs: Pairs) -> Human:
    human = read_human_effects(file)

    def key(label: str) -> str:
        return label.casefold().rstrip(".")

    typed = human.rows[0].type is not None
    if not typed and pairs.recurring:
        raise HeadwiseError(f"{human.source}: items recur across the stimuli's types; add a column 'type'")
    places = {
        (key(item), key(kind) if typed else ""): pair
        for pair, (item, kind) in enumerate(pairs.keys[["item", "type"]].to_numpy())
    }
    effects, unmatched = np.full((len(pairs.keys), len(REGIONS)), np.nan), {}
    for row in human.rows:
        if (pair := places.get((key(row.item), key(row.type or "")))) is None:
            unmatched[f"{row.item} {row.type or ''}".strip()] = None
        else:
            effects[pair, row.region] = row.effect
    if np.isnan(effects[pairs.keys.repeats == ""]).all():
        ours = quoted(*(pairs.keys["item"] + " " + pairs.keys["type"])[:3])
        raise HeadwiseError(
            f"{human.source}: no row matches a pair; it has {quoted(*list(unmatched)[:3])}, and the stimuli "
            f"have {ours}"
        )
    if unmatched and pairs.stimuli.source == PACKAGED:  # item numbers and types can coincide by chance
        raise HeadwiseError(f"{human.source} is not about the packaged stimuli; name its own with --stimuli")
    note = (
        f"{human.source} has {counted(len(unmatched), 'item')} that the stimuli lack: {quoted(*unmatched)}."
    )
    return Human(human, effects, [note] if unmatched else [])


def human_tables(effects: np.ndarray, pairs: Pairs, by_word: ByWord) -> dict[str, pd.DataFrame]:
    """Correlations are within type and region, because pooling types inflates them."""
    parts = []
    for region in REGIONS:
        plain, corrected = pairs.costs(by_word, region).T
        parts.append(
            pairs.keys.assign(region=region, human=effects[:, region], cost=plain, cost_corrected=corrected)
        )
    items = pd.concat(parts).dropna(subset="human").reset_index(drop=True)
    distinct = items[items.repeats == ""]
    correlations = pd.DataFrame(
        {"type": name, "region": region, "measure": measure}
        | correlation(rows[column].to_numpy(), rows.human.to_numpy())._asdict()
        for (name, region), rows in distinct.groupby(["type", "region"])
        for measure, column in zip(MEASURES, ("cost", "cost_corrected"), strict=True)
    )
    return {"human": correlations, "human_items": items.drop(columns="repeats")}
