"""Matrices of low rank, kept as the product of two thin ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float


@dataclass(frozen=True, eq=False)
class Factored:
    """Stands for `left @ right`, with any axes in front. Only `np.asarray` of it forms the product."""

    left: Float[np.ndarray, "*front rows rank"]
    right: Float[np.ndarray, "*front rank columns"]
    __array_ufunc__ = None  # so that NumPy leaves `array @ factored` to this class

    def __repr__(self) -> str:
        return f"Factored of shape {self.shape} and rank at most {self.left.shape[-1]}"

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.left.shape[:-1], self.right.shape[-1])

    @property
    def T(self) -> "Factored":
        """With the last two axes swapped."""
        return Factored(self.right.mT, self.left.mT)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.left @ self.right, dtype)

    def __getitem__(self, index: Any) -> "Factored":
        """Indexes the axes in front, such as the heads."""
        if any(each is ... for each in (index if isinstance(index, tuple) else (index,))):
            raise IndexError("only the axes in front take an index; for entries, use numpy.asarray(matrix)")
        front = np.arange(np.prod(self.shape[:-2], dtype=int)).reshape(self.shape[:-2])[index]
        return Factored(*(each.reshape(-1, *each.shape[-2:])[front] for each in (self.left, self.right)))

    def __matmul__(self, other: Any) -> Any:
        """Stays factored, unless `other` is a vector."""
        if isinstance(other, Factored):
            return _broadcast(self.left, self.right @ other.left @ other.right)
        if (other := np.asarray(other)).ndim == 1:
            return (self.left @ (self.right @ other)[..., None])[..., 0]
        return _broadcast(self.left, self.right @ other)

    def __rmatmul__(self, other: Any) -> Any:
        other = np.asarray(other)
        return self.T @ other if other.ndim == 1 else (self.T @ other.mT).T

    def svd(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """U, the singular values and Vᵀ, as in NumPy, but only up to the rank."""
        (to_rows, left), (to_columns, right) = np.linalg.qr(self.left), np.linalg.qr(self.right.mT)
        u, values, v = np.linalg.svd(left @ right.mT, full_matrices=False)
        return to_rows @ u, values, v @ to_columns.mT

    def singular_values(self) -> Float[np.ndarray, "*front value"]:
        """The largest comes first."""
        return self.svd()[1]

    def eigenvalues(self) -> np.ndarray:
        """Of a square matrix: as many as the rank, in no order. The others are 0."""
        return np.linalg.eigvals(self.right @ self.left)

    def norm(self) -> Any:
        """Frobenius's."""
        return np.linalg.norm(self.singular_values(), axis=-1)


def _broadcast(left: np.ndarray, right: np.ndarray) -> Factored:
    front = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return Factored(*(np.broadcast_to(each, (*front, *each.shape[-2:])) for each in (left, right)))
