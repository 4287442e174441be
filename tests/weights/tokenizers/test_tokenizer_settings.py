"""What goes in front of a text follows the tokenizer's own files."""

import json
from pathlib import Path

import pytest
import tokenizers
from tiny import TEXTS, byte_level_tokenizer, checkpoint_folder, sentencepiece_tokenizer

from headwise.experiments import convert, curvature, redundancy, surprisal, train
from headwise.models import HeadwiseError
from headwise.weights import load_model, load_tokenizer


def model_folder(folder, backend, settings=None, **config):
    checkpoint_folder(folder, "llama", **config)
    backend.save(str(folder / "tokenizer.json"))
    if settings is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(params=["post-processor", "add_bos_token", "add_bos_token, spelled out"])
def mismatched(request, tmp_path):
    """The tokenizer puts <s>, id 0, in front, and the config names the ordinary token 50."""
    if request.param == "post-processor":
        return model_folder(tmp_path / "model", sentencepiece_tokenizer(), bos_token_id=50)
    named = "<s>" if request.param == "add_bos_token" else {"__type": "AddedToken", "content": "<s>"}
    settings = {"add_bos_token": True, "bos_token": named}
    return model_folder(tmp_path / "model", byte_level_tokenizer(), settings, bos_token_id=50)


def test_bos_is_the_tokenizers_and_stays_so_in_either_format(mismatched, tmp_path):
    assert load_tokenizer(mismatched).encode("The ferry")[0] == 0
    for format in ("orbax", "safetensors"):
        assert load_tokenizer(convert(mismatched, tmp_path / format, format=format)).bos == 0
    assert json.loads((tmp_path / "safetensors/tokenizer_config.json").read_text())["bos_token"] == "<s>"


@pytest.mark.slow
@pytest.mark.parametrize("analysis", [surprisal, redundancy, curvature])
def test_a_report_names_bos_and_the_disagreement(tmp_path, analysis):
    folder = model_folder(tmp_path / "model", sentencepiece_tokenizer(), bos_token_id=50)
    result = analysis(folder, ["The ferry"], out=tmp_path / "out")
    assert "<dt>BOS token</dt><dd>&lt;s&gt; (id 0)</dd>" in (tmp_path / "out/report.html").read_text("utf-8")
    assert "(id 50) as BOS, but the tokenizer puts <s> (id 0) in front, and that is used" in result.notes[0]


def test_a_model_is_analysed_with_the_bos_that_it_was_trained_with(tmp_path):
    backend = tokenizers.Tokenizer.from_str(sentencepiece_tokenizer().to_str())
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<unk> $A", special_tokens=[("<unk>", 1)]
    )
    backend.save(str(tmp_path / "given.json"))
    (tmp_path / "a.txt").write_text("\n".join(TEXTS), "utf-8")
    data = {"files": str(tmp_path / "a.txt"), "tokenizer": str(tmp_path / "given.json"), "length": 8}
    result = train({"model": {"layers": 1}, "data": data, "training": {"steps": 0}}, out=tmp_path / "out")
    model = result.folder / "model"
    assert result.run["bos_token"] == "<s> (id 0)"
    assert load_tokenizer(model).bos == 0

    # As release 0.1.0 saved it: the tokenizer unchanged, and no checksums.
    record = json.loads((model / "headwise.json").read_text())
    del record["checksum"], record["tokenizer_sha256"]
    record["headwise_model_format"] = 1
    (model / "headwise.json").write_text(json.dumps(record))
    backend.save(str(model / "tokenizer.json"))
    assert load_tokenizer(model).bos == 0


def test_the_tokenizers_bos_goes_before_an_ordinary_token_in_the_config_also_once_saved(tmp_path):
    folder = model_folder(tmp_path / "model", byte_level_tokenizer(), {"bos_token": "<s>"}, bos_token_id=50)
    (note,) = load_tokenizer(folder).notes()
    assert "(id 50) as BOS, which is no special token; <s> (id 0) is used" in note
    for format in ("orbax", "safetensors"):
        assert load_tokenizer(convert(folder, tmp_path / format, format=format)).bos == 0


def test_add_prefix_space_is_followed_both_ways(tmp_path):
    spaced = model_folder(tmp_path / "spaced", byte_level_tokenizer(), {"add_prefix_space": True})
    assert (
        load_tokenizer(spaced).encode("the ferry", bos=False)
        == byte_level_tokenizer().encode(" the ferry").ids
    )
    bare = load_tokenizer(
        model_folder(tmp_path / "bare", sentencepiece_tokenizer(), {"add_prefix_space": False})
    )
    assert "".join(map(bare.backend.id_to_token, bare.encode("the ferry", bos=False))) == "the▁ferry"


def test_a_prefix_space_that_cannot_be_added_is_noted(tmp_path):
    backend = tokenizers.Tokenizer.from_str(byte_level_tokenizer().to_str())
    steps = tokenizers.pre_tokenizers
    backend.pre_tokenizer = steps.Sequence([steps.Digits(), steps.ByteLevel(add_prefix_space=False)])
    result = surprisal(model_folder(tmp_path, backend, {"add_prefix_space": True}), ["a 12"])
    assert "add_prefix_space true" in result.notes[0]
    assert result["texts"].tokens[0] == len(backend.encode("a 12").ids)


def test_a_list_is_not_joined_into_one_text(tiny_folder):
    tokenizer = load_tokenizer(tiny_folder)
    for texts in (["a b", "c d"], ("a b", "c d"), ["a"]):
        with pytest.raises(HeadwiseError, match="encode takes one string"):
            tokenizer.encode(texts)
    for texts in ("a b", [["a b", "c d"]]):
        with pytest.raises(HeadwiseError, match="a list of strings"):
            tokenizer.encode_all(texts)
    with pytest.raises(HeadwiseError, match="the ids of one text"):
        tokenizer.decode([[3, 4], [5, 6]])


def test_ids_from_an_iterator_are_decoded(tiny_folder):
    tokenizer = load_tokenizer(tiny_folder)
    assert tokenizer.decode(iter(tokenizer.encode("a boat", bos=False))) == "a boat"


def test_a_model_that_is_not_causal_or_has_an_adapter_is_refused(tmp_path):
    with pytest.raises(HeadwiseError, match="is_causal is false"):
        load_model(checkpoint_folder(tmp_path / "encoder", "llama", is_causal=False))
    folder = checkpoint_folder(tmp_path / "tuned", "llama", is_causal=True)
    assert load_model(folder).config.layers == 2
    Path(folder, "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(HeadwiseError, match=r"LoRA .*adapter_config\.json.*merge_and_unload"):
        load_model(folder)
