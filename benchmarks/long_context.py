"""Long contexts, as whole processes: the memory of each command on a tiny model, and a real model's speed.

Name `memory` or `speed` to run one part. The text is the packaged prose, as often as it takes.
"""

import json
import statistics
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import pandas as pd
from flax import nnx

from headwise.models import Decoder, ModelConfig
from headwise.weights import Tokenizer, load_tokenizer, save_model

from .measure import GPT2, HEADWISE, describe_machine, run, run_module, target

LONG, LARGE_VOCABULARY, MOST_GIGABYTES = 32_768, 150_000, 2.5
MODEL, TOKENS, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8000, 2
_PROSE = " ".join((files("headwise.experiments") / "data" / "prose.txt").read_text("utf-8").split())
_SIZES = {"width": 32, "layers": 2, "heads": 4, "kv_heads": 2, "head_size": 8, "ffn_width": 64}


def prose(tokenizer: Tokenizer, count: int) -> str:
    return tokenizer.decode(tokenizer.encode(" ".join([_PROSE] * 3), bos=False)[:count])


def tiny_model(folder: Path, vocab_size: int) -> Path:
    """With random weights, and GPT-2's tokenizer."""
    config = ModelConfig(**_SIZES, vocab_size=vocab_size, context=LONG, bos_token=50256, tied_embeddings=True)
    save_model(Decoder(config, rngs=nnx.Rngs(0)), folder, tokenizer=load_tokenizer(GPT2))
    return folder


def training(scratch: Path, vocab_size: int) -> list[object]:
    (config := scratch / f"{vocab_size}.toml").write_text(
        f"model = {{ {', '.join(f'{key} = {size}' for key, size in _SIZES.items())} }}\n"
        f'data = {{ task = "copying", length = {LONG}, vocab_size = {vocab_size}, samples = 2 }}\n'
        "training = { steps = 1, batch = 1 }\n"
    )
    return [HEADWISE, "train", config]


def memory(scratch: Path) -> None:
    tokenizer, texts, pairs = load_tokenizer(GPT2), scratch / "texts.txt", scratch / "pairs.csv"
    texts.write_text(prose(tokenizer, LONG - 1))
    rest = prose(tokenizer, LONG - 3)  # the prompts differ at once, so no work is shared
    pair = {"clean": f"Ann {rest}", "corrupted": f"Tom {rest}", "answer": "her", "foil": "him"}
    pd.DataFrame([pair]).to_csv(pairs, index=False)
    small, large = (tiny_model(scratch / str(size), size) for size in (50_257, LARGE_VOCABULARY))
    # So long a prompt is more than an argument of a command may hold.
    generate = (
        "import pathlib, sys; from headwise.experiments import generate; "
        "generate(sys.argv[1], pathlib.Path(sys.argv[2]).read_text()[:-100], max_new_tokens=8)"
    )
    jobs = {
        "surprisal, large vocabulary": [HEADWISE, "surprisal", large, "--texts", texts],
        "heads": [HEADWISE, "heads", small, "--texts", texts, "--max-length", LONG],
        "patch": [HEADWISE, "patch", small, "--pairs", pairs, "--layers", 0],
        "generate": [sys.executable, "-c", generate, small, texts],
        "train, large vocabulary": training(scratch, LARGE_VOCABULARY),
    }
    for number, (name, command) in enumerate(jobs.items()):
        done = run(command + ["--out", scratch / f"run-{number}"] * (command[0] == HEADWISE))
        target(f"{name}, {done.seconds:.0f} s, GB", done.gigabytes, MOST_GIGABYTES, at_most=True)


def speed(scratch: Path) -> None:
    (texts := scratch / "long.txt").write_text(prose(load_tokenizer(MODEL), TOKENS), "utf-8")
    command = [HEADWISE, "surprisal", MODEL, "--texts", texts, "--out", scratch / "run", "--overwrite"]
    # The peer starts with its tokenizer's BOS. Its attention is PyTorch's fused kernel, by default.
    command += ["--bos-token", "<|im_start|>"]
    rounds = [(run_module("transformers_peer", MODEL, texts, 1), run(command)) for _ in range(ROUNDS)]
    ours, [theirs] = pd.read_csv(scratch / "run" / "texts.csv").surprisal[0], json.loads(rounds[0][0].output)
    if not abs(ours / theirs - 1) < 1e-5:
        sys.exit(f"the answers differ: {ours} and {theirs} bits")
    seconds = []
    for name, runs in zip(("transformers", "headwise"), zip(*rounds, strict=True), strict=True):
        seconds.append(statistics.mean(each.seconds for each in runs))
        times = "".join(f"{each.seconds:>7.1f} s" for each in runs)
        print(f"{name:<14}{times}{max(each.gigabytes for each in runs):>7.2f} GB")
    target(f"Times as fast as transformers at {TOKENS:,} tokens", seconds[0] / seconds[1], 1)


if __name__ == "__main__":
    print(describe_machine("jax", "torch", "transformers"))
    for part in (memory, speed):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder))
