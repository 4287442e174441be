"""Opens a MODEL: its config at once, its tokenizer and weights when they are asked for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ..models.decoder import Decoder
from ..models.errors import HeadwiseError
from ..models.mesh import MeshSpec, make_mesh
from ..models.placement import putting
from . import orbax_store
from .families import FAMILIES
from .hub import Source, locate
from .tensor_files import open_tensors, stored_dtype, weight_files
from .tensor_map import assemble
from .tokenizer import Tokenizer
from .tokenizer_files import read_backend, tokenizer_files
from .translation import family_of, read_config

ModelName = str | os.PathLike[str]

OWN_FAMILY = "headwise"


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except HeadwiseError as error:
        raise HeadwiseError(f"{culprit}: {error}") from None


class Checkpoint:
    """A Hugging Face model, on the hub or in a folder, or a folder that `save_model` wrote."""

    def __init__(self, source: Source) -> None:
        self.source = source
        own = source.commit is None and source.has(orbax_store.RECORD)
        self._config_file = orbax_store.RECORD if own else "config.json"
        self._content = content = source.json(self._config_file)
        with _blaming(f"{source.name}: {self._config_file}"):
            self.family = OWN_FAMILY if own else family_of(content).model_type
            self.config = orbax_store.read_record(content) if own else read_config(content)
        stated = stored_dtype(source) or content.get("dtype") or content.get("torch_dtype")
        self.dtype: np.dtype = jnp.dtype(stated if stated in ("float16", "bfloat16") else "float32")

    def revision(self) -> str:
        """The commit on the hub, or a hash of the folder's files."""
        source = self.source
        if source.commit:
            return source.commit
        weights = [] if self.family == OWN_FAMILY else weight_files(source)  # its record has their hashes
        return source.digest([self._config_file, *tokenizer_files(source), *weights])

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(read_backend(self.source, self.family), self.config)

    def model(self, mesh: Mesh | None = None, *, over_data: bool = False) -> Decoder:
        put = putting(self.config, mesh, over_data=over_data)
        tensors = None if self.family == OWN_FAMILY else open_tensors(self.source)
        with _blaming(self.source.name):
            if tensors is None:
                return orbax_store.read_orbax(self._content, self.source.folder, put)
            return assemble(FAMILIES[self.family], self.config, tensors, put)


def open_checkpoint(model: ModelName, revision: str | None = None) -> Checkpoint:
    return Checkpoint(locate(model, revision))


def load_model(model: ModelName, *, revision: str | None = None, mesh: MeshSpec = None) -> Decoder:
    """Loads a hub name or a folder. Weights keep their stored type; arithmetic is in float32.

    With `mesh`, such as `"data=2,model=4"`, weights go straight to their shards, and the metrics
    then run on that mesh. Without it the model is on one device.
    """
    checkpoint = open_checkpoint(model, revision)
    return checkpoint.model(None if mesh is None else make_mesh(mesh, [checkpoint.config], 0))


def load_tokenizer(model: ModelName, *, revision: str | None = None) -> Tokenizer:
    """Loads the tokenizer of whatever `load_model` takes."""
    return open_checkpoint(model, revision).tokenizer()
