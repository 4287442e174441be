"""What `track` adds to the measures: the loss, and how early a mixture's routing is settled."""

import json
from pathlib import Path

import jax.numpy as jnp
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
from ...training.loss import next_token_pass


def _loss(model: Decoder, material: Material) -> Reading:
    scores = token_surprisals(model, material.corpus.tokens, bos=material.corpus.bos)
    return Reading({"loss": np.concatenate([each.tokens for each in scores]).mean(dtype=float).item()})


def scored_loss(file: Path) -> Measure:
    """The loss as a task with a mask has it. On the other tokens, which are never trained on, it may rise."""
    try:
        stored = json.loads(file.read_bytes())
        tokens, scored = np.array(stored["tokens"], np.int32), np.array(stored["scored"], bool)
    except (ValueError, KeyError, TypeError):
        raise HeadwiseError(f"{file} is damaged; restore it, or give --texts") from None

    def read(model: Decoder, material: Material) -> Reading:
        nats = fetch(next_token_pass(model, jnp.asarray(tokens), material.corpus.bos or 0).nats)
        return Reading({"loss": require_finite(nats[scored]).mean(dtype=float).item() / np.log(2)})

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
