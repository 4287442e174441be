"""Where weights and batches lie on a mesh of devices. XLA works out the rest."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.core import Tracer
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from ..config import LayerConfig
from .backend import backend

# The one table from logical axes to the mesh.
MESH_AXES = {
    "batch": "data",
    "heads": "model",
    "kv_heads": "model",
    "ffn": "model",
    "experts": "model",
    "vocab": "model",
}

Axes = tuple[str | None, ...]


def partition(
    logical: Axes,
    shape: Sequence[int],
    layer: LayerConfig | None,
    mesh: Mapping[str, int],
    *,
    over_data: bool = False,
) -> PartitionSpec:
    """Splits a parameter along the first of its `logical` axes that the mesh divides.

    If none does, as with few KV heads or an odd vocabulary, it splits the width. `over_data` also
    splits a matrix over the data axis, which training may ask for to save memory.
    """
    whole_units = {} if layer is None else {"heads": layer.heads, "kv_heads": layer.kv_heads}
    choices = [(at, MESH_AXES[axis]) for at, axis in enumerate(logical) if axis in MESH_AXES]
    if backend().fast_kernels.experts == "tiled":
        # Tiles have room for every choice of expert, so whole experts on each device would save no work.
        choices.sort(key=lambda choice: logical[choice[0]] == "experts")
    if len(logical) == 2 and "width" in logical:
        choices.append((logical.index("width"), "model"))
    spec: list[Any] = [None] * len(shape)
    for at, axis in choices:
        if (
            axis not in spec
            and spec[at] is None
            and whole_units.get(logical[at] or "", shape[at]) % mesh[axis] == 0
        ):
            spec[at] = axis
    for at in reversed(range(len(shape))) if over_data and len(logical) > 1 else ():
        if shape[at] % (mesh["data"] * (mesh["model"] if spec[at] else 1)) == 0:
            spec[at] = (spec[at], "data") if spec[at] else "data"
            break
    return PartitionSpec(*spec)


def partitions(model: Any, mesh: Mapping[str, int], *, over_data: bool = False) -> dict[str, PartitionSpec]:
    """How each of a decoder's parameters is split over a mesh of these sizes, by its module's `AXES` table.

    The table's keys are parameters, or linear maps, whose bias has only the first axis.
    """
    nodes = list(nnx.iter_graph(model))
    declared: dict[tuple, Axes] = {
        (*path, attribute): axes
        for path, node in nodes
        if isinstance(node, nnx.Module)
        for attribute, axes in getattr(node, "AXES", {}).items()
    }
    specs = {}
    for path, node in nodes:
        if isinstance(node, nnx.Param):
            axes = declared.get(path, declared.get(path[:-1], ()))[: node.ndim]
            layer = model.config.layer(path[1]) if path[0] == "blocks" else None
            specs[".".join(map(str, path))] = partition(axes, node.shape, layer, mesh, over_data=over_data)
    return specs


def shardings(model: Any, mesh: Mesh | AbstractMesh, *, over_data: bool = False) -> dict[str, NamedSharding]:
    specs = partitions(model, mesh.shape, over_data=over_data)
    return {name: NamedSharding(mesh, spec) for name, spec in specs.items()}


def putting(model: Any, mesh: Mesh | None, *, over_data: bool = False) -> Callable[[str, Any], Array]:
    """A function that puts a value for a decoder's named parameter on the devices, each its own slice."""
    by_name = {} if mesh is None else shardings(model, mesh, over_data=over_data)

    def put(name: str, value: np.ndarray | Array) -> Array:
        if mesh is None:
            return jax.block_until_ready(jax.device_put(value))
        sharding = by_name[name]
        if isinstance(value, jax.Array) and value.sharding.is_equivalent_to(sharding, value.ndim):
            return value
        return jax.make_array_from_callback(
            value.shape, sharding, fetch(value).__getitem__
        ).block_until_ready()

    return put


def mesh_of(array: Any) -> Mesh | AbstractMesh | None:
    """Of an array or a tracer. None on one device, and on a mesh that has other axes than ours."""
    mesh = getattr((jax.typeof(array) if isinstance(array, Tracer) else array).sharding, "mesh", None)
    return mesh if mesh is not None and set(mesh.axis_names) == {"data", "model"} else None


def shards(array: Any, logical: str) -> int:
    """The size of the mesh axis to which a logical axis maps."""
    mesh = mesh_of(array)
    return 1 if mesh is None else mesh.shape[MESH_AXES[logical]]


def batch_spec(count: int, mesh: Mesh | AbstractMesh) -> PartitionSpec:
    axis = MESH_AXES["batch"]
    return PartitionSpec(axis if count % mesh.shape[axis] == 0 else None)


def split_batch(x: Array) -> Array:
    """In compiled code, splits the first axis over the data axis, and keeps the others whole."""
    if (mesh := mesh_of(x)) is None:
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, batch_spec(len(x), mesh)))


def fetch(values: Any) -> Any:
    """Whole host copies of a tree of arrays. In a run of several processes, all must call this together."""

    def whole(value: Any) -> np.ndarray:
        if isinstance(value, jax.Array) and not (value.is_fully_addressable or value.is_fully_replicated):
            value = _replicating(NamedSharding(value.sharding.mesh, PartitionSpec()))(value)  # pyright: ignore[reportAttributeAccessIssue]
        return np.asarray(value)

    return jax.tree.map(whole, values)


@cache
def _replicating(sharding: NamedSharding) -> Callable[[Array], Array]:
    return jax.jit(lambda value: value, out_shardings=sharding)
