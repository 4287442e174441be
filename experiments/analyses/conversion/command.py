"""`headwise convert`, and the function of that name."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Annotated

from ....models.errors import HeadwiseError
from ...runs.commands import FILES, Option, command
from ...runs.options import MODEL, Code, PathName, Revision
from ..options import FITTED_REPEATS, FITTED_TOKENS, KvMethod, MaxTokens, Numbers, Repeats, TextOptions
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
        if "profile" in record:
            print(f"KV heads chosen, by layer: {record['kv_heads']}")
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
    kv_heads: Annotated[
        Numbers | None,
        Option(
            "How many key-value (KV) heads each layer is to have: one number, or one for each layer.", "LIST"
        ),
    ] = None,
    kv_budget: Annotated[
        float | None,
        Option("Choose each layer's KV heads, so that the cache shrinks to this share of its size.", "SHARE"),
    ] = None,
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
    `kv_heads` merges the KV heads, or repeats them; or `kv_budget` has their numbers chosen. A fit is on
    `texts`, but for their end, on which the merge is scored. The figures are in the new folder's
    `kv-merge.json`. An export keeps the model's family.
    """
    import jax

    from ....models.decoder import count_parameters
    from ....models.devices.backend import host_device
    from ....weights.checkpoint import OWN_FAMILY, open_checkpoint
    from ....weights.families.translation import write_config
    from ....weights.files.export import SHARD_BYTES
    from ....weights.merging.channels import require_fittable
    from ....weights.merging.model import fit_kv_heads, fitting_bytes
    from ....weights.merging.pooling import merged_layers, regrouped, with_kv_heads
    from ....weights.merging.windows import LONGEST_WINDOW
    from ....weights.saving import check_destination, whole_folder, write_model
    from ....weights.tokenizers.files import tokenizer_files
    from ...inputs.lists import parse_counts
    from ...runs.memory import for_model, require_host_memory, working_bytes
    from ...runs.progress import progress_bar
    from ..calibration import calibration_tokens, fit_record, is_fit, merge_record, write_merge_record
    from ..corpus import PROSE, TEXTS_FILE, load_texts, own_samples
    from .choice import check_budget, choose_kv_heads
    from .cost import figures, split_off_scored
    from .samples import copy_samples, unseen_note

    if jax.process_count() > 1:
        raise HeadwiseError("convert runs in a single process")
    is_fitted, has_texts = (
        is_fit(kv_method, max_tokens, repeats),
        any(each is not None for each in vars(texts).values()),
    )
    if kv_heads is not None and kv_budget is not None:
        raise HeadwiseError("--kv-budget chooses the KV heads, so it cannot go with --kv-heads")
    if kv_budget is not None and format == "safetensors":
        raise HeadwiseError("--kv-budget gives layers different KV heads, which needs the format orbax")
    changes_heads = kv_heads is not None or kv_budget is not None
    if not changes_heads and (has_texts or (max_tokens, repeats) != (FITTED_TOKENS, FITTED_REPEATS)):
        raise HeadwiseError(
            "--texts, --max-tokens and --repeats are for a merge; give --kv-heads or --kv-budget"
        )
    given = load_texts(texts, model, PROSE) if changes_heads else None
    path = check_destination(destination, format)
    checkpoint = open_checkpoint(model, revision, code)
    config = former = checkpoint.config
    if kv_budget is not None:
        check_budget(former, kv_budget)
        config = regrouped(former, 1)  # until the choice is made, the merge that takes the most memory
    elif kv_heads is not None:
        config = regrouped(former, parse_counts(kv_heads, "KV heads"))
    if (merged := merged_layers(former, config)) and is_fitted:
        require_fittable(former)
    family = None if checkpoint.family == OWN_FAMILY else checkpoint.family
    if format == "safetensors":
        write_config(config, family)  # refuses before the weights load
    # Where the hub was not reached, a tokenizer that is not in the cache may still exist.
    unreached = checkpoint.source.unreached
    tokenizer = checkpoint.tokenizer() if unreached or tokenizer_files(checkpoint.tokenizer_source) else None
    fit = score = choose = unseen = None
    if given and merged:  # texts that the model cannot read are refused before it loads
        read = given.texts
        if is_fitted and texts.texts is None and own_samples(model, TEXTS_FILE):
            read, unseen = read[: len(read) // 2], read[len(read) // 2 :]
        try:
            if (reader := tokenizer) is None:
                raise HeadwiseError(f"{model} has no tokenizer.json, so it can read no text")
            tokens, scored = split_off_scored(calibration_tokens(read, reader, max_tokens))
        except HeadwiseError as error:
            if kv_budget is not None:
                raise
            if is_fitted or has_texts:
                raise HeadwiseError(f"{error}. Only --kv-method mean can merge without it") from None
        else:
            score = partial(figures, tokenizer=reader, scored=scored)
            options = {"texts": tokens, "max_tokens": max_tokens, "repeats": repeats}
            fit = partial(fit_kv_heads, bos=reader.known_bos, **options) if is_fitted else None
            choose = partial(choose_kv_heads, tokenizer=reader, is_fitted=is_fitted, **options)

    def require_memory() -> None:
        weights = count_parameters(checkpoint.config if score else config) * checkpoint.dtype.itemsize
        working = min(weights, 2 * SHARD_BYTES)
        if score:
            working = max(
                working, working_bytes(config, checkpoint.dtype, LONGEST_WINDOW, distributions=False)
            )
        if fit:
            working = max(working, fitting_bytes(former, merged, checkpoint.dtype))
        parts = {"weights": weights, "working memory": working}
        require_host_memory({name: for_model(checkpoint.config, size) for name, size in parts.items()})

    require_memory()
    checkpoint.fetch_weights()
    require_memory()  # the weights' type is now certain
    with jax.default_device(host_device()):
        decoder = intact = checkpoint.model()
    chosen = {}
    if choose and kv_budget is not None:
        with progress_bar("measuring each layer", progress) as advance:
            choice = choose(intact, kv_budget, progress=advance)
        config, chosen = (
            regrouped(former, choice.kv_heads),
            {"kv_budget": kv_budget, "profile": choice.profile},
        )
    if not fit and config != former:
        with jax.default_device(host_device()):
            decoder = with_kv_heads(decoder, config.kv_heads)
    record = merge_record(former, config) if merged else None
    if fit and given:
        with progress_bar("fitting", progress) as advance:
            fitted = fit(decoder, config.kv_heads, progress=advance)
        decoder, record = fitted.model, fit_record(former, fitted, given.source, repeats)
    if record and score and given:
        notes = record["notes"] + given.notes + ([unseen_note(len(unseen))] if unseen else [])
        record |= {"before": score(intact), "after": score(decoder), "notes": notes} | chosen
    with whole_folder(path) as draft:
        write_model(decoder, draft, tokenizer, format, family)
        if record:
            write_merge_record(record, draft)
        elif config == former and (earlier := own_samples(model, MERGE_FILE)):  # it still holds
            shutil.copyfile(earlier, draft / MERGE_FILE)
        copy_samples(model, draft, unseen)
    return path
