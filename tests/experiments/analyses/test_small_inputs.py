"""Each file of `tests/small_inputs` stands for a kind of input that is easy to misread.

Bits are GPT-2's, from transformers, with BOS and no prefix space.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from command_line import assert_refused, in_this_process
from safetensors.numpy import load_file, save_file
from tiny import byte_level_tokenizer, distributions

from headwise.experiments import garden_path, minimal_pairs, surprisal, train
from headwise.experiments.inputs import read_texts
from headwise.experiments.inputs.configs import read_config
from headwise.models import HeadwiseError
from headwise.weights import load_model, load_tokenizer

FILES = Path(__file__).parents[2] / "small_inputs"


@pytest.fixture(scope="module")
def gpt2(from_hub):
    return from_hub("openai-community/gpt2")


@pytest.fixture(scope="module")
def bits(tiny_folder):
    """The tiny model's surprisal of a text, from its whole softmax."""
    model, bos = load_model(tiny_folder), load_tokenizer(tiny_folder).bos

    def of_text(text):
        tokens = byte_level_tokenizer().encode(text).ids
        return -np.log2(distributions(model, [bos, *tokens])[range(len(tokens)), tokens]).sum()

    return of_text


def noted(result, *words):
    return any(all(word in note for word in words) for note in result.notes)


@pytest.mark.hub
def test_two_equal_position_columns_both_count_from_1(gpt2):
    result = garden_path(
        gpt2, FILES / "two-positions.csv", contrast="condition=UNAGREE-AGREE", ablate_layers=None
    )
    assert result["items"].cost.tolist() == pytest.approx([2.98, 5.57], abs=0.005)
    assert noted(result, "count words from 1")


@pytest.mark.hub
def test_a_word_a_row_is_scored_in_context(gpt2):
    result = surprisal(gpt2, FILES / "word-per-row.tsv", column="word", group="item")
    assert len(result["texts"]) == 2
    assert result["words"].set_index("word").surprisal[["ferry", "the"]].tolist() == pytest.approx(
        [15.21, 3.17], abs=0.005
    )


def test_a_word_a_row_without_group_is_refused_with_that_option(tiny_folder):
    with pytest.raises(HeadwiseError, match="--group"):
        surprisal(tiny_folder, FILES / "word-per-row.tsv", column="word")


def test_bos_is_the_tokenizers_where_the_config_names_an_ordinary_word():
    tokenizer = load_tokenizer(FILES / "bos-mismatch")
    assert tokenizer.encode("The ferry") == [1, 3, 4]
    assert "(id 5) as BOS" in tokenizer.notes()[0]


def test_an_adapter_is_refused_with_the_way_to_merge_it():
    with pytest.raises(HeadwiseError, match=r"LoRA .*merge_and_unload"):
        load_model(FILES / "base-with-adapter")


@pytest.mark.slow
def test_weights_saved_under_torch_compile_load_as_those_without_its_prefix(tmp_path):
    plain = shutil.copytree(FILES / "compiled-prefix", tmp_path / "plain")
    tensors = load_file(plain / "model.safetensors")
    assert all(name.startswith("_orig_mod.") for name in tensors)
    save_file(
        {name.removeprefix("_orig_mod."): each for name, each in tensors.items()}, plain / "model.safetensors"
    )
    compiled, expected = (load_model(each)([[1, 3, 4]]).logits for each in (FILES / "compiled-prefix", plain))
    np.testing.assert_array_equal(compiled, expected)


def test_unspaced_text_gets_a_note_and_a_table_of_tokens(tiny_folder, bits):
    result, lines = (
        surprisal(tiny_folder, FILES / "unspaced.txt"),
        (FILES / "unspaced.txt").read_text("utf-8").split(),
    )
    assert noted(result, "without spaces", "tokens.csv")
    assert "a character carries" in result.finding
    for text, tokens in result["tokens"].groupby("text"):
        assert "".join(tokens.drop_duplicates("start").token) == lines[text]
        assert tokens.surprisal[tokens.end <= 3].sum() == pytest.approx(bits(lines[text][:3]), abs=1e-3)


def test_in_unspaced_pairs_the_marked_span_is_the_critical_region(tiny_folder, bits):
    [row] = garden_path(tiny_folder, FILES / "unspaced-pairs.csv", ablate_layers=None)["items"].itertuples()
    assert (row.critical, row.garden_path) == ("褒めた", "先生が生徒を褒めた人に会った。")
    first, second = (
        bits(opening + "褒めた") - bits(opening) for opening in ("先生が生徒を", "先生は、生徒を")
    )
    assert row.cost == pytest.approx(first - second, abs=1e-3)


def test_a_blimp_file_gives_the_whole_sentence_difference_and_accuracy(tiny_folder, bits):
    result = minimal_pairs(tiny_folder, FILES / "minimal-pairs.jsonl")
    expected = bits("The ferries leaves early.") - bits("The ferries leave early.")
    assert result["items"].difference.item() == pytest.approx(expected, abs=1e-3)
    assert result["summary"].accuracy.item() == (expected > 0)
    assert result["items"].pairID.item() == "0"


@pytest.mark.parametrize("region", [4, "Verb"])
def test_a_region_a_row_gives_one_pair(tiny_folder, bits, region):
    options = {"contrast": "ambig-unambig", "region": region, "ablate_layers": None}
    [row] = garden_path(tiny_folder, FILES / "region-per-row.csv", **options)["items"].itertuples()
    openings = ("While the cook stirred the soup", "While the cook stirred, the soup")
    first, second = (bits(opening + " boiled") - bits(opening) for opening in openings)
    assert row.cost == pytest.approx(first - second, abs=1e-3)


def test_a_sheet_is_chosen_with_an_option():
    with pytest.raises(HeadwiseError, match=r"'Items', 'Fillers'.*--sheet"):
        read_texts(FILES / "two-sheets.xlsx")
    assert read_texts(FILES / "two-sheets.xlsx", sheet="Fillers").texts == ("Prices rose again.",)


def test_unused_columns_of_one_name_are_both_kept():
    texts = read_texts(FILES / "duplicate-side-columns.csv")
    assert (texts.texts, list(texts.columns)) == (("The ferry left early.",), ["item", "Ans", "Ans.1"])


def test_parquet_is_read():
    assert read_texts(FILES / "texts.parquet").texts == ("The ferry left at noon.", "Prices rose in March.")


def test_no_rows_are_lost_above_a_word_that_could_be_a_header():
    with pytest.raises(HeadwiseError, match="row 3: cannot tell whether 'prompt' is a header"):
        read_texts(FILES / "lost-rows.csv")


@pytest.mark.parametrize(
    ("name", "quoted"),
    [
        ("slashed-regions.csv", "cook/stirred/"),
        ("ibex-items.js", "var items = ["),
        ("linger-items.txt", "# npz 1 gp"),
        ("maze-input.txt", "gp;1;"),
    ],
)
def test_markup_is_refused_and_quoted(name, quoted):
    with pytest.raises(HeadwiseError, match="is markup") as caught:
        read_texts(FILES / name)
    assert quoted in str(caught.value)


def test_a_backslash_gets_a_note_that_quotes_it():
    [remark] = read_texts(FILES / "backslash.csv").remarks
    assert "didn\\'t" in remark


@pytest.mark.slow
def test_an_end_of_text_line_ends_a_document(tmp_path, tiny_folder):
    _, config, _ = read_config(FILES / "stories.toml")
    config["data"] |= {"files": str(FILES / "stories.txt"), "tokenizer": str(tiny_folder / "tokenizer.json")}
    result = train(config, out=tmp_path)
    stories = ("Mia had a red kite.\nThe wind took it away.", "Tom found a shell.\nHe gave it to his aunt.")
    expected = [token for story in stories for token in (*byte_level_tokenizer().encode(story).ids, 0)]
    assert np.fromfile(tmp_path / "data" / "training.tokens", "<u2").tolist() == expected
    assert noted(result, "stories.txt", "<|endoftext|> ends a document")


@pytest.mark.parametrize(
    ("name", "advice"), [("format-quoted.toml", "without quotes"), ("empty.toml", "[data]")]
)
def test_a_faulty_config_gets_advice_that_fits_a_config(tmp_path, name, advice):
    assert_refused(in_this_process("train", FILES / name, cwd=tmp_path), advice)
