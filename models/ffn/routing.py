"""From a router's logits to each token's experts and their weights."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..config import Experts
from ..sites import Tap

CHOICE_BIAS = "choice_bias"  # the parameter's name. Training moves it by the experts' loads, not by gradients


def log_scores(logits: Float[Array, "*token expert"], settings: Experts) -> Float[Array, "*token expert"]:
    """The logs of the experts' scores, up to a constant. Their softmax is the scores, made to sum to 1."""
    return jax.nn.log_sigmoid(logits) if settings.scoring == "sigmoid" else logits


def route(
    logits: Float[Array, "batch position expert"], settings: Experts, choice_bias: Array | None, tap: Tap
) -> tuple[Int[Array, "batch position k"], Float[Array, "batch position k"]]:
    scores = jax.nn.sigmoid(logits) if settings.scoring == "sigmoid" else jax.nn.softmax(logits)
    ranked = logits
    if not settings.chooses_by_logits:
        ranked = scores if choice_bias is None else scores + choice_bias[None, None].astype(scores.dtype)
        # An expert whose logit is −∞ stays out, whatever its bias.
        ranked = tap(
            "choice_scores", _in_best_groups(jnp.where(logits == -jnp.inf, logits, ranked), settings)
        )
    chosen = tap("experts", jax.lax.top_k(ranked, settings.top_k)[1])
    # Weights follow an edited choice, so a forced expert gets the router's own weight for it.
    if settings.renormalise:
        shares = jax.nn.softmax(jnp.take_along_axis(log_scores(logits, settings), chosen, axis=-1))
    else:
        shares = jnp.take_along_axis(scores, chosen, axis=-1)
    return chosen, tap("expert_weights", shares if settings.scale == 1 else settings.scale * shares)


def _in_best_groups(scores: Array, settings: Experts) -> Array:
    """The `scores`, with −∞ outside each token's best groups."""
    if settings.top_groups == settings.groups:
        return scores
    by_group = scores.reshape(*scores.shape[:-1], settings.groups, -1)
    best = jax.lax.top_k(jax.lax.top_k(by_group, settings.group_top_k)[0].sum(-1), settings.top_groups)[1]
    is_best = jax.nn.one_hot(best, settings.groups, dtype=bool).any(-2)
    return jnp.where(is_best[..., None], by_group, -jnp.inf).reshape(scores.shape)
