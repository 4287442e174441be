import numpy as np
import oracle
import pytest
import torch
from blocks import whole_matrix
from cases import CASES, VOCAB
from scipy.special import log_softmax
from tiny import checkpoint_folder

from headwise.metrics import token_surprisals
from headwise.metrics.engine.packing import Packing
from headwise.weights import load_model

# One text fills a row of 4,096 slots, and the others share one.
TEXTS = [np.random.default_rng(n).integers(1, VOCAB, n).tolist() for n in (4095, 1100, 900)]


@pytest.mark.parametrize("case", ["gemma2", "gpt-oss"])  # both have windows; one caps, and one has sinks
def test_4096_tokens_have_the_surprisals_of_transformers_and_of_the_whole_matrix(case, tmp_path, monkeypatch):
    monkeypatch.setattr("headwise.metrics.engine.packing.COMPILATION_COST", 10**9)  # one size of row
    assert [len(pack.slots) for pack in (Packing(TEXTS, 0)[at] for at in range(2))] == [1, 2]
    changes = {"max_position_embeddings": 4096, "sliding_window": 700}
    assert "sliding_window" in CASES[case]
    model = load_model(checkpoint_folder(tmp_path, case, **changes))
    in_blocks, peer = token_surprisals(model, TEXTS, bos=0), oracle.load(tmp_path, torch.float32)
    with whole_matrix():
        for ours, whole in zip(in_blocks, token_surprisals(model, TEXTS, bos=0), strict=True):
            np.testing.assert_allclose(ours.tokens, whole.tokens, atol=2e-5, rtol=0)
    for text, ours in zip(TEXTS, in_blocks, strict=True):
        log_probs = log_softmax(oracle.logits(peer, [[0, *text[:-1]]])[0].astype(float), -1)
        np.testing.assert_allclose(
            ours.tokens, -log_probs[range(len(text)), text] / np.log(2), atol=1e-4, rtol=0
        )
