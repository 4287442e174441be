import json
import sys
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from cases import CASES
from safetensors.numpy import save_file
from tiny import KEPT, TOKENS, case_tensors, checkpoint_folder, expected, write_folder

from headwise.models import HeadwiseError
from headwise.weights import load_model
from headwise.weights.files.tensor_files import _open_safetensors

forward = jax.jit(lambda model: model(TOKENS).logits)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def assert_loads_as(case, folder):
    np.testing.assert_allclose(forward(load_model(folder))[KEPT], expected(case)["logits"], atol=1e-4)


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_tied_weights_load_from_the_embedding_the_head_or_both(names, tmp_path):
    tensors = case_tensors("llama-mqa-tied")
    tensors |= dict.fromkeys(names, tensors.pop(EMBEDDING))
    assert_loads_as("llama-mqa-tied", write_folder(tmp_path, CASES["llama-mqa-tied"], tensors))
    assert load_model(tmp_path).head is None


def test_shards_load_like_one_file_and_a_lost_one_is_named(tmp_path):
    tensors = case_tensors("neox")
    where = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(where.values()):
        save_file({name: each for name, each in tensors.items() if where[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    (tmp_path / "config.json").write_text(json.dumps(CASES["neox"]))
    assert_loads_as("neox", tmp_path)
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(HeadwiseError, match=r"part-1\.safetensors is missing"):
        load_model(tmp_path)


def test_names_without_the_prefix_and_causal_mask_buffers_are_taken(tmp_path):
    tensors = {name.removeprefix("transformer."): each for name, each in case_tensors("gpt2").items()}
    tensors |= {"h.0.attn.bias": np.ones((1, 1, 4, 4), bool), "h.0.attn.masked_bias": np.array(-1e4, "f")}
    assert_loads_as("gpt2", write_folder(tmp_path, CASES["gpt2"], tensors))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights_stay_16_bit_and_compute_as_their_float32_values(dtype, tmp_path):
    narrow = {name: each.astype(dtype) for name, each in case_tensors("llama").items()}
    wide = {name: each.astype("f") for name, each in narrow.items()}
    model = load_model(write_folder(tmp_path / "narrow", CASES["llama"], narrow))
    assert {leaf.dtype for leaf in jax.tree.leaves(model)} == {np.dtype(dtype)}
    widened = forward(load_model(write_folder(tmp_path / "wide", CASES["llama"], wide)))
    assert forward(model).dtype == np.float32
    np.testing.assert_allclose(forward(model), widened, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({HEAD: None}, r"lm_head\.weight is missing"),
        ({"model.layers.1.mlp.up_proj.weight": None}, r"1\.mlp\.up_proj\.weight is missing"),
        ({"model.layers.0.mlp.up_proj.bias": np.zeros(40, "f")}, "up_proj.bias is in the files but not"),
        ({"model.norm.weight": np.ones(25, "f")}, r"has shape \(25,\); the config implies \(24,\)"),
        ({"model.norm.weight": np.ones(24, np.int8)}, "has type I8"),
    ],
)
def test_a_missing_unused_or_misshapen_tensor_is_an_error(changes, message, tmp_path):
    tensors = {name: each for name, each in (case_tensors("llama") | changes).items() if each is not None}
    with pytest.raises(HeadwiseError, match=message):
        load_model(write_folder(tmp_path, CASES["llama"], tensors))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "changed while"),
        (Path.unlink, "no longer be read"),
    ],
)
def test_a_file_that_changes_while_it_loads_is_refused(change, message, tmp_path):
    file = checkpoint_folder(tmp_path, "gpt2") / "model.safetensors"
    read, *_ = _open_safetensors(file).values()
    change(file)
    with pytest.raises(HeadwiseError, match=message):
        read()


@pytest.mark.parametrize("keep", [0, 5, 200, -1])
def test_a_truncated_file_is_refused(keep, tmp_path):
    file = checkpoint_folder(tmp_path, "gpt2") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(HeadwiseError, match="truncated or damaged"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("olmoe", "model.layers.1.mlp.experts.10.up_proj.weight"),
        ("mixtral-window-fused", "model.layers.0.mlp.experts.down_proj"),
    ],
)
def test_an_expert_tensor_is_never_skipped(case, name, tmp_path):
    tensors = case_tensors(case)
    extra = {"model.layers.0.mlp.experts.12.up_proj.weight": tensors[name]}
    with pytest.raises(HeadwiseError, match=r"experts\.12\.up_proj\.weight is in the files but not"):
        load_model(write_folder(tmp_path, CASES[case], tensors | extra))
    del tensors[name]
    with pytest.raises(HeadwiseError, match=r"experts\..* missing"):
        load_model(write_folder(tmp_path, CASES[case], tensors))


def test_pickled_weights_without_pytorch_say_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (checkpoint_folder(tmp_path, "opt") / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(HeadwiseError, match="install headwise's `torch` extra"):
        load_model(tmp_path)
