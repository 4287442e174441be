"""Checks that need several devices. `test_meshes.py` runs each in a process of its own."""

import collections
import tempfile
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from plain_interventions import check_random_variants
from tiny import TEXTS, byte_level_tokenizer, variant

from headwise.experiments import (
    circuit,
    collect,
    cooperation,
    curvature,
    generate,
    heads,
    lens,
    patch,
    redundancy,
    routing,
    surprisal,
)
from headwise.experiments.training.settings import TrainingSettings
from headwise.experiments.training.step import first_state, language_step
from headwise.metrics import Intervention, ablation_sweep, each_unit_and_all, with_edits
from headwise.metrics.engine.packing import Packing
from headwise.metrics.engine.passes import model_input
from headwise.metrics.engine.stage import run_block
from headwise.models import Experts, HeadwiseError, Latent, Recurrent
from headwise.models.decoder import parameter_values, placed, untrained
from headwise.models.devices.backend import Kernels, compiling_for
from headwise.models.devices.mesh import make_mesh
from headwise.weights import Tokenizer, load_model, save_model

MESHES = ("data=8,model=1", "data=2,model=4", "data=1,model=8")
SIZES = {"width": 32, "heads": 8, "head_size": 4, "ffn_width": 48}
# An odd vocabulary; fewer KV heads than devices; and experts that 4 divides but 8 does not.
KINDS = {
    "MHA": partial(variant, "gpt2", **SIZES, layers=2, kv_heads=8, vocab_size=1301),
    "GQA": partial(variant, "llama", **SIZES, kv_heads=2, vocab_size=4800),
    "MoE": partial(variant, "olmoe", **SIZES, kv_heads=2, experts=Experts(count=12, top_k=2, width=16)),
    "hybrid": partial(
        variant,
        "llama",
        **SIZES,
        layers=5,
        kv_heads=2,
        mixers=("delta", "mamba2", "convolution", "attention", "attention"),
        kv_from=(0, 1, 2, 3, 3),
        recurrent=Recurrent(key_heads=4),
        canon=True,
    ),
    "newer": partial(
        variant,
        "gemma2",
        **SIZES,
        kv_heads=8,
        attention_sinks=True,
        latent=Latent(kv_rank=6, shared_key_size=2, value_size=3),
        experts=Experts(count=6, top_k=2, width=16, bias=True, limit=1.0, choice_bias=True),
    ),
}


def tables_agree(kind):
    model = KINDS[kind]()
    options = {
        "texts": [text[:20] for text in TEXTS[:5]],
        "tokenizer": Tokenizer(byte_level_tokenizer(), model.config),
    }

    def tables(mesh):
        found = {
            "effects": redundancy(model, **options, replace="mean" if kind == "MHA" else "zero", mesh=mesh)[
                "effects"
            ]
        }
        if kind == "MoE":
            found["choices"] = routing(model, **options, mesh=mesh)["choices"]
        else:
            found["words"] = surprisal(model, **options, mesh=mesh)["words"]
        if kind != "GQA" and mesh in ("data=1", MESHES[1]):
            site = "expert" if kind == "MoE" else "head"
            result = cooperation(model, **options, site=site, replace="zero", interactions=True, mesh=mesh)
            found |= {
                "coalitions": result["effects"],
                "shapley": result["shapley"].iloc[:, :6],
                "pairs": result["pairs"].iloc[:, :7],
            }
            found["heads"] = heads(model, **options, mesh=mesh)["heads"]
        if kind == "GQA" and mesh in ("data=1", MESHES[1]):
            found["curvature"] = curvature(model, **options, planes=1, mesh=mesh)["curvature"]
        return found

    alone = tables("data=1")
    for mesh in MESHES:
        for name, table in tables(mesh).items():
            pd.testing.assert_frame_equal(table, alone[name], atol=1e-4, rtol=1e-3, obj=f"{name} on {mesh}")


def patches_agree(kind):
    model = KINDS[kind](vocab_size=320)
    pairs = [(f"the {first} of", f"{second} of", "a", "the") for first, second in ("ab", "cs", "wo")]

    def tables(mesh):
        options = {"tokenizer": Tokenizer(byte_level_tokenizer(), model.config), "mesh": mesh}
        site = "expert" if kind == "MoE" else "k"
        patched = patch(model, pairs, site=site, method="attribution", metric="log-prob", check=99, **options)
        read = lens(model, pairs=pairs, **options)
        equal = [(f"{first} of", f"{second} of", "a", "the") for first, second in ("ab", "cs", "wo")]
        wired = circuit(model, equal, sizes=100, test_share=0, check=0, random=0, **options)
        squashed = Intervention("ffn_output", layers=1, positions=slice(1, None), value=jax.numpy.tanh)
        edited = placed(with_edits(model, squashed), make_mesh(mesh, [model.config], 0))
        call = edited([[1, 2, 3]], edit={"0.head_output": lambda heads: heads.at[:, -1].set(0)})
        with tempfile.TemporaryDirectory() as folder:
            stored = collect(edited, ["the cat", "a dog"], sites="final", out=folder, **options)["units"]
        return [
            wired["edges"].head(20),
            wired["faithfulness"],
            patched["patching"][["effect", "exact_effect"]],
            read["lens"],
            read["contributions"],
            pd.DataFrame([generate(model, "the", max_new_tokens=4, edit=squashed, **options)]),
            pd.DataFrame(call.logits[0, :, :9]),
            stored,
        ]

    for on_mesh, alone in zip(tables(MESHES[1]), tables("data=1"), strict=True):
        pd.testing.assert_frame_equal(on_mesh, alone, atol=1e-4, rtol=1e-3)


def interventions_agree(kind):
    model = KINDS[kind]()
    for seed, mesh in enumerate(MESHES[:2]):
        check_random_variants(
            model, seed + 2 * list(KINDS).index(kind), swept=placed(model, make_mesh(mesh, [model.config], 0))
        )


def losses_agree(kind):
    config = KINDS[kind](layers=1).config
    batches = np.random.default_rng(0).integers(320, size=(4, 1, 3, 8), dtype=np.int32)

    def losses(spec):
        mesh, settings = make_mesh(spec, [config], 0), TrainingSettings(shard_state=spec == MESHES[1])
        state = first_state(
            parameter_values(untrained(config, 0, mesh, over_data=settings.shard_state)), settings
        )
        found = []
        for batch in batches:
            state, figures = language_step(config, settings, 0)(state, batch, np.float32(0.003))
            found.append(figures)
        if settings.shard_state:
            assert largest_share(state) < 0.2
        return np.array(found)

    alone = losses("data=1")
    for mesh in MESHES:
        np.testing.assert_allclose(losses(mesh), alone, atol=1e-4, err_msg=mesh)


def fused_paths_agree(kind):
    model, packs = KINDS[kind](), [Packing([[3, 4, 5], [each, 7]], 0)[0] for each in (1, 2)]

    def first_layer(model, kernels):
        tokens, layout = model_input(packs)
        return run_block(model.blocks[0], run_block(model.embedding, tokens, layout)[0], layout, (), kernels)[
            0
        ]

    for backend, experts in [("tpu", "loop"), ("tpu", "grouped"), ("gpu", "tiled")]:
        with compiling_for(backend), jax.default_matmul_precision("default"):
            on_mesh, kernels = placed(model, make_mesh(MESHES[1], [model.config], 0)), Kernels("xla", experts)
            np.testing.assert_allclose(first_layer(on_mesh, kernels), first_layer(model, kernels), atol=0.02)
        # Each GPU has a quarter of every expert, and each TPU chip a quarter of the experts.
        held = on_mesh.blocks[0].ffn.experts.up[...].addressable_shards[0].data.shape
        assert held == ((12, 4, 32) if backend == "gpu" else (3, 16, 32))


def effects_agree(kind):
    model = KINDS[kind]()
    ablations = each_unit_and_all(model.config, "expert")
    on_mesh, alone = (
        ablation_sweep(each, [[3, 4, 5], [6, 7]], ablations, layers=[0], bos=0)
        for each in (placed(model, make_mesh(MESHES[1], [model.config], 0)), model)
    )
    np.testing.assert_allclose(on_mesh, alone, atol=1e-5)


def hybrids_agree(kind):
    model, settings = KINDS[kind](), TrainingSettings()
    mesh, batch = (
        make_mesh(MESHES[1], [model.config], 0),
        np.random.default_rng(0).integers(320, size=(1, 4, 40)),
    )

    def results(model):
        ablations = each_unit_and_all(model.config, "head", [0])
        effects = ablation_sweep(model, [[3, 4, 5], [6, 7]], ablations, layers=[0], bos=0).kl
        state = first_state(jax.tree.map(jax.numpy.copy, parameter_values(model)), settings)
        step, losses = language_step(model.config, settings, 0), []
        for _ in range(2):
            state, figures = step(state, batch.astype(np.int32), np.float32(0.003))
            losses.append(np.ravel(figures)[0])
        return [*np.ravel(effects), *losses]

    np.testing.assert_allclose(results(placed(model, mesh)), results(model), atol=1e-4)
    mixers = [parameter_values(block.attention) for block in placed(model, mesh).blocks[:3]]
    assert largest_share([each for values in mixers for each in values.values() if each.ndim > 1]) == 0.25


def largest_share(tree):
    held = collections.Counter()
    for leaf in jax.tree.leaves(tree):
        held.update({shard.device: shard.data.nbytes for shard in leaf.addressable_shards})
    return max(held.values()) / sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def weights_load_into_shards(folder):
    for kind, build in list(KINDS.items())[:3]:
        path = save_model(build(), f"{folder}/{kind}", format="orbax" if kind == "MHA" else "safetensors")
        model = load_model(path, mesh="data=2,model=4")
        assert largest_share(model) < 0.35
        assert all(
            np.array_equal(a, b)
            for a, b in zip(jax.tree.leaves(model), jax.tree.leaves(build()), strict=True)
        )
    assert placed(model, None) is model
    assert dict(make_mesh(None, [model.config], 0).shape) == {"data": 8, "model": 1}
    with pytest.raises(HeadwiseError, match=r"query heads, 6; use data=8,model=1 or data=4,model=2$"):
        make_mesh("data=2,model=4", [variant("llama").config], 0)
