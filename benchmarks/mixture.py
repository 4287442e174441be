"""`headwise surprisal` on a pretrained mixture against transformers in float32, as whole processes.

The 40 sentences are the first of `corpus/long_sentences.txt` under HEADWISE_TEST_DATA, or else of the
packaged texts. The model takes 2.7 GB to download, and transformers needs 9 GB of memory.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import pandas as pd

from .measure import HEADWISE, Process, describe_machine, long_sentences, run, run_module, target

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
COUNT, ROUNDS = 40, 3
BATCHES = (5, 10, 20)  # that transformers tries


def main(scratch: Path) -> None:
    print(describe_machine("jax", "torch", "transformers"))
    (texts := scratch / "texts.txt").write_text("\n".join(long_sentences(COUNT)), "utf-8")

    def ours() -> Process:
        return run([HEADWISE, "surprisal", MODEL, "--texts", texts, "--out", scratch / "run", "--overwrite"])

    def peer(batch: int) -> Process:
        return run_module("transformers_peer", MODEL, texts, batch)

    ours()  # downloads the model, and brings its file into memory
    tried = {batch: peer(batch).seconds for batch in BATCHES}
    print("transformers: " + ", ".join(f"batch {batch} {each:.1f} s" for batch, each in tried.items()))
    rounds = [(peer(min(tried, key=tried.__getitem__)), ours()) for _ in range(ROUNDS)]

    gaps = (pd.read_csv(scratch / "run" / "texts.csv").surprisal - json.loads(rounds[0][0].output)).abs()
    if not (gaps < 0.01).all():
        sys.exit(f"the answers differ by {gaps.max()} bits")
    print(f"The answers agree within {gaps.max():.1g} bits a sentence.")
    seconds, gigabytes = [], []
    for name, runs in zip(("transformers", "headwise"), zip(*rounds, strict=True), strict=True):
        seconds.append(statistics.median(each.seconds for each in runs))
        gigabytes.append(max(each.gigabytes for each in runs))
        print(f"{name:<14}{''.join(f'{each.seconds:>7.1f} s' for each in runs)}{gigabytes[-1]:>7.2f} GB")
    target("Times as fast as transformers, by the medians", seconds[0] / seconds[1], 1.5)
    target("Share of its memory", gigabytes[1] / gigabytes[0], 0.5, at_most=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
