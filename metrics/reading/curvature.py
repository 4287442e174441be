"""The Fisher-Rao geometry of a map whose output is the mean of a Gaussian of fixed precision.

Every measure takes one point or a batch of them, and computes in their type. The derivatives are
directional, so no Hessian of the input is ever formed.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from ...models.errors import HeadwiseError
from ...models.layers import contract

Map = Callable[[Array], Array]
_POINTS_PER_CALL = 64
_ANGLES = np.arange(16) * np.pi / 16


class Jet(NamedTuple):
    """A surface near one point: its derivatives along two directions, which are called 1 and 2."""

    first: Float[Array, "2 ..."]
    second: Float[Array, "3 ..."]  # 11, 12 and 22

    @staticmethod
    def of_plane(plane: Float[Array, "2 ..."]) -> "Jet":
        return Jet(plane, jnp.zeros((3, *plane.shape[1:]), plane.dtype))


def push_jet(fn: Map, point: Array, jet: Jet) -> Jet:
    """The jet of the surface's image under `fn`, by the chain rule."""

    def twice(a: Array, b: Array, ab: Array) -> tuple[Array, Array]:
        def once(x: Array, a: Array) -> tuple[Array, Array]:
            return jax.jvp(fn, (x,), (a,))

        return jax.jvp(once, (point, a), (b, ab))[1]

    first, second = jax.vmap(twice)(
        jet.first[np.array([0, 0, 1])], jet.first[np.array([0, 1, 1])], jet.second
    )
    return Jet(first[:2], second)


def jet_curvature(
    jet: Jet, value: Float[Array, " output"], tangents: Float[Array, "direction output"] | None = None
) -> Float[Array, ""]:
    """The Gauss equation at `value`. `tangents` span the manifold, if that is more than the jet's surface.

    NaN where the metric is singular to within rounding.
    """
    basis, regular = _orthonormal(jet.first, value)
    lengths = jnp.linalg.norm(jet.first, axis=-1)
    sine = jnp.abs(contract("o,o->", basis[1], jet.first[1] / lengths[1]))
    if tangents is not None:
        basis, whole = _orthonormal(tangents, value)
        regular &= whole
    # In units of arc length, so that no product leaves the range of float32.
    normal = jet.second / lengths[np.array([0, 0, 1]), None] / lengths[np.array([0, 1, 1]), None]
    for _ in range(2):  # the second pass removes what rounding left of the first
        normal = normal - contract("sd,do->so", contract("so,do->sd", normal, basis), basis)
    gauss = jnp.sum(normal[0] * normal[2] - normal[1] ** 2)
    return jnp.where(regular, gauss / sine**2, jnp.nan)


def _orthonormal(tangents: Float[Array, "direction output"], value: Array) -> tuple[Array, Array]:
    """A basis of their span, and whether they are independent."""
    if tangents.shape[0] > tangents.shape[1]:
        return tangents, jnp.array(False)
    eps, lengths = jnp.finfo(tangents.dtype).eps, jnp.linalg.norm(tangents, axis=-1)
    basis, triangle = jnp.linalg.qr((tangents / lengths[:, None]).T)
    rounding = eps * jnp.maximum(100 * lengths.max(), 10 * jnp.linalg.norm(value))
    # The error in K grows as eps over the square of the sine between the tangents.
    regular = (lengths.min() > rounding) & (jnp.abs(jnp.diag(triangle)).min() > eps ** (1 / 3))
    return basis.T, regular


def jet_proxy(jet: Jet) -> Float[Array, ""]:
    """The mean size of the second derivative over the directions of the jet's plane."""
    cos, sin = np.cos(_ANGLES), np.sin(_ANGLES)
    weights = jnp.asarray(np.stack([cos**2, 2 * cos * sin, sin**2], axis=1), jet.second.dtype)
    return jnp.linalg.norm(contract("as,so->ao", weights, jet.second), axis=-1).mean()


def random_planes(dimension: int, count: int, *, seed: int = 0) -> Float[np.ndarray, "count 2 dimension"]:
    """Each is an orthonormal pair, drawn uniformly."""
    if dimension < 2 or count < 1:
        raise HeadwiseError(f"planes need 2 dimensions and a count of 1 or more, not {dimension} and {count}")
    return np.linalg.qr(np.random.default_rng(seed).normal(size=(count, dimension, 2))).Q.swapaxes(1, 2)


def _metric(fn: Map, _: None, point: Array) -> Array:
    jacobian = jax.jacfwd(fn)(point)
    return contract("oi,oj->ij", jacobian, jacobian)


def _sectional(fn: Map, planes: Array, point: Array) -> Array:
    tangents = jax.jacfwd(fn)(point).T if len(point) > 2 else None
    return jax.vmap(
        lambda plane: jet_curvature(push_jet(fn, point, Jet.of_plane(plane)), fn(point), tangents)
    )(planes)


def _proxy(fn: Map, planes: Array, point: Array) -> Array:
    return jax.vmap(lambda plane: jet_proxy(push_jet(fn, point, Jet.of_plane(plane))))(planes).mean()


def _whitened(fn: Map, root: Array | None, point: Array) -> Float[Array, " output"]:
    value = jnp.asarray(fn(point)).reshape(-1)
    if root is None:
        return value
    return contract("o,op->p", value, root) if root.ndim == 2 else value * root.astype(value.dtype)


def _points(point: ArrayLike) -> Array:
    points = jnp.asarray(point)
    if points.ndim == 0 or points.size == 0:
        raise HeadwiseError(f"a point must be a vector, or a batch of them; got shape {points.shape}")
    return points if jnp.issubdtype(points.dtype, jnp.floating) else points.astype(float)


def _root(precision: ArrayLike | None, outputs: int) -> Array:
    """L, with L Lᵀ = P."""
    given = jnp.asarray(precision, float)
    if given.shape not in ((), (outputs,), (outputs, outputs)):
        raise HeadwiseError(
            f"the precision must be a number, {outputs} of them, or a matrix of shape {(outputs, outputs)}; "
            f"got shape {given.shape}"
        )
    root = jnp.linalg.cholesky(given) if given.ndim == 2 else jnp.sqrt(jnp.where(given > 0, given, jnp.nan))
    if not isinstance(root, Tracer) and not (
        jnp.isfinite(root).all() and jnp.abs(given - given.T).max() <= 1e-4 * jnp.abs(given).max()
    ):
        raise HeadwiseError("the precision must be symmetric and positive definite")
    return root


def _measure(
    measure: Callable, fn: Map, points: Array, planes: ArrayLike | None, precision: ArrayLike | None
) -> Array:
    root = None
    if precision is not None:
        one = jax.ShapeDtypeStruct(points.shape[-1:], points.dtype)
        root = _root(precision, jax.eval_shape(lambda point: jnp.asarray(fn(point)), one).size)

    # Compiled anew for each call, since what `fn` closes over, such as a model's weights, may have changed.
    @jax.jit
    def over_points(points: Array, planes: Array | None, root: Array | None) -> Array:
        at_point = partial(measure, partial(_whitened, fn, root), planes)
        by_point = jax.lax.map(at_point, points.reshape(-1, points.shape[-1]), batch_size=_POINTS_PER_CALL)
        return by_point.reshape((*points.shape[:-1], *by_point.shape[1:]))

    return over_points(points, None if planes is None else jnp.asarray(planes, points.dtype), root)


def fisher_rao_metric(
    fn: Map, point: ArrayLike, precision: ArrayLike | None = None
) -> Float[Array, "*batch input input"]:
    """g = Jᵀ P J. The `precision` P is a matrix, its diagonal or a number, and by default 1."""
    return _measure(_metric, fn, _points(point), None, precision)


def gaussian_curvature(
    fn: Map, point: ArrayLike, precision: ArrayLike | None = None
) -> Float[Array, "*batch"]:
    """Of the surface `fn`: R² → Rᴰ. NaN at a singular point."""
    points = _points(point)
    if points.shape[-1] != 2:
        raise HeadwiseError(
            f"a point of a surface has 2 coordinates, not {points.shape[-1]}; see sectional_curvature"
        )
    return _measure(_sectional, fn, points, np.eye(2)[None], precision)[..., 0]


def sectional_curvature(
    fn: Map, point: ArrayLike, planes: ArrayLike, precision: ArrayLike | None = None
) -> Float[Array, "..."]:
    """Of the manifold `fn`: Rⁿ → Rᴰ, at each point and in each plane of `planes`, [..., 2, n].

    A plane is any two vectors that span it. NaN at a singular point.
    """
    points, planes = _points(point), jnp.asarray(planes)
    if planes.shape[-2:] != (2, points.shape[-1]):
        raise HeadwiseError(f"planes must have shape [..., 2, {points.shape[-1]}], not {planes.shape}")
    curvatures = _measure(_sectional, fn, points, planes.reshape(-1, *planes.shape[-2:]), precision)
    return curvatures.reshape((*points.shape[:-1], *planes.shape[:-2]))


def curvature_proxy(
    fn: Map, point: ArrayLike, precision: ArrayLike | None = None, *, planes: int = 16, seed: int = 0
) -> Float[Array, "*batch"]:
    """The mean size of the second derivative along unit directions, which fill `planes` random planes.

    It is not intrinsic: a cylinder is flat, and has a positive proxy.
    """
    points = _points(point)
    chosen = np.eye(2)[None] if points.shape[-1] == 2 else random_planes(points.shape[-1], planes, seed=seed)
    return _measure(_proxy, fn, points, chosen, precision)
