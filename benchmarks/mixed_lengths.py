"""Whether a file of many short texts and one long one costs more than the two apart.

The model is tiny and has random weights, so that the cost of attention across a row stands out.
"""

import tempfile
from importlib.resources import files
from pathlib import Path

import numpy as np
from flax import nnx

from headwise.models import Decoder, ModelConfig
from headwise.weights import load_tokenizer, save_model

from .measure import GPT2, HEADWISE, Process, describe_machine, run, target

SHORT_TEXTS, SHORT_WORDS, LONG_TOKENS = 10_000, 6, 4000


def main(scratch: Path) -> None:
    print(describe_machine("jax"))
    tokenizer = load_tokenizer(GPT2)
    config = ModelConfig(
        vocab_size=tokenizer.config.vocab_size,
        bos_token=tokenizer.bos,
        context=4096,
        width=32,
        layers=2,
        heads=4,
        kv_heads=4,
        head_size=8,
        ffn_width=128,
    )
    model = save_model(Decoder(config, rngs=nnx.Rngs(0)), scratch / "model", tokenizer=tokenizer)
    words = (files("headwise.experiments") / "data" / "texts.txt").read_text("utf-8").split()
    rng = np.random.default_rng(0)
    short = [" ".join(row) for row in rng.choice(words, (SHORT_TEXTS, SHORT_WORDS))]
    tokens = tokenizer.encode(" ".join(rng.choice(words, LONG_TOKENS)), bos=False)
    long = [tokenizer.decode(tokens[:LONG_TOKENS])]

    def measure(name: str, texts: list[str]) -> Process:
        file = scratch / f"{name}.txt"
        file.write_text("\n".join(texts), "utf-8")
        process = run([HEADWISE, "surprisal", model, "--texts", file, "--out", scratch / name])
        print(f"{name:<12}{process.seconds:>7.1f} s{process.gigabytes:>7.2f} GB")
        return process

    apart, mixed = [measure("short", short), measure("long", long)], measure("mixed", short + long)
    seconds, gigabytes = sum(each.seconds for each in apart), max(each.gigabytes for each in apart)
    target("Time over the sum of the two", mixed.seconds / seconds, 1.2, at_most=True)
    target("Memory over the larger of the two", mixed.gigabytes / gigabytes, 1.2, at_most=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
