"""A circuit by its definition: whole prompts, and a call of the whole layer for every receiver."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from headwise.models.devices.backend import Kernels, with_kernels
from headwise.models.layout import Layout


@jax.jit
def _layer(block, x, replaced):
    """Returns every site of the layer, of which those in `replaced` get these values."""
    seen, block = {}, with_kernels(block, Kernels(expert_outputs=True))
    block(
        x[None],
        Layout.of_length(len(x)),
        lambda site, value: seen.setdefault(site, replaced[site][None] if site in replaced else value),
    )
    return {site: value[0] for site, value in seen.items()}


def _outputs(model, tokens, read):
    """Each sender's output, and the logits. `read(receiver, earlier senders' outputs)` gives a stream."""
    config = model.config
    outputs = {"input": model.embedding(jnp.array([tokens]), Layout.of_length(len(tokens)))[0]}
    bias = jnp.zeros_like(outputs["input"])  # what belongs to no sender
    for layer, block in enumerate(model.blocks):
        own, before, run = config.layer(layer), dict(outputs), partial(_layer, block)
        shared = "kv" if own.kv_heads < own.heads else "h"
        sites = {}
        for site in ["q", "k", "v", *["gate"] * bool(config.attention_gate)]:
            prefix, count = (shared, own.kv_heads) if site in "kv" else ("h", own.heads)
            streams = [bias + read(f"a{layer}.{prefix}{at}<{site}>", before) for at in range(count)]
            sites[site] = jnp.stack([run(x, {})[site][:, at] for at, x in enumerate(streams)], axis=1)
        heads = run(bias, sites)["head_output"]
        without = run(bias, {"head_output": 0 * heads})["attention_output"]
        for at in range(own.heads):
            alone = heads * (np.arange(own.heads) == at)[None, :, None]
            outputs[f"a{layer}.h{at}"] = run(bias, {"head_output": alone})["attention_output"] - without
        earlier, offset = (before, bias) if config.parallel_residual else (dict(outputs), bias + without)
        bias += without

        def ffn(name, **replaced):
            x = offset + read(name, earlier)  # noqa: B023  (called at once)
            return run(x, {"residual_mid": x, **replaced})  # noqa: B023

        if not own.experts:
            outputs[f"m{layer}"] = ffn(f"m{layer}")["ffn_output"]
            continue
        logits = ffn(f"m{layer}.router")["router_logits"]
        for at in range(own.experts.count):
            seen = ffn(name := f"m{layer}.e{at}", router_logits=logits)
            outputs[name] = (seen["expert_output"] * (seen["experts"] == at)[..., None]).sum(1)
        if own.experts.shared_width:
            outputs[f"m{layer}.shared"] = ffn(f"m{layer}.shared")["shared_expert_output"]
    return outputs, model.unembed.logits(model.readout(bias + read("logits", outputs)))[-1]


def plain_circuit(model, pair, edges):
    """The logit difference when only the named `edges` carry this run's values. Norms must come first."""
    corrupted = _outputs(model, [0, *pair.corrupted], lambda _, earlier: sum(earlier.values()))[0]

    def read(receiver, earlier):
        return sum(
            own if f"{sender}->{receiver}" in edges else corrupted[sender] for sender, own in earlier.items()
        )

    logits = _outputs(model, [0, *pair.clean], read)[1]
    return float(logits[pair.answer[0]] - logits[pair.foil[0]])
