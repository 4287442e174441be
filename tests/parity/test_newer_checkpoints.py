import jax
import numpy as np
import oracle
import torch
import transformers
from cases import CASES
from tiny import TOKENS, case_tensors, write_folder
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from headwise.weights import load_model

forward = jax.jit(lambda model: model(TOKENS).logits)


def test_mxfp4_weights_are_those_of_transformers_dequantisation(tmp_path):
    random, packed, expanded = np.random.default_rng(0), case_tensors("gpt-oss"), case_tensors("gpt-oss")
    for name in [name for name in packed if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = random.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        scales = random.integers(119, 125, size=blocks.shape[:-1], dtype=np.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expanded[name] = (
            convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)).float().numpy()
        )
    quantised = CASES["gpt-oss"] | {"quantization_config": {"quant_method": "mxfp4"}}
    ours = load_model(write_folder(tmp_path / "packed", quantised, packed))
    plain = write_folder(tmp_path / "expanded", CASES["gpt-oss"], expanded)
    for mine, theirs in zip(*map(jax.tree.leaves, (ours, load_model(plain))), strict=True):
        np.testing.assert_array_equal(np.float32(mine), theirs)
    np.testing.assert_allclose(forward(ours), oracle.logits(oracle.load(plain), TOKENS), atol=1e-4, rtol=0)


def test_a_gemma3_checkpoint_with_a_vision_tower_gives_its_logits_on_text(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=dict(CASES["gemma3-old-rope"]),
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    whole = transformers.Gemma3ForConditionalGeneration(config).requires_grad_(False)
    for parameter in whole.parameters():
        parameter.normal_(0, 0.2)
    whole.save_pretrained(tmp_path)
    theirs = oracle.logits(oracle.load(tmp_path), TOKENS)
    np.testing.assert_allclose(forward(load_model(tmp_path)), theirs, atol=1e-4, rtol=0)
