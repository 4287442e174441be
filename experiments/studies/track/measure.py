"""What `track` adds to the measures: the loss, and how early a mixture's routing is settled."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from ....metrics.engine.batching import require_finite
from ....metrics.reading.choices import chosen_experts
from ....metrics.reading.surprisal import token_surprisals
from ....metrics.statistics.routing import saturation
from ....models.decoder import Decoder
from ....models.devices.placement import fetch
from ....models.errors import HeadwiseError
from ...analyses.measure import Material, Measure, Reading
from ...training.data.base import Samples, inputs_and_labels
from ...training.loss import at_labels, next_token_pass


def _loss(model: Decoder, material: Material) -> Reading:
    scores = token_surprisals(model, material.corpus.tokens, bos=material.corpus.bos)
    return Reading({"loss": np.concatenate([each.tokens for each in scores]).mean(dtype=float).item()})


def scored_loss(file: Path) -> Measure:
    """The loss of a task with a mask or labels. On the tokens that are never trained on, it may rise."""
    try:
        stored = json.loads(file.read_bytes())
        tokens, scored = np.array(stored["tokens"], np.int32), np.array(stored["scored"], bool)
        labels = np.array(stored["labels"], np.int32) if "labels" in stored else None
    except (ValueError, KeyError, TypeError):
        raise HeadwiseError(f"{file} is damaged; restore it, or give --texts") from None

    def read(model: Decoder, material: Material) -> Reading:
        bos, samples = material.corpus.bos or 0, Samples(tokens, scored, labels=labels)
        batch = at_labels(*inputs_and_labels(samples, bos, model.config.context))
        nats = fetch(next_token_pass(model, batch, bos).nats)[batch.labels >= 0]
        return Reading({"loss": require_finite(nats).mean(dtype=float).item() / np.log(2)})

    return Measure("scored-loss", read)


def _choices(model: Decoder, material: Material) -> Reading:
    """The table has a row for each layer and token, and a column for each of the token's experts."""
    chosen = chosen_experts(model, material.corpus.tokens, bos=material.corpus.bos).swapaxes(0, 1)
    is_token = chosen[..., 0] >= 0
    table = pd.DataFrame(chosen[is_token]).add_prefix("expert_")
    return Reading(
        tables={"choices": table.assign(layer=np.take(model.config.sparse_layers, is_token.nonzero()[0]))}
    )


LOSS, CHOICES = Measure("loss", _loss), Measure("choices", _choices)


def saturation_table(choices: pd.DataFrame, experts: int) -> pd.DataFrame:
    """Sets each step's `choices` against those of the last step."""
    chosen = {key: rows.filter(like="expert_").to_numpy() for key, rows in choices.groupby(["step", "layer"])}
    rows, last_step = [], choices.step.max()
    for (step, layer), now in chosen.items():
        last = chosen[last_step, layer]
        shares = {
            "saturation_top1": saturation(now[:, :1], last[:, :1]),
            "saturation_topk": saturation(now, last),
        }
        chance = {"chance_top1": 1 / experts, "chance_topk": now.shape[1] / experts}
        rows.append({"step": step, "layer": layer} | shares | chance)
    return pd.DataFrame(rows)
