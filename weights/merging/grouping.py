"""Which KV heads share a head: those that lose least by it."""

from itertools import combinations

import numpy as np
from jaxtyping import Float, Int

from .channels import Channels
from .heads import Heads
from .moments import Survey
from .solver import adjoint, ratio, trace

# The share of a head's output variance that is taken to be lost for each unit of variance in its scores.
_KEY_WEIGHT = 0.3


def readings(heads: Heads, seen: Survey, channels: Channels) -> np.ndarray:
    """Returns [block, head, size, size]: how much an error in each direction matters to each query head."""
    if channels.part == "keys":
        return np.asarray(seen.queries[channels] / seen.tokens)
    output = channels.take(heads.readers("values")).transpose(2, 0, 1, 3)
    return adjoint(output) @ output


def importance(heads: Heads, seen: Survey) -> Float[np.ndarray, " head"]:
    """Returns the variance that each head adds to the residual stream."""
    output = heads.readers("values")
    return trace(adjoint(output) @ output @ seen.outputs).ravel() / seen.tokens


def pair_costs(heads: Heads, seen: Survey) -> Float[np.ndarray, "kv_head kv_head"]:
    """Estimates the error in the layer's output if two KV heads alone were merged."""
    count = heads.own.kv_heads
    weight = importance(heads, seen).reshape(count, -1)
    costs = np.zeros((count, count))
    for channels, summed in seen.covariance.items():
        blocks, size, covariance = channels.blocks, channels.size, summed / seen.tokens
        reading = readings(heads, seen, channels).reshape(blocks, count, -1, size, size)
        if channels.part == "keys":
            scale = _KEY_WEIGHT * weight
        else:
            scale = ratio(weight, np.einsum("bghst,bgtgs->gh", reading, covariance).real)
        strengths, axes = np.linalg.eigh(np.einsum("gh,bghst->bgst", scale, reading))
        roots = adjoint(axes * np.sqrt(strengths.clip(0))[..., None, :])
        weighted = np.einsum("bgrs,bgsht,bhut->bgrhu", roots, covariance, roots.conj(), optimize=True)
        for pair in map(list, combinations(range(count), 2)):
            joint = weighted[:, pair][:, :, :, pair].reshape(blocks, 2 * size, 2 * size)
            costs[*pair] += np.linalg.eigvalsh(joint)[:, :size].sum()
    return costs + costs.T


def cheapest_groups(
    costs: Float[np.ndarray, "kv_head kv_head"], count: int
) -> Int[np.ndarray, "group member"]:
    """Returns `count` equal groups with a low sum of costs within them.

    It swaps two heads for as long as that helps, from the neighbours and from groups grown one at a time.
    """
    size = len(costs) // count
    starts = (np.arange(len(costs)) // size, _grown(costs, size))
    labels = min(
        (_swapped(costs, each) for each in starts), key=lambda each: costs[each[:, None] == each].sum()
    )
    return np.array(sorted(np.flatnonzero(labels == group).tolist() for group in range(count)))


def _grown(costs: np.ndarray, size: int) -> np.ndarray:
    labels = np.full(len(costs), -1)
    for group in range(len(costs) // size):
        labels[np.argmax(labels < 0)] = group
        for _ in range(size - 1):
            labels[np.where(labels < 0, costs[labels == group].sum(0), np.inf).argmin()] = group
    return labels


def _swapped(costs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    while True:
        together = labels[:, None] == labels
        with_group = costs @ together  # [i, j]: of head i with the group of head j
        moving = with_group - costs - with_group.diagonal()[:, None]
        change = np.where(together, 0, moving + moving.T)
        if not change.min() < -1e-9 * np.abs(costs).max():
            return labels
        pair = list(np.unravel_index(change.argmin(), change.shape))
        labels[pair] = labels[pair[::-1]]
