"""Makes an index that is out of range an error while an edit runs. JAX would drop or clamp it.

`checkify` finds such indices too, but it traces the edit, which then could not use NumPy or keep a value.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array

from .errors import HeadwiseError

_CHECKS_READS = "jax_check_static_indices"  # for `x[index]`; JAX has no such setting for `x.at[index]`
_site_shape: ContextVar[tuple[int, ...] | None] = ContextVar("site_shape", default=None)


@contextmanager
def _checking(shape: tuple[int, ...] | None) -> Iterator[None]:
    token, before = _site_shape.set(shape), jax.config.values[_CHECKS_READS]
    jax.config.update(_CHECKS_READS, shape is not None)
    try:
        yield
    finally:
        jax.config.update(_CHECKS_READS, before)
        _site_shape.reset(token)


def checked_edit(site: str, edit: Callable[..., Any], value: Array, *more: Any) -> Array:
    """Returns `edit(value, *more)`. Refuses another shape, and an index that is known and out of range."""
    _watch(type(value.at))
    try:
        with _checking(value.shape):
            edited = edit(value, *more)
    except IndexError as error:
        if "out of bounds" not in str(error):
            raise
        raise HeadwiseError(
            f"in the edit of {site!r}, {str(error).partition(' (')[0]}; the site has shape {value.shape}, "
            "and indices count from 0"
        ) from error
    if (shape := getattr(edited, "shape", None)) != value.shape:
        raise HeadwiseError(f"the edit of {site!r} must return shape {value.shape}, not {shape}")
    if isinstance(edited, np.ndarray):  # `jnp.asarray` would compile a copy for each new shape
        return jax.device_put(edited.astype(value.dtype))
    return jnp.asarray(edited).astype(value.dtype)


def unchecked(edit: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """`edit`, with JAX's own rule for an index that is out of range."""
    return _checking(None)(edit)


@cache
def _watch(kind: Any) -> None:
    """Extends `kind`, the type of `array.at`. Outside an edit it behaves as before."""
    plain = kind.__getitem__

    def select(at: Any, index: Any) -> Any:
        return (
            plain(at, index) if _site_shape.get() is None else _Selection(plain(at, index), at.array, index)
        )

    kind.__getitem__ = select


class _Selection:
    """Stands for `array.at[index]`. A call that gives a `mode` has chosen what happens out of range."""

    def __init__(self, plain: Any, array: Array, index: Any) -> None:
        self._plain, self._shape = plain, array.shape
        self._index = index if isinstance(index, tuple) else (index,)

    def __getattr__(self, name: str) -> Callable[..., Array]:
        method = getattr(self._plain, name)

        def checked(*arguments: Any, **options: Any) -> Array:
            result = method(*arguments, **options)
            if options.get("mode") is None:  # NumPy raises the error
                np.broadcast_to(False, self._shape)[tuple(map(self._on_host, self._index))]
            return result

        return checked

    def _on_host(self, part: Any) -> Any:
        """One part of the index, for NumPy. What cannot be checked becomes a short slice."""
        if part is None or part is ...:
            return part
        is_known = not any(isinstance(each, Tracer) for each in jax.tree.leaves(part))
        if not (is_known and isinstance(part, int | np.generic | np.ndarray | jax.Array | Sequence)):
            return slice(1)
        # JAX's own functions, such as `repeat`, compute indices that are out of range on purpose.
        is_computed = isinstance(part, jax.Array) and part.dtype != bool
        return slice(1) if is_computed and self._shape != _site_shape.get() else np.asarray(part)
