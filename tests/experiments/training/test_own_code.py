"""The user's own task, tokens, measure, optimiser and architecture."""

import json
import subprocess
import sys
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import own_ideas
import pandas as pd
import pytest
from command_line import assert_refused, headwise, in_this_process
from flax import nnx
from own_ideas import CosineRouter, FlaxFFN, ScaledAttention, alibi, echo, embedding_norm, momentum
from plain_interventions import check_random_variants
from tensorboardX.proto.event_pb2 import Event

from headwise.experiments import convert, heads, train
from headwise.experiments.training import loop
from headwise.models import Attention, HeadwiseError, KVCache
from headwise.models.decoder import parameter_values, with_parameters
from headwise.models.own_code import Own
from headwise.models.own_parts import with_parts
from headwise.weights import load_model, load_tokenizer, save_model

SIZES = {"width": 16, "layers": 1, "heads": 2}
ECHO = {"model": SIZES, "data": {"task": echo, "samples": 16}, "training": {"steps": 4}}
EXPERTS = {"count": 3, "top_k": 2, "width": 8, "dense_layers": [0]}
PARTS = {"attention": ScaledAttention, "ffn": FlaxFFN, "router": CosineRouter, "edits": {"scores": alibi}}
CUSTOM = {
    "model": SIZES | {"layers": 2, "context": 48, "experts": EXPERTS} | PARTS,
    "data": ECHO["data"],
    "training": {"steps": 100, "optimiser": momentum, "learning_rate": 0.02, "checkpoint_every": 60},
    "measures": [embedding_norm],
}


@pytest.fixture(autouse=True)
def _without_reports(monkeypatch):
    monkeypatch.setattr("headwise.experiments.runs.job.write_report", lambda *_: None)


@pytest.fixture(scope="module")
def custom(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("custom"), []
    return train(CUSTOM, out=folder / "run", tensorboard=folder / "logs", callback=rows.append), rows


@pytest.mark.slow
def test_a_custom_model_learns_the_users_task_and_its_loss_is_on_the_scored_tokens(custom):
    result, model = custom[0], load_model(custom[0].folder / "model", code=own_ideas)
    tokens, scored = echo(np.random.default_rng([2]), 16)
    log_p = jax.nn.log_softmax(model(np.pad(tokens[:, :-1], ((0, 0), (1, 0)))).logits)
    bits = -np.take_along_axis(np.asarray(log_p), tokens[..., None], -1)[..., 0] / np.log(2)
    assert result["summary"].loss[0] == pytest.approx(bits[scored].mean(), abs=1e-4)
    assert result["summary"].accuracy[0] > 0.95
    weights = jax.tree.leaves(nnx.state(model, nnx.Param))
    assert result["summary"].parameters[0] == sum(each.size for each in weights)
    assert result["metrics"].embedding_norm.iloc[-1] == pytest.approx(np.linalg.norm(model.unembedding))
    assert np.ptp(model.blocks[0].attention.gain[...]) > 0


def test_every_row_goes_to_the_callback_and_to_tensorboard(custom):
    result, rows = custom
    pd.testing.assert_frame_equal(pd.DataFrame(rows), result["metrics"])
    (file,) = (result.folder.parent / "logs/run").iterdir()
    content, logged = file.read_bytes(), {}
    while content:  # a record is its length, a checksum, the event, and a checksum
        size = int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        logged.update((event.step, each.simple_value) for each in event.summary.value if each.tag == "loss")
    assert logged == pytest.approx(dict(zip(result["metrics"].step, result["metrics"].loss, strict=True)))


@pytest.mark.slow
def test_the_state_of_the_users_optimiser_resumes_to_the_same_curve(custom, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loop.Training, "end", None)
        with pytest.raises(TypeError):
            train(CUSTOM, out=tmp_path)
    resumed = train(CUSTOM, out=tmp_path, callback=(rows := []).append)
    assert [row["step"] for row in rows] == [70, 80, 90, 100]
    pd.testing.assert_frame_equal(resumed["metrics"], custom[0]["metrics"])


@pytest.mark.slow
def test_a_step_of_the_users_optimiser_is_that_optimisers(tmp_path):
    def weights(name, **training):
        folder = train(ECHO | {"training": {"clip": 1e9} | training}, out=tmp_path / name).folder
        return load_model(folder / "model")

    first, (tokens, scored) = weights("first", steps=0), echo(np.random.default_rng([0, 0, 0]), 16)

    def loss(model):
        logits = model(np.pad(tokens[:, :-1], ((0, 0), (1, 0)))).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens)[scored].mean()

    expected = jax.tree.map(lambda value, slope: value - 0.5 * slope, first, jax.jit(jax.grad(loss))(first))
    for name, optimiser in {"function": optax.sgd, "ready": optax.sgd(0.5)}.items():
        rate = {"learning_rate": 0.5} if name == "function" else {}
        after = weights(name, steps=1, optimiser=optimiser, **rate)
        jax.tree.map(partial(np.testing.assert_allclose, atol=1e-6), after, expected)


@pytest.mark.slow
def test_an_edit_in_the_architecture_is_that_edit_in_a_plain_call_with_or_without_a_cache(tmp_path):
    edits = {"scores": alibi, "0.ffn_hidden": jnp.tanh, "embedding": jnp.sin, "final": jnp.abs}
    config = ECHO | {"model": SIZES | {"edits": edits}, "training": {"steps": 0}}
    model = load_model(train(config, out=tmp_path).folder / "model", code=list(edits.values()))
    plain, tokens = with_parameters(with_parts(model.config, {}), parameter_values(model)), [[0, 3, 5, 2, 7]]
    back = np.arange(5)[:, None] - np.arange(5)
    by_hand = edits | {"scores": lambda scores: scores - np.array([0.5 * back, 0.25 * back])[None]}
    expected = plain(tokens, edit=by_hand).logits
    np.testing.assert_allclose(model(tokens).logits, expected, atol=1e-6)
    cache = model([tokens[0][:4]], cache=KVCache.empty(model.config, batch=1, slots=8)).cache
    np.testing.assert_allclose(model([[7]], cache=cache).logits, expected[:, 4:], atol=1e-6)


@pytest.mark.slow
def test_sweeps_of_a_custom_model_equal_plain_calls(custom):
    model = load_model(custom[0].folder / "model", code=own_ideas)
    check_random_variants(
        model, 1, sites=["k", "scores", "head_output", "ffn_hidden", "expert_output"], tolerance=1e-3
    )


@pytest.mark.slow
def test_a_custom_model_loads_only_with_its_code_and_never_runs_its_folders(custom, tmp_path):
    folder = convert(custom[0].folder / "model", tmp_path / "copy", code=own_ideas)
    (folder / "own_ideas.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert load_tokenizer(folder).encode("t3") == [0, 3]
    with pytest.raises(HeadwiseError, match=r"needs code of its own, ScaledAttention \(as attention\)"):
        load_model(folder)
    assert_refused(in_this_process("heads", folder, cwd=tmp_path), "--code FILE.py")
    assert not (tmp_path / "ran").exists()

    def reworded(scores, layout):
        return alibi(scores, layout)

    def other(scores, layout):
        return alibi(alibi(scores, layout), layout)

    model = load_model(folder, code=vars(own_ideas) | {"alibi": reworded})
    with pytest.raises(HeadwiseError, match="alibi is not the code with which this model was saved"):
        load_model(folder, code=vars(own_ideas) | {"alibi": other})
    with pytest.raises(HeadwiseError, match="code of its own"):
        save_model(model, tmp_path / "exported", format="safetensors")


@pytest.mark.slow
def test_the_command_line_takes_names_from_the_file_that_the_user_gives(tmp_path):
    (tmp_path / "a.toml").write_text(
        'measures = ["embedding_norm"]\nmodel = { width = 16, layers = 1, edits = { 0.scores = "alibi" } }\n'
        'data = { task = "echo", samples = 16 }\ntraining = { steps = 4, optimiser = "momentum" }\n'
    )
    assert_refused(
        in_this_process("train", "a.toml", cwd=tmp_path), "give the file that defines it with --code"
    )
    process = headwise("train", "a.toml", "--code", own_ideas.__file__, "--out", "run", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert pd.read_csv(tmp_path / "run/metrics.csv").embedding_norm.notna().all()
    assert len(heads(tmp_path / "run/model", code=[alibi])["heads"]) == 4


def defined(source, **variables):
    """As in a notebook, there is no source file."""
    variables["__name__"] = "__main__"
    exec(source, variables)
    return Own(variables["f"])


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("def f(x): return x + 1", "\n# a comment\ndef f(x):\n    return x + 1", True),
        ("log = []\ndef f(x): log.append(x)", "log = [1]\ndef f(x): log.append(x)", True),
        ("def f(x): return x + 1", "def f(x): return x + 2", False),
        ("def f(x, a=1): return a", "def f(x, a=2): return a", False),
        ("A = [1]\ndef f(x): return [a for a in A]", "A = [2]\ndef f(x): return [a for a in A]", False),
        ("def g(): return 1\ndef f(x): return g()", "def g(): return 2\ndef f(x): return g()", False),
        ("f = (lambda a: lambda x: a)(np.zeros(9))", "f = (lambda a: lambda x: a)(np.eye(9)[4])", False),
        ("g = jax.jit(lambda: 1)\nf = lambda: g()", "g = jax.jit(lambda: 2)\nf = lambda: g()", False),
        ("class f:\n def g(s): return 1", "class f:\n def g(s): return 2", False),
        ("class f:\n def __getitem__(s, a): return 1", "class f:\n def __getitem__(s, a): return 2", False),
        *(
            (source.replace("N", "1"), source.replace("N", "2"), False)
            for source in (
                "class f:\n @classmethod\n def g(s): return N",
                "class f:\n @nnx.jit\n def __call__(s): return N",
                "g = jax.custom_vjp(abs)\ng.defvjp(abs, lambda _, x: N * x)\nf = lambda x: g(x)",
                "g = jax.custom_jvp(abs)\ng.defjvp(lambda _, x: N * x)\nf = lambda x: g(x)",
                "class ops:\n def add(x): return x + N\ndef f(x): return ops.add(x)",
                "class A:\n def extend(s, x): return x + N\nops = A()\ndef f(x): return ops.extend(x)",
                "class A(list):\n def append(s, x): return N\nf = (lambda a: lambda x: a.append(x))(A())",
                "class A(Record):\n k: int\n def g(s): return N\na = A(0)\nf = lambda: a.g()",
                "def f(x): return x * f.scale\nf.scale = N",
                "g = jax.jit(lambda x: x)\ng.scale = N\ndef f(x): return g.scale",
                "def g(): pass\ng.scale = N\ndef h(of): return of.scale\ndef f(x): return h(g)",
                "class A:\n __wrapped__ = abs\n def __call__(s): return N\ng = A()\nf = lambda: g()",
                "K = N\ndef f(x):\n global K\n K = float(K)\n return K",
                "K = N\ndef f(x):\n global K\n K *= 2\n return K",
                "def g(k):\n def f():\n  nonlocal k\n  k = float(k)\n  return k\n return f\nf = g(N)",
            )
        ),
        *(
            (source.replace("N", "1"), source.replace("N", "2"), True)
            for source in (
                "calls = N\ndef f(x):\n global calls\n calls += 3\n return x",
                "last = N\ndef f(x):\n global last\n last = x",
                "a = N\ndef f(x):\n a = 3\n return (lambda: a)()",
                "def f(x): return x\nf.unread = N",
            )
        ),
        ("f = optax.adam(0.1)", "f = optax.adam(0.1)", True),
        ("f = optax.adam(0.1)", "f = optax.adam(0.2)", False),
        ("f = optax.adam(0.1, b1=0.5)", "f = optax.adam(0.1, b1=0.6)", False),
        ("k = jax.random.key(0)\nf = lambda: k", "k = jax.random.key(1)\nf = lambda: k", False),
    ],
)
def test_a_fingerprint_changes_with_what_the_code_computes(first, second, same):
    a, b = (
        defined(source, Record=NamedTuple, np=np, jax=jax, nnx=nnx, optax=optax) for source in (first, second)
    )
    assert (a.fingerprint == b.fingerprint) == same


@pytest.mark.parametrize(
    "source",
    [
        "import lab.sizes\ndef f(): return lab.sizes.K",
        "def f():\n import lab.sizes\n return lab.sizes.K",
        "def f():\n from lab.sizes import K\n return K",
        "from lab import sizes\ndef f(x): return sizes.add(x)",
        "from lab import sizes\ndef f(of=sizes): return of.K",
        "from lab import sizes\ndef g(of): return of.K\ndef f(): return g(sizes)",
    ],
)
def test_a_fingerprint_follows_imports_into_the_users_packages(source, monkeypatch):
    lab, sizes = ModuleType("lab"), ModuleType("lab.sizes")
    monkeypatch.setitem(sys.modules, "lab", lab)
    monkeypatch.setitem(sys.modules, "lab.sizes", sizes)
    lab.sizes, sizes.K = sizes, 1
    exec("def add(x): return x + K", vars(sizes))
    before = defined(source).fingerprint
    sizes.unused = 1
    assert defined(source).fingerprint == before
    sizes.K = 2
    assert defined(source).fingerprint != before


def test_a_name_that_headwise_has_too_is_refused(tmp_path):
    with pytest.raises(HeadwiseError, match="both define 'recall'"):
        train({"data": {"task": "recall"}}, code={"recall": echo}, out=tmp_path)


@pytest.mark.slow
def test_a_fingerprint_is_the_same_in_another_process():
    names = ["echo", "alibi", "momentum", "ScaledAttention", "FlaxFFN"]
    code = (
        "import runpy, sys; from headwise.models.own_code import Own; found = runpy.run_path(sys.argv[1])\n"
    )
    code += "print(*(Own(found[name]).fingerprint for name in sys.argv[2:]))"
    printed = subprocess.run(
        [sys.executable, "-c", code, own_ideas.__file__, *names], capture_output=True, text=True
    )
    assert printed.stdout.split() == [Own(getattr(own_ideas, name)).fingerprint for name in names]


@pytest.mark.slow
def test_changed_code_is_a_different_run(tmp_path):
    def config(factor):
        return ECHO | {"model": SIZES | {"edits": {"q": lambda q: factor * q}}, "training": {"steps": 0}}

    first = train(config(2), out=tmp_path)
    assert train(config(2), out=tmp_path).run["options"] == first.run["options"]
    with pytest.raises(HeadwiseError, match=r"different run \(q was lambda \(code \w+\), now lambda"):
        train(config(3), out=tmp_path)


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
        (task(lambda rng, count: 1 / 0), r"failed \(test_own_code.py, line \d+\): ZeroDivisionError"),
        ({"data": {"task": echo, "vocab_size": 5}}, "set a larger data.vocab_size"),
        ({"data": {"task": echo, "length": 20}}, "gives 12 tokens a sequence, and data.length is 20"),
        ({"model": {"edits": {"score": alibi}}}, "unknown site 'score'"),
        ({"model": {"edits": {"q": lambda q: q[0]}}}, "must return shape"),
        ({"model": {"router": CosineRouter}}, "a router needs experts"),
        ({"model": SIZES | {"attention": Peeking}}, "depends on later tokens"),
        ({"model": SIZES | {"ffn": Dropping}}, "ffn.dropout.* is state that changes from call to call"),
        ({"training": {"optimiser": optax.inject_hyperparams(optax.adam)}}, "keeps the rate in its state"),
        ({"training": {"optimiser": lambda rate: rate}}, "must return an Optax optimiser"),
        ({"training": {"optimiser": momentum, "parametrisation": "completep"}}, "those for AdamW"),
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


STREAM = np.random.default_rng(0).integers(1, 300, 8 * 100)


@pytest.mark.slow
def test_stored_tokens_give_the_same_run_in_every_form(tmp_path):
    np.save(tmp_path / "rows.npy", STREAM.reshape(-1, 8))
    STREAM.astype("<u2").tofile(tmp_path / "stream.bin")
    forms = [STREAM, tmp_path / "rows.npy", str(tmp_path / "stream.bin"), [STREAM[:80], STREAM[80:]]]
    results = [
        train(ECHO | {"data": {"tokens": form, "length": 8}}, out=tmp_path / f"{number}")
        for number, form in enumerate(forms)
    ]
    for result in results[1:]:
        pd.testing.assert_frame_equal(result["metrics"], results[0]["metrics"])
    held_out = (tmp_path / "0/model/held-out-texts.txt").read_text().split()
    assert held_out == [f"t{token}" for token in STREAM[-40:]]  # the last twentieth
    assert json.loads((tmp_path / "0/model/headwise.json").read_text())["config"]["vocab_size"] == 300
    assert any("has not learned its task" in note for note in results[0].notes)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"tokens": STREAM / 2}, "must hold integer ids"),
        ({"tokens": STREAM - 5}, "negative id"),
        ({"tokens": STREAM, "vocab_size": 100}, "outside the vocabulary"),
        ({"tokens": STREAM, "held_out": STREAM.astype("i2")}, "both trained on and held out"),
        ({"tokens": STREAM.reshape(-1, 8), "length": 16}, "not 8 and 16"),
        ({"tokens": STREAM[:70]}, "too little"),
        ({"tokens": "absent.npy"}, "No such file"),
        ({"tokens": __file__}, "give text as data.files"),
    ],
)
def test_wrong_tokens_are_refused(data, message, tmp_path):
    with pytest.raises(HeadwiseError, match=message):
        train(ECHO | {"data": data}, out=tmp_path)
