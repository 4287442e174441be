"""`headwise generate`, and the function of that name."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from ....models.errors import HeadwiseError
from ...runs.commands import LOOK, Option, command
from ...runs.options import ModelOptions, Precision, RunOptions, Seed
from ..options import Bos, Chat

if TYPE_CHECKING:
    from ....metrics.engine.standing import Edits


_USUAL_TOKENS = 32


@command(LOOK, keeps_buffers=True)
def generate(
    model: ModelOptions,
    prompt: Annotated[str | Sequence[Any], Option("The text to continue.", "PROMPT")],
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
    edit: "Edits | None" = None,
    chat: Chat = False,
    bos: Bos = True,
    seed: Seed = 0,
    precision: Precision = "highest",
    on_note: Callable[[str], object] = lambda _: None,
) -> str:
    """Continue a prompt, with some heads switched off if you like.
    \f
    It returns the text that follows `prompt`, which may also be token ids or a chat's messages. `edit` is an
    `Intervention` or a list of them, whose positions are the text's own, with -1 as the prompt's last
    token; or it maps sites to functions, which act at every step.
    `on_note` gets each note on how the prompt and the model were read.
    """
    import jax

    from ....metrics.reading.generation import Sampling, check_room, generate_tokens
    from ....models.budget import declared_budget
    from ...inputs.decoding import check_characters
    from ...inputs.listed_prompts import ListedPrompt
    from ..encoded import as_prompt, chat_notes
    from ..openings import Opened
    from .edits import with_heads_zeroed

    RunOptions(seed, precision)
    Sampling(temperature, top_k, top_p)
    if not isinstance(prompt := ListedPrompt.of(prompt, "the prompt") or prompt, str):
        raise HeadwiseError(
            f"the prompt must be a string, token ids or messages, not a {type(prompt).__name__}"
        )
    check_characters(prompt, "the prompt")
    subject = model.open()
    config, tokenizer = subject.config, subject.tokenizer
    if chat and not prompt:
        raise HeadwiseError("the prompt of a chat is empty")
    prompt = as_prompt(prompt, tokenizer, chat)
    [tokens] = Opened([prompt], ["the prompt"], tokenizer, bos).with_openings()
    if not tokens:
        raise HeadwiseError("without BOS the prompt needs at least one token")
    if max_new_tokens is None:
        max_new_tokens = max(min(_USUAL_TOKENS, config.context + 1 - len(tokens)), 1)
    check_room(config, len(tokens), max_new_tokens)
    edits = with_heads_zeroed(edit, zero_heads, config)
    length = len(tokens) + max_new_tokens
    cache_bytes = 4 * (declared_budget(config, length).state or 0)
    advice = "use a shorter prompt, or fewer new tokens"
    subject.require_memory(length, rows=0, distributions=False, more=cache_bytes, batch=1, shorter=advice)

    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    with jax.default_matmul_precision(precision):
        [new] = generate_tokens(
            subject.load(), [tokens], bos=None, max_new_tokens=max_new_tokens, edit=edits, **sampling
        )
    for note in (*tokenizer.notes(bos=bos), *chat_notes([prompt], tokenizer), *subject.notes):
        on_note(note)
    # Decoded alone, the first new token could lose its space.
    before, whole = tokenizer.decode(tokens[bos:]), tokenizer.decode([*tokens[bos:], *new])
    return whole.removeprefix(before) if whole.startswith(before) else tokenizer.decode(new)
