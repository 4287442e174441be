from dataclasses import replace

import pytest
import tokenizers
from cases import CASES
from tiny import TEXTS, byte_level_tokenizer, checkpoint_folder, sentencepiece_tokenizer

from headwise.models import HeadwiseError
from headwise.weights import Tokenizer, load_tokenizer
from headwise.weights.families.translation import read_config

CONFIG = read_config(CASES["llama"])


@pytest.mark.parametrize("backend", [byte_level_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize("text", ["The ferry left.", "<s> typed"])
def test_there_is_exactly_one_bos_when_asked_and_no_token_is_lost(backend, text):
    tokenizer = Tokenizer(backend(), CONFIG, literal=text.startswith("<s>"))
    with_bos, without = tokenizer.encode(text), tokenizer.encode(text, bos=False)
    assert with_bos == [0, *without]
    assert 0 not in without
    assert tokenizer.decode(without).endswith(text[3:])


def test_truncation_and_padding_in_the_tokenizers_file_are_ignored():
    backend = tokenizers.Tokenizer.from_str(byte_level_tokenizer().to_str())
    whole = backend.encode(TEXTS[0]).ids
    backend.enable_truncation(4)
    backend.enable_padding(length=500)
    assert Tokenizer(backend, CONFIG).encode(TEXTS[0], bos=False) == whole


def test_without_a_bos_the_first_eos_serves():
    config = read_config(CASES["llama"] | {"bos_token_id": None, "eos_token_id": [7, 9]})
    assert Tokenizer(byte_level_tokenizer(), config).bos == 7
    neither = Tokenizer(byte_level_tokenizer(), replace(config, eos_tokens=()))
    assert len(neither.encode("a", bos=False)) == 1
    with pytest.raises(HeadwiseError, match="--no-bos"):
        neither.encode("a")


def test_a_tokenizer_larger_than_the_model_is_refused():
    with pytest.raises(HeadwiseError, match="the model has only 10 tokens"):
        Tokenizer(byte_level_tokenizer(), replace(CONFIG, vocab_size=10)).encode(TEXTS[0])


def test_vocab_and_merges_alone_give_the_same_tokens(tmp_path):
    byte_level_tokenizer().model.save(str(checkpoint_folder(tmp_path, "opt")))
    text = "It's a naïve  test 😀"
    assert load_tokenizer(tmp_path).encode(text) == [0, *byte_level_tokenizer().encode(text).ids]
    (tmp_path / "merges.txt").unlink()
    with pytest.raises(HeadwiseError, match=r"the tokenizer .* is missing"):
        load_tokenizer(tmp_path)
