"""Which shortcuts a model allows; and, where it declares none, checks of the passes against its call."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from ...models.cache_checks import TOLERANCE, cached_step
from ...models.custom import code_digest, departure, overrides
from ...models.decoder import Decoder
from ...models.devices.backend import Kernels, with_kernels
from ...models.devices.placement import fetch
from ...models.errors import HeadwiseError
from ...models.mixers.mixer import Shortcuts, mixer_of
from ...models.sites import kernels_for, layer_sites
from .packing import Packing
from .passes import final_states, model_input

_TOLERANCE = 0.02  # of the final state's size: above the rounding of the lowest precision
_WITH_CANON = Shortcuts(packed=True, lanes=True)
# By model structure, the code that JAX's compiled functions were traced from.
_traced_code: dict[object, str] = {}


def refuse_own_call(model: Decoder) -> None:
    if "__call__" in overrides(model, Decoder):
        raise HeadwiseError(
            f"{type(model).__name__} overrides Decoder.__call__, which measures never run: they go a layer "
            "at a time. Put the change into a block, its attention or its FFN, or into model.readout"
        )


def check_model(model: Decoder, sites: Sequence[str] = ()) -> Shortcuts:
    """The shortcuts that all its mixers declare. A user's code declares none, whatever it inherits.

    Refuses a model that a metric which uses `sites` would get wrong.
    """
    declared = [mixer_of(model.config, layer).SHORTCUTS for layer in model.config.each_layer]
    declared += [_WITH_CANON] * model.config.canon
    shortcuts = Shortcuts(*map(all, zip(*declared, strict=True)))
    if departure(model):
        shortcuts = Shortcuts()
        refuse_own_call(model)
        # JAX tells compiled functions apart by a module's class, and not by the values that its code reads.
        structure, code = jax.tree.structure(model), code_digest(model)
        if _traced_code.get(structure, code) != code:
            jax.clear_caches()
        _traced_code[structure] = code
        require_sites(model, sites)
    if not shortcuts.packed:
        _require_separate_texts(model)
    return shortcuts


def require_sites(model: Decoder, sites: Sequence[str]) -> None:
    """Refuses a user's module that does not tap one of `sites`."""
    if not sites or not departure(model):
        return
    tokens, layout = model_input([Packing([[0]], None)[0]])
    x, model = model.embedding(tokens, layout), with_kernels(model, kernels_for(sites, Kernels()))
    tapped = set()

    def tap(site: str, value: Array) -> Array:
        tapped.add(site)
        return value

    for layer, block in enumerate(model.blocks):
        tapped.clear()
        x = jax.eval_shape(lambda block, x: block(x, layout, tap), block, x)
        for site in sites:
            if site in layer_sites(model.config, layer) and site not in tapped:
                raise HeadwiseError(
                    f"this measure needs the site {site!r}, which layer {layer}'s custom module does not "
                    f"offer; pass the value through tap({site!r}, value)"
                )


def _require_separate_texts(model: Decoder) -> None:
    """A text's opening must come out as it does alone, whatever follows it or lies beside it."""
    length = min(model.config.context, 6)
    texts = np.random.default_rng(0).integers(model.config.vocab_size, size=(2, length))
    pack = Packing(list(texts), None, size=16)[0]
    packed, opening = fetch(final_states(model, [pack]))[0], -(-length // 2)
    call = jax.jit(lambda model, tokens: model(tokens, capture="final").captured["final"])
    for text, alone in enumerate(fetch(call(model, texts[:, :opening]))):
        if np.abs(packed[pack.slots[text][:opening]] - alone).max() > _TOLERANCE * np.abs(alone).max():
            raise HeadwiseError(
                "with this model's custom modules, a token's output depends on later tokens or on other "
                "texts in its row. Measures put texts end to end, so mask attention with "
                "layout.visible(window), take positions from layout.positions, and start any state anew "
                "where the position is 0"
            )


def check_cached_steps(model: Decoder, length: int, *, rings: bool = False) -> None:
    """Refuses a model that gives another output on a KV cache than on a whole text of `length` tokens."""
    if cached_step(model, length, rings=rings)[0] > TOLERANCE:
        raise HeadwiseError(
            "this model's custom modules read more of the earlier tokens than the keys and values that "
            "tap('k', ...) and tap('v', ...) return, or than the state that they declare, so it cannot run "
            "on a KV cache"
        )
