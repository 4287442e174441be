"""`headwise retrieval`, and the function of that name."""

from collections.abc import Iterable
from numbers import Integral
from typing import Annotated

from ....models.errors import HeadwiseError
from ...runs.commands import LOOK, Option, Result, command
from ...runs.options import ModelOptions, RunOptions
from ..options import LENGTHS_HELP, Bos, Names, Numbers, TextOptions

# Not 1,024: in its last few positions, DistilGPT-2 predicts the end of the text in place of a passkey.
_LENGTHS = (128, 256, 512, 1000)
_ABLATED_SHARE = 0.05  # of the heads, which is about what Wu et al. (2024) found to retrieve


def _parse_depths(value: str | float | Iterable[float]) -> list[float]:
    parts = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    try:
        depths = sorted(set(map(float, parts)))
    except (TypeError, ValueError):
        depths = []
    if not depths or not all(0 <= each <= 1 for each in depths):
        raise HeadwiseError(f"--depths takes numbers from 0 to 1, as in 0,0.5,1; not {value!r:.60}")
    return depths


@command(LOOK)
def retrieval(
    model: ModelOptions,
    texts: TextOptions,
    *,
    lengths: Annotated[
        Numbers | None,
        Option(LENGTHS_HELP, "LIST", "128,256,512,1000, as far as the context allows"),
    ] = None,
    tasks: Annotated[
        Names | None,
        Option(
            "copy repeats a run of random tokens, and passkey recalls a number from a sentence.",
            "LIST",
            "copy,passkey",
        ),
    ] = None,
    depths: Annotated[
        str | float | Iterable[float],
        Option(
            "Where the answer stands: 0 is the start, and 1 is just before the question.",
            "LIST",
            parsed_as=str,
        ),
    ] = "0,0.25,0.5,0.75,1",
    samples: Annotated[int, Option("Texts for each task, length and depth.", "N")] = 8,
    keys: Annotated[int, Option("Passkeys in a text. All but one are distractors.", "N")] = 1,
    ablate: Annotated[
        int | None,
        Option("Check the N best retrieval heads by removing them; 0 skips that.", "N", "5% of the heads"),
    ] = None,
    bos: Bos = True,
    run: RunOptions,
) -> Result:
    """Test what a model recalls from far back, and find the heads that fetch it.

    Plants random tokens or a passkey in prose, at several lengths and depths, and asks for them at the end.
    --texts gives the prose; without it, packaged, model-written prose is used.
    \f
    The tables are `retrieval`, `heads`, `ablation` and `texts`.
    """
    from ....metrics.reading.recall import attending_heads
    from ...inputs.lists import format_numbers, parse_names, parse_numbers
    from ...runs.stages import start_analysis
    from ..calibration import token_stream
    from ..corpus import PROSE, load_texts
    from ..layers import recurrent_note
    from . import report
    from .measure import check_heads, measure_retrieval
    from .tasks import DOORS, TASKS, Tasks

    depths, named = _parse_depths(depths), None if tasks is None else parse_names(tasks, "task", TASKS)
    given, subject = load_texts(texts, model.model, PROSE), model.open()
    config, heads = subject.config, len(attending_heads(subject.config))
    ablate = min(max(round(_ABLATED_SHARE * heads), 1), heads // 2) if ablate is None else ablate
    limits = {
        "samples": (samples, 1, 10_000),
        "keys": (keys, 1, len(DOORS)),
        "ablate": (ablate, 0, heads // 2),
    }
    for name, (count, least, most) in limits.items():
        if not isinstance(count, Integral) or not least <= count <= most:
            raise HeadwiseError(
                f"--{name} must be a whole number from {least} to {most:,}, not {count!r:.40}"
            )
    lengths = sorted({min(each, config.context) for each in _LENGTHS}) if lengths is None else lengths
    why = f"the model's context holds {config.context:,} tokens"
    lengths = parse_numbers(lengths, "length", range(1, config.context + 1), why)
    subject.require_memory(
        lengths[-1],
        rows=len(TASKS) * len(depths) * samples * (sum(lengths) + heads * len(lengths)) // 2,
        distributions=False,
        shorter="use shorter --lengths",
        fewer="use fewer --lengths, --depths or --samples",
    )
    filler, first = token_stream(given.texts, subject.tokenizer), subject.tokenizer.bos if bos else None
    maker = Tasks(subject.tokenizer, filler, keys)
    chosen = named or (keys == 1 and maker.possible(lengths[0])) or list(TASKS)
    suite = maker.draw(chosen, lengths, depths, samples, run.seed)
    if keys > 1 and "passkey" not in chosen:
        raise HeadwiseError("--keys goes with the task passkey; name it in --tasks")
    notes = given.notes + recurrent_note(config)
    if len(filler) < lengths[-1]:
        notes.append(f"The filler has only {len(filler):,} tokens, so longer texts repeat it.")
    if named is None and "passkey" not in chosen:
        notes.append(
            "Passkeys are left out: the tokenizer cannot spell one, or the shortest length has no room."
        )

    options = {"lengths": format_numbers(lengths), "tasks": chosen, "depths": depths, "samples": int(samples)}
    options |= {"keys": int(keys), "ablate": int(ablate), "bos": bos}
    inputs = {"texts": (given.source, [[each.tokens for each in suite.texts], first])}
    names = ["retrieval", "heads", "texts", *["ablation"] * bool(ablate)]
    with start_analysis("retrieval", subject, run, options, inputs, names) as staged:
        tables = measure_retrieval(staged, suite, bos=first, seed=run.seed)
        if ablate:  # on other texts than those that chose the heads
            fresh = maker.draw(chosen, lengths[:1], depths, samples, [run.seed, len(TASKS)])
            tables["ablation"] = check_heads(staged, fresh, tables["heads"], ablate, bos=first, seed=run.seed)
        return staged.finish(report, tables, notes)
