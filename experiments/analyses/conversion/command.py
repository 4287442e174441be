"""`headwise convert`, and the function of that name."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Annotated

from ....models.errors import HeadwiseError
from ...runs.commands import FILES, Option, command
from ...runs.options import MODEL, Code, PathName, Revision
from ..options import FITTED_REPEATS, FITTED_TOKENS, KvHeads, KvMethod, MaxTokens, Repeats, TextOptions
from . import MERGE_FILE

_FIGURES = {
    "loss": "Loss on {scored_tokens:,} held-out tokens, in bits per token",
    "copying_near": "Copying accuracy, next to the first run of random tokens",
    "copying_far": "Copying accuracy, {gap:,} tokens after it",
}


def _show(saved: Path) -> None:
    print(f"Saved {saved}")
    if (file := saved / MERGE_FILE).exists():
        record = json.loads(file.read_text("utf-8"))
        before, after = record.get("before", {}), record.get("after", {})
        for name, words in _FIGURES.items():
            if name in before:
                print(f"{words.format_map(before)}: {before[name]:.3f} before, and {after[name]:.3f} after")
        for note in record["notes"]:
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
    kv_method: KvMethod = "fitted",
    max_tokens: MaxTokens = FITTED_TOKENS,
    repeats: Repeats = FITTED_REPEATS,
    revision: Revision = None,
    code: Code = None,
    progress: bool = False,
) -> Path:
    """Save a model in another format, or with fewer or more key-value (KV) heads.
    \f
    It copies the config, the weights, any tokenizer and any held-out samples that no fit has seen.
    `kv_heads` merges the KV heads, or repeats them. A fit is on `texts`, but for their end, on which the
    merge is scored. The figures are in the new folder's `kv-merge.json`. An export keeps the model's family.
    """
    import jax

    from ....models.decoder import count_parameters
    from ....models.devices.backend import host_device
    from ....weights.checkpoint import OWN_FAMILY, open_checkpoint
    from ....weights.families.translation import write_config
    from ....weights.files.export import SHARD_BYTES
    from ....weights.merging.model import fit_kv_heads, fitting_bytes
    from ....weights.merging.pooling import regrouped, with_kv_heads
    from ....weights.merging.windows import LONGEST_WINDOW
    from ....weights.saving import check_destination, whole_folder, write_model
    from ....weights.tokenizers.files import tokenizer_files
    from ...runs.memory import for_model, require_host_memory, working_bytes
    from ...runs.progress import progress_bar
    from ..calibration import calibration_tokens, fit_record, is_fit, merge_record, write_merge_record
    from ..corpus import PROSE, TEXTS_FILE, load_texts, own_samples
    from .cost import figures, split_off_scored
    from .samples import copy_samples, unseen_note

    if jax.process_count() > 1:
        raise HeadwiseError("convert runs in a single process")
    is_fitted, has_texts = (
        is_fit(kv_method, max_tokens, repeats),
        any(each is not None for each in vars(texts).values()),
    )
    if kv_heads is None and (has_texts or (max_tokens, repeats) != (FITTED_TOKENS, FITTED_REPEATS)):
        raise HeadwiseError("--texts, --max-tokens and --repeats are for a merge; give --kv-heads")
    given = None if kv_heads is None else load_texts(texts, model, PROSE)
    path = check_destination(destination, format)
    checkpoint = open_checkpoint(model, revision, code)
    config = checkpoint.config if kv_heads is None else regrouped(checkpoint.config, kv_heads)
    family = None if checkpoint.family == OWN_FAMILY else checkpoint.family
    if format == "safetensors":
        write_config(config, family)  # refuses before the weights load
    # Where the hub was not reached, a tokenizer that is not in the cache may still exist.
    unreached = checkpoint.source.unreached
    tokenizer = checkpoint.tokenizer() if unreached or tokenizer_files(checkpoint.tokenizer_source) else None
    former, fit, score, unseen = checkpoint.config.kv_heads, None, None, None
    if given and config.kv_heads < former:  # texts that the model cannot read are refused before it loads
        read = given.texts
        if is_fitted and texts.texts is None and own_samples(model, TEXTS_FILE):
            read, unseen = read[: len(read) // 2], read[len(read) // 2 :]
        try:
            if (reader := tokenizer) is None:
                raise HeadwiseError(f"{model} has no tokenizer.json, so it can read no text")
            tokens, scored = split_off_scored(calibration_tokens(read, reader, max_tokens))
        except HeadwiseError as error:
            if is_fitted or has_texts:
                raise HeadwiseError(f"{error}. Only --kv-method mean can merge without it") from None
        else:
            score = partial(figures, tokenizer=reader, scored=scored)
            options = {"bos": reader.known_bos, "max_tokens": max_tokens, "repeats": repeats}
            fit = partial(fit_kv_heads, texts=tokens, **options) if is_fitted else None

    def require_memory() -> None:
        weights = count_parameters(checkpoint.config if score else config) * checkpoint.dtype.itemsize
        working = min(weights, 2 * SHARD_BYTES)
        if score:
            working = max(
                working, working_bytes(config, checkpoint.dtype, LONGEST_WINDOW, distributions=False)
            )
        if fit:
            working = max(working, fitting_bytes(checkpoint.config, config.kv_heads, checkpoint.dtype))
        parts = {"weights": weights, "working memory": working}
        require_host_memory({name: for_model(checkpoint.config, size) for name, size in parts.items()})

    require_memory()
    checkpoint.fetch_weights()
    require_memory()  # the weights' type is now certain
    with jax.default_device(host_device()):
        decoder = intact = checkpoint.model()
        if not fit and config.kv_heads != former:
            decoder = with_kv_heads(decoder, config.kv_heads)
    record = merge_record(former, config.kv_heads) if config.kv_heads < former else None
    if fit and given:
        with progress_bar("fitting", progress) as advance:
            fitted = fit(decoder, config.kv_heads, progress=advance)
        decoder, record = fitted.model, fit_record(former, fitted, given.source, repeats)
    if record and score and given:
        notes = record["notes"] + given.notes + ([unseen_note(len(unseen))] if unseen else [])
        record |= {"before": score(intact), "after": score(decoder), "notes": notes}
    with whole_folder(path) as draft:
        write_model(decoder, draft, tokenizer, format, family)
        if record:
            write_merge_record(record, draft)
        elif config.kv_heads == former and (earlier := own_samples(model, MERGE_FILE)):  # it still holds
            shutil.copyfile(earlier, draft / MERGE_FILE)
        copy_samples(model, draft, unseen)
    return path
