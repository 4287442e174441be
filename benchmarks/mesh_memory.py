"""What each of 8 devices needs for a sweep of Mixtral-8x7B, by the compiler and by `inspect`.

The calls are compiled for virtual CPU devices, and nothing is allocated.
"""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from headwise.experiments import inspect_model
from headwise.metrics.engine.batching import sweep_batch
from headwise.metrics.engine.stage import ArrayEdit, run_block
from headwise.metrics.engine.vocabulary import compare, summarise
from headwise.models import Decoder
from headwise.models.decoder import parameters, with_parameters
from headwise.models.devices.mesh import make_mesh
from headwise.models.devices.placement import batch_spec, shardings
from headwise.models.layout import Layout

MIXTRAL = {"model_type": "mixtral", "torch_dtype": "bfloat16"}  # the family's defaults are the 8x7B
SLOTS = 257  # the largest pack of texts of 32 tokens


def device_bytes(tree: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )


def analyse(folder: Path, spec: str) -> None:
    predicted = inspect_model(folder, mesh=spec)
    config, mesh = predicted.config, make_mesh(spec, [predicted.config], 0)
    shapes = {name: each.shape for name, each in parameters(Decoder(config, rngs=None)).items()}
    places = shardings(Decoder(config, rngs=None), mesh)
    model = with_parameters(
        config,
        {
            name: jax.ShapeDtypeStruct(shape, "bfloat16", sharding=places[name])
            for name, shape in shapes.items()
        },
    )
    packs, size = sweep_batch(config, mesh.shape["data"], 1, 2 * config.heads + 2, SLOTS, SLOTS)
    one, many = (
        jax.ShapeDtypeStruct(
            (rows, SLOTS, config.width), "float32", sharding=jax.NamedSharding(mesh, batch_spec(rows, mesh))
        )
        for rows in (packs, packs * size)
    )
    slots = np.zeros((packs, SLOTS), np.int32)
    block, layout = model.blocks[0], Layout(slots, slots)
    edits = {
        site: [ArrayEdit(np.zeros((1, size, 1, units), bool), target=np.zeros((1, 1, 1, 1), np.float32))]
        for site, units in [("head_output", config.heads), ("attention_output", config.width)]
    }
    calls = [
        run_block.lower(block, one, layout, edits=edits, variants=size, in_order=True).compile(),
        run_block.lower(block, many, layout).compile(),
        summary := summarise.lower(one, model.unembed).compile(),
        compare.lower(summary.out_info, model.unembed, slots, slots, many, None).compile(),
    ]
    stats = [call.memory_analysis() for call in calls]
    # Between calls live each layer's intact input, the intact distributions and one batch of variants.
    kept = config.layers * device_bytes(one) + stats[2].output_size_in_bytes + device_bytes(many)
    working = kept + max(each.temp_size_in_bytes + each.output_size_in_bytes for each in stats)
    weights = device_bytes(model)
    print(
        f"{spec}: {predicted.parameters:,} parameters; weights {weights / 1e9:.2f} GB and working memory "
        f"{working / 1e9:.2f} GB, {(weights + working) / 1e9:.2f} GB in all; inspect predicts "
        f"{predicted.device_bytes / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MIXTRAL))
        for spec in ("data=1,model=8", "data=2,model=4"):
            analyse(Path(folder), spec)
