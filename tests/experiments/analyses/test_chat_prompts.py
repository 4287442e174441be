"""Prompts as chats and as token ids, in every command that takes them."""

import numpy as np
import pandas as pd
import pytest
from command_line import in_this_process
from tiny import CHAT_TEMPLATE, chat_folder

from headwise.experiments import circuit, generate, heads, lens, patch, redundancy, surprisal
from headwise.metrics import Intervention, generate_tokens, with_edits
from headwise.models import HeadwiseError
from headwise.weights import load_model, load_tokenizer

PAIRS = [("Say a", "Say b", "a", "b"), ("Add c", "Add d", "c", "d")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = chat_folder(tmp_path_factory.mktemp("chat"))
    # It starts and ends in no line break, so a BOS in front or a space behind would show.
    (folder / "chat_template.jinja").write_text(
        "Q" + CHAT_TEMPLATE.replace("assistant\\n", "assistant<|im_end|>")
    )
    return folder


def by_hand(folder, prompt):
    return (
        load_tokenizer(folder)
        .backend.encode(f"Q<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant<|im_end|>")
        .ids
    )


def test_a_chat_its_messages_and_its_ids_give_one_continuation(folder):
    ids, tokenizer = by_hand(folder, "Say a"), load_tokenizer(folder)
    [new] = generate_tokens(load_model(folder), [ids], bos=None, max_new_tokens=5)
    for prompt, chat in [
        ("Say a", True),
        ([{"role": "user", "content": "Say a"}], False),
        (np.array(ids), False),
    ]:
        assert generate(folder, prompt, chat=chat, max_new_tokens=5) == tokenizer.decode(new)
    printed = in_this_process("generate", folder, "Say a", "--chat", "--max-new-tokens", 5)
    assert printed.stdout == tokenizer.decode(new) + "\n"
    assert f"has {len(ids)} tokens" in printed.stderr


def test_heads_are_zeroed_beside_an_intervention(folder):
    steered, zeroed = (
        Intervention("ffn_output", layers=0, value=0.3, add=True),
        Intervention("head_output", layers=1, units=[0, 2]),
    )
    both = generate(folder, "Say", edit=steered, zero_heads="1.0,1.2", max_new_tokens=6)
    assert both == generate(folder, "Say", edit=[steered, zeroed], max_new_tokens=6)
    assert both != generate(folder, "Say", edit=steered, max_new_tokens=6)


@pytest.mark.slow
@pytest.mark.parametrize("command", [patch, circuit])
def test_pairs_are_scored_at_the_start_of_the_reply(command, folder):
    model, tokenizer = load_model(folder), load_tokenizer(folder)
    expected = []
    for clean, _, *answers in PAIRS:
        logits = model([by_hand(folder, clean)]).logits[0, -1]
        expected.append(np.subtract(*(logits[tokenizer.backend.token_to_id(each)] for each in answers)))
    as_ids = [(by_hand(folder, clean), by_hand(folder, other), *rest) for clean, other, *rest in PAIRS]
    as_messages = [(*([{"role": "user", "content": each}] for each in pair[:2]), *pair[2:]) for pair in PAIRS]
    options = {"test_share": 0, "sizes": "all", "random": 0, "check": 0} if command is circuit else {}
    for pairs, chat in [
        (PAIRS, True),
        (pd.DataFrame(as_ids, columns=["clean", "corrupted", "answer", "foil"]), False),
        (as_messages, False),
    ]:
        table = command(folder, pairs, chat=chat, **options)["pairs"]
        np.testing.assert_allclose(table.filter(regex="^clean_|_clean$").iloc[:, 0], expected, atol=1e-4)
        assert table.clean[0].startswith("Q<|im_start|>user\nSay a")


@pytest.mark.slow
def test_the_lens_and_heads_cut_the_message_and_not_the_template(folder, tmp_path):
    text, tokenizer = "Name a port in the north of the country.", load_tokenizer(folder)
    ids = by_hand(folder, tokenizer.decode(tokenizer.encode(text, bos=False)[:3]))
    table = lens(folder, [text], chat=True, max_length=3)["lens"].query("layer == 0")
    assert [*table.token, table.target.iloc[-1]] == [tokenizer.decode(each) for each in ids]
    scores = heads(folder, [text], chat=True, max_length=3, out=tmp_path / "run")["heads"]
    pd.testing.assert_frame_equal(scores, heads(folder, [ids])["heads"])


@pytest.mark.slow
def test_ids_are_read_whole_beside_a_text_that_is_cut(folder):
    edited, tokenizer = (
        with_edits(load_model(folder), Intervention("q", layers=0, units=0)),
        load_tokenizer(folder),
    )
    result = lens(
        edited, [list(range(40, 49)), "Name a port in the north."], max_length=3, tokenizer=tokenizer
    )
    assert result["lens"].query("layer == 0").groupby("text").size().tolist() == [8, 3]
    notes = " ".join(result.notes)
    assert all(part in notes for part in ("read whole", "3 tokens of 1 longer text", "standing edit of 0.q"))
    assert "markup" not in notes


@pytest.mark.slow
def test_texts_may_be_ids_that_no_text_would_get(folder):
    texts = [[0, 40, 41, 42], [0, 50, 51, 52]]
    table = lens(folder, texts)["lens"].query("layer == 1")
    expected = np.take_along_axis(
        np.asarray(load_model(folder)(texts).logits)[:, :-1], np.array(texts)[:, 1:, None], 2
    )
    assert table.target.tolist() == [
        load_tokenizer(folder).decode(each) for text in texts for each in text[1:]
    ]
    assert (np.asarray(load_model(folder)(texts).logits)[:, :-1] > expected).sum(-1).ravel().tolist() == (
        table["rank"] - 1
    ).tolist()
    assert redundancy(folder, texts)["texts"].tokens.tolist() == [3, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda folder: generate(folder, [1, 320]), "token id 320 is outside"),
        (
            lambda folder: generate(folder, [[1, 2], [3]]),
            "one text, a list of token ids or a list of messages",
        ),
        (lambda folder: generate(folder, [{"content": "x"}]), "a list of messages, such as"),
        (lambda folder: generate(folder, "", chat=True), "is empty"),
        (lambda folder: patch(folder, [([1, 2], [1, 999], "a", "b")]), "row 1: token id 999"),
        (lambda folder: lens(folder, [1, 2, 3]), "row 1: expected a string, got int"),
        (lambda folder: surprisal(folder, [[1, 2]]), "use metrics.token_surprisals"),
    ],
)
def test_a_wrong_prompt_is_refused(call, message, folder):
    with pytest.raises(HeadwiseError, match=message):
        call(folder)
