"""Models in which only one layer's keys, values or both are merged."""

from collections.abc import Collection, Iterator, Sequence

from flax import nnx

from ...models.block import Block
from ...models.decoder import Decoder
from .channels import PARTS, Part
from .heads import Heads
from .layer import corrected, grouped, shared
from .streams import embedded
from .windows import Windows

# What is merged, by name.
CHOICES: dict[str, tuple[Part, ...]] = {"keys": ("keys",), "values": ("values",), "both": PARTS}
# A layer's number, and a model for each of `CHOICES`. Merged heads are copies, so the config is unchanged.
Variants = tuple[int, list[Decoder]]


def averaged_alone(model: Decoder, kv_heads: int, layers: Collection[int]) -> Iterator[Variants]:
    for layer in sorted(layers):
        blocks = (_averaged(model.blocks[layer], kv_heads, parts) for parts in CHOICES.values())
        yield layer, [_with_block(model, layer, block) for block in blocks]


def fitted_alone(
    model: Decoder, kv_heads: int, layers: Collection[int], batches: Sequence[Windows]
) -> Iterator[Variants]:
    """A layer's variants have the same groups, and each has its own output projection."""
    with embedded(model, batches) as streams:
        for layer in range(max(layers, default=-1) + 1):
            block = model.blocks[layer]
            if layer in layers:
                groups = grouped(block, streams, kv_heads)
                blocks = (
                    corrected(shared(groups, streams, parts), streams, block, streams, advances_intact=False)
                    for parts in CHOICES.values()
                )
                yield layer, [_with_block(model, layer, each) for each in blocks]
            streams.advance(block)


def _averaged(block: Block, kv_heads: int, parts: Collection[Part]) -> Block:
    heads = Heads(block)
    for part in parts:
        writers = heads.writers(part)
        means = writers.reshape(kv_heads, -1, *writers.shape[1:]).mean(1)
        heads.set_writers(part, means.repeat(len(writers) // kv_heads, axis=0))
    if "keys" in parts:
        heads.average_key_norm(kv_heads)
    return heads.as_block()


def _with_block(model: Decoder, layer: int, block: Block) -> Decoder:
    changed = nnx.clone(model)
    changed.blocks[layer] = block
    return changed
