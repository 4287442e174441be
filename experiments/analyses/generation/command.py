"""`headwise generate`, and the function of that name."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated

from ....models.errors import HeadwiseError
from ...runs.commands import LOOK, Option, command
from ...runs.options import ModelOptions, Precision, RunOptions, Seed
from ..options import Bos

if TYPE_CHECKING:
    from ....models.sites import Edit


_USUAL_TOKENS = 32


@command(LOOK, keeps_buffers=True)
def generate(
    model: ModelOptions,
    prompt: Annotated[str, Option("The text to continue.", "PROMPT")],
    *,
    max_new_tokens: Annotated[
        int | None, Option("Stop after so many tokens, or at a stop token.", "N", "32, if the context allows")
    ] = None,
    temperature: Annotated[
        float, Option("0 takes the likeliest token, and 1 draws from the model's own odds.", "T")
    ] = 0.0,
    top_k: Annotated[int | None, Option("Draw among the N likeliest tokens.", "N")] = None,
    top_p: Annotated[
        float | None, Option("Draw among the fewest tokens that have this probability.", "P")
    ] = None,
    zero_heads: Annotated[
        str | None,
        Option(
            "Set these heads' outputs to zero. 9.6,10.0 is head 6 of layer 9 and head 0 of layer 10.", "LIST"
        ),
    ] = None,
    edit: "Mapping[str, Edit] | None" = None,
    bos: Bos = True,
    seed: Seed = 0,
    precision: Precision = "highest",
    on_note: Callable[[str], object] = lambda _: None,
) -> str:
    """Continue a prompt, with some heads switched off if you like.
    \f
    It returns the text that follows `prompt`. `edit` maps sites to functions, which act at every step.
    `on_note` gets each note on how the prompt and the model were read.
    """
    import jax

    from ....metrics.reading.generation import Sampling, check_room, generate_tokens
    from ....models.budget import declared_budget
    from ...inputs.decoding import check_characters
    from .edits import with_heads_zeroed

    RunOptions(seed, precision)
    Sampling(temperature, top_k, top_p)
    if not isinstance(prompt, str):
        raise HeadwiseError(f"the prompt must be one string, not a {type(prompt).__name__}")
    check_characters(prompt, "the prompt")
    subject = model.open()
    config, tokenizer = subject.config, subject.tokenizer
    if not (tokens := tokenizer.encode(prompt, bos=bos)):
        raise HeadwiseError("without BOS the prompt needs at least one token")
    if max_new_tokens is None:
        max_new_tokens = max(min(_USUAL_TOKENS, config.context + 1 - len(tokens)), 1)
    check_room(config, len(tokens), max_new_tokens)
    edits = with_heads_zeroed(edit or {}, zero_heads, config)
    length = len(tokens) + max_new_tokens
    cache_bytes = 4 * (declared_budget(config, length).state or 0)
    advice = "use a shorter prompt, or fewer new tokens"
    subject.require_memory(length, rows=0, distributions=False, more=cache_bytes, batch=1, shorter=advice)

    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    with jax.default_matmul_precision(precision):
        [new] = generate_tokens(
            subject.load(), [tokens], bos=None, max_new_tokens=max_new_tokens, edit=edits, **sampling
        )
    for note in (*tokenizer.notes(bos=bos), *subject.notes):
        on_note(note)
    # Decoded alone, the first new token could lose its space.
    before, whole = tokenizer.decode(tokens[bos:]), tokenizer.decode([*tokens[bos:], *new])
    return whole.removeprefix(before) if whole.startswith(before) else tokenizer.decode(new)
