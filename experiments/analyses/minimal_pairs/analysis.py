"""What `headwise minimal-pairs` does with an opened model, and the measure `minimal_pairs`."""

from ....metrics.statistics.intervals import mean_draws
from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ...inputs.configs import naming
from ...inputs.minimal_pairs import MinimalPairs
from ...runs.identity import digest
from ...runs.options import RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Subject
from ..measure import SHARE, Label, Material, Measure, Reading
from . import report
from .measure import Encoded, distinct_pairs, encode_minimal_pairs, measure_minimal_pairs

TABLES = ("items", "summary")


def analyse(subject: Subject, given: MinimalPairs, run: RunOptions, prefix_space: bool, bos: bool) -> Result:
    encoded = encode_minimal_pairs(
        given, subject.tokenizer, subject.config.context, prefix_space=prefix_space, bos=bos
    )
    subject.require_memory(max(map(len, encoded.tokens)), rows=2 * len(encoded.tokens), distributions=False)

    options = {"prefix_space": prefix_space, "bos": bos}
    inputs = {"pairs": (given.source, [given.content(), encoded.tokens, encoded.bos])}
    with start_analysis("minimal-pairs", subject, run, options, inputs, TABLES) as (job, staged):
        tables = measure_minimal_pairs(staged, given, encoded)
        return job.finish(report, subject.name, tables, encoded.notes + report.notes(tables) + given.notes)


def _encoded(config: ModelConfig, material: Material) -> tuple[MinimalPairs, Encoded]:
    with naming("the measure minimal_pairs"):
        pairs, tokenizer = material.minimal_pairs(), material.corpus.tokenizer
        return pairs, encode_minimal_pairs(pairs, tokenizer, config.context, prefix_space=False, bos=True)


def _read(model: Decoder, material: Material) -> Reading:
    tables = measure_minimal_pairs(model, *_encoded(model.config, material))
    items = distinct_pairs(tables["items"])[["correct", "difference"]].astype(float)
    by_pair = {name: items[column].to_numpy() for name, column in zip(_LABELS, items, strict=True)}
    return Reading(
        {name: values.mean() for name, values in by_pair.items()},
        {"minimal_pairs": tables["summary"]},
        {name: mean_draws(values, material.seed).tolist() for name, values in by_pair.items()},
    )


_LABELS = {
    "minimal_pair_accuracy": Label("minimal pairs judged right", "share", SHARE, better=1),
    "minimal_pair_difference": Label("surprisal of bad minus good sentences", "bits"),
}
MEASURE = Measure("minimal_pairs", _read, _encoded, _LABELS, report.study_sections)


def measure_on(pairs: MinimalPairs) -> Measure:
    """Returns the measure on the user's own pairs, in place of those that suit the model's data."""
    content = pairs.content()
    if len({pair[:2] for pair in pairs.pairs}) < len(content):  # a stored reading may have counted the copies
        content.append("copies count once")
    return Measure(
        f"minimal_pairs-{digest(content)[:16]}",
        lambda model, material: _read(model, material._replace(minimal_pairs=lambda: pairs)),
        lambda config, material: _encoded(config, material._replace(minimal_pairs=lambda: pairs)),
    )
