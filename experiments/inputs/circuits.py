"""A circuit in the JSON of the MIB benchmark."""

import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...models.errors import HeadwiseError
from . import limits
from .files import read_file
from .json_files import load_json

_EDGE = '{"score": 0.1, "in_graph": true}'


class StoredCircuit(NamedTuple):
    source: str  # the file's name
    sizes: Mapping[str, Any]  # of the model, as far as the file gives them
    edges: dict[str, tuple[float, bool]]  # by name: the score, and whether it is in the circuit


def read_circuit(path: str | os.PathLike[str]) -> StoredCircuit:
    """The nodes follow from the edges, so they are not read."""
    file = read_file(path, scale=limits.CIRCUIT_SCALE)
    content = load_json(file)
    if not (
        isinstance(content, dict)
        and isinstance(content.get("edges"), dict)
        and isinstance(content.get("cfg", {}), dict)
    ):
        raise HeadwiseError(
            f'{file.name}: a circuit is a JSON object such as {{"edges": {{"input->m0": {_EDGE}}}}}'
        )
    edges = {}
    for name, edge in content["edges"].items():
        score, is_kept = (
            (edge.get("score") or 0, edge.get("in_graph", False)) if isinstance(edge, dict) else (None, None)
        )
        if not (
            isinstance(score, int | float) and abs(score) <= sys.float_info.max and isinstance(is_kept, bool)
        ):
            raise HeadwiseError(f"{file.name}: the edge {name!r:.60} must be as {_EDGE}, not {edge!r:.60}")
        edges[name] = float(score), is_kept
    return StoredCircuit(file.name, content.get("cfg", {}), edges)
