"""The best shared head for a group: a weighted low-rank problem, real or complex.

Head h needs `wanted[h] @ c`, where c holds the coordinates of all the group's heads. It gets
`own[h] @ shared.H @ c`. With E the difference between those two maps, the fit makes
Σ trace(reading[h] E spread[h] E.H) small. Every array may have more axes in front.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Inexact

_ROUNDS, _STEPS_IN_A_ROUND = 6, 4


def adjoint(matrices: np.ndarray) -> np.ndarray:
    return matrices.conj().swapaxes(-1, -2)


def trace(matrices: np.ndarray) -> np.ndarray:
    """Keeps the two axes, so that it broadcasts against the matrices."""
    return np.trace(matrices, axis1=-2, axis2=-1).real[..., None, None]


def ratio(top: np.ndarray | float, bottom: np.ndarray) -> np.ndarray:
    """0 wherever `bottom` is not positive."""
    return np.divide(top, bottom, out=np.zeros_like(bottom), where=bottom > 0)


def with_floor(matrices: np.ndarray, share: float) -> np.ndarray:
    """Adds `share` of the mean eigenvalue to each. A matrix of zeros becomes the identity."""
    size, total = matrices.shape[-1], trace(matrices)
    return matrices + np.where(total > 0, share * total / size, 1) * np.eye(size)


def shared_head(
    wanted: Inexact[np.ndarray, "*batch head size coordinate"],
    spread: Inexact[np.ndarray, "*batch head coordinate coordinate"],
    reading: Inexact[np.ndarray, "*batch head size size"],
) -> tuple[Inexact[np.ndarray, "*batch 1 coordinate size"], Inexact[np.ndarray, "*batch head size size"]]:
    """Returns `shared`, whose columns are orthonormal, and `own`. `spread` must be positive definite."""
    scale = trace(spread)
    spread, reading = spread / scale, reading * scale
    pull = spread @ adjoint(wanted)

    def best_own(shared: np.ndarray) -> np.ndarray:
        return adjoint(np.linalg.solve(adjoint(shared) @ spread @ shared, adjoint(shared) @ pull))

    # If all heads had the same spread, principal components would be the answer. They are the start.
    root = np.linalg.cholesky(spread.mean(-3, keepdims=True))
    inverse_root = np.linalg.inv(root)
    importance = (adjoint(wanted) @ reading @ wanted).sum(-3, keepdims=True)
    components = np.linalg.eigh(adjoint(root) @ importance @ root)[1][..., -wanted.shape[-2] :]
    shared = np.linalg.qr(adjoint(inverse_root) @ components)[0]
    inverse_spread = adjoint(inverse_root) @ inverse_root
    for _ in range(_ROUNDS):  # alternating least squares
        own = best_own(shared)
        use = adjoint(own) @ reading @ own
        inverse_use = np.linalg.inv(with_floor(use.sum(-3, keepdims=True), 1e-9))
        better = _conjugate_gradients(
            lambda guess, use=use: (spread @ guess @ use).sum(-3, keepdims=True),
            (pull @ reading @ own).sum(-3, keepdims=True),
            lambda residual, inverse_use=inverse_use: inverse_spread @ residual @ inverse_use,
            shared,
        )
        shared = np.linalg.qr(better)[0]
    return shared, best_own(shared)


def _conjugate_gradients(
    apply: Callable[[np.ndarray], np.ndarray],
    target: np.ndarray,
    precondition: Callable[[np.ndarray], np.ndarray],
    guess: np.ndarray,
) -> np.ndarray:
    """Takes a few steps towards `apply(guess) == target`, for each matrix of a batch on its own."""

    def dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.real(left.conj() * right).sum((-2, -1), keepdims=True)

    residual = target - apply(guess)
    direction = precondition(residual)
    size = dot(residual, direction)
    for _ in range(_STEPS_IN_A_ROUND):
        applied = apply(direction)
        step = ratio(size, dot(direction, applied))
        guess, residual = guess + step * direction, residual - step * applied
        eased = precondition(residual)
        size, last = dot(residual, eased), size
        direction = eased + ratio(size, last) * direction
    return guess
