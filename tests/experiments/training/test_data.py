from collections import Counter

import numpy as np
import pytest

from headwise.experiments.inputs.streams import read_lines, text_files
from headwise.experiments.training.grammar import Grammar
from headwise.experiments.training.settings import DataSettings
from headwise.experiments.training.tasks import Copying, Induction, Recall
from headwise.models import HeadwiseError


@pytest.mark.parametrize(
    ("task", "vocab_size", "positions"),
    [(Induction, 6, 8), (Copying, 5, 5), (Recall, 6, 8), (Grammar, None, 3)],
)
def test_the_optimal_loss_is_that_of_counting_what_follows_each_prefix(task, vocab_size, positions):
    settings = DataSettings(task=task.__name__.lower(), length=8, vocab_size=vocab_size)
    tokens, _, optimal = task(settings).sample(np.random.default_rng(0), 100_000)
    entropies = []
    for end in range(positions + 1):
        shares = np.array(list(Counter(map(bytes, tokens[:, :end].astype("u1"))).values())) / len(tokens)
        entropies.append(-(shares * np.log2(shares)).sum())
    np.testing.assert_allclose(optimal.mean(0)[:positions], np.diff(entropies), atol=0.015)


def test_the_grammars_class_probabilities_are_calibrated_throughout():
    grammar = Grammar(DataSettings(task="grammar", length=8))
    tokens, scored, optimal = grammar.sample(np.random.default_rng(0), 50_000)
    classes = grammar.classes()[tokens]
    sizes = np.bincount(grammar.classes()[1:])
    rows, counts = np.unique(classes, axis=0, return_inverse=True, return_counts=True)[1:]
    common = counts[rows] > 300
    chances = 2 ** -(optimal - np.log2(sizes[classes])).sum(1)
    assert common.any()
    np.testing.assert_allclose(counts[rows][common] / len(tokens), chances[common], rtol=0.2)
    assert 0.1 < scored.mean() < 0.9


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_lines_stream_alike_however_they_were_saved(encoding, tmp_path):
    long = "naïve word " * 20_000
    (tmp_path / "a.txt").write_bytes(f" café \r\n\r\n{long}\r\nlast".encode(encoding))
    pieces = list(read_lines(tmp_path / "a.txt"))
    assert "".join(text + "\n" * ended for text, ended in pieces) == f"café\n{long.strip()}\nlast\n"
    assert max(len(text) for text, _ in pieces) < 70_000


def test_a_control_character_is_refused_by_row(tmp_path):
    (tmp_path / "a.txt").write_text("one\n" * 5000 + "t\x01wo\n")
    with pytest.raises(HeadwiseError, match=r"a\.txt, row 5001"):
        list(read_lines(tmp_path / "a.txt"))


def test_a_folder_of_text_leaves_out_the_runs_inside_it(tmp_path):
    for name in ("a.txt", "more/b.txt", "run/run.json", "run/model/c.txt", ".hidden/d.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    assert [path.name for path in text_files(["."], tmp_path)] == ["a.txt", "b.txt"]
