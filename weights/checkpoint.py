"""Opens a MODEL: its config at once, its tokenizer and weights when they are asked for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import jax.numpy as jnp
import numpy as np

from ..models.decoder import Decoder
from ..models.errors import HeadwiseError
from .hub import Source, locate
from .tensor_files import open_tensors, weight_files
from .tensor_map import assemble
from .tokenizer import TOKENIZER_FILES, Tokenizer, read_tokenizer
from .translation import family_of, read_config

ModelName = str | os.PathLike[str]


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except HeadwiseError as error:
        raise HeadwiseError(f"{culprit}: {error}") from None


class Checkpoint:
    """A Hugging Face model, on the hub or in a folder."""

    def __init__(self, source: Source) -> None:
        self.source = source
        published = source.json("config.json")
        with _blaming(f"{source.name}: config.json"):
            self.family = family_of(published).model_type
            self.config = read_config(published)
        self._published = published
        stated = published.get("dtype") or published.get("torch_dtype")
        self.dtype: np.dtype = jnp.dtype(stated if stated in ("float16", "bfloat16") else "float32")

    def revision(self) -> str:
        """The commit on the hub, or a hash of the folder's files."""
        if self.source.commit:
            return self.source.commit
        tokenizer = [file for file in TOKENIZER_FILES if self.source.has(file)]
        return self.source.digest(["config.json", *tokenizer, *weight_files(self.source)])

    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.source, self.config)

    def model(self) -> Decoder:
        tensors = open_tensors(self.source)
        with _blaming(self.source.name):
            return assemble(family_of(self._published), self.config, tensors)


def open_checkpoint(model: ModelName, revision: str | None = None) -> Checkpoint:
    return Checkpoint(locate(model, revision))


def load_model(model: ModelName, *, revision: str | None = None) -> Decoder:
    """Loads a hub name or a folder. Weights keep their stored type; arithmetic is in float32."""
    return open_checkpoint(model, revision).model()


def load_tokenizer(model: ModelName, *, revision: str | None = None) -> Tokenizer:
    """Loads the tokenizer of whatever `load_model` takes."""
    return open_checkpoint(model, revision).tokenizer()
