"""Models in which only one layer's keys, values or both are merged."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product

from flax import nnx

from ...models.block import Block
from ...models.decoder import Decoder
from .channels import PARTS, Part
from .heads import Heads
from .layer import corrected, grouped, shared, surveyed
from .streams import embedded
from .windows import Windows

# What is merged, by name.
CHOICES: dict[str, tuple[Part, ...]] = {"keys": ("keys",), "values": ("values",), "both": PARTS}
# A layer's number, and its models: by number of KV heads, and then by what is merged. Merged heads are
# copies, so the config is unchanged.
Variants = tuple[int, list[Decoder]]


def merged_alone(
    model: Decoder,
    counts: Mapping[int, Sequence[int]],
    choices: Sequence[str],
    batches: Sequence[Windows] | None,
) -> Iterator[Variants]:
    """`counts` are the numbers of KV heads to try, by layer. Without `batches` to fit on, heads are averaged.

    A layer's variants with one number have the same groups, and each has its own output projection.
    """
    merged = [CHOICES[name] for name in choices]
    if batches is None:
        for layer in sorted(counts):
            blocks = (_averaged(model.blocks[layer], *each) for each in product(counts[layer], merged))
            yield layer, [_with_block(model, layer, block) for block in blocks]
        return
    with embedded(model, batches) as streams:
        for layer in range(max(counts, default=-1) + 1):
            block = model.blocks[layer]
            if layer in counts:
                seen = surveyed(block, streams)
                groupings = [grouped(block, seen, kv_heads) for kv_heads in counts[layer]]
                blocks = (
                    corrected(shared(groups, streams, parts), streams, block, streams, advances_intact=False)
                    for groups, parts in product(groupings, merged)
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
