"""Tasks whose labels are apart from their inputs, and tests at other lengths and difficulties."""

import itertools
from functools import reduce

import jax
import numpy as np
import pytest
from browser import assert_displays_well
from scipy import special, stats
from tiny import variant

from headwise.experiments import track, train
from headwise.experiments.training.data.base import inputs_and_labels
from headwise.experiments.training.data.sources import TASK_CLASSES
from headwise.experiments.training.evaluation import evaluate_model
from headwise.experiments.training.loss import at_labels
from headwise.experiments.training.settings import DataSettings, TrainingSettings
from headwise.experiments.training.step import first_state, language_step
from headwise.models import HeadwiseError
from headwise.models.decoder import parameter_values
from headwise.weights import load_model


def task(name, **keys):
    return TASK_CLASSES[name](DataSettings(task=name, **keys))


def drawn(name, count, **keys):
    samples = task(name, **keys).sample(np.random.default_rng(0), count)
    return samples.tokens, samples.labels


def is_even(counts, expected=None):
    return stats.chisquare(counts, None if expected is None else expected * np.sum(counts)).pvalue > 1e-3


def test_mqar_asks_each_key_once_and_labels_it_with_its_value():
    tokens, labels = drawn("mqar", 300, vocab_size=32, length=24, pairs=[2, 6])
    counts = (labels >= 0).sum(1)
    assert set(counts) == {2, 6}
    assert is_even(np.bincount(counts)[[2, 6]])
    for row, answers, pairs in zip(tokens, labels, counts, strict=True):
        table = dict(zip(row[: 2 * pairs : 2], row[1 : 2 * pairs : 2], strict=True))
        assert len(table) == len(set(table.values())) == pairs
        assert all(1 <= key < 16 <= value < 32 for key, value in table.items())
        (asked,) = np.nonzero(answers >= 0)
        assert (asked >= 2 * pairs).all()
        assert (asked % 2 == 0).all()
        assert dict(zip(row[asked], answers[asked], strict=True)) == table


def test_mqar_has_the_statistics_of_its_definition():
    tokens, labels = drawn("mqar", 8000, vocab_size=32, length=20, pairs=3)
    assert is_even(np.bincount(tokens[:, :6:2].ravel())[1:])
    assert is_even(np.bincount(tokens[:, 1:6:2].ravel())[16:])
    others = np.bincount(tokens[:, 6:][labels[:, 6:] < 0])
    assert others[0] == 0  # BOS
    assert is_even(others[1:])
    rows, asked = np.nonzero(labels >= 0)
    assert np.mean(tokens[rows, asked + 1] == labels[rows, asked]) == pytest.approx(1 / 31, abs=0.005)

    weights, chances = np.arange(1, 8) ** -0.99, np.zeros((3, 7))
    for order in itertools.permutations(range(7), 3):  # every way to draw without replacement
        chosen = weights[list(order)]
        chances[range(3), order] += np.prod(chosen / (weights.sum() - chosen.cumsum() + chosen))
    for pair in range(3):
        slots = (np.argmax(labels == tokens[:, [2 * pair + 1]], axis=1) - 6) // 2
        assert is_even(np.bincount(slots), chances[pair])


def test_selective_copying_labels_the_last_blanks_with_the_symbols_in_order():
    words = task("selective-copying", length=12, copied=3).words
    tokens, labels = drawn("selective-copying", 2000, length=12, copied=3)
    for row, answers in zip(tokens[:50], labels, strict=False):
        before, after = " ".join(words[each] for each in row).split("|")
        assert after.split() == ["_"] * 3
        assert [words[each] for each in answers[9:]] == before.replace("_", "").split()
    assert (labels[:, :9] == -1).all()
    assert is_even((tokens[:, :8] > 2).sum(0))


def test_parity_and_permutations_are_labelled_with_the_product_so_far():
    words = np.array(task("parity").words)
    for row, answers in zip(*drawn("parity", 20, length=9), strict=True):
        assert words[answers].tolist() == [str(list(words[row[: at + 1]]).count("1") % 2) for at in range(9)]
    for degree, size in ((3, 6), (5, 120)):
        words = task("permutations", degree=degree).words
        assert len(set(words[1:])) == size
        matrices = [None, *(np.eye(degree)[list(map(int, word))] for word in words[1:])]
        for row, answers in zip(*drawn("permutations", 5, degree=degree, length=7), strict=True):
            for at in range(7):
                product = reduce(np.matmul, [matrices[each] for each in row[at::-1]])
                np.testing.assert_array_equal(matrices[answers[at]], product)


def plain_scores(model, tokens, labels, score_from=0):
    """The loss in bits and the accuracy, from all the logits of a plain call with BOS in front."""
    logits = np.asarray(model(np.pad(tokens, ((0, 0), (1, 0)))).logits, float)[:, 1:]
    scored = (labels >= 0) & (np.arange(tokens.shape[1]) >= score_from)
    bits = -special.log_softmax(logits[scored], -1)[range(scored.sum()), labels[scored]] / np.log(2)
    return bits.mean(), np.mean(logits[scored].argmax(-1) == labels[scored])


@pytest.mark.parametrize(("name", "keys"), [("mqar", {"pairs": [1, 3], "vocab_size": 16}), ("parity", {})])
def test_the_loss_at_the_labels_is_that_of_a_plain_call(name, keys):
    data = task(name, length=12, samples=10, **keys)
    model, samples = variant("llama", layers=1, vocab_size=data.vocab_size), data.held_out("test")
    expected = plain_scores(model, samples.tokens, samples.labels)
    found = evaluate_model(model, data, samples, batch=4)
    assert (found.loss, found.accuracy) == pytest.approx(expected, rel=1e-5)

    settings = TrainingSettings(batch=10)
    batch = at_labels(*(each[None] for each in inputs_and_labels(samples, 0, data.positions)))
    state = first_state(parameter_values(model), settings)
    _, figures = language_step(model.config, settings, 0)(state, batch, np.float32(0))
    assert figures[0] == pytest.approx(expected[0], rel=1e-5)


def test_a_step_forms_logits_only_at_the_labels():
    data, settings = task("mqar", vocab_size=997, length=40, pairs=4), TrainingSettings(batch=3)
    model = variant("llama", layers=1, vocab_size=997)
    batch = at_labels(*(each[None] for each in data.training_batch(0, 0, 3)))
    state = jax.eval_shape(lambda: first_state(parameter_values(model), settings))
    text = language_step(model.config, settings, 0).lower(state, batch, np.float32(0)).as_text()
    assert "<12x997xf32>" in text
    assert "120x997x" not in text
    assert "40x997x" not in text


def previous(rng, count, length=8, symbols=6, loss=None):
    """The label is the token before, and some tokens have none."""
    tokens = rng.integers(1, 1 + symbols, (count, length))
    labels = np.where(rng.random(tokens.shape) < 0.7, np.roll(tokens, 1, axis=1), -1)
    labels[:, 0] = -1
    return {"tokens": tokens, "labels": labels}


@pytest.mark.slow
def test_a_task_of_the_users_with_labels_is_learned_tested_and_tracked(tmp_path):
    tests = {"far": {"length": 24, "score_from": 8}, "easy": {"symbols": 2, "samples": 32, "loss": 7}}
    config = {
        "model": {"width": 32, "layers": 1, "context": 25},
        "data": {"task": previous, "tests": tests},
        "training": {"steps": 200, "learning_rate": 0.01, "keep_every": 200},
    }
    result = train(config, out=tmp_path / "run")
    summary, model = result["summary"].iloc[0], load_model(tmp_path / "run" / "model")
    assert summary.accuracy > 0.99
    far = plain_scores(model, **previous(np.random.default_rng([2]), 256, length=24), score_from=8)
    easy = plain_scores(model, **previous(np.random.default_rng([2]), 32, symbols=2))
    np.testing.assert_allclose(result["tests"][["loss", "accuracy"]], [far, easy], rtol=1e-3, atol=1e-6)
    assert result["tests"][["length", "own_loss"]].fillna(0).to_numpy().tolist() == [[24, 0], [8, 7]]
    assert summary.accuracy_far == result["metrics"].accuracy_far.iloc[-1] == pytest.approx(far[1])
    assert summary.mean_test_accuracy == pytest.approx((far[1] + easy[1]) / 2)
    assert_displays_well(result)

    held_out = {name: each[:64] for name, each in previous(np.random.default_rng([2]), 256).items()}
    tracked = track(tmp_path / "run", measures=["heads"], out=tmp_path / "track")["track"]
    assert tracked.loss.iloc[-1] == pytest.approx(plain_scores(model, **held_out)[0], rel=1e-3, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["induction", "copying", "recall", "grammar", "selective-copying", "permutations"]
)
def test_every_built_in_task_can_be_tested_beyond_the_context(name, tmp_path):
    data = {"task": name, "length": 16, "samples": 8, "tests": {"far": {"length": 32}}}
    result = train({"model": {"width": 8, "layers": 1}, "data": data, "training": {"steps": 0}}, out=tmp_path)
    (test,) = result["tests"].itertuples()
    as_trained = {"recall": {"pairs": 3}, "selective-copying": {"copied": 2}}.get(name, {})
    longer = task(name, length=32, samples=8, **as_trained).held_out("test")
    assert (test.length, test.scored) == (32, longer.scored.sum())
    assert test.loss == pytest.approx(np.log2(task(name).vocab_size), rel=0.1)  # of random weights


@pytest.mark.slow
def test_parity_is_tracked_although_two_tokens_are_too_few_for_head_scores(tmp_path):
    config = {"model": {"width": 8, "layers": 1}, "data": {"task": "parity", "length": 8, "samples": 64}}
    trained = train(config | {"training": {"steps": 2, "keep_every": 2}}, out=tmp_path / "run")
    tracked = track(tmp_path / "run", out=tmp_path / "track")
    assert tracked["track"].loss.iloc[-1] == pytest.approx(trained["summary"].loss.item(), rel=1e-5)
    assert any(note.startswith("The measure heads is left out") for note in tracked.notes)


def returning(**changes):
    return lambda rng, count: previous(rng, count) | changes


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"task": "mqar", "pairs": 17}, "an even length of at least 68 for 17 pairs, not 64"),
        ({"task": "mqar", "length": 33}, "an even length"),
        ({"task": "mqar", "vocab_size": 9}, "a vocab_size of at least 10"),
        ({"task": "mqar", "pairs": [4, 0]}, "a whole number from 1, or a list"),
        ({"task": "mqar", "loss_on": "all"}, "on its labels alone"),
        ({"task": "parity", "pairs": 4}, "pairs is a key of mqar and recall alone"),
        ({"task": "parity", "vocab_size": 9}, "this task has its own vocabulary"),
        ({"task": "selective-copying", "copied": 32}, "a length above 64"),
        ({"task": "mqar", "tests": {"x": {"pears": 8}}}, "data.tests.x: unknown key 'pears'; did you mean"),
        ({"task": "mqar", "tests": {"x": {"pairs": 32}}}, "data.tests.x: .*at least 128 for 32 pairs"),
        ({"task": "parity", "tests": {"x": {"score_from": 64}}}, "no token is scored from position 64"),
        ({"task": "permutations", "tests": {"x": {"degree": 5}}}, "changes the task's vocabulary"),
        ({"tokens": np.arange(9999) % 7, "tests": {"x": {}}}, "only a task has tests"),
        ({"task": previous, "tests": {"x": {"size": 3}}}, "unexpected keyword argument 'size'"),
        ({"task": previous, "tests": {"x": {"symbols": 9}}}, "outside 0-6; set a larger data.vocab_size"),
        ({"task": returning(mask=1)}, "must return the keys tokens and labels"),
        (
            {"task": returning(labels=np.full((1024, 8), -100))},
            "the label -100; where there is none, give -1",
        ),
        ({"task": returning(labels=np.zeros(8, int))}, r"integer labels of shape \[1024, 8\]"),
    ],
)
def test_a_task_or_a_test_that_cannot_be_is_refused(data, message):
    with pytest.raises(HeadwiseError, match=message):
        train({"data": data, "training": {"steps": 1}})


def test_learned_positions_must_reach_as_far_as_the_tests():
    data = {"task": "parity", "length": 8, "tests": {"far": {"length": 16}}}
    with pytest.raises(HeadwiseError, match=r"each of 9 positions.*set model\.context = 17"):
        train({"model": {"rotary": False}, "data": data})
