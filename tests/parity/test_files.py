"""Exports, published configs, pickled weights and two-file tokenizers, against transformers."""

import json
import os
import shutil

import jax
import numpy as np
import oracle
import pytest
import torch
import transformers
from cases import CASES
from tiny import KEPT, TEXTS, TOKENS, byte_level_tokenizer, case_tensors, checkpoint_folder, expected

from headwise.experiments import convert, inspect_model
from headwise.models import HeadwiseError
from headwise.weights import load_model, load_tokenizer
from headwise.weights.families import FAMILIES
from headwise.weights.families.translation import read_config
from headwise.weights.files.hub import locate

AWKWARD = [*TEXTS[:8], "It's 12345 o'clock,  naïve “reader” 😀\tDON'T\n\nstop"]


@pytest.mark.parametrize("case", CASES)
def test_an_export_loads_in_transformers_with_the_same_logits(case, tmp_path):
    saved = convert(checkpoint_folder(tmp_path / "source", case, tokenizer=True), tmp_path / "orbax")
    export = convert(saved, tmp_path / "export", format="safetensors")
    np.testing.assert_allclose(
        oracle.logits(oracle.load(export), TOKENS)[KEPT], expected(case)["logits"], atol=1e-5
    )


@pytest.mark.parametrize("case", ["llama-mha-biases", "qwen2-window-off", "qwen3", "olmo2"])
def test_an_export_with_fitted_kv_heads_has_the_same_logits_in_transformers(case, tmp_path):
    source = checkpoint_folder(tmp_path / "source", case, tokenizer=True)
    export = convert(source, tmp_path / "export", format="safetensors", kv_heads=1, kv_method="fitted")
    theirs = oracle.load(export)
    assert theirs.config.num_key_value_heads == 1
    np.testing.assert_allclose(load_model(export)(TOKENS).logits, oracle.logits(theirs, TOKENS), atol=1e-4)


@pytest.mark.parametrize("case", ["gpt2", "llama", "olmoe"])
def test_an_exported_tokenizer_loads_in_transformers(case, tmp_path):
    source = checkpoint_folder(tmp_path / "source", case, tokenizer=True)
    theirs = transformers.AutoTokenizer.from_pretrained(
        convert(source, tmp_path / "export", format="safetensors")
    )
    assert theirs.bos_token_id == 0
    assert theirs(AWKWARD).input_ids == [each.ids for each in byte_level_tokenizer().encode_batch(AWKWARD)]


def count_in_transformers(folder):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder)
        ).num_parameters()


def test_published_configs_have_the_parameter_counts_of_transformers(test_data, tmp_path):
    files = list((test_data / "configs").rglob("*.json"))
    assert files
    for file in files:
        shutil.copyfile(file, tmp_path / "config.json")
        assert inspect_model(tmp_path).parameters == count_in_transformers(tmp_path), file.name


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_take_the_defaults_of_transformers(family):
    given = {"num_experts_per_tok": 6} if family == "deepseek_v2" else {}  # it has no default
    spelled_out = transformers.AutoConfig.for_model(family, **given).to_dict() | {
        "bos_token_id": None,
        "eos_token_id": None,
    }
    assert read_config({"model_type": family, **given}) == read_config(spelled_out)


@pytest.fixture
def pickled(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CASES["opt-350m"]))
    return {name: torch.from_numpy(each) for name, each in case_tensors("opt-350m").items()}


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights_load_in_the_new_and_the_legacy_format(pickled, zipped, tmp_path):
    pickled["lm_head.weight"] = pickled["model.decoder.embed_tokens.weight"]
    torch.save(pickled, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    np.testing.assert_allclose(
        load_model(tmp_path)(TOKENS).logits[KEPT], expected("opt-350m")["logits"], atol=1e-4
    )


def test_pickled_shards_keep_their_bfloat16_bits(pickled, tmp_path):
    where = {name.removeprefix("model."): f"part-{index % 2}.bin" for index, name in enumerate(pickled)}
    for file in set(where.values()):
        torch.save(
            {name: pickled[f"model.{name}"].bfloat16() for name in where if where[name] == file},
            tmp_path / file,
        )
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": where}))
    model = load_model(tmp_path)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {"bfloat16"}
    wanted = pickled["model.decoder.embed_tokens.weight"].bfloat16().float()
    np.testing.assert_array_equal(model.unembedding.astype("float32"), wanted)


def test_code_in_a_pickle_is_not_run(pickled, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(pickled | {"extra": MakesAFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(HeadwiseError, match="holds more than weights"):
        load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.hub
@pytest.mark.parametrize("family", ["opt", "qwen2"])
def test_vocab_and_merges_alone_tokenise_as_in_transformers(family, from_hub, tmp_path):
    for file in ("vocab.json", "merges.txt"):
        shutil.copyfile(locate(from_hub("openai-community/gpt2")).path(file), tmp_path / file)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    kind = transformers.Qwen2Tokenizer if family == "qwen2" else transformers.GPT2Tokenizer
    theirs = kind.from_pretrained(tmp_path)(AWKWARD, add_special_tokens=False).input_ids
    assert [load_tokenizer(tmp_path).encode(text, bos=False) for text in AWKWARD] == theirs
