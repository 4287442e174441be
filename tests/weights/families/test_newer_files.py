"""Checkpoints that hold more than a text model, quantised ones, and those that cannot be loaded."""

import shutil
from dataclasses import replace

import jax
import ml_dtypes
import numpy as np
import pytest
from cases import CASES
from tiny import KEPT, TOKENS, case_tensors, checkpoint_folder, expected, write_folder

from headwise.experiments import convert, inspect_model
from headwise.models import HeadwiseError, Rotary
from headwise.weights import load_model
from headwise.weights.families.translation import read_config, write_config

forward = jax.jit(lambda model: model(TOKENS).logits[KEPT])
EXTRA = np.zeros(3, np.float32)
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_of_a_gemma3_checkpoint_loads_and_exports(prefix, tmp_path):
    tensors = {name.replace("model.", prefix): each for name, each in case_tensors("gemma3-old-rope").items()}
    tensors |= {"vision_tower.embeddings.weight": EXTRA, "model.multi_modal_projector.weight": EXTRA}
    config = {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": CASES["gemma3-old-rope"]}
    export = convert(
        write_folder(tmp_path / "whole", config, tensors), tmp_path / "text", format="safetensors"
    )
    np.testing.assert_allclose(forward(load_model(export)), expected("gemma3-old-rope")["logits"], atol=1e-4)
    assert (inspect_model(export).family, inspect_model(export).config.eos_tokens) == (
        "gemma3_text",
        (1, 106),
    )


def test_deepseeks_prediction_layer_is_skipped_and_a_surplus_ordinary_layer_is_not(tmp_path):
    tensors = case_tensors("deepseek-v3") | {"model.layers.2.input_layernorm.weight": EXTRA}
    with pytest.raises(HeadwiseError, match="in the files but not in the model"):
        load_model(write_folder(tmp_path, CASES["deepseek-v3"], tensors))
    write_folder(tmp_path, CASES["deepseek-v3"], tensors | {"model.layers.2.eh_proj.weight": EXTRA})
    np.testing.assert_allclose(forward(load_model(tmp_path)), expected("deepseek-v3")["logits"], atol=1e-4)


def test_mxfp4_blocks_give_the_formats_sixteen_numbers_times_their_scale(tmp_path):
    tensors, name = case_tensors("gpt-oss"), "model.layers.0.mlp.experts.down_proj"
    del tensors[name]
    tensors[f"{name}_blocks"] = np.tile(np.arange(16, dtype=np.uint8) + 0x10, (12, 32, 1, 1))
    tensors[f"{name}_scales"] = np.full((12, 32, 1), 125, np.uint8)
    down = (
        load_model(write_folder(tmp_path, CASES["gpt-oss"] | MXFP4, tensors)).blocks[0].ffn.experts.down[...]
    )
    numbers = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    assert down.dtype == "bfloat16"
    np.testing.assert_array_equal(np.float32(down[3, 5, ::2]), np.concatenate([numbers, -numbers]) / 4)
    np.testing.assert_array_equal(np.float32(down[3, 5, 1::2]), 0.5 / 4)

    tensors[f"{name}_scales"] = tensors[f"{name}_scales"][:, :5].copy()
    with pytest.raises(HeadwiseError, match="is not in MXFP4"):
        load_model(write_folder(tmp_path, CASES["gpt-oss"] | MXFP4, tensors))


@pytest.mark.parametrize(
    ("settings", "name"),
    [({"quant_method": "fp8"}, "FP8"), ({"quant_method": "mxfp4"}, "MXFP4"), ({"bits": 4}, "an unnamed")],
)
def test_a_format_that_cannot_be_loaded_is_named_and_can_still_be_inspected(settings, name, tmp_path):
    checkpoint_folder(tmp_path, "llama", quantization_config=settings)
    with pytest.raises(HeadwiseError, match=f"quantised in {name}"):
        load_model(tmp_path)
    assert f"cannot load   the weights are quantised in {name}" in str(inspect_model(tmp_path))


def test_fp8_tensors_are_named_although_the_config_is_silent(tmp_path):
    tensors = {name: each.astype(ml_dtypes.float8_e4m3fn) for name, each in case_tensors("llama").items()}
    with pytest.raises(HeadwiseError, match="which is FP8"):
        load_model(write_folder(tmp_path, CASES["llama"], tensors))


@pytest.mark.parametrize(
    ("name", "billions"), [("gpt-oss-20b", 20.9), ("deepseek-v2-lite", 15.7), ("DeepSeek-R1", 671.0)]
)
def test_inspect_counts_the_memory_of_the_expanded_weights(name, billions, test_data, tmp_path):
    shutil.copyfile(test_data / "configs" / "newer" / f"{name}.json", tmp_path / "config.json")
    inspection = inspect_model(tmp_path)
    assert round(inspection.parameters / 1e9, 1) == billions
    assert inspection.analysis_bytes > inspection.weight_bytes == 2 * inspection.parameters
    assert bool(inspection.loading_obstacle) == (name == "DeepSeek-R1")


@pytest.mark.parametrize(
    ("config", "cause", "nearest"),
    [
        (
            {"model_type": "kimi_linear", "linear_attn_config": {"head_dim": 128}},
            "a recurrence other",
            "qwen3_next",
        ),
        ({"model_type": "jamba", "mamba_dt_rank": 256}, "a recurrence other", "granitemoehybrid"),
        ({"model_type": "bamba", "mamba_d_state": 128}, "no translation", "granitemoehybrid"),
        (
            {"model_type": "deepseek_v32", "kv_lora_rank": 512, "index_topk": 2048},
            "sparse attention",
            "deepseek_v3",
        ),
        ({"model_type": "falcon", "alibi": False}, "no translation", "llama"),
    ],
)
def test_an_unsupported_model_is_told_what_is_missing_and_the_nearest_family(config, cause, nearest):
    with pytest.raises(HeadwiseError, match=f"{cause}.*The nearest family that loads is {nearest};"):
        read_config(config)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("deepseek-v2-lite", {"norm_topk_prob": True}, "norm_topk_prob must be False"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func must be 'sigmoid'"),
        ("olmo3", {"rope_theta": 1e4}, "releases of transformers disagree"),
        ("gemma3-new-rope", {"rope_parameters": {"rope_theta": 5.0}}, "must be given for full_attention"),
        ("gpt-neo", {"attention_types": [[["global"], 10**9]]}, "for each of 2 layers"),
        ("smollm3", {"no_rope_layers": [1]}, "for each of 2 layers"),
    ],
)
def test_a_config_whose_meaning_is_in_doubt_is_refused(case, changes, message):
    with pytest.raises(HeadwiseError, match=message):
        read_config(CASES[case] | changes)


def test_gpt_oss_starts_a_text_with_its_start_token_and_not_with_its_eos():
    assert read_config({"model_type": "gpt_oss", "eos_token_id": 200002}).bos_token == 199998


def test_longrope_is_exported_in_the_three_keys_that_older_transformers_takes():
    published = write_config(read_config(CASES["phi3-long"]))
    assert published["rope_scaling"] == CASES["phi3-long"]["rope_scaling"]


def test_any_attention_scale_is_exported_or_refused_in_words():
    latent = read_config(CASES["deepseek-v2-lite"])
    assert read_config(write_config(replace(latent, attention_scale=0.5))).layer(
        0
    ).score_scale == pytest.approx(0.5)
    with pytest.raises(HeadwiseError, match="no Hugging Face family"):
        write_config(replace(latent, attention_scale=0.0, rotary=Rotary(factor=2.0)))
