"""`headwise kv-profile`: checks the input, and runs the measure in a job."""

from ....models.config import ModelConfig
from ....models.custom import require_stock
from ....models.decoder import Decoder
from ....models.errors import HeadwiseError
from ....weights.merging.channels import limits
from ....weights.merging.model import fitting_bytes
from ....weights.merging.pooling import fewer_kv_heads
from ....weights.merging.windows import check_max_tokens, cut_windows, token_count, window_notes
from ...inputs.lists import format_numbers, parse_choice
from ...runs.options import ModelOptions, RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ..calibration import AVERAGING_NOTE, KV_METHODS, calibration_tokens
from ..corpus import texts_input, texts_table
from ..openings import open_texts
from ..options import FITTED_TOKENS, TextOptions
from . import report
from .command import ProfileOptions
from .measure import measure_kv_profile

TABLES = ("profile", "effects", "texts")


def analyse(model: ModelOptions, texts: TextOptions, run: RunOptions, asked: ProfileOptions) -> Result:
    scored, max_length, max_tokens = asked.scored, asked.max_length, asked.max_tokens
    is_fitted = parse_choice(asked.kv_method, "KV method", KV_METHODS) == "fitted"
    check_max_tokens(max_tokens)
    if not is_fitted and max_tokens != FITTED_TOKENS:
        raise HeadwiseError("--max-tokens goes with --kv-method fitted")
    if scored < 1 or max_length < 1:
        raise HeadwiseError(f"--scored and --max-length must be 1 or more, not {scored} and {max_length}")
    given, subject = texts.read(model.model), model.open()
    config, layers = subject.config, subject.layers(asked.layers)
    built = model.model if isinstance(model.model, Decoder) else Decoder(config, rngs=None)
    require_stock(built, "a merged layer")
    kv_heads = _fewer_heads(config, asked.kv_heads, subject.name)

    first_rows = {text: row for row, text in reversed(list(enumerate(given.texts)))}
    distinct = sorted(first_rows.values())
    if (count := min(scored, len(distinct) // 2)) == 0:
        raise HeadwiseError(f"{given.source}: the profile needs two different texts, one of them to fit on")
    chosen = [distinct[each * len(distinct) // count] for each in range(count)]
    opened, room = open_texts(given, subject.tokenizer, True), min(max_length, config.context - 1)
    whole, bos = opened.tokens, opened.bos
    tokens = {row: whole[row][:room] for row in chosen}
    others = [given.texts[row] for row in distinct if row not in tokens]
    calibration, notes = None, [AVERAGING_NOTE]
    if is_fitted:
        fitted_on = calibration_tokens(others, subject.tokenizer, max_tokens)
        calibration = cut_windows(fitted_on, config, bos, max_tokens)
        notes = [f"The heads were fitted on {token_count(calibration):,} tokens of the texts not scored."]
        notes += limits(config) + window_notes(calibration, config)
    more = fitting_bytes(config, kv_heads, subject.dtype) if is_fitted else 0
    subject.require_memory(room, rows=3 * count * len(layers), distributions=False, more=more)

    options = {"kv_heads": kv_heads, "kv_method": asked.kv_method, "layers": format_numbers(layers)}
    options |= {"scored": count, "max_length": room, "max_tokens": max_tokens if is_fitted else None}
    inputs = texts_input(given, list(tokens.values()), bos)
    with start_analysis("kv-profile", subject, run, options, inputs, TABLES) as (job, staged):
        tables = measure_kv_profile(
            staged, tokens, calibration, bos=bos, kv_heads=kv_heads, layers=layers, seed=run.seed
        )
        is_scored = [row in tokens for row in range(len(whole))]
        tables["texts"] = texts_table(given, list(map(len, whole)), scored=is_scored)
        return job.finish(report, subject.name, tables, notes + report.notes(tables) + given.notes)


def _fewer_heads(config: ModelConfig, asked: int | None, name: str) -> int:
    allowed = fewer_kv_heads(config, name, "merge")
    if asked not in (None, *allowed):
        raise HeadwiseError(
            f"kv_heads cannot be {asked}: {config.kv_heads} KV heads merge to {', '.join(map(str, allowed))}"
        )
    return allowed[-1] if asked is None else asked
