"""Router saturation and expert co-activation, as Muennighoff et al. (2024) define them for OLMoE."""

import numpy as np
from jaxtyping import Float, Int


def saturation(chosen: Int[np.ndarray, "token k"], final: Int[np.ndarray, "token k"]) -> float:
    """The share of a checkpoint's choices that the final model also makes for the same token."""
    return (chosen[:, :, None] == final[:, None, :]).any(-1).mean().item()


def coactivation(chosen: Int[np.ndarray, "token k"], experts: int) -> Float[np.ndarray, "expert other"]:
    """Of the tokens that go to an expert, the share that also go to the other. NaN for an unused expert."""
    used = np.zeros((len(chosen), experts))
    np.put_along_axis(used, chosen, 1, axis=1)
    tokens = used.sum(0)
    return used.T @ used / np.where(tokens > 0, tokens, np.nan)[:, None]
