"""Which changes to the user's code change its fingerprint."""

import subprocess
import sys
from types import ModuleType
from typing import NamedTuple

import jax
import numpy as np
import optax
import own_ideas
import pytest
from flax import nnx

from headwise.weights.files.supplied_code import as_own


def defined(source, **variables):
    """As in a notebook, there is no source file."""
    variables["__name__"] = "__main__"
    exec(source, variables)
    return as_own(variables["f"])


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


@pytest.mark.slow
def test_a_fingerprint_is_the_same_in_another_process():
    names = ["echo", "alibi", "momentum", "ScaledAttention", "FlaxFFN"]
    code = "import runpy, sys; from headwise.weights.files.supplied_code import as_own\n"
    code += "found = runpy.run_path(sys.argv[1])\n"
    code += "print(*(as_own(found[name]).fingerprint for name in sys.argv[2:]))"
    printed = subprocess.run(
        [sys.executable, "-c", code, own_ideas.__file__, *names], capture_output=True, text=True
    )
    assert printed.stdout.split() == [as_own(getattr(own_ideas, name)).fingerprint for name in names]
