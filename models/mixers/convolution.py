"""A gated short convolution as a whole mixer, as in LFM2: C · conv(B · x)."""

from typing import ClassVar

from jaxtyping import Array, Float

from ..config import LayerConfig, ModelConfig
from ..layers import Initialiser, Linear
from ..layout import Layout
from .mixer import DecodingState, Mixer, Shortcuts, Site, Tap
from .short_convolution import ShortConvolution


class Convolution(Mixer):
    """It has no heads, so all its channels count as one."""

    AXES: ClassVar = {
        **dict.fromkeys(("input_gate", "gate", "v"), ("ffn", "width")),
        "output": ("width", "ffn"),
    }
    SITES: ClassVar = {
        "convolution_input": Site("position width"),
        "convolution_output": Site("position width"),
        "gate": Site("position head value_size"),
    }
    SHORTCUTS: ClassVar = Shortcuts(packed=True, in_order=True, lanes=True)

    @classmethod
    def decoding_state(cls, layer: LayerConfig) -> DecodingState:
        return DecodingState(carried={"tail": (layer.taps - 1, layer.value_size)})

    @classmethod
    def mixing_flops(cls, layer: LayerConfig, length: int) -> float:
        return 2 * layer.taps * layer.value_size

    def __init__(self, config: ModelConfig, layer: int, init: Initialiser) -> None:
        width, settings = config.width, config.recurrent
        self.input_gate, self.gate, self.v, self.output = (
            Linear(width, width, init, bias=settings.bias) for _ in range(4)
        )
        taps = config.layer(layer).taps
        self.convolution = ShortConvolution("tail", width, taps, init, bias=settings.convolution_bias)

    def mix_tokens(
        self, x: Float[Array, "batch position width"], layout: Layout, tap: Tap
    ) -> Float[Array, "batch position 1 width"]:
        gated = tap("convolution_input", self.input_gate(x) * self.v(x))
        mixed = tap("convolution_output", self.convolution(gated, layout, tap))
        return mixed[:, :, None] * tap("gate", self.gate(x)[:, :, None])


MIXER = Convolution
