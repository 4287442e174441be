"""Changes a model's KV heads for `convert`, and records how."""

from contextlib import nullcontext
from typing import Any

import jax

from ....models.decoder import Decoder
from ....models.devices.backend import host_device
from ....weights.merging.model import fit_kv_heads
from ....weights.merging.pooling import with_kv_heads
from ....weights.tokenizers.tokenizer import Tokenizer
from ...inputs import Texts
from ...runs.progress import progress_bar
from ..calibration import calibration_tokens, fit_record, merge_record


class Fit:
    """What to fit on. Texts that the model cannot read are refused here, before its weights load."""

    def __init__(self, texts: Texts, tokenizer: Tokenizer, max_tokens: int) -> None:
        self.source, self.bos, self.max_tokens = texts.source, tokenizer.bos, max_tokens
        self.notes = texts.notes
        self.tokens = calibration_tokens(texts.texts, tokenizer, max_tokens)


def with_heads_changed(
    model: Decoder, kv_heads: int, fit: Fit | None, progress: bool
) -> tuple[Decoder, dict[str, Any] | None]:
    """Returns the model with `kv_heads`, and a record if any were merged. Without a `fit`, they are means."""
    former = model.config.kv_heads
    if fit is None:
        with jax.default_device(host_device()):
            changed = model if kv_heads == former else with_kv_heads(model, kv_heads)
        return changed, merge_record(former, kv_heads) if kv_heads < former else None
    with progress_bar("fitting") if progress else nullcontext() as advance:
        fitted = fit_kv_heads(
            model, kv_heads, fit.tokens, bos=fit.bos, max_tokens=fit.max_tokens, progress=advance
        )
    record = fit_record(former, fitted, fit.source)
    return fitted.model, record | {"notes": [*record["notes"], *fit.notes]}
