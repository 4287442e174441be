"""Patching the slow and obvious way: whole prompts, one at a time, through plain calls of the model."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax

from headwise.models import site_names

SLOTS = 16  # every prompt is padded on the right to this, so that a site compiles once
TAPS = {
    "head": "head_output",
    "residual": "residual_pre",
    "attention-output": "attention_output",
    "ffn-output": "ffn_output",
    "ffn-output-1": "ffn_output_1",
    "neuron": "ffn_hidden",
    "neuron-1": "ffn_hidden_1",
    "routing": "router_logits",
    "expert": "ffn_output",
}


@partial(jax.jit, static_argnums=3)
def _call(model, tokens, replaced, capture):
    edit = {name: partial(jnp.where, mask[None], values[None]) for name, (mask, values) in replaced.items()}
    output = model(tokens[None], capture=capture, edit=edit)
    return output.logits[0], {name: value[0] for name, value in output.captured.items()}


def run(model, tokens, replaced=None, capture=()):
    """`replaced` gives, by site, a mask and the values that go in there."""
    logits, captured = _call(model, np.pad(tokens, (0, SLOTS - len(tokens))), replaced or {}, tuple(capture))
    return np.asarray(logits, np.float64), jax.tree.map(np.array, captured)


def sites_of(model, *kinds):
    return [name for name in site_names(model.config) if name.rpartition(".")[2] in kinds]


class PlainPair:
    def __init__(self, model, pair, direction="restore", metric="logit-diff", bos=0):
        self.model, self.pair, self.metric = model, pair, metric
        further = list(pair.answer[:-1]) if metric != "kl" else []
        clean, corrupted = ([*([] if bos is None else [bos]), *each, *further] for each in pair[:2])
        self.own, self.donor = (corrupted, clean) if direction == "restore" else (clean, corrupted)
        self._unpatched = cache(lambda tokens, capture=(): run(model, tokens, capture=capture))
        self.further, self.clean = len(further), clean
        self.moved = len(self.own) - len(self.donor)
        self.patched = list(range(len(self.own)))
        if self.moved:  # the common suffix, as far as it leaves the common prefix alone
            shorter = min(len(self.own), len(self.donor))
            prefix = next(
                n for n in range(shorter) if self.own[n] != self.donor[n] or n == shorter - 1 - self.further
            )
            same = [n for n in range(1, shorter - prefix + 1) if self.own[-n:] == self.donor[-n:]]
            self.patched = [*range(prefix), *range(len(self.own) - max(same), len(self.own))]

    def score(self, logits, tokens):
        last = len(tokens) - 1 - self.further
        log_probs = log_softmax(logits, axis=-1) / np.log(2)
        if self.metric == "logit-diff":
            return logits[last, self.pair.answer[0]] - logits[last, self.pair.foil[0]]
        if self.metric == "log-prob":
            return sum(log_probs[last + at, token] for at, token in enumerate(self.pair.answer))
        clean = log_softmax(self._unpatched(tuple(self.clean))[0][len(self.clean) - 1]) / np.log(2)
        return np.sum(2**clean * (clean - log_probs[last]))

    def intact(self, tokens):
        return self.score(self._unpatched(tuple(tokens))[0], tokens)

    def slots(self, position):
        """The slots that a position stands for, or None if it has no counterpart."""
        if position is None:
            return self.patched
        slot = len(self.own) - self.further + position
        return (
            list(range(slot, len(self.own) if position == -1 else slot + 1)) if slot in self.patched else None
        )

    def replacement(self, site, layer, unit, slots):
        """For each layer with the site: a mask that is false but for this patch, and the donor's values."""
        config, tap = self.model.config, TAPS.get(site, site)
        tap = "routed_output" if site == "expert" and config.experts.own_norms else tap
        known = site_names(config)
        layers = [
            at for at in range(config.layers) if f"{at}.{'experts' if site == 'expert' else tap}" in known
        ]
        kinds = (tap, "experts", "expert_output") if site == "expert" else (tap,)
        names = [f"{each}.{kind}" for each in layers for kind in kinds]
        own, donor = (self._unpatched(tuple(tokens), tuple(names))[1] for tokens in (self.own, self.donor))
        replaced = {
            f"{each}.{tap}": (np.zeros(own[f"{each}.{tap}"].shape, bool), own[f"{each}.{tap}"].copy())
            for each in layers
        }
        name = f"{layer}.{tap}"
        mask, values = replaced[name]
        for slot in slots:
            is_suffix = (
                self.own[: slot + 1] != self.donor[: slot + 1] or slot == len(self.own) - 1 - self.further
            )
            source = slot - self.moved if is_suffix or slot >= len(self.own) - self.further else slot
            if site == "pattern":
                mask[unit, slot], values[unit, slot] = True, donor[name][unit, slot]
            elif site == "expert":
                mask[slot] = True
                for sign, seen, at in ((1, donor, source), (-1, own, slot)):
                    values[slot] += sign * seen[f"{layer}.expert_output"][
                        at, seen[f"{layer}.experts"][at] == unit
                    ].sum(0)
            else:
                where = (slot, unit) if site in ("head", "q", "k", "v", "neuron", "neuron-1") else slot
                mask[where], values[slot] = (
                    True,
                    self._turned(site, layer, donor[name][source], slot - source),
                )
        return replaced, own

    def _turned(self, site, layer, heads, steps):
        config = self.model.config.layer(layer)
        if site not in ("q", "k") or not config.rotary:
            return heads
        half = config.rotary_size // 2
        turned = (heads[:, :half] + 1j * heads[:, half : 2 * half]) * np.exp(
            1j * steps * config.rotary.theta ** (-np.arange(half) / half)
        )
        return np.concatenate([turned.real, turned.imag, heads[:, 2 * half :]], axis=1)

    def effect(self, site, layer, unit=0, position=None, *, share=1):
        """With a `share`, only so much of the change is made."""
        if (slots := self.slots(position)) is None:
            return np.nan
        replaced, own = self.replacement(site, layer, unit, slots)
        replaced = {
            name: (mask, own[name] + share * (values - own[name]))
            for name, (mask, values) in replaced.items()
        }
        return self.score(run(self.model, self.own, replaced)[0], self.own) - self.intact(self.own)

    def path_effect(self, layer, head, receivers):
        """Of a head's output, into (site, layer, head)s; or into the logits, if there are none."""
        replaced, _ = self.replacement("head", layer, head, self.patched)
        for mask, values in replaced.values():
            values[~mask] = np.nan
        intact = run(self.model, self.own, capture=sites_of(self.model, "head_output"))[1]
        frozen = {
            name: (np.ones_like(mask), np.where(mask, values, intact[name]))
            for name, (mask, values) in replaced.items()
        }
        logits, inputs = run(
            self.model, self.own, frozen, sites_of(self.model, *"qkv", "ffn_input") if receivers else ()
        )
        if receivers:
            last = {name: (np.zeros(values.shape, bool), values) for name, values in inputs.items()}
            for site, at, unit in receivers:
                last[f"{at}.{site.replace('ffn', 'ffn_input')}"][0][
                    :, slice(None) if site == "ffn" else unit
                ] = True
            logits = run(self.model, self.own, last)[0]
        return self.score(logits, self.own) - self.intact(self.own)
