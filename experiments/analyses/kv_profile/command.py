"""`headwise kv-profile`, and the function of that name."""

from typing import Annotated

from ....models.errors import HeadwiseError
from ...runs.commands import TEST, Option, Result, command
from ...runs.options import ModelOptions, RunOptions
from ..options import (
    FITTED_REPEATS,
    FITTED_TOKENS,
    KvMethod,
    Layers,
    MaxLength,
    MaxTokens,
    Repeats,
    TextOptions,
)

_RECALL_SAMPLES = 4


@command(TEST)
def kv_profile(
    model: ModelOptions,
    texts: TextOptions,
    *,
    kv_heads: Annotated[
        int | None, Option("The number of key-value (KV) heads that a layer is to have.", "N")
    ] = None,
    kv_method: KvMethod = "fitted",
    layers: Layers = "all",
    scored: Annotated[
        int, Option("Measure the loss on up to this many of the texts, and fit the merge on the others.", "N")
    ] = 32,
    max_length: MaxLength = 64,
    max_tokens: MaxTokens = FITTED_TOKENS,
    repeats: Repeats = FITTED_REPEATS,
    retrieval: Annotated[bool, Option("Measure copying and passkeys beside the loss.")] = True,
    run: RunOptions,
) -> Result:
    """Find the layers that lose most when their heads share keys and values.

    Merges the key-value (KV) heads of one layer at a time, and measures the rise in loss and the fall in
    recall.
    \f
    `kv_heads` is by default the mildest merge there is. At most half of the texts are scored, on their first
    `max_length` tokens. The tables are `profile`, `effects`, `retrieval` and `texts`.
    """
    from ....models.custom import require_stock
    from ....models.decoder import Decoder
    from ....weights.merging.channels import limits, require_own_keys
    from ....weights.merging.model import fitting_bytes
    from ....weights.merging.pooling import can_merge, fewer_kv_heads
    from ....weights.merging.windows import cut_windows, token_count, window_notes
    from ...inputs.lists import format_numbers
    from ...runs.stages import start_analysis
    from ..calibration import AVERAGING_NOTE, calibration_tokens, fitted_on, is_fit, token_stream
    from ..corpus import PROSE, TEXTS_FILE, load_texts, own_samples, packaged_texts, texts_input, texts_table
    from ..layers import layers_with
    from ..openings import open_texts
    from ..retrieval.tasks import Tasks
    from . import report
    from .measure import RECALL_DEPTHS, RECALL_LENGTH, measure_kv_profile

    is_fitted = is_fit(kv_method, max_tokens, repeats)
    if scored < 1 or max_length < 1:
        raise HeadwiseError(f"--scored and --max-length must be 1 or more, not {scored} and {max_length}")
    given, subject = load_texts(texts, model.model), model.open()
    config, layers = subject.config, subject.layers(layers)
    built = model.model if isinstance(model.model, Decoder) else Decoder(config, rngs=None)
    require_stock(built, "a merged layer")
    allowed = fewer_kv_heads(config, subject.name, "merge")
    require_own_keys(config, "a merge of one layer's keys or values alone")
    if (kv_heads := allowed[-1] if kv_heads is None else kv_heads) not in allowed:
        choices = ", ".join(map(str, allowed))
        raise HeadwiseError(f"kv_heads cannot be {kv_heads}: this model's KV heads merge to {choices}")
    layers, left_out = layers_with(
        layers, lambda at: can_merge(config, at, kv_heads), f"KV heads that merge to {kv_heads}"
    )

    first_rows = {text: row for row, text in reversed(list(enumerate(given.texts)))}
    distinct = sorted(first_rows.values())
    if (count := min(scored, len(distinct) // 2)) == 0:
        raise HeadwiseError(f"{given.source}: the profile needs two different texts, one of them to fit on")
    chosen = [distinct[each * len(distinct) // count] for each in range(count)]
    opened, room = open_texts(given, subject.tokenizer, True), min(max_length, config.context - 1)
    whole, bos = opened.tokens, opened.bos
    tokens = {row: whole[row][:room] for row in chosen}
    others, source = [given.texts[row] for row in distinct if row not in tokens], "the texts not scored"
    if texts.texts is None and not own_samples(model.model, TEXTS_FILE):
        others, source = (prose := packaged_texts(PROSE)).texts, prose.source
    calibration, notes = None, [AVERAGING_NOTE]
    if is_fitted:
        encoded = calibration_tokens(others, subject.tokenizer, max_tokens)
        calibration = cut_windows(encoded, config, bos, max_tokens, repeats=repeats)
        notes = [fitted_on(token_count(calibration), repeats, source)]
        notes += limits(config) + window_notes(calibration, config)
    suite, length = None, min(RECALL_LENGTH, config.context)
    if retrieval:
        tasks = Tasks(
            subject.tokenizer, token_stream([given.texts[row] for row in chosen], subject.tokenizer)
        )
        if possible := tasks.possible(length):
            suite = tasks.draw(possible, [length], RECALL_DEPTHS, _RECALL_SAMPLES, run.seed)
        else:
            notes.append("The model's context or vocabulary is too small to measure retrieval.")
    more = fitting_bytes(config, dict.fromkeys(layers, kv_heads), subject.dtype) if is_fitted else 0
    subject.require_memory(room, rows=3 * count * len(layers), distributions=False, more=more)

    options = {"kv_heads": kv_heads, "kv_method": kv_method, "layers": format_numbers(layers)}
    options |= {"scored": count, "max_length": room, "max_tokens": max_tokens if is_fitted else None}
    options |= {"repeats": (is_fitted and repeats) or None, "retrieval": bool(suite) or None}
    names = ["profile", "effects", "texts", *["retrieval"] * (suite is not None)]
    inputs = texts_input(given, list(tokens.values()), bos)
    with start_analysis("kv-profile", subject, run, options, inputs, names) as staged:
        tables = measure_kv_profile(
            staged, tokens, suite, calibration, bos=bos, kv_heads=kv_heads, layers=layers, seed=run.seed
        )
        is_scored = [row in tokens for row in range(len(whole))]
        tables["texts"] = texts_table(given, list(map(len, whole)), scored=is_scored)
        return staged.finish(report, tables, left_out + notes + report.notes(tables) + given.notes)
