"""The model under study, given by name or as an object. Its weights load last, after every check."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from ...metrics.custom_models import refuse_own_call
from ...models.custom import model_digest
from ...models.decoder import Decoder, count_parameters, placed
from ...models.errors import HeadwiseError
from ...models.mesh import MeshSpec, make_mesh
from ...models.placement import mesh_of
from ...weights.checkpoint import ModelName, model_files, open_checkpoint
from ...weights.tokenizer import Tokenizer
from ..inputs.lists import Numbers, parse_numbers
from .memory import mesh_sizes, require_memory, shard_parameters, working_bytes

Model = ModelName | Decoder


class Subject:
    def __init__(
        self, model: Model, revision: str | None, tokenizer: Tokenizer | None, mesh: MeshSpec
    ) -> None:
        if isinstance(model, Decoder):
            if tokenizer is None or revision is not None:
                raise HeadwiseError(
                    "a loaded model needs tokenizer=load_tokenizer(...), and takes no revision"
                )
            refuse_own_call(model)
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
        self.has_own_head = False  # although it is marked as tied; see `keep_stored_head`
        self._check_memory: Callable[[], None] = lambda: None
        if (
            mesh is None
            and isinstance(model, Decoder)
            and isinstance(own := mesh_of(model.unembedding), Mesh)
        ):
            mesh = own
        self.mesh = make_mesh(mesh, [self.config], count_parameters(self.config) * self.dtype.itemsize)

    def require_memory(
        self,
        longest: int,
        *,
        rows: int,
        distributions: bool = True,
        more: int = 0,
        batch: int = 2**16,
        twin: bool = False,
        advice: str = "use a smaller model, shorter lengths or fewer texts",
    ) -> None:
        """For passes over `longest` tokens, and `more` bytes. With `twin`, a second model will be made."""
        sizes = mesh_sizes(self.mesh)
        loads = twin or not isinstance(self._origin, Decoder)

        def check() -> None:
            require_memory(
                weights=shard_parameters(self.config, sizes) * self.dtype.itemsize * loads,
                working=working_bytes(
                    self.config,
                    self.dtype,
                    longest,
                    distributions=distributions,
                    parts=sizes["model"],
                    batch=-(-batch // sizes["data"]),
                )
                + more,
                rows=rows,
                advice=advice,
                mesh=self.mesh,
            )

        check()
        self._check_memory = check

    def keep_stored_head(self) -> bool:
        """Unties `config` if the files hold an output head that is not the embedding. Returns whether so."""
        if not isinstance(self._origin, Decoder):
            self.config = self._origin.stored_config()
            self.has_own_head = self.config != self._origin.config
        return self.has_own_head

    def files(self) -> list[Path]:
        return [] if isinstance(self._origin, Decoder) else model_files(self.name)

    def layers(self, asked: Numbers) -> list[int]:
        count = self.config.layers
        return parse_numbers(asked, "layer", range(count), f"the model has layers 0-{count - 1}")

    def revision(self) -> str:
        """Changes whenever the weights do."""
        if not isinstance(self._origin, Decoder):
            return self._origin.revision()
        return f"sha256:{model_digest(self._origin)}"

    def load(self) -> Decoder:
        return self.load_on(self.mesh)

    def load_on(self, mesh: Mesh | None, *, over_data: bool = False) -> Decoder:
        if isinstance(self._origin, Decoder):
            return placed(self._origin, mesh, over_data=over_data)
        self._origin.fetch_weights()
        if self._origin.dtype != self.dtype:  # it could only be guessed before the download
            self.dtype = self._origin.dtype
            self._check_memory()
        return self._origin.model(mesh, over_data=over_data)
