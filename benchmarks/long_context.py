"""Long contexts, as whole processes: the memory of each command on a tiny model, and a real model's speed.

Name `memory`, `estimates` or `speed` to run one part. The text is the packaged prose, as often as it takes.
"""

import json
import statistics
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import numpy as np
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


def training(folder: Path, vocab_size: int, length: int, model: dict[str, int], more: str) -> list[object]:
    folder.mkdir()
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(vocab_size, size=(400, length)))
    (config := folder / "train.toml").write_text(
        f"model = {{ {', '.join(f'{key} = {size}' for key, size in model.items())} }}\n"
        f'data = {{ tokens = "tokens.npy", length = {length}, vocab_size = {vocab_size}, samples = 1 }}\n'
        f"training = {{ steps = 1, {more} }}\n"
    )
    return ["train", config]


def inputs(folder: Path, length: int) -> tuple[Path, Path]:
    """A text, and a pair of prompts that differ at once, so that no work is shared."""
    tokenizer, texts, pairs = load_tokenizer(GPT2), folder / f"{length}.txt", folder / f"{length}.csv"
    texts.write_text(prose(tokenizer, length - 1))
    rest = prose(tokenizer, length - 4)
    pair = {"clean": f"Ann {rest}", "corrupted": f"Tom {rest}", "answer": "her", "foil": "him"}
    pd.DataFrame([pair]).to_csv(pairs, index=False)
    return texts, pairs


def against_estimate(name: str, arguments: list[object], scratch: Path) -> float:
    """Runs a command, and returns its peak memory."""
    out = [] if arguments[0] == "generate" else ["--out", scratch / "run", "--overwrite"]
    done = run_module("with_estimate", *arguments, *out)
    share = done.gigabytes * 1e9 / int(done.output.split()[-1])
    target(
        f"{name}: {done.seconds:.0f} s, {done.gigabytes:.2f} GB. Share of its estimate",
        share,
        1,
        at_most=True,
    )
    return done.gigabytes


def memory(scratch: Path) -> None:
    texts, pairs = inputs(scratch, LONG)
    small, large = (tiny_model(scratch / str(size), size) for size in (50_257, LARGE_VOCABULARY))
    prompt = " a" * (LONG - 8)  # an argument of a command has no room for so much prose
    jobs = {
        "surprisal, large vocabulary": ["surprisal", large, "--texts", texts],
        "heads": ["heads", small, "--texts", texts, "--max-length", LONG],
        "patch": ["patch", small, "--pairs", pairs, "--layers", 0],
        "generate": ["generate", small, prompt, "--max-new-tokens", 8],
        "train, large vocabulary": training(scratch / "train", LARGE_VOCABULARY, LONG, _SIZES, "batch = 1"),
    }
    most = max(against_estimate(name, arguments, scratch) for name, arguments in jobs.items())
    target(f"The most GB at {LONG:,} tokens", most, MOST_GIGABYTES, at_most=True)


def estimates(scratch: Path) -> None:
    """Jobs whose memory is mostly their own, and not the libraries'."""
    model, pairs = tiny_model(scratch / "model", 50_257), inputs(scratch, 3000)[1]
    sizes, at_patterns = {"width": 256, "layers": 4, "heads": 8}, ["--site", "pattern", "--check", 1]
    jobs = {
        "heads of GPT-2": ["heads", GPT2, "--texts", inputs(scratch, 500)[0], "--max-length", 500],
        "attribution at pattern": ["patch", model, "--pairs", pairs, *at_patterns, "--method", "attribution"],
        "train": training(scratch / "plain", 2048, 4096, sizes, "batch = 3"),
        "train, rematerialised": training(
            scratch / "again", 2048, 512, sizes, "batch = 32, rematerialise = true"
        ),
    }
    for name, arguments in jobs.items():
        against_estimate(name, arguments, scratch)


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
    for part in (memory, estimates, speed):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder))
