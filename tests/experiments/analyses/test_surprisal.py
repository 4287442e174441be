import numpy as np
import pandas as pd
import pytest
import tokenizers
from browser import assert_displays_well
from command_line import headwise
from tiny import byte_level_tokenizer, distributions, random_model, sentencepiece_tokenizer

from headwise.experiments import surprisal
from headwise.weights import Tokenizer

AWKWARD = ["A well-known  man hasn't", '"Go," she said.', "café 😀 naïve 日本", "one\ttab and\na break"]
BACKENDS = {"Ġ": byte_level_tokenizer, "▁": sentencepiece_tokenizer}


@pytest.fixture(scope="module")
def model():
    return random_model("llama", bos_token_id=0, eos_token_id=0)


def run(model, backend, texts, **options):
    return surprisal(model, texts, tokenizer=Tokenizer(backend, model.config), **options)


@pytest.mark.parametrize("mark", BACKENDS)
def test_words_sum_to_the_sentence(model, mark):
    backend = BACKENDS[mark]()
    result = run(model, backend, AWKWARD)
    for text, rows in result["words"].groupby("text"):
        assert rows.word.tolist() == AWKWARD[text].split()
        tokens = backend.encode(AWKWARD[text], add_special_tokens=False).ids
        total = -np.log2(distributions(model, [0, *tokens])[range(len(tokens)), tokens]).sum()
        assert rows.surprisal.sum(skipna=False) == pytest.approx(total, abs=1e-3)
        assert result["texts"].surprisal[text] == pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize("prefix_space", [False, True])
@pytest.mark.parametrize("mark", BACKENDS)
def test_corrected_surprisal_equals_brute_force(model, mark, prefix_space):
    """A word's probability is that of its prefix followed by a boundary, over that of the prefix before."""
    backend, words = BACKENDS[mark](), "The old man hasn't rowed.".split()  # noqa: SIM905
    initial = np.array(
        [backend.id_to_token(token).startswith(mark) for token in range(backend.get_vocab_size())]
    )
    prefix = " " * (prefix_space and mark == "Ġ")

    def whole_words(count):
        tokens = (
            backend.encode(prefix + " ".join(words[:count]), add_special_tokens=False).ids if count else []
        )
        p = distributions(model, [0, *tokens])
        follows = initial if count or prefix or mark == "▁" else ~initial
        return np.log2(p[range(len(tokens)), tokens]).sum() + np.log2(
            p[-1, follows | (np.arange(len(initial)) == 0)].sum()
        )

    found = run(model, backend, [" ".join(words)], prefix_space=prefix_space)["words"]
    np.testing.assert_allclose(
        found.surprisal_corrected, -np.diff([whole_words(n) for n in range(6)]), atol=1e-3
    )


def test_without_bos_the_first_word_is_empty_and_not_zero(model):
    words = run(model, byte_level_tokenizer(), ["Extraordinary rain fell", "a"], bos=False)["words"]
    assert (
        words.surprisal.isna().tolist()
        == words.surprisal_corrected.isna().tolist()
        == [True, False, False, True]
    )


def test_a_word_beside_a_line_break_has_no_corrected_surprisal(model):
    words = run(model, byte_level_tokenizer(), ["we left.\n\nThey came back"])["words"]
    assert words.surprisal_corrected.isna().tolist() == [False, True, True, False, False]


def test_words_that_share_a_token_are_empty(model):
    backend = tokenizers.Tokenizer.from_str(byte_level_tokenizer().to_str())
    backend.add_tokens(["of the"])
    wider = random_model("llama", bos_token_id=0, vocab_size=backend.get_vocab_size())
    result = run(wider, backend, ["end of the road"])
    assert result["words"].surprisal.isna().tolist() == [False, True, True, False]
    assert "2 words" in result.notes[0]


@pytest.mark.slow
def test_the_command_slides_over_a_long_text_and_keeps_users_text_as_text(tiny_folder, tmp_path):
    rows = {
        "Sentence": ["=1+1 <script>alert(1)</script> $x$", "word " * 400],
        "word": ["<b>", "NA"],
        "list": ["007", "1e5"],
    }
    pd.DataFrame(rows).to_csv(tmp_path / "texts.csv", index=False)
    process = headwise("surprisal", tiny_folder, "--texts", "texts.csv", "--out", "out", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "slides" in process.stdout
    words = pd.read_csv(tmp_path / "out" / "words.csv", dtype=str, keep_default_na=False)
    assert words.word[:3].tolist() == ["'=1+1", "<script>alert(1)</script>", "$x$"]
    assert words[["input_word", "list"]].iloc[[0, -1]].to_numpy().tolist() == [["<b>", "007"], ["NA", "1e5"]]
    assert (words.surprisal.astype(float) > 0).sum() == 403
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page


@pytest.mark.slow
def test_the_report_displays_well(model, tmp_path):
    assert_displays_well(run(model, byte_level_tokenizer(), [*AWKWARD, "x" * 100], out=tmp_path))
