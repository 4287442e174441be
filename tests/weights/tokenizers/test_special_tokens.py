"""Special and added tokens, the BOS of a chat model, stop tokens, and folders as other tools leave them."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file
from tiny import byte_level_tokenizer, chat_folder, checkpoint_folder, sentencepiece_tokenizer

from headwise.experiments import convert, generate, inspect_model, surprisal
from headwise.models import HeadwiseError
from headwise.weights import Tokenizer, load_model, load_tokenizer, save_model

CASES = Path(__file__).parents[2] / "cases_data" / "prompts"
CHAT = "<|im_start|>user\nThe ferry<|im_end|>\n"


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return chat_folder(tmp_path_factory.mktemp("chat") / "model")


def backend_ids(folder, text):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_chat_prompt_keeps_its_markers_and_gets_nothing_in_front(chat):
    tokenizer = load_tokenizer(chat)
    assert tokenizer.encode(CHAT) == tokenizer.encode(CHAT, bos=False) == backend_ids(chat, CHAT)
    assert tokenizer.encode(CHAT)[0] == 1
    assert "special tokens, one each: <|im_start|>, <|im_end|>" in tokenizer.notes()[0]


def test_plain_text_gets_the_document_separator_and_not_a_turn_marker(chat):
    tokenizer = load_tokenizer(chat)
    assert tokenizer.encode("The ferry") == [0, *backend_ids(chat, "The ferry")]
    assert tokenizer.encode("<|endoftext|>The ferry") == tokenizer.encode("The ferry")
    assert "marks a chat's turns; <|endoftext|> (id 0) is used" in tokenizer.notes()[0]


def test_literal_spells_special_tokens_out_also_in_another_process(chat):
    tokenizer = load_tokenizer(chat, literal=True)
    for each in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        first, *rest = each.encode(CHAT)
        assert (first, each.decode(rest)) == (0, CHAT)
        assert not {0, 1, 2} & set(rest)


def test_another_bos_can_be_chosen_by_spelling_or_id(chat):
    assert [load_tokenizer(chat, bos_token=each).bos for each in ("<|im_start|>", "1", 1)] == [1, 1, 1]
    assert load_tokenizer(chat, bos_token=0).encode(CHAT) == [0, *backend_ids(chat, CHAT)]
    for wrong in ("<nothing>", 10**6, -1):
        with pytest.raises(HeadwiseError, match="is no token of this model"):
            load_tokenizer(chat, bos_token=wrong)


def test_a_tokenizer_that_adds_its_bos_adds_it_once_and_before_other_special_tokens(chat):
    tokenizer = Tokenizer(sentencepiece_tokenizer(), load_model(chat).config)
    assert tokenizer.encode("<s>the").count(0) == 1
    assert tokenizer.encode("<unk>the") == sentencepiece_tokenizer().encode("<unk>the").ids


def test_the_choice_of_bos_outlasts_saving_and_an_export_adds_nothing(chat, tmp_path):
    saved = convert(chat, tmp_path / "orbax")
    export = convert(saved, tmp_path / "export", format="safetensors")
    for folder in (saved, export):
        assert load_tokenizer(folder).bos == 0
        assert load_tokenizer(folder).encode(CHAT) == backend_ids(folder, CHAT) == backend_ids(chat, CHAT)


def test_a_model_that_an_earlier_release_trained_keeps_its_bos_and_exports_it(chat, tmp_path):
    """Those releases saved the config's BOS, and a tokenizer that adds none."""
    saved = save_model(load_model(chat), tmp_path / "trained")
    shutil.copy(chat / "tokenizer.json", saved)
    record = json.loads((saved / "headwise.json").read_text())
    del record["checksum"], record["tokenizer_sha256"]
    record["headwise_model_format"] = 1
    (saved / "headwise.json").write_text(json.dumps(record))
    assert load_tokenizer(saved).bos == 1
    assert backend_ids(convert(saved, tmp_path / "export", format="safetensors"), "The")[0] == 1


def test_an_export_of_a_stored_trained_model_adds_its_bos():
    tokenizer = load_tokenizer(Path(__file__).parents[2] / "stored" / "model-format-1")
    assert tokenizers.Tokenizer.from_str(tokenizer.to_json()).encode("").ids == [0]


@pytest.mark.parametrize("where", ["added_tokens.json", "added_tokens_decoder", "beside tokenizer.json"])
def test_added_tokens_count(where, tmp_path):
    folder = Path(shutil.copytree(CASES / "added-tokens", tmp_path / "model"))
    if where != "added_tokens.json":
        added = json.loads((folder / "added_tokens.json").read_text())
        (folder / "added_tokens.json").unlink()
        if where == "beside tokenizer.json":
            load_tokenizer(folder).backend.save(str(folder / "tokenizer.json"))
        decoder = {number: {"content": token} for token, number in added.items()}
        (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": decoder}))
    [text] = surprisal(folder, CASES / "added-tokens.txt")["texts"].itertuples()
    assert (text.tokens, text.surprisal) == (9, pytest.approx(114.498, abs=1e-3))  # transformers'


def test_generation_stops_at_a_token_of_the_generation_config_and_exports_keep_it(tmp_path):
    assert generate(CASES / "second-stop", "A boat", max_new_tokens=10) == "iiiiii"
    saved = convert(CASES / "second-stop", tmp_path / "orbax")
    export = convert(saved, tmp_path / "export", format="safetensors")
    assert json.loads((export / "config.json").read_text())["eos_token_id"] == [257, 73]


def test_the_tokenizers_eos_stops_too_and_the_familys_only_if_nothing_names_one(chat, tmp_path):
    folder = Path(shutil.copytree(chat, tmp_path / "model"))
    edit_json(folder / "config.json", eos_token_id=0)
    assert inspect_model(folder).config.eos_tokens == (0, 2)
    config = json.loads((folder / "config.json").read_text())
    del config["eos_token_id"]
    (folder / "config.json").write_text(json.dumps(config))
    edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    assert inspect_model(folder).config.eos_tokens == (0,)
    (folder / "tokenizer_config.json").unlink()
    assert inspect_model(folder).config.eos_tokens == (2,)  # LlamaConfig's
    (folder / "generation_config.json").write_text('{"eos_token_id": "end"}')
    with pytest.raises(HeadwiseError, match="must hold token ids"):
        inspect_model(folder)


def test_a_value_head_is_left_out_with_a_note(tmp_path):
    plain = Path(shutil.copytree(CASES / "value-head", tmp_path / "plain"))
    tensors = load_file(plain / "model.safetensors")
    save_file(
        {name: each for name, each in tensors.items() if "v_head" not in name}, plain / "model.safetensors"
    )
    with_head, without = (surprisal(folder, ["A boat"]) for folder in (CASES / "value-head", plain))
    np.testing.assert_array_equal(with_head["words"].surprisal, without["words"].surprisal)
    assert ["value head" in " ".join(each.notes) for each in (with_head, without)] == [True, False]


def test_a_trainers_checkpoint_has_the_tokenizer_above_it_and_another_folder_needs_it_named(tmp_path):
    ids = backend_ids(CASES / "trainer-run", "A boat")
    assert load_tokenizer(CASES / "trainer-run" / "checkpoint-5").encode("A boat") == [257, *ids]
    bare = shutil.copytree(CASES / "trainer-run" / "checkpoint-5", tmp_path / "bare")
    byte_level_tokenizer().save(str(tmp_path / "tokenizer.json"))  # of some other model
    with pytest.raises(HeadwiseError, match="--tokenizer"):
        surprisal(bare, ["A boat"])
    assert surprisal(bare, ["A boat"], tokenizer=CASES / "trainer-run")["texts"].tokens[0] == len(ids)


def test_quantisation_that_only_a_file_beside_the_config_states_is_seen(tmp_path):
    described = inspect_model(CASES / "side-quant")
    assert described.quantisation == "FP8"
    assert "quantised in FP8" in described.loading_obstacle
    folder = checkpoint_folder(tmp_path, "llama")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": null}}')
    assert inspect_model(folder).quantisation is None
    (folder / "hf_quant_config.json").unlink()
    (folder / "quantize_config.json").write_text('{"bits": 4}')
    with pytest.raises(HeadwiseError, match="quantised in GPTQ"):
        load_model(folder)
