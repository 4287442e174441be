"""A MODEL whose KV heads are fitted on the training data before training starts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jax.sharding import Mesh

from ...models.config import ModelConfig
from ...models.decoder import Decoder, count_parameters
from ...models.errors import HeadwiseError
from ...weights.files.checksums import digest
from ...weights.files.hosts import on_first
from ...weights.merging.model import fit_kv_heads, fitting_bytes
from ..analyses.calibration import fit_record, write_merge_record
from ..runs.folder import RunFolder
from ..runs.job import Job
from ..runs.memory import for_model, require_memory
from ..runs.subject import Subject
from .checkpoints import read_trained, write_trained
from .data.base import Data
from .initialisation import trained_weights
from .settings import TrainingSettings


@dataclass(frozen=True)
class FittedStart:
    """The fit is made once, on one device, and is kept in the run's folder for every seed and rate."""

    start: Subject
    config: ModelConfig  # with the fewer KV heads
    data: Data
    max_tokens: int

    def __post_init__(self) -> None:
        if not self.data.can_train:
            raise HeadwiseError(
                "data: KV heads are fitted on the training text, so give files beside held_out"
            )

    @cached_property
    def _windows(self) -> np.ndarray:
        return self.data.calibration(self.max_tokens, self.config.context)

    @property
    def _key(self) -> str:
        return f"{self.config.kv_heads}-kv-heads-{digest(self._windows.tolist())[:8]}"

    @property
    def _name(self) -> str:
        return f"merged/{self._key}"

    def require_memory(self) -> None:
        config = self.start.config
        working = fitting_bytes(config, self.config.kv_heads, np.dtype(np.float32))
        advice = "merge the model with `headwise convert`, and start from that"
        require_memory(*(for_model(config, size, advice) for size in (4 * count_parameters(config), working)))

    def prepare(self, job: Job) -> list[str]:
        """Fits and stores the model, unless that has been done. Returns notes on the fit."""
        folder, kv_heads = job.storage(), self.config.kv_heads
        folder.reserve(self._name)

        def fit() -> list[str]:
            model, window = trained_weights(self.start, None), self._windows.shape[1] + 1
            with job.stage(f"fitting {kv_heads} KV heads") as advance:
                fitted = fit_kv_heads(
                    model,
                    kv_heads,
                    list(self._windows),
                    bos=self.data.bos,
                    max_tokens=self.max_tokens,
                    window=window,
                    progress=advance,
                )
            record = fit_record(self.start.config.kv_heads, fitted, self.data.name)
            with folder.create_folder(self._name) as draft:
                write_trained(fitted.model, self.data, draft)
                on_first(lambda: write_merge_record(record, draft))
            return record["notes"]

        is_stored = on_first((folder.path / self._name).is_dir)
        return folder.parts("merging").remember(self._key, fit, stale=not is_stored)

    def load(self, folder: RunFolder, settings: TrainingSettings, mesh: Mesh | None) -> Decoder:
        return read_trained(folder.path / self._name, self.config, settings, mesh)


def is_merged(config: ModelConfig, start: Subject | None) -> bool:
    return start is not None and config.kv_heads < start.config.kv_heads
