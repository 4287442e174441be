"""Attention as one kernel, which never holds the pattern and computes in bfloat16."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..devices.backend import Kernels, matmul_precision
from ..devices.placement import MESH_AXES, batch_spec, mesh_of, shards

_LOW_PRECISIONS = ("default", "bfloat16", "BF16_BF16_F32")


def fused_attention(
    q: Float[Array, "batch query head size"],
    k: Float[Array, "batch key kv_head size"],
    v: Float[Array, "batch key kv_head size"],
    visible: Bool[Array, "#batch query key"],
    scale: float,
    kernels: Kernels,
) -> Float[Array, "batch query head size"] | None:
    """The heads' outputs; or None if `kernels`, the precision or the shapes rule such a kernel out."""
    implementation, length = kernels.attention, q.shape[1]
    if implementation is None or matmul_precision() not in _LOW_PRECISIONS or k.shape[1] != length:
        return None
    extra = (0, length % 2)  # cuDNN differentiates only even lengths
    mask = jnp.pad(visible, ((0, 0), extra, extra)) | jnp.eye(length + extra[1], dtype=bool)[None]
    mask = jnp.broadcast_to(mask[:, None], (len(q), 1, *mask.shape[1:]))
    queries, keys, values = [
        jnp.pad(each, ((0, 0), extra, (0, 0), (0, 0))).astype(jnp.bfloat16) for each in (q, k, v)
    ]

    def attend(q: Array, k: Array, v: Array, mask: Array) -> Array:
        return jax.nn.dot_product_attention(
            q, k, v, mask=mask, is_causal=True, scale=scale, implementation=implementation
        )

    try:  # the cuDNN release and the head size are checked while tracing
        jax.eval_shape(jax.grad(lambda *inputs: attend(*inputs).sum()), queries, keys, values, mask)
    except (NotImplementedError, RuntimeError, ValueError):
        return None
    if (mesh := mesh_of(q)) is None:
        return attend(queries, keys, values, mask)[:, :length].astype(q.dtype)
    # Each device runs the kernel on its rows and heads, since its own partitioning keeps the mask whole.
    if k.shape[2] % shards(q, "kv_heads"):
        keys, values = [jnp.repeat(each, q.shape[2] // k.shape[2], axis=2) for each in (keys, values)]
    rows = batch_spec(len(q), mesh)
    heads = jax.P(*rows, None, MESH_AXES["heads"])
    on_devices = jax.shard_map(
        attend, mesh=mesh, in_specs=(heads, heads, heads, rows), out_specs=heads, check_vma=False
    )
    return on_devices(queries, keys, values, mask)[:, :length].astype(q.dtype)
