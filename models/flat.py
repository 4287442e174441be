"""A model whose weights are listed once, for jobs that make thousands of compiled calls.

`jax.jit` walks through every module of its arguments on each call, which can take the host longer than
the call takes an accelerator.
"""

from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from .config import ModelConfig

if TYPE_CHECKING:
    from .decoder import Decoder


class Flat:
    """Stands for a module as an argument of a compiled function, which receives the module itself."""

    def __init__(self, module: object) -> None:
        self.leaves, structure = jax.tree.flatten(module)
        self.structure = _shared(structure)


@lru_cache(maxsize=256)
def _shared(structure: Any) -> tuple[Any]:
    """Equal structures become one object, which a tuple compares without looking inside."""
    return (structure,)


jax.tree_util.register_pytree_node(
    Flat,
    lambda flat: (flat.leaves, flat.structure),
    lambda structure, leaves: structure[0].unflatten(leaves),
)


class FlatModel(NamedTuple):
    """What the layer loop needs of a `Decoder`, with each stage `Flat`. It sees no later change to it."""

    config: ModelConfig
    embedding: Any
    blocks: list[Any]
    readout: Any

    @staticmethod
    def of(model: "Decoder") -> "FlatModel":
        return FlatModel(
            model.config, Flat(model.embedding), [Flat(each) for each in model.blocks], Flat(model.readout)
        )
