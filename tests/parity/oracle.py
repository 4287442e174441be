"""What transformers computes for the tiny cases. Run this file to store it for the tests without PyTorch."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file

sys.path.insert(0, str(Path(__file__).parents[1]))
from cases import CASES, is_unordered
from tiny import EXPECTED, KEPT, TOKENS, random_tensors, write_folder


def load(folder, dtype=torch.float64):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"], report
    return model.eval().requires_grad_(False)


def logits(model, tokens):
    return model(torch.tensor(np.asarray(tokens))).logits.numpy()


def random_checkpoint(case, folder):
    """Writes the case's config as it is spelled, with random tensors in transformers' own layout."""
    config = transformers.AutoConfig.from_pretrained(write_folder(folder, CASES[case], {}))
    fresh = transformers.AutoModelForCausalLM.from_config(config)
    fresh.save_pretrained(folder / "fresh", save_original_format=not case.endswith("fused"))
    shapes = {name: each.shape for name, each in load_file(folder / "fresh" / "model.safetensors").items()}
    write_folder(folder, CASES[case], random_tensors(shapes))
    return shapes


def watch_routers(model):
    """Returns a list that gains each router's chosen experts, whenever the model runs."""
    experts = []
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(
                lambda _, __, outputs: experts.extend(x.numpy() for x in outputs if not x.is_floating_point())
            )
    return experts


def record(case, folder):
    shapes = random_checkpoint(case, folder)
    model = load(folder)
    experts = watch_routers(model)
    found = {"shapes": json.dumps(shapes, sort_keys=True).encode(), "logits": logits(model, TOKENS)}
    return found | {"experts": np.array(np.sort(experts) if is_unordered(case) else experts, np.int8)}


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            found = record(name, Path(scratch))
        np.savez_compressed(EXPECTED / f"{name}.npz", **found | {"logits": found["logits"][KEPT].astype("f")})
