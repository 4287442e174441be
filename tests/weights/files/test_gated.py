"""Qiu et al.'s checkpoints, which transformers cannot load, against plain NumPy on the file's own tensors."""

import numpy as np
import pytest
from cases import CASES
from scipy.special import expit, softmax
from tiny import TOKENS, case_tensors, random_tensors, write_folder

from headwise.models import HeadwiseError
from headwise.weights import load_model, save_model

HEADS, GROUPS, SIZE = 6, 2, 8


def numpy_logits(tensors, tokens):
    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * tensors[f"{name}.weight"]

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T

    def turn(x):
        turned = (x[:, : SIZE // 2] + 1j * x[:, SIZE // 2 :]) * np.exp(
            1j * np.outer(range(len(x)), 1e4 ** -np.linspace(0, 1, SIZE // 2, endpoint=False))
        )
        return np.hstack([turned.real, turned.imag])

    x = tensors["model.embed_tokens.weight"][tokens].astype(float)
    for layer in (f"model.layers.{each}" for each in range(2)):
        n, heads = norm(x, f"{layer}.input_layernorm"), []
        for packed, k, v in zip(
            *(np.hsplit(linear(n, f"{layer}.self_attn.{name}_proj"), GROUPS) for name in "qkv"), strict=True
        ):
            queries, gates = (
                np.hsplit(each, HEADS // GROUPS) for each in np.hsplit(packed, [HEADS // GROUPS * SIZE])
            )
            for q, gate in zip(queries, gates, strict=True):
                scores = (
                    turn(norm(q, f"{layer}.self_attn.q_norm"))
                    @ turn(norm(k, f"{layer}.self_attn.k_norm")).T
                    / SIZE**0.5
                )
                heads.append(softmax(np.where(np.tri(len(x)), scores, -np.inf), axis=1) @ v * expit(gate))
        x = x + linear(np.hstack(heads), f"{layer}.self_attn.o_proj")
        gate, up = (
            linear(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.{name}_proj")
            for name in ("gate", "up")
        )
        x = x + linear(gate * expit(gate) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "gates"), [("headwise", HEADS), ("elementwise", HEADS * SIZE)])
def test_a_gated_checkpoint_with_several_query_heads_a_kv_head(kind, gates, tmp_path):
    config = CASES["llama"] | {"model_type": "qwen3", f"{kind}_attn_output_gate": True}
    shapes = {name: each.shape for name, each in case_tensors("llama").items()}
    for attention in (f"model.layers.{layer}.self_attn" for layer in range(2)):
        shapes |= {
            f"{attention}.q_proj.weight": (HEADS * SIZE + gates, 24),
            **{f"{attention}.{name}_norm.weight": (SIZE,) for name in "qk"},
        }
    tensors = random_tensors(shapes)
    model = load_model(write_folder(tmp_path / "gated", config, tensors))
    output = model(TOKENS[:, :11], capture="1.gate")
    np.testing.assert_allclose(output.logits[0], numpy_logits(tensors, TOKENS[0, :11]), atol=1e-4)
    assert output.captured["1.gate"].shape == (1, 11, HEADS, gates // HEADS)
    with pytest.raises(HeadwiseError, match="no Hugging Face family can express"):
        save_model(model, tmp_path / "export", format="safetensors")
