"""Prompts with special and added tokens, stop tokens and exported BOS tokens, against transformers."""

from pathlib import Path

import pytest
import transformers
from tiny import TEXTS, checkpoint_folder

from headwise.experiments import convert, inspect_model, train
from headwise.weights import load_tokenizer
from headwise.weights.families import FAMILIES
from headwise.weights.tokenizers.special_tokens import family_eos

CASES = Path(__file__).parents[1] / "cases_data" / "prompts"
MESSAGES = [{"role": "user", "content": " Name a port.\n"}, {"role": "assistant", "content": "Oslo"}]


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "EleutherAI/pythia-160m",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        CASES / "added-tokens",
        CASES / "second-stop",
    ],
    ids=lambda name: Path(name).name,
)
def test_special_and_added_tokens_give_the_ids_of_transformers(name, from_hub):
    name = name if isinstance(name, Path) else from_hub(name)
    ours, theirs = load_tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    added = list(theirs.get_added_vocab())
    texts = [form.format(each) for each in added for form in ("{0}", "a{0}b", " {0}  {0}\n", "{0} The")]
    assert [ours.encode(text, bos=False) for text in texts] == theirs(texts).input_ids
    if theirs.chat_template:
        prompt = theirs.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
        assert ours.encode(prompt) == theirs(prompt).input_ids


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM3-3B",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
    ],
    ids=lambda name: Path(name).name,
)
def test_chats_give_the_ids_of_transformers(name, from_hub):
    """Only their tokenizers are fetched."""
    ours, theirs = (
        load_tokenizer(from_hub(name, "tokenizer.json")),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    system, again = (
        {"role": "system", "content": "Be brief. /no_think"},
        {"role": "user", "content": "Und <|im_end|> 北京?"},
    )
    tool = {"type": "function", "function": {"name": "tide", "description": "The tide in a port <é>"}}
    for messages, options in [
        (MESSAGES[:1], {}),
        ([system, *MESSAGES, again], {}),
        (MESSAGES[:1], {"enable_thinking": False, "tools": [tool]}),
        (MESSAGES, {}),
        (MESSAGES, {"continue_final_message": True}),
        (MESSAGES[:1], {"add_generation_prompt": False}),
    ]:
        usual = {"add_generation_prompt": messages[-1]["role"] == "user"}
        assert (
            ours.chat(messages, **options)
            == theirs.apply_chat_template(messages, **usual | options).input_ids
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_stop_token_is_that_of_transformers(family):
    theirs = transformers.CONFIG_MAPPING[family]().eos_token_id
    assert family_eos(family, 10**6) == (() if theirs is None else (theirs,))


def test_an_export_keeps_every_stop_token(tmp_path):
    export = convert(CASES / "second-stop", tmp_path / "export", format="safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(export)
    assert model.generation_config.eos_token_id == list(inspect_model(export).config.eos_tokens) == [257, 73]


@pytest.mark.parametrize("is_fresh", [True, False])
def test_an_export_of_a_trained_model_adds_its_bos(is_fresh, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS), "utf-8")
    given = str(checkpoint_folder(tmp_path / "given", "llama", tokenizer=True))
    data = {"files": str(tmp_path / "a.txt"), "length": 8} | ({} if is_fresh else {"tokenizer": given})
    trained = train({"model": {"layers": 1}, "data": data, "training": {"steps": 0}}, out=tmp_path / "run")
    export = convert(trained.folder / "model", tmp_path / "export", format="safetensors")
    ours = load_tokenizer(trained.folder / "model").encode("The ferry")
    assert transformers.AutoTokenizer.from_pretrained(export)("The ferry").input_ids == ours
    assert ours[0] == 0
