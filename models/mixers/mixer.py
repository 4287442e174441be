"""What every mixer is, and what it declares: its sites, its state, its cost and the shortcuts it allows."""

from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

from flax import nnx
from jaxtyping import Array, Float

from ..config import OWN_MIXER, LayerConfig, ModelConfig
from ..errors import HeadwiseError
from ..layers import Linear
from ..layout import Layout

# A module hands each intermediate to its tap, by name, and carries on with what comes back.
Tap = Callable[[str, Array], Array]


class Site(NamedTuple):
    """The axes of an intermediate after its batch axis, and which layers have it.

    The first axis that is not `position` numbers the site's units. A `choice` axis lists a token's
    chosen experts, and the units there are the experts.
    """

    axes: str
    present: Callable[[ModelConfig, LayerConfig], object] = lambda config, layer: True


class Shortcuts(NamedTuple):
    """The ways to save work that are known to leave a mixer's results as they are."""

    packed: bool = False  # texts end to end in a row. Unless declared, that is first tried on a sample
    bos: bool = False  # one BOS, in segment 0, for all the texts of a row
    prefixes: bool = False  # any opening once for the texts that have it, as `layout.visible` describes
    tails: bool = False  # later tokens alone, given all tokens' values at the sites `k` and `v`
    in_order: bool = False  # what precedes an edit once for all variants: each site is tapped once, in order
    lanes: bool = False  # two calls at once, traced in two threads


class DecodingState(NamedTuple):
    """What decoding holds of the earlier tokens."""

    # Sites that are kept for every token. With a cache, their taps return the values of all its slots.
    by_token: tuple[str, ...] = ()
    # Arrays of a fixed size, by name, with their shapes after the batch axis. They start at 0. The mixer
    # reads one with `tap("before.NAME", zeros)`, and hands on the last token's with `tap("after.NAME", new)`.
    carried: Mapping[str, tuple[int, ...]] = {}
    window: int | None = None  # if set, only so many tokens are kept, in a ring


class Inlet(NamedTuple):
    """Linear maps that read the mixer's input, with outputs that fall into so many groups of heads."""

    kind: str
    groups: int
    maps: tuple[str, ...] = ()  # by their attributes' names


USERS_SITES: dict[str, Site] = {}  # those of every mixer that has been defined outside headwise


class Mixer(nnx.Module):
    """Carries information between tokens. A subclass is built with `(config, layer, init)`.

    It needs `mix_tokens`, and a linear map `output` from its heads to the stream. Its other matrices are
    `Linear`s too, and any further parameter is flat, since first weights and weight decay go by that.
    """

    SITES: ClassVar[dict[str, Site]] = {}  # between `attention_input` and `head_output`, in their order
    SHORTCUTS: ClassVar = Shortcuts()
    SCORING_SITES: ClassVar[tuple[str, ...]] = ()  # from which `scoring` forms any rows of its pattern
    output: Linear
    # Outside `jit`, no compiler drops the pattern. A caller whose tap has no use for it turns this off.
    taps_pairs = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not cls.__module__.startswith(f"{__package__}."):
            USERS_SITES.update(cls.SITES)

    def __call__(
        self, x: Float[Array, "batch position width"], layout: Layout, tap: Tap
    ) -> Float[Array, "batch position width"]:
        heads = tap("head_output", self.mix_tokens(tap("attention_input", x), layout, tap))
        return tap("attention_output", self.output(heads.reshape(*heads.shape[:2], -1)))

    def mix_tokens(self, x: Array, layout: Layout, tap: Tap) -> Float[Array, "batch position head size"]:
        raise NotImplementedError

    def scoring(self, sites: Mapping[str, Array], layout: Layout) -> Any:
        """Returns an object whose `at(queries).pair_sites()` are the pattern's rows for those queries."""
        raise NotImplementedError

    @staticmethod
    def axis_sizes(config: ModelConfig, layer: LayerConfig) -> dict[str, int]:
        """The axes of `SITES`, beyond or in place of the layer's `head`, `value_size` and `width`."""
        return {}

    @classmethod
    def decoding_state(cls, layer: LayerConfig) -> DecodingState | None:
        """None if the mixer cannot decode from a cache."""
        return None

    @classmethod
    def mixing_flops(cls, layer: LayerConfig, length: int) -> float:
        """For one token, beyond those of its matrices: the mean over a text of `length` tokens."""
        return 0.0

    @classmethod
    def inlets(cls, config: ModelConfig, layer: LayerConfig) -> list[Inlet]:
        """Every use of the input, so that a circuit can feed each apart. With none, it feeds the whole."""
        return []

    def check_parameters(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, nnx.Param) and value.ndim > 1:
                raise HeadwiseError(
                    f"{type(self).__name__}.{name} would be drawn and decayed as a matrix; make it a Linear, "
                    "or keep it flat and reshape it at use"
                )


@cache
def mixer_named(name: str) -> type[Mixer]:
    """The class for one of `config.MIXERS`: the `MIXER` of the file of that name."""
    return import_module(f"{__package__}.{name}").MIXER


def mixer_of(config: ModelConfig, layer: LayerConfig) -> type[Mixer]:
    """The class that declares a layer's sites and state. A user's module that is no `Mixer` declares none."""
    own = dict(getattr(config, "parts", ())).get(mixer_place(layer))
    built = getattr(own.value, "func", own.value) if own else None  # it may be a `functools.partial`
    if isinstance(built, type) and issubclass(built, Mixer):
        return built
    if layer.mixer == OWN_MIXER:
        raise HeadwiseError(f"the mixer {OWN_MIXER!r} needs a subclass of headwise.models.Mixer as `mixer`")
    return mixer_named(layer.mixer)


def mixer_place(layer: LayerConfig) -> str:
    """The key under which a config names the user's class for this layer."""
    return "mixer" if layer.mixer == OWN_MIXER else layer.mixer
