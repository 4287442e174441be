"""The residual stream of the calibration windows at one layer, kept on disk so that it takes no memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import jax
import numpy as np

from ...models.block import Block
from ...models.decoder import Decoder
from ...models.devices.placement import fetch
from ...models.errors import HeadwiseError
from ...models.layout import Layout
from ...models.sites import untapped
from .moments import output_of
from .windows import Windows

T = TypeVar("T")


@dataclass(frozen=True)
class Streams:
    folder: Path
    batches: Sequence[Windows]

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each batch's residual stream and mask."""
        return ((np.load(self._file(number)), each.mask) for number, each in enumerate(self.batches))

    def write(self, number: int, stream: jax.Array) -> None:
        np.save(self._file(number), fetch(stream))

    def advance(self, block: Block) -> None:
        """Replaces each batch by the block's output."""
        for number, batch in enumerate(self):
            self.write(number, output_of(block, *batch))

    def _file(self, number: int) -> Path:
        return self.folder / f"{number}.npy"


def summed(terms: Iterator[T]) -> T:
    """Adds up trees of arrays on the host, in double precision."""
    total = jax.tree.map(lambda each: each.astype(np.result_type(each, float)), fetch(next(terms)))
    for term in terms:
        total = jax.tree.map(lambda sum_, each: np.add(sum_, each, out=sum_), total, fetch(term))
    if not all(np.isfinite(each).all() for each in jax.tree.leaves(total)):
        raise HeadwiseError("the model gave NaN or infinity on the calibration text; check its weights")
    return total


@contextmanager
def embedded(model: Decoder, batches: Sequence[Windows]) -> Iterator[Streams]:
    """Yields the input of layer 0."""
    embed = jax.jit(lambda embedding, tokens, mask: embedding(tokens, Layout.from_mask(mask), untapped))
    with TemporaryDirectory(prefix="headwise-") as folder:
        streams = Streams(Path(folder), batches)
        for number, batch in enumerate(batches):
            streams.write(number, embed(model.embedding, *batch))
        yield streams
