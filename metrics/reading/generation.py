"""Continues prompts a token at a time, on the KV cache."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ...models.cache import KVCache, declared_state
from ...models.call import Caller
from ...models.config import RECURRENT_MIXERS, ModelConfig
from ...models.custom import departure_from_config
from ...models.decoder import Decoder
from ...models.devices.backend import backend
from ...models.devices.placement import fetch
from ...models.errors import HeadwiseError
from ...models.indices import unchecked
from ...models.mixers.rotary import outgrown_rotation
from ...models.mixers.scoring import PAIR_SITES
from ...models.padding import padded_length
from ...models.sites import Edit, Probe, expand_site
from ..engine.batching import batches, even_split, padded
from ..engine.custom_models import check_cached_steps, check_model
from ..engine.packing import Tokens
from ..engine.passes import check_texts
from ..engine.standing import Edits, edited_for_texts

_NOT_FINITE = -1  # in the place of a token
_NARROWEST = 32  # of a batch of padded prompts
_CHEAP_SLOTS = 256  # of a cache: reading so many takes little time beside the weights


@dataclass(frozen=True)
class Sampling:
    """A `temperature` of 0 is greedy. Otherwise `top_k` and then `top_p` narrow the draw."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < np.inf:
            raise HeadwiseError(f"the temperature must be 0 or more, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise HeadwiseError(f"top-k must be 1 or more, not {self.top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise HeadwiseError(f"top-p must be above 0 and at most 1, not {self.top_p}")
        if not self.temperature and (self.top_k, self.top_p) != (None, None):
            raise HeadwiseError("top-k and top-p narrow a random draw; give a temperature too, such as 1")

    def choose(self, logits: Float[Array, "batch vocab"], key: Array) -> Int[Array, " batch"]:
        if not self.temperature:
            return logits.argmax(-1)
        logits = (logits - logits.max(-1, keepdims=True)) / self.temperature
        if (self.top_k, self.top_p) == (None, None):
            return jax.random.categorical(key, logits)
        logits, tokens = jax.lax.top_k(logits, min(self.top_k or logits.shape[-1], logits.shape[-1]))
        if self.top_p is not None:  # the fewest tokens whose probability reaches it
            chances = jax.nn.softmax(logits)
            logits = jnp.where(jnp.cumsum(chances, axis=-1) - chances < self.top_p, logits, -jnp.inf)
        return tokens[jnp.arange(len(tokens)), jax.random.categorical(key, logits)]


def generate_tokens(
    model: Decoder,
    prompts: Sequence[Tokens],
    *,
    bos: int | None,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    edit: Edits | None = None,
) -> list[list[int]]:
    """Returns each prompt's new tokens, up to but without an EOS. `prompts` are token ids without BOS.

    `edit` is an `Intervention` or a list of them, whose positions are those of the growing text: BOS is 0,
    and -1 is the prompt's last token. Or it maps sites to functions, as in a call. Those see all of the
    prompts' positions, padded on the left, and then one position at each step.
    """
    sampling, functions = Sampling(temperature, top_k, top_p), edit if isinstance(edit, Mapping) else {}
    rows = [[*([] if bos is None else [bos]), *prompt] for prompt in prompts]
    rings, lengths = _check_job(model, rows, max_new_tokens, functions), list(map(len, rows))
    if not isinstance(edit, Mapping | None) and edit != []:
        model = edited_for_texts(model, edit, lengths, [each + max_new_tokens - 1 for each in lengths])
    continued = partial(_continued, model, count=max_new_tokens, sampling=sampling, rings=rings)
    return continued(*_left_padded(rows, max(lengths)), jax.random.key(seed), edit=functions)


def generate_in_batches(
    model: Decoder,
    prompts: Sequence[Tokens],
    *,
    batch_size: int,
    max_new_tokens: int,
    stops: Sequence[Tokens],
    sampling: Sampling,
    seed: int,
) -> Iterator[tuple[int, list[int]]]:
    """Yields each prompt's number with its new tokens, for any number of `prompts`, which include any BOS.

    Prompts are padded to a power of two, so that few shapes are compiled. A batch ends once each of its
    rows has given an EOS or one of the token sequences in `stops`, so a row may run past its own stop.
    """
    rings = _check_job(model, prompts, max_new_tokens, {})
    continued = partial(_continued, model, count=max_new_tokens, sampling=sampling, rings=rings, edit={})
    room, by_width = model.config.context + 1 - max_new_tokens, defaultdict(list)
    for number, prompt in enumerate(prompts):
        by_width[min(max(1 << (len(prompt) - 1).bit_length(), _NARROWEST), room)].append(number)
    for width, numbers in sorted(by_width.items(), reverse=True):  # a lack of memory then shows at once
        size = even_split(len(numbers), batch_size)
        for batch in batches(numbers, size):
            rows = [prompts[number] for number in padded(batch, size)]
            key = jax.random.fold_in(jax.random.key(seed), batch[0])
            yield from zip(batch, continued(*_left_padded(rows, width), key, stops=stops), strict=False)


def _check_job(model: Decoder, rows: Sequence[Tokens], count: int, edit: Mapping[str, Edit]) -> bool:
    """Refuses what cannot be generated. Returns whether a layer with a window may keep only a ring."""
    config = model.config
    check_texts(model, rows, None)
    for length in sorted(set(map(len, rows)), reverse=True):
        check_room(config, length, count)
    state = [name for layer in range(config.layers) for name in declared_state(config, layer).by_token]
    _refuse_edits_of_all_tokens(config, edit)
    # A module that was swapped in, or an edit of the scores or the pattern, may look beyond a window.
    rings = not departure_from_config(model) and not any(site.endswith(PAIR_SITES) for site in edit)
    if not check_model(model, state).packed:
        check_cached_steps(model, max(map(len, rows)) + count, rings=rings)
    return rings


def _left_padded(
    rows: Sequence[Tokens], width: int
) -> tuple[Int[np.ndarray, "row width"], Bool[np.ndarray, "row width"]]:
    mask = np.array([[False] * (width - len(row)) + [True] * len(row) for row in rows])
    tokens = np.zeros(mask.shape, np.int32)
    tokens[mask] = np.concatenate(rows)
    return tokens, mask


def _refuse_edits_of_all_tokens(config: ModelConfig, edit: Mapping[str, Edit]) -> None:
    """A recurrent layer's cache has summed the tokens up, so these would mean another thing at each step."""
    for name in (full for each in edit for full in expand_site(each, config)):
        layer, _, site = name.partition(".")
        if site in ("state", "pattern") and config.layer(int(layer)).mixer in RECURRENT_MIXERS:
            raise HeadwiseError(
                f"layer {layer} is recurrent, so an edit of its {site} cannot act in generation as it does "
                "on a whole text; edit its log_decay, write, v or state_output"
            )


def check_room(config: ModelConfig, prompt: int, new: int) -> None:
    """The last new token is never read, so it needs no place in the context."""
    if new < 1:
        raise HeadwiseError(f"the number of new tokens must be 1 or more, not {new}")
    if prompt + new - 1 > config.context:
        raise HeadwiseError(
            f"the prompt takes {prompt} tokens of the model's context of {config.context}, so at most "
            f"{max(config.context - prompt + 1, 0)} can follow, not {new}"
        )
    if (longest := config.longest_short_text) and prompt <= longest < prompt + new - 1:
        raise HeadwiseError(
            f"{outgrown_rotation(longest)}; ask for at most {longest - prompt + 1} new tokens, and then give "
            "the whole text as the prompt"
        )


@partial(jax.jit, static_argnames="sampling")
def _next_tokens(logits: Float[Array, "batch 1 vocab"], key: Array, step: int, sampling: Sampling) -> Array:
    chosen = sampling.choose(logits[:, 0], jax.random.fold_in(key, step))
    return jnp.where(jnp.isfinite(logits[:, 0]).all(-1), chosen, _NOT_FINITE)


def _continued(
    model: Decoder,
    prompts: Int[np.ndarray, "batch position"],
    mask: Bool[np.ndarray, "batch position"],
    key: Array,
    *,
    count: int,
    sampling: Sampling,
    rings: bool,
    edit: Mapping[str, Edit],
    stops: Sequence[Tokens] = (),
) -> list[list[int]]:
    config, (batch, width) = model.config, prompts.shape
    call = Caller(model, backend().fast_kernels, in_stages=True)
    slots = min(padded_length(width + count - 1, batch, cheap=_CHEAP_SLOTS), config.context)
    cache = KVCache.empty(config, batch=batch, slots=slots, rings=rings)
    # The prompt shows any index that is out of range. A later step lacks the prompt's positions.
    first, later = Probe(config, (), edit), Probe(config, (), {site: unchecked(edit[site]) for site in edit})
    tokens, new, at_eos, at_stop = prompts, [[] for _ in prompts], set(), set()
    for step in range(count):
        last, probe = np.array([tokens.shape[1] - 1]), later if step else first
        logits, _, cache = call(tokens, None if step else mask, probe, last, cache, in_place=step > 0)
        chosen = fetch(_next_tokens(logits, key, step, sampling))
        for row, token in enumerate(chosen.tolist()):
            if token == _NOT_FINITE and row not in at_eos:
                raise HeadwiseError("the model gave NaN or infinity; check its weights, and any edits")
            if token in config.eos_tokens or row in at_eos:
                at_eos.add(row)
                continue
            new[row].append(token)
            if any(new[row][-len(stop) :] == list(stop) for stop in stops):
                at_stop.add(row)
        if len(at_eos | at_stop) == batch:
            break
        tokens = np.maximum(chosen, 0)[:, None]
    return new
