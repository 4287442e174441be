"""Continues prompts a token at a time, in one compiled loop on the KV cache."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ...models.cache import KVCache, declared_state
from ...models.config import RECURRENT_MIXERS, ModelConfig
from ...models.custom import departure_from_config
from ...models.decoder import Decoder
from ...models.devices.backend import backend
from ...models.devices.placement import fetch
from ...models.errors import HeadwiseError
from ...models.indices import unchecked
from ...models.mixers.rotary import outgrown_rotation
from ...models.mixers.scoring import PAIR_SITES
from ...models.sites import Edit, expand_site
from ..engine.batching import batches, even_split, padded
from ..engine.custom_models import check_cached_steps, check_model
from ..engine.packing import Tokens
from ..engine.passes import check_texts

_NOT_FINITE, _UNWRITTEN, _ANY = -1, -2, -3  # in the place of a token
_NARROWEST = 32  # of a batch of padded prompts
_Loop = tuple[Array, Array, Array, KVCache]  # the step, the new tokens, which rows have ended, and the cache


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
    edit: Mapping[str, Edit] | None = None,
) -> list[list[int]]:
    """Returns each prompt's new tokens, up to but without an EOS. `prompts` are token ids without BOS.

    `edit` is as for a call of the model. Its functions see all of the prompts' positions, padded on the left,
    and then one position at each step.
    """
    sampling = Sampling(temperature, top_k, top_p)
    rows = [[*([] if bos is None else [bos]), *prompt] for prompt in prompts]
    rings = _check_job(model, rows, max_new_tokens, edit or {})
    options = {"count": max_new_tokens, "sampling": sampling, "rings": rings}
    run = partial(_compiled, **options)
    if edit:  # compiled anew, since JAX would not notice a change in the values that the functions read
        run = jax.jit(partial(_continued, **options, edit=edit))
    new = run(model, *_left_padded(rows, max(map(len, rows))), jax.random.key(seed))
    return _up_to_eos(new, model.config)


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
    run = partial(_compiled, count=max_new_tokens, sampling=sampling, rings=rings)
    endings = None
    if stops:
        tokens, mask = _left_padded(stops, max(map(len, stops)))
        endings = np.where(mask, tokens, _ANY)
    room, by_width = model.config.context + 1 - max_new_tokens, defaultdict(list)
    for number, prompt in enumerate(prompts):
        by_width[min(max(1 << (len(prompt) - 1).bit_length(), _NARROWEST), room)].append(number)
    for width, numbers in sorted(by_width.items(), reverse=True):  # a lack of memory then shows at once
        size = even_split(len(numbers), batch_size)
        for batch in batches(numbers, size):
            rows = [prompts[number] for number in padded(batch, size)]
            key = jax.random.fold_in(jax.random.key(seed), batch[0])
            new = run(model, *_left_padded(rows, width), key, endings)
            yield from zip(batch, _up_to_eos(new, model.config), strict=False)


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


def _up_to_eos(new: Int[Array, "batch count"], config: ModelConfig) -> list[list[int]]:
    ends = {*config.eos_tokens, _UNWRITTEN}
    continuations = [list(takewhile(lambda token: token not in ends, row)) for row in fetch(new).tolist()]
    if any(_NOT_FINITE in row for row in continuations):
        raise HeadwiseError("the model gave NaN or infinity; check its weights, and any edits")
    return continuations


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


def _continued(
    model: Decoder,
    prompts: Int[Array, "batch position"],
    mask: Bool[Array, "batch position"],
    key: Array,
    stops: Int[Array, "stop token"] | None = None,
    *,
    count: int,
    sampling: Sampling,
    rings: bool = True,
    edit: Mapping[str, Edit] | None = None,
) -> Int[Array, "batch count"]:
    # The prompt shows any index that is out of range. A later step lacks the prompt's positions.
    later = {site: unchecked(function) for site, function in (edit or {}).items()}

    def advance(step: Array, tokens: Array, mask: Array | None, cache: KVCache) -> tuple[Array, KVCache]:
        edits = later if mask is None else edit
        output = model(
            tokens, mask=mask, positions=[-1], edit=edits, cache=cache, kernels=backend().fast_kernels
        )
        logits = output.logits[:, 0]
        chosen = sampling.choose(logits, jax.random.fold_in(key, step))
        assert output.cache is not None
        chosen = jnp.where(jnp.isfinite(logits).all(-1), chosen, _NOT_FINITE)
        return chosen.astype(prompts.dtype), output.cache

    def ends_at(step: Array, new: Array) -> Bool[Array, " batch"]:
        is_eos = jnp.isin(new[:, step], jnp.array(model.config.eos_tokens, new.dtype))
        if stops is None:
            return is_eos
        longest = stops.shape[1]
        widened = jnp.pad(new, ((0, 0), (longest - 1, 0)), constant_values=_UNWRITTEN)
        last = jax.lax.dynamic_slice_in_dim(widened, step, longest, axis=1)
        return is_eos | ((last[:, None] == stops[None]) | (stops[None] == _ANY)).all(-1).any(-1)

    def goes_on(state: _Loop) -> Array:
        step, _, has_ended, _ = state
        return (step < count) & ~has_ended.all()

    def add_token(state: _Loop) -> _Loop:
        step, new, has_ended, cache = state
        chosen, cache = advance(step, new[:, step - 1][:, None], None, cache)
        new = new.at[:, step].set(chosen)
        return step + 1, new, has_ended | ends_at(step, new), cache

    empty = KVCache.empty(model.config, batch=len(prompts), slots=prompts.shape[1] + count - 1, rings=rings)
    first, cache = advance(jnp.array(0), prompts, mask, empty)
    new = jnp.full((len(prompts), count), _UNWRITTEN, prompts.dtype).at[:, 0].set(first)
    return jax.lax.while_loop(goes_on, add_token, (jnp.array(1), new, ends_at(jnp.array(0), new), cache))[1]


_compiled = jax.jit(_continued, static_argnames=("count", "sampling", "rings"))
