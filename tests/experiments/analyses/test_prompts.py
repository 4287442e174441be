"""Prompts reach the model as they were written. The real models' figures are those of transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tokenizers
from command_line import assert_refused, in_this_process
from tiny import TEXTS, chat_folder, distributions

from headwise.experiments import heads, lens, minimal_pairs, patch, redundancy, surprisal, track, train
from headwise.experiments.inputs.prompt_pairs import PairColumns, read_pairs
from headwise.models import HeadwiseError
from headwise.weights import load_model

CASES = Path(__file__).parents[2] / "cases_data" / "prompts"
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\nThe ferry left<|im_end|>"
ONE_PATCH = {"site": "ffn-output", "layers": [0]}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return chat_folder(tmp_path_factory.mktemp("chat") / "model")


def ids_of(folder, text):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def plain_bits(folder, ids):
    """The surprisal of all but the first token, from one plain call."""
    return -np.log2(distributions(load_model(folder), ids)[range(len(ids) - 1), ids[1:]]).sum()


def metrics(result):
    return result["pairs"][["clean_metric", "corrupted_metric"]].to_numpy().ravel().tolist()


def test_chat_and_plain_texts_in_one_file_each_get_their_own_opening(chat):
    result = surprisal(chat, ["The ferry left", CHAT, "<|endoftext|>The ferry left"])
    plain, turn = plain_bits(chat, [0, *ids_of(chat, "The ferry left")]), plain_bits(chat, ids_of(chat, CHAT))
    assert result["texts"].surprisal.tolist() == pytest.approx([plain, turn, plain], rel=1e-5)
    assert result.run["bos_token"] == "<|endoftext|> (id 0) or <|im_start|> (id 1)"
    assert "<|im_start|>, <|im_end|>. --literal" in " ".join(result.notes)


def test_minimal_pairs_in_a_chat_are_scored_after_its_marker(chat):
    bad = CHAT.replace("left", "leave")
    [item] = minimal_pairs(chat, [(CHAT, bad)], prefix_space=True)["items"].itertuples()
    expected = [plain_bits(chat, ids_of(chat, text)) for text in (CHAT, bad)]
    assert [item.good_surprisal, item.bad_surprisal] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("analysis", [redundancy, heads])
def test_an_analysis_that_shares_one_opening_refuses_texts_with_two(chat, analysis):
    with pytest.raises(
        HeadwiseError, match=r"row 2: this text starts with <\|im_start\|> .* first with <\|endoftext\|>"
    ):
        analysis(chat, ["The ferry left", CHAT])


@pytest.mark.slow
def test_patch_and_lens_put_nothing_before_a_chat_and_the_bos_before_other_prompts(chat):
    prompts = [(CHAT, CHAT.replace("user", "the")), ("The ferry left", "The river left")]
    pairs = [(*each, "a", "b") for each in prompts]
    a, b = (ids_of(chat, letter)[0] for letter in "ab")
    expected = [
        np.log(after[a] / after[b])
        for front, pair in zip(([], [0]), prompts, strict=True)
        for prompt in pair
        for after in [distributions(load_model(chat), [*front, *ids_of(chat, prompt)])[-1]]
    ]
    assert metrics(patch(chat, pairs, answer_space=False, **ONE_PATCH)) == pytest.approx(expected, abs=1e-4)
    read = lens(chat, pairs=pairs, answer_space=False)["pairs"]
    assert read.attributed.tolist() == pytest.approx(expected[::2], abs=1e-4)


@pytest.mark.slow
def test_the_command_line_chooses_the_bos_and_spells_tokens_out(chat, tmp_path):
    (tmp_path / "texts.txt").write_text("a<|im_end|>")
    options = ("--texts", "texts.txt", "--out", "run", "--literal", "--bos-token", "<|im_start|>")
    assert in_this_process("surprisal", chat, *options, cwd=tmp_path).returncode == 0
    spelled = [each for part in ("a", "<|", "im", "_", "end", "|>") for each in ids_of(chat, part)]
    total = pd.read_csv(tmp_path / "run/texts.csv").surprisal[0]
    assert total == pytest.approx(plain_bits(chat, [1, *spelled]), rel=1e-5)
    assert "Read as special tokens" in in_this_process("generate", chat, CHAT, "--max-new-tokens", 1).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "as_released", "why"),
    [
        ("The ferry", {"bos_token": 1}, "its BOS was <|im_start|> (id 1), now <|endoftext|> (id 0)"),
        ("The <|im_end|>", {"literal": True}, "are now read as those tokens"),
    ],
)
def test_a_run_with_the_earlier_bos_or_tokens_is_another_and_says_why(chat, tmp_path, text, as_released, why):
    (tmp_path / "texts.txt").write_text(text)
    surprisal(chat, tmp_path / "texts.txt", out=tmp_path / "run", **as_released)
    record = json.loads((tmp_path / "run/run.json").read_text())
    record["headwise_run_format"], record["versions"]["headwise"] = 1, "0.2.0"
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    assert_refused(
        in_this_process("surprisal", chat, "--texts", "texts.txt", "--out", "run", cwd=tmp_path), why
    )
    assert surprisal(chat, tmp_path / "texts.txt", out=tmp_path / "run", **as_released).run["complete"]


@pytest.mark.slow
def test_a_resumed_run_names_each_device_and_version(chat, tmp_path):
    now = surprisal(chat, ["The ferry"], out=tmp_path).run
    assert "also_run_on" not in now
    then = {"device": now["device"] | {"kind": "Other card"}, "versions": now["versions"] | {"jax": "0.0.1"}}
    (tmp_path / "run.json").write_text(json.dumps(now | then))
    for _ in range(2):
        resumed = surprisal(chat, ["The ferry"], out=tmp_path).run
        assert (resumed["also_run_on"], resumed["device"]) == ([then], now["device"])
    assert "Other card" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_track_reads_a_trainers_folder_and_refuses_two_copies_of_one_checkpoint(tmp_path):
    texts = ["A boat left", "The sea"]
    tracked = track(CASES / "trainer-run", measures="loss", texts=texts, lengths=[3])
    assert tracked["track"].step.tolist() == [5, 10]
    assert "stays at" in tracked.finding  # the trainer saved the same weights twice
    for step in (0, 1000):
        shutil.copytree(CASES / "second-stop", tmp_path / f"step{step}")
    for models in (tmp_path, sorted(tmp_path.iterdir())):
        with pytest.raises(HeadwiseError, match=r"step0 and .*step1000 hold the same weights"):
            track(models, measures="loss", texts=texts, lengths=[3])


@pytest.mark.slow
def test_a_chat_model_trains_on_documents_and_then_stops_at_their_end(chat, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS), "utf-8")
    start = {"from": str(chat), "kv_heads": 1, "kv_method": "fitted", "calibration_tokens": 512}
    config = {"model": start, "data": {"files": str(tmp_path / "a.txt"), "length": 16}}
    for _ in range(2):
        result = train(config | {"training": {"steps": 1, "batch": 2}}, out=tmp_path / "run")
    stream = np.fromfile(tmp_path / "run/data/training.tokens", "<u2")
    assert np.bincount(stream)[:3].tolist() == [len(TEXTS), 0, 0]
    saved = load_model(result.folder / "model").config
    assert (saved.bos_token, saved.eos_tokens) == (0, (2, 0))


@pytest.mark.parametrize(
    ("content", "clean"),
    [
        ('clean,corrupted\n" a b", c\n', " a b"),
        ("clean,corrupted\n a b,c\n", " a b"),
        ("clean , corrupted\n a b , c\n", "a b"),
        ('{"clean": "a b\\n", "corrupted": "c"}', "a b\n"),
        ('{"title": "mine", "order": [1], "data": [{"clean": " a b", "corrupted": "c"}]}', " a b"),
        ('{"clean": " a b", "corrupted": "c", "spans": [{"start": 0}]}', " a b"),
    ],
)
def test_a_prompt_keeps_its_white_space_unless_the_header_is_padded_too(tmp_path, content, clean):
    (path := tmp_path / ("pairs.json" if content[0] == "{" else "pairs.csv")).write_text(content)
    assert [pair.clean for pair in read_pairs(path).pairs] == [clean]


def test_pairs_that_cannot_be_read_as_they_are_meant_are_refused_with_the_fix(chat, tmp_path):
    (several := tmp_path / "several.jsonl").write_text('{"clean": "a", "answer": ["b", ["c"]]}')
    ids = {"answer": "correct_idx", "foil": "incorrect_idx"}
    for source, columns, fix in [
        (CASES / "other-names.jsonl", {}, "name yours with --clean"),
        (CASES / "other-names.jsonl", {"clean": "prompt"}, "no column 'prompt'; choose with --clean"),
        (CASES / "answer-ids.csv", ids, "say so with --answer-ids"),
        (CASES / "leading-space.csv", {"answer_ids": True}, "must hold whole numbers"),
        (several, {}, "a list of texts"),
        ("garden-path", {"clean": "a"}, "are for a table of prompts"),
    ]:
        with pytest.raises(HeadwiseError, match=fix):
            read_pairs(source, PairColumns(**columns))
    (padded := tmp_path / "padded.csv").write_text("clean,corrupted,answer\na b, c b, d\n")
    with pytest.raises(HeadwiseError, match="a space follows each comma"):
        patch(chat, padded)
    with pytest.raises(HeadwiseError, match="has no token 99999"):
        patch(chat, [("a", "b", 99999, 5)], answer_ids=True)
    with pytest.raises(HeadwiseError, match="remove the space at the prompt's end"):
        patch(chat, [("of ", "in ", "the", "a")])


@pytest.mark.hub
def test_smollm2_gets_the_prompts_that_were_written(from_hub):
    for bos in (False, True):
        result = patch(from_hub(SMOL), CASES / "chat-pairs.jsonl", bos=bos, **ONE_PATCH)
        assert metrics(result) == pytest.approx([8.770, -1.718], abs=2e-3)
    digits = patch(SMOL, CASES / "digit-answers.csv", **ONE_PATCH)
    assert digits["pairs"][["answer_tokens", "foil_tokens"]].to_numpy().tolist() == [["7", "9"]]
    assert "scores “7” against “9”, after a prompt that ends in “4 ␣is ␣”" in " ".join(digits.notes)
    spaced = patch(SMOL, [("3 plus 4 is ", "5 plus 4 is ", "7", "9")], **ONE_PATCH)
    assert metrics(digits) == metrics(spaced)


@pytest.mark.hub
def test_smollm2_reads_plain_text_after_its_document_separator(from_hub):
    def first_twelve(**options):
        tokens = surprisal(from_hub(SMOL), **options)["tokens"]
        return tokens.groupby("text").head(12).surprisal.mean()

    assert [first_twelve(), first_twelve(bos_token="<|im_start|>")] == pytest.approx([6.65, 7.66], abs=0.006)


@pytest.mark.hub
def test_gpt2_gets_a_prompts_leading_space(from_hub):
    result = patch(from_hub(GPT2), CASES / "leading-space.csv", **ONE_PATCH)
    assert result["patching"].restored[0] == pytest.approx(0.8002, abs=1e-4)
    assert metrics(result)[::2] == pytest.approx([8.508, 12.832], abs=1e-3)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("file", "names", "expected"),
    [
        ("other-names.jsonl", "clean_prefix patch_prefix clean_answer patch_answer", [5.263, -5.282]),
        ("auto-circuit-style.json", "clean corrupt answers wrong_answers", [5.208, -2.125]),
        ("answer-ids.csv", "clean corrupted correct_idx incorrect_idx", [5.263, -5.282]),
    ],
)
def test_options_name_the_columns_of_other_tools_pairs(from_hub, tmp_path, file, names, expected):
    flags = [
        each
        for pair in zip(("--clean", "--corrupted", "--answer", "--foil"), names.split(), strict=True)
        for each in pair
    ]
    flags += ["--answer-ids"] * ("idx" in names)
    site = ("--site", "ffn-output", "--layers", 0)
    process = in_this_process(
        "patch", from_hub(GPT2), "--pairs", CASES / file, *flags, *site, "--out", tmp_path
    )
    assert process.returncode == 0, process.stderr
    assert metrics({"pairs": pd.read_csv(tmp_path / "pairs.csv")}) == pytest.approx(expected, abs=1e-3)
