import numpy as np
import oracle
import pytest
from blocks import whole_matrix
from cases import CASES, VOCAB
from scipy.special import log_softmax
from tiny import checkpoint_folder

from headwise.metrics import token_surprisals
from headwise.metrics.engine.packing import Packing
from headwise.weights import load_model

# One text fills a row of 4,096 slots, and the others share one.
TEXTS = [np.random.default_rng(n).integers(1, VOCAB, n).tolist() for n in (4095, 2100, 1900)]


@pytest.mark.parametrize("case", ["gemma2", "gpt-oss"])  # both have windows; one caps, and one has sinks
def test_4096_tokens_have_the_surprisals_of_transformers_and_of_the_whole_matrix(case, tmp_path, monkeypatch):
    monkeypatch.setattr("headwise.metrics.engine.packing.COMPILATION_COST", 10**9)  # one size of row
    assert [len(pack.slots) for pack in (Packing(TEXTS, 0)[at] for at in range(2))] == [1, 2]
    changes = {"max_position_embeddings": 4096, "sliding_window": 700}
    assert "sliding_window" in CASES[case]
    model, peer = load_model(checkpoint_folder(tmp_path, case, **changes)), oracle.load(tmp_path)
    in_blocks = token_surprisals(model, TEXTS, bos=0)
    with whole_matrix():
        whole = token_surprisals(model, TEXTS, bos=0)
    for text, ours, plain in zip(TEXTS, in_blocks, whole, strict=True):
        log_probs = log_softmax(oracle.logits(peer, [[0, *text[:-1]]])[0], -1)
        theirs = -log_probs[range(len(text)), text] / np.log(2)
        print(case, len(text), np.abs(ours.tokens - plain.tokens).max(), np.abs(ours.tokens - theirs).max())
        np.testing.assert_allclose(ours.tokens, plain.tokens, atol=2e-5, rtol=0)
        # transformers rounds its rotary angles to float32, which at these positions is an error of 2e-4.
        np.testing.assert_allclose(ours.tokens, theirs, atol=1e-3, rtol=0)
