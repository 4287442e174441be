"""What the default merge of KV heads costs in perplexity and in recall, and which retrieval heads survive.

Usage: python merging_cost.py MODEL HELD_OUT.txt KV_HEADS...

A whole number of KV heads holds in every layer. A share, such as 0.25, has them chosen by layer.
"""

import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from headwise.experiments import convert, retrieval
from headwise.metrics import token_surprisals
from headwise.weights import load_model, load_tokenizer

WINDOWS, LENGTH = 6, 1024  # with BOS, from evenly spread places
RETRIEVES_ABOVE = 0.1


def measured(name: str, held_out: str) -> tuple[np.ndarray, pd.Series]:
    """Prints the model's recall. Returns each window's loss, and each head's retrieval score."""
    tokenizer = load_tokenizer(name)
    tokens = tokenizer.encode(Path(held_out).read_text("utf-8"), bos=False)
    starts = np.linspace(0, len(tokens), WINDOWS + 2, dtype=int)[1:-1]
    windows = [tokens[start : start + LENGTH - 1] for start in starts]
    losses = [each.tokens.mean() for each in token_surprisals(load_model(name), windows, bos=tokenizer.bos)]
    # At 100 tokens the two runs are neighbours, and at 500 there are 400 between them.
    result = retrieval(name, held_out, lengths=[100, 500], depths=0, samples=12, ablate=0, seed=1)
    print(f"Perplexity {2 ** np.mean(losses):.1f}\n{result['retrieval'].round(3).to_string(index=False)}")
    return np.array(losses), result["heads"].set_index(["layer", "head"]).retrieval


def main(name: str, held_out: str, *counts: str) -> None:
    print(f"{name}, intact")
    intact, scores = measured(name, held_out)
    heads = scores.index[scores > RETRIEVES_ABOVE]
    print(f"{len(heads)} retrieval heads, with a mean score of {scores[heads].mean():.2f}")
    for count in counts:
        with TemporaryDirectory() as folder:
            began = time.monotonic()
            size = {"kv_heads": int(count)} if count.isdecimal() else {"kv_budget": float(count)}
            record = json.loads((convert(name, folder, **size) / "kv-merge.json").read_text())
            print(f"\n{record['kv_heads']} KV heads, converted in {time.monotonic() - began:.0f} s")
            losses, merged = measured(folder, held_out)
        draws = np.random.default_rng(0).integers(WINDOWS, size=(2000, WINDOWS))
        low, high = 2 ** np.percentile((losses - intact)[draws].mean(1), [2.5, 97.5])
        print(f"Perplexity over the intact one: {2 ** (losses - intact).mean():.3f} [{low:.3f}, {high:.3f}]")
        merged.index = pd.MultiIndex.from_tuples(
            [(at, record["former_heads"][at][head]) for at, head in merged.index]
        )
        kept = merged[heads] > RETRIEVES_ABOVE
        print(f"{kept.sum()} of those heads still retrieve; their mean score is {merged[heads].mean():.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
