"""The curvature of each layer's attention output and residual stream."""

from collections import Counter

import numpy as np
import pandas as pd

from ....metrics.packing import canonical_order
from ....metrics.slices import SITES, STREAMS, Slices, slice_curvature
from ....metrics.statistics import mean_with_interval
from ....models.errors import HeadwiseError
from ....models.mesh import MeshSpec
from ....weights.tokenizer import Tokenizer
from ...inputs.lists import Numbers, format_numbers
from ...report.wording import counted
from ...runs.job import Out, RunOptions, start_job
from ...runs.result import Result
from ...runs.subject import Model, Subject
from ..corpus import TextSource, encode_texts, load_texts, texts_input, texts_table
from . import report

TABLES = ("curvature", "summary", "texts")
_MOST_PLANES = 1024


def curvature(
    model: Model,
    texts: TextSource = None,
    *,
    layers: Numbers = "all",
    planes: int = 4,
    max_length: int = 256,
    bos: bool = True,
    column: str | None = None,
    revision: str | None = None,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    precision: str = "highest",
    mesh: MeshSpec = None,
    out: Out = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Measures on `planes` random planes through the embedding of each text's last token.

    Texts are cut to `max_length` tokens. The tables are `curvature`, `summary` and `texts`.
    """
    run = RunOptions(seed, precision, out, overwrite, progress)
    if not 1 <= planes <= _MOST_PLANES or max_length < 1:
        raise HeadwiseError(
            f"--planes must be 1 to {_MOST_PLANES:,} and --max-length 1 or more, not {planes} and "
            f"{max_length}"
        )
    given = load_texts(texts, column, model)
    subject = Subject(model, revision, tokenizer, mesh)
    config, layers = subject.config, subject.layers(layers)
    whole, room = (
        [each.ids for each in encode_texts(given, subject.tokenizer)],
        min(max_length, config.context - bos),
    )
    tokens, bos_id = [text[:room] for text in whole], subject.tokenizer.bos if bos else None
    longest = max(map(len, tokens))
    subject.require_memory(
        longest,
        rows=len(tokens) * planes * len(layers) * len(SITES),
        distributions=False,
        more=8
        * STREAMS
        * planes
        * longest
        * config.heads
        * config.head_size,  # each stream's keys and values
        advice="use a smaller model, fewer planes or a lower --max-length",
    )
    cut = sum(len(text) > room for text in whole)
    notes = [
        f"{counted(cut, 'text')} had more than {room} tokens; the last of those is the one that moves."
    ] * bool(cut)
    moved = [subject.tokenizer.decode(text[-1:]) for text in tokens]
    token, count = Counter(moved).most_common(1)[0]
    if count > max(len(moved) / 2, 1):
        notes.append(
            f"In {count} of {len(moved)} texts the token that moves is {token!r}; --max-length picks an "
            "earlier one."
        )

    if copies := len(tokens) - len(set(map(tuple, tokens))):
        notes.append(f"Copies of other texts, which count once in the means and intervals: {copies:,}.")

    options = {"layers": format_numbers(layers), "planes": planes, "max_length": room, "bos": bos}
    inputs = texts_input(given, tokens, bos_id)
    with start_job(
        "curvature", subject, run, options=options, inputs=inputs, tables=TABLES, reads=[texts]
    ) as job:
        job.describe_tokenizer(subject.tokenizer, bos=bos)
        decoder = subject.load()
        with job.stage("differentiating") as (cache, advance):
            found = slice_curvature(
                decoder,
                tokens,
                bos=bos_id,
                planes=planes,
                layers=layers,
                seed=seed,
                cache=cache,
                progress=advance,
            )
        keys = pd.MultiIndex.from_product(
            [range(len(tokens)), range(planes), layers, SITES], names=["text", "plane", "layer", "site"]
        )
        tables = {
            "curvature": pd.DataFrame(
                {name: each.ravel() for name, each in found._asdict().items()}, keys
            ).reset_index(),
            "summary": _summary_table(found, tokens, layers, seed),
            "texts": texts_table(given, list(map(len, whole)), moved=moved),
        }
        return job.finish(
            finding=report.finding(subject.name, tables),
            tables=tables,
            overview=report.overview(tables),
            notes=notes + report.notes(tables),
            sections=report.sections,
        )


def _summary_table(found: Slices, tokens: list[list[int]], layers: list[int], seed: int) -> pd.DataFrame:
    """A text's planes are averaged first, and so are its copies, since texts are what is resampled."""
    order, first_copy = canonical_order(tokens), {}
    found = Slices(*(each[order] for each in found))
    copies = np.array(
        [[first_copy.setdefault(tuple(tokens[text]), place)] for place, text in enumerate(order)]
    )
    singular = np.isnan(found.curvature)
    measures = {
        "curvature": found.curvature,
        "curvature_size": np.abs(found.curvature),
        "scale_free": found.scale_free,
        "scale_free_size": np.abs(found.scale_free),
        "positive": np.where(singular, np.nan, found.curvature > 0),
        "proxy": found.proxy,
    }
    keys = pd.MultiIndex.from_product([layers, SITES], names=["layer", "site"]).to_frame(index=False)
    parts = []
    for name, values in measures.items():
        by_text = np.ma.masked_invalid(values).mean(1).filled(np.nan).reshape(len(values), -1)
        texts, mean, low, high = mean_with_interval(by_text, seed, copies.repeat(len(keys), axis=1))
        median = pd.DataFrame(values.reshape(-1, len(keys))).median()
        parts.append(
            keys.assign(
                measure=name,
                texts=texts,
                mean=mean,
                ci_low=low,
                ci_high=high,
                median=median,
                singular=singular.sum((0, 1)).ravel(),
            )
        )
    return pd.concat(parts, ignore_index=True)
