"""The tables of `collect`, from the arrays that it has stored."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from ....models.errors import HeadwiseError
from ....weights.tokenizers.tokenizer import Tokenizer
from ...inputs.lists import Numbers, parse_numbers
from ...runs.result import stacked
from .corpus import TokenRows
from .examples import MOST_FEATURES, Features, read_directions, top_examples, unit_statistics
from .report import CollectionReport
from .store import ArrayFile, file_name

_USUAL_UNITS, _USUAL_SITES = 3, 4  # whose examples are shown, if none are asked for


def chosen_features(
    shapes: Mapping[str, tuple[int, ...]], units: Numbers | None, direction: object
) -> dict[str, Features]:
    """By site. It is empty if the user chose none."""
    features = {}
    for site, directions in read_directions(direction, shapes).items():
        count, numbers = shapes[site][0], []
        if units is not None:
            numbers = parse_numbers(units, "unit", range(count), f"{site} has units 0-{count - 1}")
        if (asked := len(numbers) + len(directions)) > MOST_FEATURES:
            raise HeadwiseError(f"a report has room for {MOST_FEATURES} units and directions, not {asked:,}")
        features |= {site: Features(numbers, directions)} if asked else {}
    return features


def describe_arrays(
    folder: Path,
    shapes: Mapping[str, tuple[int, ...]],
    corpus: TokenRows,
    chosen: Mapping[str, Features],
    tokenizer: Tokenizer,
    top: int,
) -> tuple[dict[str, pd.DataFrame], CollectionReport]:
    """Returns the tables `sites`, `units` and `examples`."""
    sites, units, examples, passages = [], {}, {}, {}
    for site, shape in shapes.items():
        with ArrayFile(path := folder / file_name(site)) as file:
            sites.append((site, path.name, " × ".join(map(str, file.shape)), path.stat().st_size))
            units[site], features = unit_statistics(file), chosen.get(site)
            if not chosen and len(examples) < _USUAL_SITES:
                widest = units[site].sd.fillna(0).nlargest(_USUAL_UNITS).index.tolist()
                features = Features(widest, np.zeros((0, np.prod(shape)), np.float32))
            if features:
                examples[site], shown = top_examples(file, corpus, features, tokenizer, top)
                passages |= {(site, *name): each for name, each in shown.items()}
    tables = {
        "sites": pd.DataFrame(sites, columns=["site", "file", "shape", "bytes"]),
        "units": stacked(units, ["site"]),
        "examples": stacked(examples, ["site"]),
    }
    return tables, CollectionReport(passages, were_chosen=bool(chosen))
