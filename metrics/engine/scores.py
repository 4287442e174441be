"""The built-in metrics of sweeps and patches, from final states; and their gradients."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ...models.ends import Unembed
from .stage import at_slots
from .vocabulary import Intact, compare, mean_under, summarise


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scorer:
    """A metric, bound to the intact run of one batch of packs.

    `logit-diff` and `log-prob` are one measure each. `kl` is two: the KL, and the rise in a target's loss.
    """

    metric: str = field(metadata={"static": True})
    unembed: Unembed
    intact: Intact | None  # the distributions, which `logit-diff` does without
    targets: Int[Array, "pack slot"]
    foils: Any = None
    previous: Any = None  # as in `compare`

    @staticmethod
    def of(metric: str, unembed: Unembed, final: Array, *tokens: Any) -> "Scorer":
        intact = None if metric == "logit-diff" else summarise(final, unembed)
        return Scorer(metric, unembed, intact, *jax.device_put(tokens))

    def __call__(self, final: Array, slots: Any = None) -> Float[Array, "pack measure variant computed"]:
        """`final` is [row, computed, embedding]: the variants' states at `slots`, or at all."""
        return _scored(self, final, slots)

    def slope(self, final: Float[Array, "pack slot embedding"]) -> Float[Array, "pack slot embedding"]:
        """The gradient of each slot's first measure with respect to its final state."""
        size = final.shape[-1]

        def of_logit(tokens: Array) -> Array:
            return jax.grad(lambda final: self.unembed.logit_of(final, tokens).sum())(final)

        def mean_of_logits(under: Intact) -> Array:
            if self.unembed.cap is None:  # only a cap makes the logits' gradients vary with the state
                return under.centre
            return mean_under(
                under.final, self.unembed, size, lambda chunk, p: jax.vjp(chunk.logits, final)[1](p)[0]
            )[0]

        if self.intact is None:
            return of_logit(self.targets) - of_logit(self.foils)
        normaliser = mean_of_logits(summarise(final, self.unembed))
        if self.metric == "kl":
            return (normaliser - mean_of_logits(self.intact)) / jnp.log(2)
        return (of_logit(self.targets) - normaliser) / jnp.log(2)


@jax.jit
def _scored(score: Scorer, final: Array, slots: Any) -> Float[Array, "pack measure variant computed"]:
    unembed, intact, targets = score.unembed, score.intact, score.targets
    if intact is None:
        by_pack = final.reshape(len(targets), -1, *final.shape[1:])
        target, foil = (unembed.logit_of(by_pack, at_slots(each, slots)) for each in (targets, score.foils))
        return (target - foil)[:, None]
    effects = compare(intact, unembed, targets, score.previous, final, slots)
    if score.metric == "kl":
        return effects
    top, rest = (each[..., 0] for each in intact.normaliser)
    before = (unembed.logit_of(intact.final, targets) - top - rest) / jnp.log(2)
    return at_slots(before, slots)[:, None] - effects[:, 1:]
