"""Runs headwise's own code with every compiled call compiled for a TPU's paths, and never executed.

Weights and results are `Unrun` arrays, which have a shape and a place but no memory, so a model of any size
will do. Import this before headwise, in a process of its own: it replaces `jax.jit`.

With HEADWISE_COMPILER=tpu, libtpu compiles for a v5e. Otherwise each call is lowered for a TPU, and compiled
for virtual CPU devices.
"""

import math
import os
import re
import weakref
from dataclasses import dataclass, field
from functools import cache, partial

import jax
import numpy as np
from jax.experimental import topologies

USES_LIBTPU = os.environ.get("HEADWISE_COMPILER") == "tpu"
_COLLECTIVE = re.compile(
    r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)
_real_jit = jax.jit


def devices():
    return topologies.get_topology_desc("v5e:2x2", "tpu").devices if USES_LIBTPU else jax.devices()


@dataclass
class Ledger:
    """What the calls so far would need on one device."""

    held: int = 0  # bytes of the arrays that Python still refers to
    peak: int = 0
    calls: int = 0
    exchanged: set = field(default_factory=set)  # the shapes of the collectives' results

    def restart(self):
        self.peak, self.calls, self.exchanged = self.held, 0, set()

    def add(self, size):
        self.held += size


ledger = Ledger()


class Unrun(jax.ShapeDtypeStruct):
    """An array on devices that are not there. Read back, it is all zeros."""

    def __init__(self, shape, dtype, sharding):
        super().__init__(shape, dtype, sharding=sharding)
        size = math.prod(sharding.shard_shape(self.shape)) * self.dtype.itemsize
        ledger.add(size)
        weakref.finalize(self, ledger.add, -size)

    @property
    def nbytes(self):
        return self.size * self.dtype.itemsize

    def __array__(self, dtype=None, copy=None):
        return np.zeros(self.shape, dtype or self.dtype)

    def __getitem__(self, index):
        return _DryJit(lambda whole: whole[index])(self)


class _DryJit:
    def __init__(self, function, **options):
        self._jitted = _real_jit(function, **options)
        self._compiled = cache(self._compile)

    def __call__(self, *args, **kwargs):
        leaves, structure = jax.tree.flatten((args, kwargs))
        if not any(isinstance(leaf, Unrun) for leaf in leaves):
            return self._jitted(*args, **kwargs)
        results, extra_bytes, exchanged = self._compiled(structure, tuple(map(_described, leaves)))
        ledger.peak = max(ledger.peak, ledger.held + extra_bytes)
        ledger.calls += 1
        ledger.exchanged |= exchanged
        return jax.tree.map(lambda each: Unrun(each.shape, each.dtype, each.sharding), results)

    def _compile(self, structure, leaves):
        args, kwargs = structure.unflatten(leaves)
        traced = self._jitted.trace(*args, **kwargs)
        if not USES_LIBTPU:
            traced.lower(lowering_platforms=("tpu",))
        compiled = traced.lower().compile()
        memory = compiled.memory_analysis()
        exchanged = {
            tuple(map(int, shape.split(",")))
            for results in _COLLECTIVE.findall(compiled.as_text())
            for shape in re.findall(r"\[([\d,]+)\]", results)
        }
        extra = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        return compiled.out_info, extra, exchanged


def _described(leaf):
    if isinstance(leaf, Unrun):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return jax.ShapeDtypeStruct(leaf.shape, jax.typeof(leaf).dtype)
    return leaf


def _dry_jit(function=None, **options):
    return partial(_dry_jit, **options) if function is None else _DryJit(function, **options)


jax.jit = _dry_jit
