"""`headwise convert`, and the function of that name."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Annotated

from ....models.errors import HeadwiseError
from ...runs.commands import FILES, Option, command
from ...runs.options import MODEL, Code, PathName, Revision
from ..options import FITTED_TOKENS, KvHeads, KvMethod, MaxTokens, TextOptions
from . import MERGE_FILE


def _show(saved: Path) -> None:
    print(f"Saved {saved}")
    if (record := saved / MERGE_FILE).exists():
        for note in json.loads(record.read_text("utf-8"))["notes"]:
            print(f"Note: {note}")
    if not (saved / "tokenizer.json").exists():
        print("Note: it has no tokenizer that headwise reads; the analyses need a tokenizer.json there.")


@command(FILES, show=_show, keeps_buffers=True)
def convert(
    model: Annotated[PathName, MODEL],
    destination: Annotated[PathName, Option("A new or empty folder.", "DEST", parsed_as=Path)],
    *,
    texts: TextOptions,
    format: Annotated[
        str,
        Option(
            "orbax is headwise's own format, and safetensors is the one that transformers reads.",
            "orbax|safetensors",
        ),
    ] = "orbax",
    kv_heads: KvHeads = None,
    kv_method: KvMethod = "mean",
    max_tokens: MaxTokens = FITTED_TOKENS,
    revision: Revision = None,
    code: Code = None,
    progress: bool = False,
) -> Path:
    """Save a model in another format, or with fewer or more key-value (KV) heads.
    \f
    It copies the config, the weights, any tokenizer and any held-out samples. `kv_heads` merges the KV
    heads, or repeats them. A fit is on `texts`. An export keeps the model's family.
    """
    import jax

    from ....models.decoder import count_parameters
    from ....models.devices.backend import host_device
    from ....weights.checkpoint import OWN_FAMILY, open_checkpoint
    from ....weights.families.translation import write_config
    from ....weights.files.export import SHARD_BYTES
    from ....weights.merging.model import fit_kv_heads, fitting_bytes
    from ....weights.merging.pooling import regrouped, with_kv_heads
    from ....weights.saving import check_destination, whole_folder, write_model
    from ....weights.tokenizers.files import tokenizer_files
    from ...runs.memory import for_model, require_host_memory
    from ...runs.progress import progress_bar
    from ..calibration import calibration_tokens, fit_record, is_fit, merge_record, write_merge_record
    from ..corpus import SAMPLE_FILES, load_texts, own_samples

    if jax.process_count() > 1:
        raise HeadwiseError("convert runs in a single process")
    is_fitted = is_fit(kv_method, max_tokens)
    if is_fitted and kv_heads is None:
        raise HeadwiseError("--kv-method fitted needs the number of KV heads; give it with --kv-heads")
    if not is_fitted and any(each is not None for each in vars(texts).values()):
        raise HeadwiseError("--texts and the options for reading it go with --kv-method fitted")
    given = load_texts(texts, model) if is_fitted else None
    path = check_destination(destination, format)
    checkpoint = open_checkpoint(model, revision, code)
    config = checkpoint.config if kv_heads is None else regrouped(checkpoint.config, kv_heads)
    family = None if checkpoint.family == OWN_FAMILY else checkpoint.family
    if format == "safetensors":
        write_config(config, family)  # refuses before the weights load
    # Where the hub was not reached, a tokenizer that is not in the cache may still exist.
    unreached = checkpoint.source.unreached
    tokenizer = checkpoint.tokenizer() if unreached or tokenizer_files(checkpoint.tokenizer_source) else None
    former, fit = checkpoint.config.kv_heads, None
    if given and config.kv_heads < former:  # texts that the model cannot read are refused before it loads
        tokenizer = tokenizer or checkpoint.tokenizer()
        tokens = calibration_tokens(given.texts, tokenizer, max_tokens)
        fit = partial(fit_kv_heads, texts=tokens, bos=tokenizer.bos, max_tokens=max_tokens)

    def require_memory() -> None:
        weights = count_parameters(checkpoint.config if fit else config) * checkpoint.dtype.itemsize
        working = min(weights, 2 * SHARD_BYTES)
        if fit:
            working = max(working, fitting_bytes(checkpoint.config, config.kv_heads, checkpoint.dtype))
        parts = {"weights": weights, "working memory": working}
        require_host_memory({name: for_model(checkpoint.config, size) for name, size in parts.items()})

    require_memory()
    checkpoint.fetch_weights()
    require_memory()  # the weights' type is now certain
    with jax.default_device(host_device()):
        decoder = checkpoint.model()
        if not fit and config.kv_heads != former:
            decoder = with_kv_heads(decoder, config.kv_heads)
    record = merge_record(former, config.kv_heads) if config.kv_heads < former else None
    if fit and given:
        with progress_bar("fitting", progress) as advance:
            fitted = fit(decoder, config.kv_heads, progress=advance)
        decoder, record = fitted.model, fit_record(former, fitted, given.source)
        record["notes"] += given.notes
    with whole_folder(path) as draft:
        write_model(decoder, draft, tokenizer, format, family)
        if record:
            write_merge_record(record, draft)
        is_unchanged = config.kv_heads == former  # an earlier merge's record still holds
        for name in (*SAMPLE_FILES, *([MERGE_FILE] if is_unchanged else [])):
            if sample := own_samples(model, name):
                shutil.copyfile(sample, draft / name)
    return path
