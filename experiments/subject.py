"""The model under study, given by name or as an object. Its weights load last, after every check."""

import hashlib
import os

import jax
import numpy as np

from ..models.decoder import Decoder, count_parameters
from ..models.errors import HeadwiseError
from ..weights.checkpoint import ModelName, open_checkpoint
from ..weights.tokenizer import Tokenizer
from .inputs.lists import Numbers, parse_numbers

Model = ModelName | Decoder


class Subject:
    def __init__(self, model: Model, revision: str | None, tokenizer: Tokenizer | None) -> None:
        if isinstance(model, Decoder):
            if tokenizer is None or revision is not None:
                raise HeadwiseError(
                    "a loaded model needs tokenizer=load_tokenizer(...), and takes no revision"
                )
            self.name, self._origin = "the given model", model
            self.dtype: np.dtype = model.unembedding.dtype
        elif isinstance(model, str | os.PathLike):
            self.name, self._origin = os.fspath(model), open_checkpoint(model, revision)
            self.dtype = self._origin.dtype
            tokenizer = tokenizer or self._origin.tokenizer()
        else:
            raise HeadwiseError(
                f"the model must be a name, a folder or a Decoder, not {type(model).__name__}"
            )
        self.config = self._origin.config
        self.tokenizer = tokenizer

    @property
    def weight_bytes(self) -> int:
        return count_parameters(self.config) * self.dtype.itemsize

    @property
    def bytes_to_load(self) -> int:
        return 0 if isinstance(self._origin, Decoder) else self.weight_bytes

    def layers(self, asked: Numbers) -> list[int]:
        count = self.config.layers
        return parse_numbers(asked, "layer", range(count), f"the model has layers 0-{count - 1}")

    def revision(self) -> str:
        """Changes whenever the weights do."""
        if not isinstance(self._origin, Decoder):
            return self._origin.revision()
        digest = hashlib.sha256(repr(self.config).encode())
        for leaf in jax.tree.leaves(self._origin):
            digest.update(np.asarray(leaf).tobytes())
        return f"sha256:{digest.hexdigest()}"

    def load(self) -> Decoder:
        return self._origin if isinstance(self._origin, Decoder) else self._origin.model()
