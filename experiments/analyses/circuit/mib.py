"""Circuits in the JSON of the MIB benchmark (Mueller et al. 2025), to a graph and from it."""

import json
import re

import numpy as np
from jaxtyping import Float

from ....metrics.causal.circuits.graph import LOGITS, Circuit, Graph
from ....models.config import ModelConfig
from ....models.errors import HeadwiseError
from ...inputs.circuits import StoredCircuit
from .plan import MOST_EDGES, Given

FILE = "circuit.json"
_SPLIT = "split_kv"  # our own key in `cfg`


def _sizes(config: ModelConfig) -> dict[str, int]:
    sizes = {"n_layers": config.layers, "n_heads": config.heads}
    return sizes | {"parallel_attn_mlp": config.parallel_residual, "d_model": config.width}


def mib_json(graph: Graph, scores: Float[np.ndarray, " edge"], circuit: Circuit, is_split: bool) -> bytes:
    """Lists every edge with its score; in a graph of over `MOST_EDGES`, only the circuit's."""
    listed = np.arange(graph.size) if graph.size <= MOST_EDGES else np.flatnonzero(circuit)
    kept = set(graph.nodes(circuit).tolist())
    nodes = {each.name: {"in_graph": at in kept} for at, each in enumerate(graph.senders)}
    edges = zip(graph.names(listed), scores[listed].tolist(), circuit[listed].tolist(), strict=True)
    content = {
        "cfg": _sizes(graph.config) | ({_SPLIT: True} if is_split else {}),
        "nodes": nodes | {LOGITS: {"in_graph": True}},
        "edges": {name: {"score": score, "in_graph": is_kept} for name, score, is_kept in edges},
    }
    return json.dumps(content).encode()


def needs_split(stored: StoredCircuit, config: ModelConfig) -> bool:
    """Whether the file gives keys or values to single heads that share them in the model, as MIB does."""
    named = {
        int(match[1]) for name in stored.edges if (match := re.search(r"a(\d{1,9})\.h\d+<(k|v|kv)>$", name))
    }
    layers = [config.layer(at) for at in named if at in config.attention_layers]
    return stored.sizes.get(_SPLIT) is True or any(own.kv_heads < own.heads for own in layers)


def in_graph(stored: StoredCircuit, graph: Graph) -> Given:
    """An edge that the file does not list is not in the circuit."""
    for key, size in _sizes(graph.config).items():
        if stored.sizes.get(key, size) != size:
            raise HeadwiseError(
                f"{stored.source}: this circuit is of another model: its {key} is {stored.sizes[key]!r:.40}, "
                f"and the model's is {size}"
            )
    numbers = {name: number for number, name in enumerate(graph.names())}
    scores, circuit = np.zeros(graph.size), np.zeros(graph.size, bool)
    for name, edge in stored.edges.items():
        if name not in numbers:
            raise HeadwiseError(
                f"{stored.source}: the model has no edge {name!r:.60}; its edges are named as "
                f"{graph.names(slice(1))[0]!r} is, and go from an earlier node to a later one"
            )
        scores[numbers[name]], circuit[numbers[name]] = edge
    return Given(stored.source, scores, circuit)
