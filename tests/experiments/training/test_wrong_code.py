"""Code of the user's that cannot work is refused, with its cause and its place."""

import pickle

import cloudpickle
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from own_ideas import CosineRouter, FlaxFFN, alibi, echo, momentum

from headwise.experiments import train
from headwise.models import Attention, HeadwiseError
from headwise.weights.files.supplied_code import as_own, read_code

SIZES = {"width": 16, "layers": 1, "heads": 2}
ECHO = {"model": SIZES, "data": {"task": echo, "samples": 16}, "training": {"steps": 4}}


class Peeking(Attention):
    def __call__(self, x, layout, tap):
        return super().__call__(x, layout, tap) + jnp.roll(x, -1, axis=1)


class Dropping(FlaxFFN):
    def __init__(self, config, hidden, init):
        super().__init__(config, hidden, init)
        self.dropout = nnx.Dropout(0.5, rngs=init.rngs)


def task(function):
    return {"data": {"task": function}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            task(lambda rng, count: rng.random((count, 8))),
            r"must return integer ids of shape \[1024, length\]",
        ),
        (task(lambda rng, count: np.random.default_rng().integers(9, size=(count, 8))), "its argument rng"),
        (task(lambda rng, count: rng.integers(-1, 9, (count, 8))), "ids cannot be negative"),
        (task(lambda rng, count: (echo(rng, count)[0], np.ones(3, bool))), "must return a mask"),
        (task(lambda rng, count: 1 / 0), r"failed \(test_wrong_code.py, line \d+\): ZeroDivisionError"),
        ({"data": {"task": echo, "vocab_size": 5}}, "set a larger data.vocab_size"),
        ({"data": {"task": echo, "length": 20}}, "gives 12 tokens a sequence, and data.length is 20"),
        ({"model": {"edits": {"score": alibi}}}, "unknown site 'score'"),
        ({"model": {"edits": {"q": lambda q: q[0]}}}, "must return shape"),
        ({"model": {"router": CosineRouter}}, "a router needs experts"),
        ({"model": SIZES | {"attention": Peeking}}, "depends on later tokens"),
        ({"model": SIZES | {"ffn": Dropping}}, "ffn.dropout.* is state that changes from call to call"),
        ({"training": {"optimiser": optax.inject_hyperparams(optax.adam)}}, "keeps the rate in its state"),
        ({"training": {"optimiser": lambda rate: rate}}, "must return an Optax optimiser"),
        ({"training": {"optimiser": momentum, "parametrisation": "completep"}}, "rules for AdamW and Muon"),
        ({"training": {"optimiser": momentum, "weight_decay": 0.1}}, "weight_decay would do nothing"),
        ({"training": {"optimiser": optax.adam, "beta2": 0.99}}, "beta2 would do nothing"),
        ({"training": {"optimiser": optax.sgd(0.1), "learning_rate": 0.5}}, "keeps its own rate"),
        (
            {"measures": [lambda model, texts: texts]},
            r"must return a number, .* not an array of shape \(16, 12\)",
        ),
    ],
)
def test_wrong_code_is_refused_with_its_cause(changes, message, tmp_path):
    with pytest.raises(HeadwiseError, match=message):
        train(ECHO | changes, out=tmp_path)


def test_a_measures_name_that_headwise_has_too_is_refused(tmp_path):
    with pytest.raises(HeadwiseError, match="both define 'heads'"):
        train({"data": {"task": "recall"}, "measures": ["heads"]}, code={"heads": echo}, out=tmp_path)


def test_code_that_was_sent_to_a_worker_is_blamed_by_its_file(tmp_path):
    (tmp_path / "ideas.py").write_text("def broken():\n    return 1 / 0\n")
    sent = pickle.loads(cloudpickle.dumps(as_own(read_code(tmp_path / "ideas.py")["broken"])))
    with pytest.raises(HeadwiseError, match=r"broken failed \(ideas.py, line 2\): ZeroDivisionError"):
        sent()
