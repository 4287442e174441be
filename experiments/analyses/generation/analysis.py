"""`headwise generate`: text in, text out."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ....metrics.reading.generation import Sampling, check_room, generate_tokens
from ....models.budget import count_budget
from ....models.config import ModelConfig
from ....models.errors import HeadwiseError
from ....models.sites import Edit
from ...inputs.decoding import check_characters
from ...inputs.lists import parse_heads
from ...runs.options import ModelOptions, RunOptions
from .command import GenerationOptions

_USUAL_TOKENS = 32


def continue_prompt(
    model: ModelOptions, prompt: str, asked: GenerationOptions, on_note: Callable[[str], object]
) -> str:
    sampling = {"temperature": asked.temperature, "top_k": asked.top_k, "top_p": asked.top_p}
    run, bos, max_new_tokens = RunOptions(asked.seed, asked.precision), asked.bos, asked.max_new_tokens
    Sampling(**sampling)  # refuses before the weights load
    if not isinstance(prompt, str):
        raise HeadwiseError(f"the prompt must be one string, not a {type(prompt).__name__}")
    check_characters(prompt, "the prompt")
    subject = model.open()
    config, tokenizer, edits = subject.config, subject.tokenizer, dict(asked.edit or {})
    if not (tokens := tokenizer.encode(prompt, bos=bos)):
        raise HeadwiseError("without BOS the prompt needs at least one token")
    if max_new_tokens is None:
        max_new_tokens = max(min(_USUAL_TOKENS, config.context + 1 - len(tokens)), 1)
    check_room(config, len(tokens), max_new_tokens)
    for site, heads in _heads_by_site(config, asked.zero_heads).items():
        edits[site] = partial(_zeroed, heads, edits.get(site))
    length = len(tokens) + max_new_tokens
    cache_bytes = 4 * count_budget(config).kv_cache * length
    advice = "use a smaller model, or fewer tokens"
    subject.require_memory(length, rows=0, distributions=False, more=cache_bytes, batch=1, advice=advice)

    with jax.default_matmul_precision(run.precision):
        [new] = generate_tokens(
            subject.load(),
            [tokens],
            bos=None,
            max_new_tokens=max_new_tokens,
            edit=edits,
            seed=run.seed,
            **sampling,
        )
    for note in (*tokenizer.notes(bos=bos), *subject.notes):
        on_note(note)
    # Decoded alone, the first new token could lose its space.
    before, whole = tokenizer.decode(tokens[bos:]), tokenizer.decode([*tokens[bos:], *new])
    return whole.removeprefix(before) if whole.startswith(before) else tokenizer.decode(new)


def _heads_by_site(config: ModelConfig, asked: str | None) -> dict[str, np.ndarray]:
    marks: dict[str, np.ndarray] = {}
    for layer, head in [] if asked is None else parse_heads(asked):
        if layer >= config.layers or head >= config.heads:
            raise HeadwiseError(
                f"there is no head {layer}.{head}: the model has layers 0-{config.layers - 1}, with heads "
                f"0-{config.heads - 1}"
            )
        marks.setdefault(f"{layer}.head_output", np.zeros(config.heads, bool))[head] = True
    return marks


def _zeroed(heads: np.ndarray, earlier: Edit | None, value: Array) -> Array:
    return jnp.where(heads[None, None, :, None], 0, value if earlier is None else earlier(value))
