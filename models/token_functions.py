"""A user's function that acts on each token alone, which can therefore run on any arrangement of tokens."""

import hashlib
import uuid
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_jaxpr
from jax.extend import core
from jaxtyping import Array

from .config import ModelConfig
from .devices.backend import matmul_precision
from .errors import HeadwiseError
from .indices import checked_edit
from .own_code import blaming
from .sites import Edit, site_axes, unit_shape

_KEYS, _LEAST_TOKENS = 5, 16  # of a sample
_RULE = (
    "must treat each token alone, whatever its place in the array; choose tokens with an Intervention's "
    "`positions`"
)


def token_shape(config: ModelConfig, site: str, layer: int) -> tuple[int, ...]:
    """That of a site's value at one token, without any keys. Of the experts it has only the chosen ones."""
    shape = unit_shape(config, site, layer)
    return unit_shape(config, "experts", layer) + shape[1:] if "choice" in site_axes(site) else shape


def applied(site: str, function: Edit, value: Array) -> Array:
    """`function(value)`, at the model's precision, with its errors told by their place in the user's code."""
    with jax.default_matmul_precision(matmul_precision()), blaming(f"the function for {site}"):
        return checked_edit(site, function, value)


def _sample(site: str, units: tuple[int, ...], length: int) -> np.ndarray:
    rng, shape = np.random.default_rng(0), (length, *units, *[_KEYS] * ("key" in site_axes(site)))
    if site == "experts":
        return rng.integers(2, size=shape, dtype=np.int32)
    if site == "pattern":  # its first key is hidden
        return rng.random(shape, np.float32) * (np.arange(_KEYS) > 0).reshape(1, 1, -1)
    return rng.standard_normal(shape, np.float32)


def require_each_token_alone(site: str, function: Edit, units: tuple[int, ...], length: int) -> None:
    """Tries it on texts of `length` random tokens, and on some of them in other places and company."""
    axis, length = 1 + site_axes(site).index("position"), max(length, _LEAST_TOKENS)
    sample, order = _sample(site, units, 3 * length), np.random.default_rng(0).permutation(length)
    texts, moved = np.arange(3 * length).reshape(3, length), np.empty(length, int)
    moved[order] = np.roll(order, 1)  # one cycle through all places, so that no choice of them is kept
    fewer_keys = slice(None, 0, -1) if "key" in site_axes(site) else slice(None)

    def tried(tokens: np.ndarray) -> Any:
        try:
            with jax.default_matmul_precision("highest"):
                new = applied(site, function, jnp.asarray(np.moveaxis(tokens, 1, axis)))
        except HeadwiseError as error:
            raise HeadwiseError(f"{error}. It was tried on random tokens, and {_RULE}") from error.__cause__
        return new if isinstance(new, Tracer) else np.moveaxis(np.asarray(new), axis, 1)

    if isinstance(first := tried(sample[texts[:2]]), Tracer):
        return
    usual = np.median(np.abs(np.nan_to_num(first, posinf=0, neginf=0)))
    # In arrays of one shape a token is rounded alike, so even a small effect of its place shows.
    for expected, got, share in (
        (first[0, moved], tried(sample[np.stack([texts[2], moved])])[1], 1e-4),
        (first[:1, :3][..., fewer_keys], tried(sample[None, :3][..., fewer_keys]), 3e-2),
    ):
        if not np.allclose(got, expected, rtol=share, atol=share * max(usual, 0.1), equal_nan=True):
            raise HeadwiseError(
                f"the function for {site} reads other tokens, or goes by their places; it {_RULE}"
            )


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Program:
    digest: str
    jaxpr: Any = field(compare=False, repr=False)

    def __deepcopy__(self, _: object) -> "_Program":
        return self


class TokenFunction(NamedTuple):
    """A function as it was when it was traced: its operations, and apart from them every number that it read.

    Functions that differ only in those numbers, such as a strength or a dictionary, share a compilation.
    """

    program: _Program
    numbers: list[Array]

    @staticmethod
    def of(site: str, function: Edit, units: tuple[int, ...]) -> "TokenFunction":
        token = jax.ShapeDtypeStruct((1, 1, *units), np.int32 if site == "experts" else np.float32)
        try:
            traced = jax.make_jaxpr(lambda value: applied(site, function, value))(token)
        except HeadwiseError as error:
            raise HeadwiseError(
                f"{error}. Here it is compiled, so write it with jax.numpy, and with no `if` on its values"
            ) from error.__cause__
        inputs: list[Any] = list(traced.jaxpr.constvars)
        numbers: list[Any] = list(traced.consts)

        def as_input(operand: Any) -> Any:
            if isinstance(operand, core.Literal):
                numbers.append(np.asarray(operand.val, operand.aval.dtype))  # pyright: ignore[reportAttributeAccessIssue]
                inputs.append(operand := core.Var(operand.aval))
            return operand

        steps = [step.replace(invars=list(map(as_input, step.invars))) for step in traced.jaxpr.eqns]
        jaxpr = traced.jaxpr.replace(constvars=inputs, eqns=steps)
        numbers = [each if isinstance(each, jax.Array) else jnp.array(each) for each in numbers]
        text = jax.jit(partial(eval_jaxpr, jaxpr)).lower(numbers, token).as_text()
        if "callback" in text:  # which of Python's functions it calls does not show there
            text = uuid.uuid4().hex
        return TokenFunction(_Program(hashlib.sha256(text.encode()).hexdigest(), jaxpr), numbers)

    def __call__(self, value: Array) -> Array:
        """`value` has any axes in front of those of one token."""
        token = self.program.jaxpr.invars[0].aval
        tokens = value.reshape(-1, *token.shape).astype(token.dtype)
        [new] = jax.vmap(partial(eval_jaxpr, self.program.jaxpr, self.numbers))(tokens)
        return new.reshape(value.shape).astype(value.dtype)
