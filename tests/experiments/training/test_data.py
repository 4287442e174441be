import csv
from collections import Counter

import numpy as np
import pytest

from headwise.experiments.training.data.grammar import Grammar
from headwise.experiments.training.data.tasks import Copying, Induction, Recall
from headwise.experiments.training.settings import DataSettings


@pytest.mark.parametrize(
    ("task", "vocab_size", "positions"),
    [(Induction, 6, 8), (Copying, 5, 5), (Recall, 6, 8), (Grammar, None, 3)],
)
def test_the_optimal_loss_is_that_of_counting_what_follows_each_prefix(task, vocab_size, positions):
    settings = DataSettings(task=task.__name__.lower(), length=8, vocab_size=vocab_size)
    tokens, _, optimal, _ = task(settings).sample(np.random.default_rng(0), 100_000)
    entropies = []
    for end in range(positions + 1):
        shares = np.array(list(Counter(map(bytes, tokens[:, :end].astype("u1"))).values())) / len(tokens)
        entropies.append(-(shares * np.log2(shares)).sum())
    np.testing.assert_allclose(optimal.mean(0)[:positions], np.diff(entropies), atol=0.015)


def test_the_grammars_class_probabilities_are_calibrated_throughout():
    grammar = Grammar(DataSettings(task="grammar", length=8))
    tokens, scored, optimal, _ = grammar.sample(np.random.default_rng(0), 50_000)
    classes = grammar.classes()[tokens]
    sizes = np.bincount(grammar.classes()[1:])
    rows, counts = np.unique(classes, axis=0, return_inverse=True, return_counts=True)[1:]
    common = counts[rows] > 300
    chances = 2 ** -(optimal - np.log2(sizes[classes])).sum(1)
    assert common.any()
    np.testing.assert_allclose(counts[rows][common] / len(tokens), chances[common], rtol=0.2)
    assert 0.1 < scored.mean() < 0.9


@pytest.mark.parametrize("loss_on", ["all", "scored"])
def test_training_never_meets_the_grammars_held_out_sentences_or_their_openings(loss_on):
    grammar = Grammar(DataSettings(task="grammar", length=48, loss_on=loss_on))
    files = {name: list(csv.reader(text.splitlines()))[1:] for name, text in grammar.samples().items()}
    openings = [good.rsplit(" ", 2)[0] for good, _, _ in files["held-out-minimal-pairs.csv"]]
    openings += [text.split(" *")[0] for row in files["held-out-stimuli.csv"] for text in row[2:]]

    def met(tokens):
        text = "\n".join(f" {' '.join(row)} " for row in np.array(grammar.words)[tokens])
        return sum(f" {opening} " in text for opening in openings)

    batch = grammar.training_batch(0, 0, 8000)
    trained = batch[0][:, 1:] if loss_on == "scored" else batch  # the model's input, which starts with BOS
    whole = grammar.sample(np.random.default_rng([0, 0, 0]), 8000).tokens[:, : trained.shape[1]]
    assert (len(openings), met(trained)) == (192 + 96, 0)
    assert met(whole) > 50
    np.testing.assert_array_equal(grammar.classes()[trained], grammar.classes()[whole])
