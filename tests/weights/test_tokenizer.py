from dataclasses import replace

import pytest
import tokenizers
from cases import CASES
from tiny import TEXTS, byte_level_tokenizer, sentencepiece_tokenizer

from headwise.models import HeadwiseError
from headwise.weights import Tokenizer
from headwise.weights.translation import read_config

CONFIG = read_config(CASES["llama"])


@pytest.mark.parametrize("backend", [byte_level_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize("text", ["The ferry left.", "<s> typed"])
def test_there_is_exactly_one_bos_when_asked_and_no_token_is_lost(backend, text):
    tokenizer = Tokenizer(backend(), CONFIG)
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
    with pytest.raises(HeadwiseError, match="--no-bos"):
        Tokenizer(byte_level_tokenizer(), replace(config, eos_tokens=())).encode("a")


def test_a_tokenizer_larger_than_the_model_is_refused():
    with pytest.raises(HeadwiseError, match="the model has only 10 tokens"):
        Tokenizer(byte_level_tokenizer(), replace(CONFIG, vocab_size=10)).encode(TEXTS[0])
