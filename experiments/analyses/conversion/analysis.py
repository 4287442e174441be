"""`headwise convert` as a function."""

import os
import shutil
from pathlib import Path

import jax

from ....models.decoder import count_parameters
from ....models.devices.backend import host_device
from ....models.errors import HeadwiseError
from ....weights.checkpoint import OWN_FAMILY, ModelName, open_checkpoint
from ....weights.families.translation import write_config
from ....weights.files.export import SHARD_BYTES
from ....weights.files.supplied_code import Code
from ....weights.merging.model import fitting_bytes
from ....weights.merging.pooling import regrouped
from ....weights.merging.windows import DEFAULT_TOKENS, check_max_tokens
from ....weights.saving import check_destination, whole_folder, write_model
from ....weights.tokenizers.files import tokenizer_files
from ...inputs.lists import parse_choice
from ...runs.memory import require_host_memory
from ..calibration import KV_METHODS, write_merge_record
from ..corpus import MINIMAL_PAIRS_FILE, STIMULI_FILE, TEXTS_FILE, TextSource, load_texts, own_samples
from . import MERGE_FILE
from .merge import Fit, with_heads_changed


def convert(
    model: ModelName,
    destination: str | os.PathLike[str],
    *,
    format: str = "orbax",
    kv_heads: int | None = None,
    kv_method: str = "mean",
    texts: TextSource = None,
    column: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    max_tokens: int = DEFAULT_TOKENS,
    revision: str | None = None,
    code: Code = None,
    progress: bool = False,
) -> Path:
    """Copies the config, the weights, any tokenizer and any held-out samples.

    `kv_heads` merges the KV heads, or repeats them. The `kv_method` "mean" averages them. "fitted" loses far
    less: it fits them on at most `max_tokens` of `texts`. An export keeps the model's family.
    """
    if jax.process_count() > 1:
        raise HeadwiseError("convert runs in a single process")
    is_fitted = parse_choice(kv_method, "KV method", KV_METHODS) == "fitted"
    if is_fitted and kv_heads is None:
        raise HeadwiseError("--kv-method fitted needs the number of KV heads; give it with --kv-heads")
    if not is_fitted and (
        any(each is not None for each in (texts, column, sheet, encoding)) or max_tokens != DEFAULT_TOKENS
    ):
        raise HeadwiseError(
            "--texts, the options for reading it, and --max-tokens go with --kv-method fitted"
        )
    check_max_tokens(max_tokens)
    given = load_texts(texts, column, model, sheet, encoding) if is_fitted else None
    path = check_destination(destination, format)
    checkpoint = open_checkpoint(model, revision, code)
    config = checkpoint.config if kv_heads is None else regrouped(checkpoint.config, kv_heads)
    family = None if checkpoint.family == OWN_FAMILY else checkpoint.family
    if format == "safetensors":
        write_config(config, family)  # refuses before the weights load
    # Where the hub was not reached, a tokenizer that is not in the cache may still exist.
    unreached = checkpoint.source.unreached
    tokenizer = checkpoint.tokenizer() if unreached or tokenizer_files(checkpoint.tokenizer_source) else None
    fit = None
    if given is not None and config.kv_heads < checkpoint.config.kv_heads:
        fit = Fit(given, tokenizer or checkpoint.tokenizer(), max_tokens)

    def require_memory() -> None:
        weights = count_parameters(checkpoint.config if fit else config) * checkpoint.dtype.itemsize
        working = min(weights, 2 * SHARD_BYTES)
        if fit:
            working = max(working, fitting_bytes(checkpoint.config, config.kv_heads, checkpoint.dtype))
        require_host_memory({"weights": weights, "working memory": working}, "use a smaller model")

    require_memory()
    checkpoint.fetch_weights()
    require_memory()  # the weights' type is now certain
    with jax.default_device(host_device()):
        decoder = checkpoint.model()
    decoder, record = with_heads_changed(decoder, config.kv_heads, fit, progress)
    with whole_folder(path) as draft:
        write_model(decoder, draft, tokenizer, format, family)
        if record:
            write_merge_record(record, draft)
        is_unchanged = config.kv_heads == checkpoint.config.kv_heads  # an earlier merge's record still holds
        for name in (TEXTS_FILE, STIMULI_FILE, MINIMAL_PAIRS_FILE, *([MERGE_FILE] if is_unchanged else [])):
            if sample := own_samples(model, name):
                shutil.copyfile(sample, draft / name)
    return path
