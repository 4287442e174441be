"""The keys of a training config that do nothing without another, which are refused and never ignored."""

from collections.abc import Mapping
from typing import Any

from ...models.config import ModelConfig
from ...models.errors import HeadwiseError
from ..runs.subject import Subject
from .fitted_start import is_merged
from .settings import TrainConfig


def unused_keys(plan: TrainConfig, config: ModelConfig, start: Subject | None) -> dict[str, str]:
    """Returns the keys that would change nothing in this run, each with the reason."""
    training, experts = plan.training, config.experts if config.sparse_layers else None
    needs: dict[str, tuple[object, str]] = {
        "model.kv_method model.calibration_tokens": (
            is_merged(config, start),
            "no KV heads are merged, which takes a model.kv_heads below that of model.from",
        ),
        "model.calibration_tokens": (
            plan.model.get("kv_method") == "fitted",
            'nothing is fitted, which takes model.kv_method = "fitted"',
        ),
        "model.gate_strength": (config.attention_gate, "there is no model.attention_gate"),
        "data.token_type": (plan.data.tokens, "there are no data.tokens"),
        "data.vocab_size": (plan.data.task != "grammar", "the grammar has its own vocabulary"),
        "training.initialisation": (start is None, "the first weights are those of model.from"),
        "training.base_width training.base_layers": (
            training.parametrisation == "completep",
            'training.parametrisation is not "completep"',
        ),
        "training.balance_loss training.z_loss": (experts, "the model has no router"),
        "training.choice_bias_rate": (experts and experts.choice_bias, "no expert has a choice_bias"),
        "training.measure_every ablate_layer": (plan.measures, "there are no measures"),
    }
    unused = {f"training.{key}": reason for key, reason in training.unused_by_optimiser().items()}
    for keys, (is_met, reason) in needs.items():
        unused = unused if is_met else dict.fromkeys(keys.split(), reason) | unused
    return unused


def refuse_unused(content: Mapping[str, Any], unused: Mapping[str, str]) -> None:
    for key, reason in unused.items():
        table, _, name = key.rpartition(".")
        if name in (content.get(table, {}) if table else content):
            raise HeadwiseError(f"{key} would do nothing, since {reason}; change that, or leave {name} out")
