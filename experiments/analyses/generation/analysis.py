"""`headwise generate` as a function: text in, text out."""

from collections.abc import Callable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ....metrics.reading.generation import Sampling, check_room, generate_tokens
from ....models.budget import count_budget
from ....models.config import ModelConfig
from ....models.devices.mesh import MeshSpec
from ....models.errors import HeadwiseError
from ....models.sites import Edit
from ....weights.files.supplied_code import Code
from ...inputs.decoding import check_characters
from ...inputs.lists import parse_heads
from ...runs.job import RunOptions
from ...runs.subject import Model, TokenizerSource, open_subject

_USUAL_TOKENS = 32


def generate(
    model: Model,
    prompt: str,
    *,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    zero_heads: str | None = None,
    edit: Mapping[str, Edit] | None = None,
    bos: bool = True,
    bos_token: int | str | None = None,
    literal: bool = False,
    revision: str | None = None,
    tokenizer: TokenizerSource = None,
    code: Code = None,
    seed: int = 0,
    precision: str = "highest",
    mesh: MeshSpec = None,
    on_note: Callable[[str], object] = lambda _: None,
) -> str:
    """Returns the text that follows `prompt`. `edit` maps sites to functions, which act at every step.

    `on_note` gets each note on how the prompt and the model were read.
    """
    RunOptions(seed, precision, None, False, False)
    Sampling(temperature, top_k, top_p)
    if not isinstance(prompt, str):
        raise HeadwiseError(f"the prompt must be one string, not a {type(prompt).__name__}")
    check_characters(prompt, "the prompt")
    subject = open_subject(model, revision, tokenizer, mesh, code, bos_token, literal)
    config, tokenizer, edits = subject.config, subject.tokenizer, dict(edit or {})
    if not (tokens := tokenizer.encode(prompt, bos=bos)):
        raise HeadwiseError("without BOS the prompt needs at least one token")
    if max_new_tokens is None:
        max_new_tokens = max(min(_USUAL_TOKENS, config.context + 1 - len(tokens)), 1)
    check_room(config, len(tokens), max_new_tokens)
    for site, heads in _heads_by_site(config, zero_heads).items():
        edits[site] = partial(_zeroed, heads, edits.get(site))
    length = len(tokens) + max_new_tokens
    cache_bytes = 4 * count_budget(config).kv_cache * length
    advice = "use a smaller model, or fewer tokens"
    subject.require_memory(length, rows=0, distributions=False, more=cache_bytes, batch=1, advice=advice)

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
