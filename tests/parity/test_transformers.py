import json
import re
from pathlib import Path

import jax
import numpy as np
import oracle
import pytest
import torch
import transformers
from cases import CASES
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax
from tiny import KEPT, TEXTS, TOKENS, expected, random_tensors, write_folder

from headwise.metrics import generate_tokens
from headwise.models import count_parameters
from headwise.weights import load_model, load_tokenizer
from headwise.weights.families.translation import read_config

REFERENCE_TEXTS = (Path(__file__).parents[1] / "reference" / "texts.txt").read_text().splitlines()
forward = jax.jit(lambda model, tokens: model(tokens).logits)


@pytest.mark.parametrize("case", CASES)
def test_random_checkpoints_give_the_logits_of_transformers(case, tmp_path):
    live = oracle.record(case, tmp_path)
    np.testing.assert_allclose(forward(load_model(tmp_path), TOKENS), live["logits"], atol=1e-4, rtol=0)
    np.testing.assert_allclose(expected(case)["logits"], live["logits"][KEPT], atol=1e-5, rtol=0)
    np.testing.assert_array_equal(expected(case)["experts"], live["experts"])  # headwise is held to these


@pytest.mark.parametrize(
    "case", [case for case in CASES if re.match("qwen3-(5|next)|.*hybrid|lfm2|gemma4|granite$", case)]
)
def test_hybrids_agree_at_lengths_that_fill_no_chunk_and_in_greedy_generation(case, tmp_path):
    oracle.random_checkpoint(case, tmp_path)
    ours, theirs = load_model(tmp_path), oracle.load(tmp_path)
    for tokens in (TOKENS[:, :5], TOKENS[:, :77]):
        np.testing.assert_allclose(forward(ours, tokens), oracle.logits(theirs, tokens), atol=1e-4, rtol=0)
    prompts = [TOKENS[0, :37].tolist(), TOKENS[0, 40:42].tolist()]
    for prompt, new in zip(prompts, generate_tokens(ours, prompts, bos=None, max_new_tokens=12), strict=True):
        given = torch.tensor([prompt])
        # On its cache, transformers ignores the limits on Mamba-2's step.
        options = {
            "max_new_tokens": 12,
            "do_sample": False,
            "use_cache": "time_step_limit" not in CASES[case],
        }
        wanted = theirs.generate(given, attention_mask=torch.ones_like(given), **options)
        assert new == [token for token in wanted[0, len(prompt) :].tolist() if token != 0]  # 0 is the EOS


@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Qwen3.5-35B-A3B", "gemma-4-26B-A4B"])
def test_published_hybrids_have_as_many_parameters_as_their_text_models_in_transformers(name, test_data):
    file = test_data / "hybrids" / f"{name}.json"
    with torch.device("meta"):
        text = transformers.AutoConfig.from_pretrained(file).text_config
        theirs = transformers.AutoModelForCausalLM.from_config(text)
    assert count_parameters(read_config(json.loads(file.read_text()))) == theirs.num_parameters()


@pytest.mark.parametrize("case", ["qwen3-5", "qwen3-5-moe-fused", "gemma4-shared"])
def test_the_text_model_loads_from_a_checkpoint_that_also_sees_images(case, tmp_path):
    whole = {"model_type": CASES[case]["model_type"].removesuffix("_text"), "text_config": CASES[case]}
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_hidden_layers": 1, "num_heads": 2}
    config = transformers.AutoConfig.from_pretrained(
        write_folder(tmp_path, whole | {"vision_config": vision}, {})
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    shapes = {name: each.shape for name, each in load_file(tmp_path / "model.safetensors").items()}
    save_file(random_tensors(shapes), tmp_path / "model.safetensors", metadata={"format": "pt"})
    options = {"dtype": torch.float64, "experts_implementation": "eager"}
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, **options).requires_grad_(
        False
    )
    tokens = TOKENS[:, :9]
    np.testing.assert_allclose(
        forward(load_model(tmp_path), tokens), oracle.logits(theirs, tokens), atol=1e-4, rtol=0
    )


def test_a_tied_config_with_two_different_matrices_uses_both_as_transformers_does(tmp_path):
    shapes = oracle.random_checkpoint("llama", tmp_path)
    write_folder(tmp_path, CASES["llama"] | {"tie_word_embeddings": True}, random_tensors(shapes))
    theirs = oracle.logits(oracle.load(tmp_path), TOKENS)
    np.testing.assert_allclose(forward(load_model(tmp_path), TOKENS), theirs, atol=1e-4, rtol=0)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("openai-community/gpt2", 2e-3),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 2e-3),
        ("EleutherAI/pythia-160m", 5e-3),
        ("EleutherAI/gpt-neo-125m", 2e-3),
    ],
)
def test_published_models_give_the_tokens_and_log_probabilities_of_transformers(name, tolerance, from_hub):
    tokenizer = load_tokenizer(from_hub(name))
    theirs = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, add_special_tokens=False).input_ids
    assert [tokenizer.encode(text, bos=False) for text in TEXTS] == theirs

    ours, theirs = load_model(name), oracle.load(name)
    for bos in (True, False):
        tokens = np.array([tokenizer.encode(text, bos=bos)[: 16 + bos] for text in REFERENCE_TEXTS])
        mine = log_softmax(np.asarray(forward(ours, tokens), np.float64), -1)
        error = np.abs(mine - log_softmax(oracle.logits(theirs, tokens), -1)).max()
        print(f"{name}, bos={bos}: largest error in a log-probability {error:.1e}")
        assert error < tolerance
