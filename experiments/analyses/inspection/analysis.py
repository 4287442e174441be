"""`headwise inspect`: a model's architecture, size and memory need, from its config."""

import math
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from ....models.budget import count_budget
from ....models.config import Experts, ModelConfig, Rotary
from ....models.devices.backend import planning_for
from ....models.devices.mesh import check_fit, parse_mesh
from ....models.errors import HeadwiseError
from ....weights.checkpoint import Checkpoint
from ...inputs.lists import format_numbers
from ...runs.memory import RUNTIME_BYTES, gigabytes, shard_parameters, working_bytes
from ..corpus import DEFAULT_LONGEST


@dataclass(frozen=True)
class Inspection:
    family: str
    config: ModelConfig
    dtype: str
    parameters: int
    active_parameters: int  # those that one token uses
    weight_bytes: int
    analysis_bytes: int  # an estimate of the whole process, at the default lengths
    device_bytes: int | None = None  # likewise, of each device of a mesh
    dtype_is_known: bool = True  # if not, it is the config's word, or float32
    quantisation: str | None = None  # of the files; the bytes above are those of the expanded weights
    loading_obstacle: str | None = None  # why the weights cannot be loaded, if they cannot

    def __str__(self) -> str:
        config = self.config
        gated = "gated" if config.gated_ffn else "plain"
        caps = {"attention scores": config.score_cap, "logits": config.logit_cap}
        placement = "on both sides" if config.norm_placement == "both" else f"{config.norm_placement}-norm"
        windowed = [layer for layer in range(config.layers) if config.layer(layer).window]
        rows = {
            "family": self.family,
            "layers": config.layers,
            "width": config.width,
            "mixers": ", ".join(config.mixers),
            "attention": _attention(config),
            "head size": f"{config.head_size}" + (f", values {config.value_size}" if config.latent else ""),
            "KV ratio": not config.latent and f"{config.kv_ratio}:1",
            "KV cache": f"{count_budget(config).kv_cache:,} numbers for each token",
            "sinks": config.attention_sinks and "a learned score for each head",
            "soft caps": ", ".join(f"{name} at {cap:g}" for name, cap in caps.items() if cap),
            "gate": config.attention_gate
            and f"{config.attention_gate}-wise, strength {config.gate_strength:g}",
            "window": config.window
            and f"{config.window:,} tokens"
            + (f", in {len(windowed)} of the layers" if config.full_attention_layers else ""),
            "positions": _positions(config),
            "norm": f"{'LayerNorm' if config.norm == 'layer' else 'RMSNorm'}, {placement}",
            "residual": "parallel" if config.parallel_residual else "serial",
            "feed-forward": len(config.sparse_layers) < config.layers
            and f"{gated}, {config.activation}, width {config.ffn_width}"
            + (f", {config.ffn_depth} sub-blocks" if config.ffn_depth > 1 else ""),
            "experts": _experts(config),
            "routing": config.experts and _routing(config.experts),
            "vocabulary": f"{config.vocab_size:,}, {'tied' if config.tied_embeddings else 'untied'}",
            "context": f"{config.context:,} tokens",
            "parameters": f"{self.parameters:,}",
            "active": config.experts and f"{self.active_parameters:,} for each token",
            "weights": f"{gigabytes(self.weight_bytes)} in {self.dtype}"
            + ("" if self.dtype_is_known else " (a guess from the config)")
            + (f", once expanded from {self.quantisation}" if self.quantisation else ""),
            "memory need": f"about {gigabytes(self.analysis_bytes)} for texts of {DEFAULT_LONGEST} tokens",
            "each device": self.device_bytes and f"about {gigabytes(self.device_bytes)}",
            "cannot load": self.loading_obstacle,
        }
        return "\n".join(f"{name:<14}{value}" for name, value in rows.items() if value)


def _attention(config: ModelConfig) -> str:
    if latent := config.latent:
        shared = f"a vector of {latent.kv_rank} and a key of {latent.shared_key_size}"
        return f"latent (MLA): {config.heads} heads that share {shared}"
    kind = "MHA" if config.kv_ratio == 1 else "MQA" if config.kv_heads == 1 else "GQA"
    return f"{kind}: {config.heads} query and {config.kv_heads} KV heads"


def _angles(rotary: Rotary) -> str:
    factor = "" if rotary.scaling == "longrope" else f" by {rotary.factor:g}"
    scaling = "" if rotary.scaling == "none" else f", {rotary.scaling} scaling{factor}"
    return f"theta {rotary.theta:,.0f}{scaling}"


def _positions(config: ModelConfig) -> str:
    if config.rotary is None:
        return "learned"
    text = f"rotary on {config.rotary_size} of {config.head_size} channels, {_angles(config.rotary)}"
    if config.window_rotary:
        text += f"; with a window, {_angles(config.window_rotary)}"
    return text + (
        f"; none in layers {format_numbers(config.unrotated_layers)}" if config.unrotated_layers else ""
    )


def _routing(experts: Experts) -> str:
    steps = {
        f"{experts.scoring} scores": True,
        "a choice bias": experts.choice_bias,
        f"the best {experts.top_groups} of {experts.groups} groups": experts.top_groups < experts.groups,
        "weights made to sum to 1": experts.renormalise,
        f"scaled by {experts.scale:g}": experts.scale != 1,
    }
    return ", ".join(step for step, is_taken in steps.items() if is_taken)


def _experts(config: ModelConfig) -> str | None:
    if (experts := config.experts) is None:
        return None
    shared = f", and a shared one of width {experts.shared_width}" if experts.shared_width else ""
    layers = format_numbers(config.sparse_layers)
    return f"top {experts.top_k} of {experts.count}, width {experts.width}{shared}, in layers {layers}"


def inspect_checkpoint(
    checkpoint: Checkpoint, mesh: str | Mapping[str, int] | None, device_memory: float | None
) -> Inspection:
    config, dtype = checkpoint.config, checkpoint.dtype
    if checkpoint.source.commit is None:
        with suppress(HeadwiseError):  # a config alone is enough
            config = checkpoint.stored_config()
    budget = count_budget(config)
    weights, each = budget.parameters * dtype.itemsize, None
    need = weights + working_bytes(config, dtype, DEFAULT_LONGEST) + RUNTIME_BYTES
    if mesh is not None or device_memory is not None:
        sizes = parse_mesh("data=1" if mesh is None else mesh)
        check_fit(sizes, [config], math.prod(sizes.values()))
        # A GPU's calls have the same size as a TPU's.
        with planning_for("tpu", round(device_memory * 1e9)) if device_memory else nullcontext():
            working = working_bytes(config, dtype, DEFAULT_LONGEST, mesh=sizes, batch=2 * (config.heads + 1))
            each = shard_parameters(config, sizes) * dtype.itemsize + working
    counts = (budget.parameters, budget.active_parameters, weights, need, each)
    of_files = (checkpoint.known_dtype is not None, checkpoint.quantisation, checkpoint.loading_obstacle)
    return Inspection(checkpoint.family, config, dtype.name, *counts, *of_files)
