import numpy as np
import pytest
from cases import VOCAB
from tiny import captured, distributions, random_model

from headwise.metrics import token_surprisals
from headwise.metrics.reading.choices import surprisals_and_experts
from headwise.models import HeadwiseError

RNG = np.random.default_rng(0)
INITIAL = RNG.random(VOCAB) < 0.5


@pytest.fixture(scope="module")
def model():
    return random_model("gpt2", eos_token_id=int(np.flatnonzero(~INITIAL)[3]))


def test_surprisals_and_boundaries_equal_those_of_the_whole_softmax(model):
    texts = [RNG.integers(VOCAB, size=length).tolist() for length in (1, 7, 30, 12)]
    for text, found in zip(texts, token_surprisals(model, texts, bos=5, word_initial=INITIAL), strict=True):
        p = distributions(model, [5, *text])
        np.testing.assert_allclose(found.tokens, -np.log2(p[range(len(text)), text]), atol=1e-4)
        boundary = p[:, INITIAL].sum(1) + p[:, model.config.eos_tokens[0]]
        np.testing.assert_allclose(found.boundary, -np.log2(boundary), atol=1e-4)
        assert found.unmarked == pytest.approx(-np.log2(p[0, ~INITIAL].sum()), abs=1e-4)


def test_a_vocabulary_of_several_chunks_counts_each_token_once():
    model = random_model("gpt2", vocab_size=1300)
    text = [1299, 600, 3, 1024]
    (found,) = token_surprisals(model, [text], bos=5)
    np.testing.assert_allclose(
        found.tokens, -np.log2(distributions(model, [5, *text])[range(4), text]), atol=1e-4
    )


@pytest.mark.parametrize("bos", [5, None])
@pytest.mark.parametrize(("window", "length"), [(8, 8), (8, 9), (8, 20), (7, 23), (2, 5)])
def test_a_token_is_scored_in_the_first_window_that_holds_it(model, bos, window, length):
    text = np.random.default_rng(length).integers(VOCAB, size=length).tolist()
    (found,) = token_surprisals(model, [text], bos=bos, window=window, word_initial=INITIAL)
    assert np.isnan([found.tokens[0], found.boundary[0]]).tolist() == [bos is None] * 2
    assert np.isfinite(found.boundary[1:]).all()
    for position in range(bos is None, length):
        start = next(s for s in range(0, length, window // 2) if position < s + window)
        p = distributions(model, [bos] * (bos is not None) + text[start:position])[-1]
        assert found.tokens[position] == pytest.approx(-np.log2(p[text[position]]), abs=1e-4)
        boundary = p[INITIAL].sum() + p[model.config.eos_tokens[0]]
        assert found.boundary[position] == pytest.approx(-np.log2(boundary), abs=1e-4)


@pytest.mark.parametrize("window", [0, 1, 10_000])
def test_an_impossible_window_is_refused(model, window):
    with pytest.raises(HeadwiseError, match=f"the window must hold 2 to .* not {window}"):
        token_surprisals(model, [[1]], bos=0, window=window)


@pytest.mark.parametrize("bos", [5, pytest.param(None, marks=pytest.mark.slow)])
def test_one_pass_gives_a_mixtures_surprisals_and_experts(bos):
    model, front = random_model("olmoe"), [bos] * (bos is not None)
    texts = [np.random.default_rng(length).integers(VOCAB, size=length).tolist() for length in (9, 1, 20)]
    for text, (found, experts) in zip(texts, surprisals_and_experts(model, texts, bos=bos), strict=True):
        tokens = np.pad(front + text, (0, 20 - len(text)))
        own = slice(len(front), len(front + text))
        wanted = [captured(model, tokens[None], f"{at}.experts")[0, own] for at in model.config.sparse_layers]
        np.testing.assert_array_equal(experts, wanted)
        bits = -np.log2(distributions(model, tokens)[range(len(tokens) - 1), tokens[1:]])
        np.testing.assert_allclose(found.tokens[1 - len(front) :], bits[: own.stop - 1], atol=1e-4)
