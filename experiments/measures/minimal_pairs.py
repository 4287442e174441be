"""Accuracy on minimal pairs as a few numbers, so that architectures can be compared by it."""

from ...metrics.statistics.intervals import mean_draws
from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ..analyses.minimal_pairs.measure import (
    Encoded,
    distinct_pairs,
    encode_minimal_pairs,
    measure_minimal_pairs,
)
from ..inputs.configs import naming
from ..inputs.minimal_pairs import MinimalPairs
from ..runs.identity import digest
from .measure import Material, Measure, Reading

NAME = "minimal_pairs"


def minimal_pairs_measure(given: MinimalPairs | None = None) -> Measure:
    """The measure on the `given` pairs; without any, on those that suit the model's data."""

    def encoded(config: ModelConfig, material: Material) -> tuple[MinimalPairs, Encoded]:
        with naming(f"the measure {NAME}"):
            pairs, tokenizer = given or material.minimal_pairs(), material.corpus.tokenizer
            return pairs, encode_minimal_pairs(pairs, tokenizer, config.context, prefix_space=False, bos=True)

    def read(model: Decoder, material: Material) -> Reading:
        tables = measure_minimal_pairs(model, *encoded(model.config, material))
        items = distinct_pairs(tables["items"])
        by_pair = {"minimal_pair_accuracy": items.correct, "minimal_pair_difference": items.difference}
        return Reading(
            {name: values.to_numpy(float).mean() for name, values in by_pair.items()},
            {NAME: tables["summary"]},
            {
                name: mean_draws(values.to_numpy(float), material.seed).tolist()
                for name, values in by_pair.items()
            },
        )

    if given is None:
        return Measure(NAME, read, encoded)
    content = given.content()
    if len({pair[:2] for pair in given.pairs}) < len(content):  # a stored reading may have counted the copies
        content.append("copies count once")
    return Measure(f"{NAME}-{digest(content)[:16]}", read, encoded)
