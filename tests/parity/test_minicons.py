import numpy as np
import pytest
from minicons.scorer import IncrementalLMScorer
from tiny import TEXTS

from headwise.experiments import minimal_pairs, surprisal


@pytest.mark.hub
@pytest.mark.parametrize("corrected", [False, True])
def test_surprisal_agrees_with_minicons_away_from_the_first_and_last_word(from_hub, corrected):
    # Single sentences: minicons leaves EOS out of a boundary, which matters after a full stop.
    name, texts = from_hub("openai-community/gpt2"), [text.split(". ")[0] for text in TEXTS[:4]]
    words = surprisal(name, texts)["words"]
    scorer = IncrementalLMScorer(name, "cpu")
    for text, rows in words.groupby("text"):
        (scores,) = scorer.token_score(
            texts[text], surprisal=True, base_two=True, bos_token=True, bow_correction=corrected
        )
        starts = [0, *(place for place, (token, _) in enumerate(scores[1:]) if token.startswith("Ġ"))]
        theirs = np.add.reduceat([bits for _, bits in scores[1:]], starts)
        ours = rows.surprisal_corrected if corrected else rows.surprisal
        np.testing.assert_allclose(ours[1:-1], theirs[1:-1], atol=1e-3)


def bits(scorer, texts):
    """minicons' summed surprisal of each text."""
    scores = scorer.sequence_score(list(texts), reduction=lambda each: -each.sum().item(), bos_token=True)
    return np.array(scores) / np.log(2)


@pytest.mark.hub
def test_minimal_pairs_agree_with_minicons(from_hub):
    name = from_hub("openai-community/gpt2")
    items, scorer = minimal_pairs(name)["items"], IncrementalLMScorer(name, "cpu")
    good, bad = bits(scorer, items.good), bits(scorer, items.bad)
    np.testing.assert_allclose(items[["good_surprisal", "bad_surprisal"]].T, [good, bad], atol=2e-3)
    assert items.correct.tolist() == (bad > good).tolist()
