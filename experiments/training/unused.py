"""The keys of a training config that promise a change, and make none without another key.

Those of a part that the run plainly lacks, such as a router's losses in a dense model, mislead nobody,
and let one `[training]` table serve several models.
"""

from dataclasses import replace

from ...models.config import OWN_MIXER, RECURRENT_MIXERS, ModelConfig, Recurrent
from ..runs.subject import Subject
from .fitted_start import is_merged
from .settings import TrainConfig

_OF_ATTENTION = (
    "kv_heads",
    "keys_as_values",
    "latent",
    "window",
    "attention_gate",
    "attention_sinks",
    "qk_norm",
)


def unused_keys(plan: TrainConfig, config: ModelConfig, start: Subject | None) -> dict[str, str]:
    """Returns the keys that would change nothing in this run, each with the reason."""
    training, is_fitted = plan.training, plan.model.get("kv_method") != "mean"
    unfitted = 'nothing is fitted, which takes model.kv_method = "fitted"'
    sizes, mixers = config.recurrent, set(config.mixers)
    has_sizes = replace(sizes, taps=None, bias=False, convolution_bias=False) != Recurrent()
    needs: dict[str, tuple[object, str]] = {
        "model.kv_method model.calibration_tokens model.calibration_repeats": (
            is_merged(config, start),
            "no KV heads are merged, which takes a model.kv_heads below that of model.from",
        ),
        "model.calibration_tokens": (is_fitted, unfitted),
        "model.calibration_repeats": (is_fitted or plan.model.get("calibration_repeats") == 0, unfitted),
        "model.gate_strength": (config.attention_gate, "there is no model.attention_gate"),
        "model.recurrent": (
            mixers & set(RECURRENT_MIXERS) or ("convolution" in mixers and not has_sizes),
            "no layer's mixer is recurrent, and a convolution takes only taps and biases",
        ),
        "model.negative_eigenvalues": ("delta" in config.mixers, "no layer's mixer is delta"),
        " ".join(f"model.{key}" for key in _OF_ATTENTION): (
            {own.mixer for own in config.each_layer} & {"attention", OWN_MIXER},
            "no layer's mixer is attention",
        ),
        "data.vocab_size": (
            plan.data.task not in ("grammar", "parity", "permutations"),
            "this task has its own vocabulary",
        ),
        "training.decay_share": (training.schedule == "wsd", 'training.schedule is not "wsd"'),
        "training.base_width training.base_layers": (
            training.parametrisation == "completep",
            'training.parametrisation is not "completep"',
        ),
    }
    unused = {f"training.{key}": reason for key, reason in training.unused_by_optimiser().items()}
    for keys, (is_met, reason) in needs.items():
        unused = unused if is_met else dict.fromkeys(keys.split(), reason) | unused
    return unused
