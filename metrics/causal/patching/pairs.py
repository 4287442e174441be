"""Pairs of prompts: how their tokens align, and how a batch of them lies in arrays."""

from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ....models.layout import Layout
from ....models.padding import padded_length
from ...engine.packing import COMPILATION_COST, Tokens, common_length, split_by_length

_TAIL_STEP = 8
DIRECTIONS = ("restore", "corrupt")
METRICS = ("logit-diff", "prob-diff", "log-prob", "kl")
# One of those, or a JAX function of the logits after a prompt's last token and of the pair's data.
PairMetric = str | Callable[[Float[Array, " vocab"], dict[str, Array]], Any]


class PromptPair(NamedTuple):
    """Token ids, without BOS. The metric `kl` needs no `answer`, and only `logit-diff` needs a `foil`.

    A list is an answer of so many tokens in a row, and a set holds single tokens, any of which is right.
    """

    clean: Tokens
    corrupted: Tokens
    answer: Tokens | Set[int] = ()
    foil: Tokens | Set[int] = ()

    @property
    def has_sets(self) -> bool:
        return isinstance(self.answer, Set) or isinstance(self.foil, Set)

    @property
    def further(self) -> list[int]:
        """The answer's tokens that the model reads after the prompt."""
        return [] if isinstance(self.answer, Set) else list(map(int, self.answer))[:-1]

    @property
    def ids(self) -> list[list[int]]:
        """Those of both prompts, the answer and the foil, with a set's in order."""
        return [list(map(int, sorted(each) if isinstance(each, Set) else each)) for each in self]


class Aligned(NamedTuple):
    """A pair with its BOS. The prompt that is `patched` gets values from the `donor`'s run."""

    patched: list[int]
    donor: list[int]
    answer: list[int]
    foil: list[int]
    prefix: int  # tokens at the start that are the same in both, so that no patch changes them
    suffix: int  # tokens at the end that are patched: all after the prefix, if the lengths are equal
    given: PromptPair
    number: int = 0  # among a job's pairs

    @property
    def is_equal(self) -> bool:
        return len(self.patched) == len(self.donor)

    @property
    def lengths(self) -> tuple[int, int]:
        """The tokens that the model reads of each prompt and the answer, the patched one first."""
        return len(self.patched + self.given.further), len(self.donor + self.given.further)

    def has_position(self, positions: Int[np.ndarray, " position"]) -> Bool[np.ndarray, " position"]:
        """Which positions, counted back from −1, hold a token that has a counterpart in the donor."""
        from_start = positions + len(self.patched)
        return (positions >= -self.suffix) | ((from_start >= 0) & (from_start < self.prefix))


def align(pair: PromptPair, bos: int | None, direction: str) -> Aligned:
    start = [] if bos is None else [bos]
    clean, corrupted = ([*start, *map(int, prompt)] for prompt in pair[:2])
    patched, donor = (corrupted, clean) if direction == "restore" else (clean, corrupted)
    prefix = common_length(patched[:-1], donor[:-1])
    suffix = len(patched) - prefix
    if len(patched) != len(donor):
        suffix = common_length(patched[prefix:][::-1], donor[prefix:][::-1])
    answer, foil = pair.ids[2:]
    return Aligned(patched, donor, answer, foil, prefix, suffix, pair)


def refusal(pair: Aligned, metric: PairMetric, *, needs_equal: str = "") -> str | None:
    """Why this pair cannot be patched so, if it cannot. `needs_equal` names what needs equal lengths."""
    if pair.patched == pair.donor:
        return "the two prompts have the same tokens, so there is nothing to patch"
    if metric != "kl" and (cause := _unscorable(pair, metric)):
        return cause
    if pair.is_equal:
        return None
    lengths = f"the prompts differ in length, by {abs(len(pair.patched) - len(pair.donor))},"
    if needs_equal:
        return f"{lengths} and {needs_equal} need equal lengths"
    if not pair.suffix:
        return f"{lengths} and end in different tokens, so none can be aligned; end both with the same word"
    return None


def _unscorable(pair: Aligned, metric: PairMetric) -> str | None:
    name = "a metric of yours" if callable(metric) else metric
    if not pair.answer and not callable(metric):
        return f"{name} needs an answer"
    if metric == "log-prob":
        return None
    counts = [min(len(each), 1) if isinstance(each, Set) else len(each) for each in pair.given[2:]]
    if max(counts) > 1 or (metric == "logit-diff" and not pair.foil):
        return (
            f"{name} needs an answer and a foil of one token each, and they have {counts[0]} and "
            f"{counts[1]}; --metric log-prob scores a whole answer"
        )
    if not callable(metric) and set(pair.answer) & set(pair.foil):
        return f"the answer and the foil {'have' if pair.given.has_sets else 'are'} the same token"
    return None


def equal_lengths_for(site: str, is_integrated: bool) -> str:
    """The `needs_equal` of a patch."""
    return "integrated gradients" if is_integrated else "patterns" if site == "pattern" else ""


class Shape(NamedTuple):
    """The slots of a pair's row: the prefix, and then a tail for each prompt, the patched one first.

    A tail ends with the `read` slots that predict the answer's tokens. The first of them holds the prompt's
    last token, so that two prompts' common suffix lies in the same slots of their tails.
    """

    prefix: int
    tail: int
    read: int

    @property
    def slots(self) -> int:
        return self.prefix + 2 * self.tail

    @property
    def positions(self) -> Int[np.ndarray, " tail"]:
        """The position of each of a tail's slots. The answer's own tokens count as the last one, −1."""
        return np.minimum(np.arange(self.tail) - (self.tail - self.read + 1), -1)


def _shape(pairs: Sequence[Aligned], shares_prefix: bool) -> Shape:
    prefixes = [pair.prefix if shares_prefix else 0 for pair in pairs]
    tail = max(max(len(pair.patched), len(pair.donor)) - n for pair, n in zip(pairs, prefixes, strict=True))
    read = 1 + max(len(pair.given.further) for pair in pairs)
    return Shape(max(prefixes), tail + read - 1, read)


def bands(pairs: Sequence[Aligned], shares_prefix: bool, runs: int) -> list[tuple[Shape, list[int]]]:
    """Groups the pairs that are computed in one shape. Each pair's tail is to be run `runs` times."""
    shapes = [_shape([pair], shares_prefix) for pair in pairs]

    def shape_of(band: dict[int, int]) -> Shape:
        return _shape([pairs[each] for each in band], shares_prefix)

    def cost(band: dict[int, int]) -> float:
        shape = shape_of(band)
        return len(band) * (shape.slots + runs * shape.tail) + 3 * COMPILATION_COST

    def usual(band: dict[int, int]) -> Shape:
        """One of few shapes, which the next prompts may share, where that costs less than compiling."""
        shape = shape_of(band)
        tail, prefix = (
            -(-shape.tail // _TAIL_STEP) * _TAIL_STEP,
            shape.prefix and padded_length(shape.prefix, cheap=32),
        )
        added = len(band) * (prefix - shape.prefix + (runs + 2) * (tail - shape.tail))
        return Shape(prefix, tail, shape.read) if added <= COMPILATION_COST // 2 else shape

    by_tail = split_by_length({at: shape.tail for at, shape in enumerate(shapes)}, cost, shortest_limit=1)
    return [
        (usual(band), list(band))
        for wide in by_tail
        for band in split_by_length({at: shapes[at].slots for at in wide}, cost, shortest_limit=32)
    ]


class PairBatch(NamedTuple):
    """Pairs in rows of one `Shape`. Both tails see the prefix, and neither sees the other."""

    tokens: Int[Array, "pair slot"]
    layout: Layout
    is_patched: Bool[Array, "pair tail"]
    answers: Int[Array, "pair read"]
    is_read: Float[Array, "pair read"]  # 0 after the end of a short answer
    foils: Int[Array, "pair 1"]

    @property
    def shape(self) -> Shape:
        tail = self.is_patched.shape[1]
        return Shape(self.tokens.shape[1] - 2 * tail, tail, self.answers.shape[1])

    def parts(self, values: Array) -> list[Array]:
        """Splits the slots into the prefix, the patched tail and the donor's tail."""
        prefix, tail, _ = self.shape
        return jnp.split(values, [prefix, prefix + tail], axis=1)


def lay_out(pairs: Sequence[Aligned], shape: Shape) -> PairBatch:
    count, last = len(pairs), shape.tail - shape.read
    tokens, positions = np.zeros((2, count, shape.slots), np.int32)
    segments = np.full((count, shape.slots), -1, np.int32)
    answers, foils = np.zeros((count, shape.read), np.int32), np.zeros((count, 1), np.int32)
    is_patched, is_read = np.zeros((count, shape.tail), bool), np.zeros((count, shape.read), np.float32)
    for row, pair in enumerate(pairs):
        shared, further = min(pair.prefix, shape.prefix), pair.given.further
        tokens[row, :shared], positions[row, :shared] = pair.patched[:shared], range(shared)
        segments[row, :shared] = 0
        for segment, prompt in enumerate((pair.patched, pair.donor), 1):
            tail = [*prompt[shared:], *further]
            start = shape.prefix + (segment - 1) * shape.tail + last + 1 - (len(prompt) - shared)
            slots = slice(start, start + len(tail))
            tokens[row, slots], segments[row, slots] = tail, segment
            positions[row, slots] = range(shared, shared + len(tail))
        is_patched[row, last + 1 - pair.suffix : last + 1 + len(further)] = True
        answers[row, : len(further) + 1], is_read[row, : len(further) + 1] = (
            [*further, *pair.answer[-1:]] or 0,
            1,
        )
        foils[row] = pair.foil[:1] or 0
    layout = Layout(*jax.device_put([positions, segments]))
    return PairBatch(jax.device_put(tokens), layout, *jax.device_put([is_patched, answers, is_read, foils]))
