"""Patches against PyTorch hooks, and generation against transformers' own."""

from itertools import product

import numpy as np
import oracle
import pytest
import torch
import transformers

from headwise.experiments import generate
from headwise.metrics import Patch, PromptPair, exact_patches, generate_tokens
from headwise.weights import load_model

PAIRS = [
    PromptPair([5, 9, 200, 31, 7], [5, 9, 44, 31, 7], [11], [12]),
    PromptPair([8, 3, 60], [90, 3, 61], [300], [2]),
]
# The module of a layer, and whether its input or its output is patched.
HOOKS = {
    "head": ("self_attn.o_proj", "input"),
    "q": ("self_attn.q_proj", "output"),
    "k": ("self_attn.k_proj", "output"),
    "v": ("self_attn.v_proj", "output"),
    "residual": ("", "input"),
    "attention-output": ("self_attn.o_proj", "output"),
    "ffn-output": ("mlp", "output"),
    "neuron": ("mlp.down_proj", "input"),
}


def hooked_difference(model, pair, tokens, module, side, hook):
    if side == "input":
        handle = module.register_forward_pre_hook(lambda _, inputs: (hook(inputs[0]), *inputs[1:]))
    else:
        handle = module.register_forward_hook(lambda _, __, output: hook(output))
    with handle:
        logits = oracle.logits(model, [[0, *tokens]])[0, -1]
    return logits[pair.answer[0]] - logits[pair.foil[0]]


def hooked_effect(model, pair, module, side, change):
    """`change(value, clean value)` gives the patched value."""
    clean = []
    hooked_difference(model, pair, pair.clean, module, side, lambda value: clean.append(value) or value)
    runs = (lambda value: change(value, clean[0]), lambda value: value)
    patched, intact = (hooked_difference(model, pair, pair.corrupted, module, side, hook) for hook in runs)
    return patched - intact


@pytest.mark.parametrize(
    ("case", "site"), [*product(["llama"], HOOKS), *product(["mixtral"], ["head", "k", "ffn-output"])]
)
def test_exact_patches_equal_hooks(case, site, tmp_path):
    oracle.random_checkpoint(case, tmp_path)
    ours, theirs = load_model(tmp_path), oracle.load(tmp_path)
    size = 1 if site == "neuron" else ours.config.head_size if site in ("head", "q", "k", "v") else None
    patches = [Patch(*each) for each in product((0, 1), (0, 1) if size else (0,), (None, -1, -3))]

    def effect(pair, layer, unit, position):
        def change(value, clean):
            where = (0, slice(None) if position is None else position)
            where += (slice(unit * size, (unit + 1) * size),) if size else ()
            value = value.clone()
            value[where] = clean[where]
            return value

        path, side = HOOKS[site]
        return hooked_effect(theirs, pair, theirs.model.layers[layer].get_submodule(path), side, change)

    expected = [[effect(pair, *patch) for patch in patches] for pair in PAIRS]
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(exact_patches(ours, PAIRS, site, patches, bos=0).effects, expected, atol=2e-5)


def test_patches_of_routing_and_of_experts_equal_hooks(tmp_path):
    oracle.random_checkpoint("mixtral", tmp_path)
    ours, theirs = load_model(tmp_path), oracle.load(tmp_path)

    def expert_effect(pair, layer, expert):
        def alone(x):
            _, weights, chosen = moe.gate(x[0])
            return moe.experts(x[0], chosen, weights * (chosen == expert))

        moe, inputs = theirs.model.layers[layer].mlp, []
        with moe.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
            return hooked_effect(
                theirs, pair, moe, "output", lambda y, _: y + alone(inputs[0]) - alone(inputs[1])
            )

    patches = [Patch(*each) for each in product((0, 1), range(ours.config.experts.count))]
    expected = [[expert_effect(pair, *patch[:2]) for patch in patches] for pair in PAIRS]
    np.testing.assert_allclose(
        exact_patches(ours, PAIRS, "expert", patches, bos=0).effects, expected, atol=2e-5
    )

    routers = [layer.mlp.gate for layer in theirs.model.layers]
    expected = [
        [hooked_effect(theirs, pair, each, "output", lambda _, clean: clean) for each in routers]
        for pair in PAIRS
    ]
    effects = exact_patches(ours, PAIRS, "routing", [Patch(0), Patch(1)], bos=0).effects
    np.testing.assert_allclose(effects, expected, atol=2e-5)


@pytest.mark.parametrize("case", ["llama", "mixtral"])
def test_greedy_tokens_of_random_models_equal_transformers(case, tmp_path):
    oracle.random_checkpoint(case, tmp_path)
    prompt = torch.tensor([[0, 5, 9, 200]])
    theirs = oracle.load(tmp_path).generate(
        prompt, attention_mask=prompt >= 0, max_new_tokens=24, do_sample=False
    )
    expected = [token for token in theirs[0, 4:].tolist() if token != 0]  # without a final EOS
    assert generate_tokens(load_model(tmp_path), [[5, 9, 200]], bos=0, max_new_tokens=24) == [expected]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_greedy_text_of_published_models_equals_transformers(name, from_hub):
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(from_hub(name)), "The lighthouse keeper"
    tokens = torch.tensor([tokenizer(f"<|endoftext|>{prompt}").input_ids])
    model = oracle.load(name, torch.float32)
    theirs = model.generate(tokens, attention_mask=tokens >= 0, max_new_tokens=32, do_sample=False)
    assert generate(name, prompt) == tokenizer.decode(theirs[0, tokens.shape[1] :], skip_special_tokens=True)
