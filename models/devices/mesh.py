"""Reads `data=N,model=M`, or chooses it, and checks it against the devices and the model."""

import math
import re
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from ..config import ModelConfig
from ..errors import HeadwiseError
from .backend import device_bytes

MeshSpec = str | Mapping[str, int] | Mesh | None

AXES = ("data", "model")
WEIGHTS_SHARE = 0.6  # of a device's memory, by default; the rest is for activations


def parse_mesh(spec: str | Mapping[str, int]) -> dict[str, int]:
    """An axis that is not named has size 1."""
    text = spec if isinstance(spec, str) else ",".join(f"{axis}={size}" for axis, size in spec.items())
    parts = [
        re.fullmatch(r"\s*(data|model)\s*=\s*([1-9]\d{0,5})\s*", part.lower()) for part in text.split(",")
    ]
    sizes = {part[1]: int(part[2]) for part in parts if part}
    if len(sizes) != len(parts):
        raise HeadwiseError(f"cannot read {text!r:.60} as a mesh; write it as data=2,model=4")
    return dict.fromkeys(AXES, 1) | sizes


def check_fit(sizes: Mapping[str, int], configs: Sequence[ModelConfig], devices: int) -> None:
    """One process may leave some of its devices unused, if the rest are an even share."""
    heads, size = math.gcd(*_head_counts(configs)), math.prod(sizes.values())
    if devices % size or (size != devices and jax.process_count() > 1):
        cause = f"it has {size} devices, and there {'is' if devices == 1 else 'are'} {devices}"
    elif heads % sizes["model"]:
        counts = " and ".join(map(str, _head_counts(configs)))
        cause = f"the model axis must divide the number of query heads, {counts}"
    else:
        return
    fitting = " or ".join(f"data={devices // model},model={model}" for model in _model_axes(heads, devices))
    raise HeadwiseError(
        f"the mesh data={sizes['data']},model={sizes['model']} does not fit: {cause}; use {fitting}"
    )


def _head_counts(configs: Sequence[ModelConfig]) -> list[int]:
    layers = [layer for config in configs for layer in config.each_layer]
    with_heads = [layer for layer in layers if layer.mixer != "convolution"]
    return list(dict.fromkeys(layer.heads for layer in with_heads)) or [each.heads for each in configs]


def _model_axes(heads: int, devices: int) -> list[int]:
    return [size for size in range(1, devices + 1) if devices % size == 0 and heads % size == 0]


def make_mesh(spec: MeshSpec, configs: Sequence[ModelConfig], weight_bytes: int) -> Mesh | None:
    """None stands for one device. By default all are used, and weights are split only to fit."""
    devices = jax.devices()
    if isinstance(spec, Mesh):
        if spec.axis_names != AXES or not spec.are_all_axes_auto:
            raise HeadwiseError(f"a mesh must have the automatic axes {AXES}; got {spec}")
        check_fit(spec.shape, configs, spec.size)
        return spec
    if spec is None:
        room = WEIGHTS_SHARE * (device_bytes() or math.inf)
        axes = _model_axes(math.gcd(*_head_counts(configs)), len(devices))
        model = next((size for size in axes if weight_bytes / size <= room), axes[-1])
        sizes = {"data": len(devices) // model, "model": model}
    else:
        check_fit(sizes := parse_mesh(spec), configs, len(devices))
    shape = (sizes["data"], sizes["model"])
    if (size := math.prod(shape)) == 1:
        return None
    if size < len(devices):  # only a whole slice has a topology worth following
        return Mesh(np.reshape(np.array(devices[:size]), shape), AXES)
    return Mesh(mesh_utils.create_device_mesh(shape, allow_split_physical_axes=True), AXES)
