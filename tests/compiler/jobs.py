"""Dry runs of every compiled job at the sizes of published models. It prints their figures as JSON.

Usage, from tests/: JAX_NUM_CPU_DEVICES=4 python -m compiler.jobs MODEL MESH
"""

from compiler import dry_run  # isort: skip  (before headwise, whose functions it must wrap)

import gc
import json
import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from headwise import metrics
from headwise.experiments import inspect_model
from headwise.experiments.analyses.corpus import DEFAULT_LONGEST
from headwise.experiments.training.optimisers import optimiser_at
from headwise.experiments.training.settings import TrainingSettings
from headwise.experiments.training.step import State, language_step
from headwise.metrics.engine.packing import Packing
from headwise.metrics.reading.activations import site_batches
from headwise.models import Decoder, Experts, Latent
from headwise.models.decoder import parameter_values, with_parameters
from headwise.models.devices.backend import planning_for
from headwise.models.devices.mesh import AXES, parse_mesh
from headwise.models.devices.placement import shardings

CHIP_GIGABYTES = 16  # a v5e
MODELS = {
    "GPT-2": {"model_type": "gpt2"},
    "Llama-3.2-1B": {
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "OLMoE": {"model_type": "olmoe", "torch_dtype": "bfloat16", "intermediate_size": 1024},
    # Not published: two layers at Gemma 2's sizes, with every block that the models above lack.
    "newer blocks": {"model_type": "gemma2", "torch_dtype": "bfloat16", "num_hidden_layers": 2},
}
NEWER_BLOCKS = {
    "kv_heads": 8,
    "latent": Latent(kv_rank=512, shared_key_size=64, value_size=128, query_rank=1536),
    "attention_sinks": True,
    "experts": Experts(
        count=32,
        top_k=4,
        width=512,
        shared_width=1024,
        scoring="sigmoid",
        choice_bias=True,
        groups=8,
        top_groups=4,
        group_top_k=2,
        bias=True,
        limit=7.0,
    ),
}
MODELS["OLMoE's first layers"] = MODELS["OLMoE"] | {"num_hidden_layers": 2}  # which fit one chip
TEXTS = np.random.default_rng(0).integers(1, 50_000, (256, DEFAULT_LONGEST)).tolist()
PAIRS = [(text[:12], [*text[:4], *text[16:24]], text[30:31], text[31:32]) for text in TEXTS[:8]]


def unrun_values(config, dtype, mesh):
    shapes = Decoder(config, rngs=None)
    if mesh.size == 1:
        places = dict.fromkeys(
            parameter_values(shapes), jax.sharding.SingleDeviceSharding(mesh.devices[0, 0])
        )
    else:
        places = shardings(shapes, mesh)
    return {
        name: dry_run.Unrun(each.shape, dtype, places[name])
        for name, each in parameter_values(shapes).items()
    }


def train(config, mesh, *, runs=None):
    """One step of a run that the mesh splits; or of several `runs`, which its devices share out."""
    settings = TrainingSettings(batch=4)
    values = unrun_values(config, np.float32, mesh)
    moments = jax.eval_shape(optimiser_at(settings, 1.0).init, parameter_values(Decoder(config, rngs=None)))
    everywhere = jax.NamedSharding(mesh, jax.P()) if mesh.size > 1 else values["embedding.tokens"].sharding
    by_run = jax.NamedSharding(jax.sharding.Mesh(mesh.devices.ravel(), ("run",)), jax.P("run"))
    front = (runs,) if runs else ()

    def unrun(path, each):
        place = values[path[-1].key].sharding if each.ndim else everywhere
        return dry_run.Unrun((*front, *each.shape), each.dtype, by_run if runs else place)

    state = jax.tree.map_with_path(unrun, State(values, moments))
    tokens = np.zeros((*front, 1, settings.batch, 128), np.int32)
    language_step(config, settings, 0, together=bool(runs))(state, tokens, np.zeros(front, np.float32))


def jobs(model, mesh):
    """A job that compiles all its layers into one program gets a model of one layer."""
    config, heads = model.config, metrics.each_unit_and_all(model.config, "head")
    shallow = replace(config, layers=1, full_attention_layers=())
    patches = [metrics.Patch(0, head) for head in range(config.heads)]
    targeted = [metrics.Targeted(text[:12], text[1:13], text[2:14]) for text in TEXTS[:8]]

    def shallow_model():
        return with_parameters(shallow, unrun_values(shallow, model.unembedding.dtype, mesh))

    def generate():
        metrics.generate_tokens(
            shallow_model(), TEXTS[:4], bos=0, max_new_tokens=8, temperature=1.0, top_k=50
        )

    named = {
        "sweep": lambda: metrics.ablation_sweep(model, TEXTS, heads, layers=[0], bos=0),
        "resampling": lambda: metrics.ablation_sweep(
            model, TEXTS, heads, layers=[0], bos=0, replace="resample"
        ),
        "cooperation": lambda: metrics.coalition_sweep(model, TEXTS, layers=[0], bos=0, replace="zero"),
        "patching": lambda: metrics.exact_patches(model, PAIRS, "head", patches, bos=0),
        "attribution": lambda: metrics.estimated_patches(model, PAIRS, "head", [0], bos=0),
        "edge scores": lambda: metrics.edge_scores(shallow_model(), PAIRS, bos=0),
        "circuits": lambda: metrics.run_circuits(
            shallow_model(), PAIRS, np.ones((3, metrics.circuit_graph(shallow).size)), bos=0
        ),
        "lens": lambda: metrics.logit_lens(model, targeted),
        "surprisal": lambda: metrics.token_surprisals(model, TEXTS, bos=0),
        "curvature": lambda: metrics.slice_curvature(model, TEXTS[:8], bos=0, layers=[0], planes=1),
        "collecting": lambda: list(
            site_batches(model, TEXTS, ["0.residual_post"], bos=0, window=64, is_done=lambda _: False)
        ),
        "generation": generate,
        "training": lambda: train(shallow, mesh),
        "many runs": lambda: train(shallow, mesh, runs=4),
    }
    if config.experts:
        named["routing"] = lambda: metrics.chosen_experts(model, TEXTS, bos=0)
    return named


def main(name, spec):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODELS[name]))
        predicted = inspect_model(folder, mesh=spec, device_memory=CHIP_GIGABYTES)
    shape = tuple(parse_mesh(spec).values())
    mesh = jax.sharding.Mesh(np.reshape(dry_run.devices()[: math.prod(shape)], shape), AXES)
    figures = {}
    with planning_for("tpu", CHIP_GIGABYTES * 10**9):
        config = replace(predicted.config, **NEWER_BLOCKS) if name == "newer blocks" else predicted.config
        values = unrun_values(config, jax.numpy.dtype(predicted.dtype), mesh)
        for job, run in jobs(with_parameters(config, values), mesh).items():
            gc.collect()
            dry_run.ledger.restart()
            run()
            ledger = dry_run.ledger
            figures[job] = {"calls": ledger.calls, "peak": ledger.peak, "exchanged": sorted(ledger.exchanged)}
    slots = Packing(TEXTS, 0).width
    print(json.dumps({"predicted": predicted.device_bytes, "slots": slots, "jobs": figures}))


if __name__ == "__main__":
    main(*sys.argv[1:])
