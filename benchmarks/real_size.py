"""A checkpoint of OLMoE-1B-7B's size, with random bfloat16 weights.

Needs 28 GB of disk and 18 GB of memory.
"""

import json
import tempfile
from importlib.resources import files
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from headwise.weights import load_tokenizer

from .measure import GPT2, HEADWISE, describe_machine, run, target

# The published architecture.
CONFIG = {
    "model_type": "olmoe",
    "vocab_size": 50304,
    "max_position_embeddings": 4096,
    "hidden_size": 2048,
    "intermediate_size": 1024,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
    "eos_token_id": 50279,
    "torch_dtype": "bfloat16",
}
TEXTS = 4


def write_checkpoint(folder: Path) -> None:
    """A shard a layer, and a tensor for each expert, with GPT-2's tokenizer."""
    rng = np.random.default_rng(0)
    pool = (0.02 * rng.standard_normal(2**27, np.float32)).astype(ml_dtypes.bfloat16)

    def tensor(*shape: int) -> np.ndarray:
        if len(shape) == 1:
            return np.ones(shape, ml_dtypes.bfloat16)
        start = rng.integers(len(pool) - np.prod(shape))
        return pool[start : start + np.prod(shape)].reshape(shape)

    width, hidden, vocab = CONFIG["hidden_size"], CONFIG["intermediate_size"], CONFIG["vocab_size"]
    shapes = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    norms = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")
    shapes |= dict.fromkeys(norms, (width,)) | {"mlp.gate": (CONFIG["num_experts"], width)}
    for expert in range(CONFIG["num_experts"]):
        shapes |= {f"mlp.experts.{expert}.{name}_proj": (hidden, width) for name in ("gate", "up")}
        shapes[f"mlp.experts.{expert}.down_proj"] = (width, hidden)
    shards = [{"model.embed_tokens": (vocab, width), "lm_head": (vocab, width), "model.norm": (width,)}]
    for layer in range(CONFIG["num_hidden_layers"]):
        shards.append({f"model.layers.{layer}.{name}": shape for name, shape in shapes.items()})

    folder.mkdir()
    where = {}
    for index, shard in enumerate(shards):
        file = f"model-{index}.safetensors"
        save_file({f"{name}.weight": tensor(*shape) for name, shape in shard.items()}, folder / file)
        where |= {f"{name}.weight": file for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    load_tokenizer(GPT2).backend.save(str(folder / "tokenizer.json"))


def main(scratch: Path) -> None:
    print(describe_machine("jax"))
    model, saved, texts = scratch / "model", scratch / "saved", scratch / "texts.txt"
    write_checkpoint(model)
    lines = (files("headwise.experiments") / "data" / "texts.txt").read_text("utf-8").splitlines()
    texts.write_text("\n".join(lines[:TEXTS]), "utf-8")
    print(run([HEADWISE, "inspect", model]).output)
    jobs = {
        "routing": ["routing", model, "--texts", texts, "--out", scratch / "a"],
        "redundancy, layer 0": ["redundancy", model, "--texts", texts, "--out", scratch / "b"],
        "convert to Orbax": ["convert", model, saved],
        "routing, from Orbax": ["routing", saved, "--texts", texts, "--out", scratch / "c"],
    }
    peak = 0.0
    for name, job in jobs.items():
        process = run([HEADWISE, *job])
        peak = max(peak, process.gigabytes)
        print(f"{name:<24}{process.seconds:>7.0f} s{process.gigabytes:>7.1f} GB")
    target("Peak GB", peak, 18, at_most=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
