"""Linear maps and norms. Weights stay in their stored type and are cast to float32 at use."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from .config import Activation, ModelConfig
from .devices.backend import Kernels, backend, matmul_precision

_LONG_SUM = 256  # inputs; shorter sums round little
_OUTLIERS = 32  # channels
_FEW_ROWS = 128

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    # Not jax.nn.gelu(approximate=False): its erfc is several times slower than erf on CPU.
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def contract(subscripts: str, x: Array, y: Array) -> Array:
    """Every dense matmul goes through here: in the type of `x`, and by default at the highest precision."""
    return jnp.einsum(subscripts, x, y.astype(x.dtype), precision=matmul_precision())


def times_weight(
    x: Float[Array, "row inputs"], weight: Float[Array, "outputs inputs"], weights_first: bool = False
) -> Float[Array, "row outputs"]:
    """x Wᵀ. A CPU repacks a product's second factor, which for few rows takes longer than the arithmetic."""
    if not (weights_first and backend().is_cpu and 1 < len(x) <= _FEW_ROWS):
        return contract("ri,oi->ro", x, weight)
    by_output = jax.lax.dot_general(weight.astype(x.dtype), x, (((1,), (1,)), ((), ())), matmul_precision())
    return jax.lax.optimization_barrier(by_output).T  # or the compiler would turn it back


def soft_cap(x: Float[Array, "*shape"], cap: float | Array | None) -> Float[Array, "*shape"]:
    """Leaves small values nearly as they are, and keeps all between −`cap` and `cap`."""
    return x if cap is None else cap * jnp.tanh(x / cap)


def is_matrix(name: str, axes: int) -> bool:
    """Whether a parameter is a matrix, or a stack of them. Experts' stacked biases have two axes too."""
    return axes > 1 and not name.endswith((".experts.gate_bias", ".experts.up_bias", ".experts.down_bias"))


@dataclass(frozen=True)
class Initialiser:
    """Fresh parameters: normal weights with a standard deviation of 0.02, zero biases, unit gains."""

    source: nnx.Rngs | None  # None gives placeholders that have a shape and a type but no memory
    dtype: DTypeLike

    @property
    def rngs(self) -> nnx.Rngs:
        """For Flax's own layers, which draw their weights even where the rest are placeholders."""
        return nnx.Rngs(0) if self.source is None else self.source

    def normal(self, *shape: int) -> nnx.Param:
        """A random matrix, whose last axis is its inputs."""
        if self.source is None:
            return self.constant(0, *shape)
        return nnx.Param((0.02 * jax.random.normal(self.source.params(), shape)).astype(self.dtype))

    def uniform(self, limit: float, size: int) -> nnx.Param:
        """Numbers between −`limit` and `limit`, whatever the scheme for matrices."""
        if self.source is None:
            return self.constant(0, size)
        return nnx.Param(
            (limit * jax.random.uniform(self.source.params(), (size,), minval=-1)).astype(self.dtype)
        )

    def constant(self, value: ArrayLike, *shape: int) -> nnx.Param:
        if self.source is None:
            return nnx.Param(jax.ShapeDtypeStruct(shape, self.dtype))
        return nnx.Param(jnp.full(shape, value, self.dtype))


def along(parameter: nnx.Param, x: Array) -> Array:
    """A flat parameter, in the type of `x` and repeated along all its axes but the last."""
    return jnp.broadcast_to(parameter[...].astype(x.dtype), x.shape)


@partial(jax.jit, static_argnums=2)  # so that a call outside `jit` makes one pass over x, and not six
def _outliers_apart(x: Float[Array, "row inputs"], weight: Array, weights_first: bool) -> Array:
    """x Wᵀ, with x's largest channels summed on their own.

    Trained models have a few huge channels, and every later term of a running sum is rounded at their
    scale. At SmolLM2's worst token that is an error of 2e-3 in a log-probability.
    """
    squares = jnp.square(jax.lax.stop_gradient(x))
    shares = jnp.nan_to_num(squares / squares.sum(-1, keepdims=True))
    largest = jax.lax.top_k(shares.max(0), _OUTLIERS)[1]
    rest = times_weight(x.at[:, largest].set(0), weight, weights_first)
    return rest + contract("ri,oi->ro", x[:, largest], weight[:, largest])


class Linear(nnx.Module):
    """x Wᵀ + b, with W stored [outputs, inputs] as most checkpoints have it."""

    kernels = Kernels()

    def __init__(self, inputs: int, outputs: int, init: Initialiser, *, bias: bool = False) -> None:
        self.weight = init.normal(outputs, inputs)
        self.bias = init.constant(0, outputs) if bias else None

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        rows, weight = x.reshape(-1, x.shape[-1]), self.weight[...]
        careful = self.kernels.outliers_apart and backend().is_cpu and x.shape[-1] >= _LONG_SUM
        y = (_outliers_apart if careful else times_weight)(rows, weight, self.kernels.weights_first)
        if self.bias is not None:
            y = y + along(self.bias, y)
        return y.reshape(*x.shape[:-1], -1)


def unit_rms(x: Float[Array, "*batch size"], eps: float) -> Float[Array, "*batch size"]:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)


class Norm(nnx.Module):
    """LayerNorm or RMSNorm over the last axis."""

    def __init__(self, size: int, config: ModelConfig, init: Initialiser) -> None:
        self.size, self.centred = size, config.norm == "layer"
        self.eps, self.offset = config.norm_eps, config.norm_offset
        self.weight = init.constant(1 - self.offset, size) if config.norm_affine else None
        self.bias = init.constant(0, size) if config.norm_affine and self.centred else None

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        if self.centred:
            x = x - x.mean(-1, keepdims=True)
        x = self.gained(unit_rms(x, self.eps))
        return x if self.bias is None else x + along(self.bias, x)

    def gained(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        if self.weight is None:
            return x
        weight = along(self.weight, x)
        return x * (self.offset + weight if self.offset else weight)
