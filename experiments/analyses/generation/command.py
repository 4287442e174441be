"""`headwise generate`, and the function of that name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from ...runs.commands import LOOK, Option, command
from ...runs.options import ModelOptions, Precision, Seed
from ..options import Bos

if TYPE_CHECKING:
    from ....models.sites import Edit


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    max_new_tokens: Annotated[
        int | None, Option("Stop after so many tokens, or at a stop token.", "N", "32, if the context allows")
    ] = None
    temperature: Annotated[
        float, Option("0 takes the likeliest token, and 1 draws from the model's own odds.", "T")
    ] = 0.0
    top_k: Annotated[int | None, Option("Draw among the N likeliest tokens.", "N")] = None
    top_p: Annotated[
        float | None, Option("Draw among the fewest tokens that have this probability.", "P")
    ] = None
    zero_heads: Annotated[
        str | None,
        Option(
            "Set these heads' outputs to zero. 9.6,10.0 is head 6 of layer 9 and head 0 of layer 10.", "LIST"
        ),
    ] = None
    edit: "Mapping[str, Edit] | None" = None
    bos: Bos = True
    seed: Seed = 0
    precision: Precision = "highest"


@command(LOOK, keeps_buffers=True)
def generate(
    model: ModelOptions,
    prompt: Annotated[str, Option("The text to continue.", "PROMPT")],
    *,
    asked: GenerationOptions,
    on_note: Callable[[str], object] = lambda _: None,
) -> str:
    """Continue a prompt, with some heads switched off if you like.
    \f
    It returns the text that follows `prompt`. `edit` maps sites to functions, which act at every step.
    `on_note` gets each note on how the prompt and the model were read.
    """
    from .analysis import continue_prompt

    return continue_prompt(model, prompt, asked, on_note)
