"""Chat templates: where they are found, what they may do, and that a saved model keeps its own."""

import json
import pickle

import pytest
from tiny import CHAT_TEMPLATE, chat_folder

from headwise.models import HeadwiseError
from headwise.weights import load_model, load_tokenizer, save_model

QUESTION, REPLY = {"role": "user", "content": "Name a port."}, {"role": "assistant", "content": "Oslo "}
ASKED = "<|im_start|>user\nName a port.<|im_end|>\n<|im_start|>assistant\n"


def with_template(folder, template):
    (chat_folder(folder) / "chat_template.jinja").write_text(template)
    return load_tokenizer(folder)


def test_a_chat_opens_a_reply_closes_one_or_continues_it(tmp_path):
    tokenizer = pickle.loads(pickle.dumps(with_template(tmp_path, CHAT_TEMPLATE)))
    assert tokenizer.chat("Name a port.") == tokenizer.chat([QUESTION]) == tokenizer.backend.encode(ASKED).ids
    assert tokenizer.chat_text([QUESTION], add_generation_prompt=False) == ASKED.removesuffix(
        "<|im_start|>assistant\n"
    )
    assert tokenizer.chat_text([QUESTION, REPLY]) == f"{ASKED}Oslo <|im_end|>\n"
    assert tokenizer.chat_text([QUESTION, REPLY], continue_final_message=True) == f"{ASKED}Oslo "
    assert not any("special tokens" in note for note in tokenizer.notes())


@pytest.mark.parametrize(
    "entry", ["A", [{"name": "tool_use", "template": "B"}, {"name": "default", "template": "A"}]]
)
def test_the_template_is_in_its_own_file_or_else_in_the_settings(entry, tmp_path):
    (chat_folder(tmp_path) / "tokenizer_config.json").write_text(json.dumps({"chat_template": entry}))
    assert load_tokenizer(tmp_path).chat_text("x") == "A"
    (tmp_path / "chat_template.jinja").write_bytes("\ufeffé\r\n{{ tone }}".encode())
    assert load_tokenizer(tmp_path).chat_text("x", tone="dry") == "é\ndry"


def test_a_template_has_the_functions_that_transformers_gives_it(tmp_path):
    source = (
        "{% set seen = namespace(count=0) %}{% for each in messages %}"
        "{% if loop.index > 1 %}{% break %}{% endif %}"
        "{% set seen.count = 7 %}{% generation %}{{ dict(a='<é') | tojson }}{% endgeneration %}{% endfor %}"
        "{{ seen.count }} {{ strftime_now('%Y') | length }} {{ tools is none }}"
    )
    assert with_template(tmp_path, source).chat_text([QUESTION, REPLY]) == '{"a": "<é"}7 4 True'


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__ }}",
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ raise_exception.__globals__ }}",
        "{{ cycler.__init__.__globals__ }}",
        "{{ strftime_now | attr('__globals__') }}",
        "{{ '{0.__globals__}'.format(namespace) }}",
        "{{ ('{0.__globals__}' | attr('format'))(dict) }}",
        "{{ namespace(__html__=lipsum) | escape }}",
        "{{ messages.append(1) }}",
    ],
)
def test_a_template_cannot_reach_pythons_internals(source, tmp_path):
    with pytest.raises(HeadwiseError, match="chat template was stopped"):
        with_template(tmp_path, source).chat("x")


@pytest.mark.parametrize(
    ("source", "messages", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "x", "failed: Roles must alternate"),
        ("{% if %}", "x", "chat template failed"),
        ("{% include 'config.json' %}", "x", "failed: no loader"),
        ("", "x", "gives no text"),
        ("A", [], "a list of messages"),
        ("A", ["x"], "a list of messages"),
        ("A", [{"role": "user", "content": open}], "only text, numbers, lists and dicts"),
    ],
)
def test_a_fault_is_told_in_one_line(source, messages, message, tmp_path):
    with pytest.raises(HeadwiseError, match=message):
        with_template(tmp_path, source).chat(messages)


def test_a_base_model_and_spelled_out_markers_are_refused(tmp_path):
    with pytest.raises(HeadwiseError, match="has no chat template"):
        load_tokenizer(chat_folder(tmp_path)).chat("x")
    with pytest.raises(HeadwiseError, match="--literal would spell out"):
        with_template(tmp_path, CHAT_TEMPLATE).afresh(literal=True).chat("x")


@pytest.mark.parametrize("format", ["safetensors", pytest.param("orbax", marks=pytest.mark.slow)])
def test_a_saved_model_keeps_its_template_although_its_bos_is_another(format, tmp_path):
    tokenizer = with_template(tmp_path / "given", CHAT_TEMPLATE)
    saved = save_model(load_model(tmp_path / "given"), tmp_path / "saved", tokenizer=tokenizer, format=format)
    assert load_tokenizer(saved).chat_text([QUESTION]) == ASKED
