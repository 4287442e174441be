"""Surfaces of known curvature, built from the library's own attention and gate."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ....models.config import ModelConfig
from ....models.layers import Initialiser
from ....models.layout import Layout
from ....models.mixers.attention import Attention
from ....models.sites import untapped


def one_head(width: int, size: int, init: Initialiser, **options: Any) -> Attention:
    """Returns an attention layer with one head and no positions."""
    sizes: dict[str, Any] = dict.fromkeys(
        ("vocab_size", "context", "layers", "heads", "kv_heads", "ffn_width"), 1
    )
    config = ModelConfig(width=width, head_size=size, rotary=None, **sizes, **options)
    return Attention(config, 0, init)


def _attention(**weights: Any) -> Callable[[Array], Array]:
    """Returns the map from tokens, as rows, to the last one's output. Weights that are not given are 0."""
    size, width = np.shape(weights["v"])
    gate = "element" if "gate" in weights else None
    attention = one_head(width, size, Initialiser(None, float), attention_gate=gate, attention_scale=1.0)
    for name in {"q", "k", "v", "output", *weights}:
        value = jnp.asarray(weights.get(name, np.zeros((size, width))), float)
        getattr(attention, name).weight.set_value(value)
    return lambda x: attention(x[None], Layout.from_mask(jnp.ones((1, len(x)), bool)), untapped)[0, -1]


def mixture(values: np.ndarray, logits: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Ungated attention over fixed `values`, one a row, with the weights softmax(`logits`(point))."""
    count, size = values.shape
    # A token is its value, its logit, and a 1 from which the query is made.
    pick = np.eye(size + 2)
    attend = _attention(
        v=pick[:size],
        output=pick[:, :size],
        k=np.outer(pick[0, :size], pick[-2]),
        q=np.outer(pick[0, :size], pick[-1]),
    )
    return lambda point: attend(jnp.column_stack([values, logits(point), jnp.ones(count)]))[:size]


def flat() -> Callable[[Array], Array]:
    """softmax(x₁, x₂, 0) over three fixed values. K = 0."""
    return mixture(
        np.array([[1.0, 0, 2, -1], [0, 3, 1, 1], [-2, 1, 0, 2]]), lambda point: jnp.append(point, 0)
    )


def sphere() -> Callable[[Array], Array]:
    """The plane (2 + u, 2 + v, 2), gated onto the unit sphere, for u and v in (0, π/2). K = 1."""
    pick = np.eye(6)
    attend = _attention(v=pick[:3], gate=pick[3:], output=pick[:, :3])

    def surface(point: Array) -> Array:
        u, v = point
        plane = jnp.append(2 + point, 2)
        target = jnp.stack([jnp.cos(u) * jnp.cos(v), jnp.cos(u) * jnp.sin(v), jnp.sin(u)])
        return attend(jnp.append(plane, jax.scipy.special.logit(target / plane))[None])[:3]

    return surface


def stack(depth: int) -> Callable[[Array], Array]:
    """Residual layers that each add the height (u² + v²) / 2, to second order. K = depth² at the origin."""
    signed = np.array([[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]])  # u σ(u) − u σ(−u) = u² / 2 + O(u⁴)
    attend = _attention(v=signed, gate=signed, output=np.outer([0, 0, 1], np.ones(4)))
    return lambda point: jax.lax.scan(
        lambda x, _: (x + attend(x[None]), None), jnp.append(point, 0), length=depth
    )[0]
