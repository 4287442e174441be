"""The parts of a `ModelConfig` that have settings of their own."""

from dataclasses import dataclass
from typing import Literal

from .errors import HeadwiseError


class Settings:
    def _require_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            for each in value if isinstance(value, tuple) else (value,):
                if each is not None and not 0 < each < float("inf"):
                    raise HeadwiseError(f"{name} must be positive, not {each}")


@dataclass(frozen=True, kw_only=True)
class Rotary(Settings):
    """Rotary positions, on the first `fraction` of each head's channels."""

    theta: float = 10_000.0
    fraction: float = 1.0
    turning: float = 1.0  # of those channels' pairs, the share that turns; the slowest stand still (Gemma 4)
    scaling: Literal["none", "linear", "llama3", "yarn", "longrope"] = "none"
    factor: float = 1.0
    original_context: int | None = None
    # A frequency that turns fewer than `slow_turns` times in the original context is divided by
    # `factor`, one that turns more than `fast_turns` times is kept, and those between are blended.
    slow_turns: float = 1.0
    fast_turns: float = 4.0
    round_bands: bool = True  # YaRN: whether the blend starts and ends on whole channels
    amplitude: float = 1.0  # YaRN and LongRoPE: multiplies the cosines and sines
    # LongRoPE: what divides each frequency, in a text that fits the original context and in a longer one.
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        self._require_positive("theta", "factor", "original_context", "slow_turns", "amplitude")
        for name, share in (("fraction", self.fraction), ("turning", self.turning)):
            if not 0 <= share <= 1:
                raise HeadwiseError(f"the rotary {name} must lie between 0 and 1, not {share}")
        if self.scaling in ("llama3", "yarn", "longrope") and self.original_context is None:
            raise HeadwiseError(f"{self.scaling} rope scaling needs original_context")
        if self.fast_turns <= self.slow_turns:
            raise HeadwiseError(f"fast_turns ({self.fast_turns}) must exceed slow_turns ({self.slow_turns})")
        if not all(each > 0 for each in (*self.short_factors, *self.long_factors)):
            raise HeadwiseError("longrope's factors must be positive")

    @property
    def longest_short_text(self) -> int | None:
        """With LongRoPE, the length above which all of a text's tokens are turned by other angles."""
        return self.original_context if self.scaling == "longrope" else None


@dataclass(frozen=True, kw_only=True)
class Experts(Settings):
    """A top-k mixture of gated experts, which replaces the FFN in all but `dense_layers`."""

    count: int
    top_k: int
    width: int
    renormalise: bool = False  # whether the chosen experts' weights are made to sum to 1
    shared_width: int | None = None  # an FFN that every token uses
    shared_gated: bool = True  # whether a learned sigmoid scales its output
    dense_layers: tuple[int, ...] = ()
    own_norms: bool = False  # as in Gemma 4, the experts and the shared FFN are each normed on both sides

    scoring: Literal["softmax", "sigmoid"] = "softmax"  # from the router's logits to weights
    scale: float = 1.0  # multiplies the weights, last of all
    choice_bias: bool = False  # added to the scores to choose experts, and not to weigh them
    # A token's experts come from the `top_groups` of `groups` whose `group_top_k` best scores sum highest.
    groups: int = 1
    top_groups: int = 1
    group_top_k: int = 1
    router_bias: bool = False
    bias: bool = False  # in the experts' own linear maps
    # With a limit, an expert computes gpt-oss's g σ(slope g) (u + 1), where g ≤ limit and |u| ≤ limit.
    limit: float | None = None
    slope: float = 1.702

    def __post_init__(self) -> None:
        self._require_positive("count", "top_k", "width", "shared_width", "scale", "limit", "slope")
        self._require_positive("groups", "top_groups", "group_top_k")
        if self.top_k > self.count:
            raise HeadwiseError(f"top_k ({self.top_k}) exceeds the number of experts ({self.count})")
        if self.own_norms and (not self.shared_width or self.shared_gated):
            raise HeadwiseError("own_norms needs a shared_width, and shared_gated = false")
        size, rest = divmod(self.count, self.groups)
        if rest:
            raise HeadwiseError(f"groups ({self.groups}) must divide the number of experts ({self.count})")
        if self.top_groups > self.groups or self.group_top_k > size or self.top_k > self.top_groups * size:
            raise HeadwiseError(
                f"{self.groups} groups of {size} experts cannot give top_groups {self.top_groups}, "
                f"group_top_k {self.group_top_k} and top_k {self.top_k}"
            )

    @property
    def chooses_by_logits(self) -> bool:
        """Whether a token's experts are simply those with its largest router logits."""
        return not self.choice_bias and self.top_groups == self.groups


@dataclass(frozen=True, kw_only=True)
class Latent(Settings):
    """Multi-head latent attention (DeepSeek-V2): every head's keys and values come from one short vector.

    A cache holds that vector, and the part of the key that all heads share, which alone is rotated.
    """

    kv_rank: int
    shared_key_size: int  # it counts towards `head_size`
    value_size: int | None = None  # None: `head_size`
    query_rank: int | None = None  # if set, queries pass through a vector of their own
    norm_eps: float = 1e-6
    interleaved: bool = True  # whether the weights pair neighbouring channels for the rotation

    def __post_init__(self) -> None:
        self._require_positive("kv_rank", "shared_key_size", "value_size", "query_rank", "norm_eps")


@dataclass(frozen=True, kw_only=True)
class Recurrent(Settings):
    """The sizes of the layers whose mixer is `delta` or `mamba2`. A `convolution` takes its taps and biases.

    Each head's state is a matrix [key_size, value_size].
    """

    heads: int | None = None  # None: the model's `heads`
    key_heads: int | None = None  # groups of heads that share queries and keys; None: one for each head
    key_size: int | None = None  # None: the model's `head_size`
    value_size: int | None = None  # likewise
    taps: int | None = None  # of the short convolution; None: 4, or 3 where that is the whole mixer
    bias: bool = False  # in the linear maps
    convolution_bias: bool = False
    norm_eps: float | None = None  # of the norm on the heads' outputs; None: the model's
    least_step: float = 0.0  # limits on the step by which a token decays the state
    largest_step: float | None = None

    def __post_init__(self) -> None:
        self._require_positive("heads", "key_heads", "key_size", "value_size", "taps", "norm_eps")
        self._require_positive("largest_step")
        if not 0 <= self.least_step <= (self.largest_step or float("inf")):
            raise HeadwiseError(f"least_step must lie between 0 and largest_step, not {self.least_step}")
