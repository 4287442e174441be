"""`headwise surprisal` against minicons, as whole processes, on 840 long sentences.

The sentences are `corpus/long_sentences.txt` under HEADWISE_TEST_DATA, or else the packaged texts.
"""

import json
import os
import sys
import tempfile
from importlib.resources import files
from itertools import cycle, islice
from pathlib import Path

from .measure import GPT2, HEADWISE, describe_machine, run, run_module, target, timed

BATCHES = (4, 8, 16, 32)
COUNT = 840


def minicons(texts: str, batch: str) -> None:
    """Prints each sentence's surprisal; with batch `search`, each size's seconds on a sample."""
    from minicons.scorer import IncrementalLMScorer

    scorer, lines = IncrementalLMScorer(GPT2, "cpu"), Path(texts).read_text("utf-8").splitlines()

    def score(lines: list[str], size: int) -> list[float]:
        batches = (lines[start : start + size] for start in range(0, len(lines), size))
        options = {"surprisal": True, "base_two": True, "bos_token": True}
        return [
            sum(bits for _, bits in own) for each in batches for own in scorer.token_score(each, **options)
        ]

    if batch == "search":
        score(lines[:4], 4)
        print(json.dumps({size: timed(lambda size=size: score(lines[:64], size)) for size in BATCHES}))
    else:
        print(json.dumps(score(lines, int(batch))))


def main(scratch: Path) -> None:
    import pandas as pd

    print(describe_machine("jax", "torch", "minicons"))
    public = Path(os.environ.get("HEADWISE_TEST_DATA", ""), "corpus", "long_sentences.txt")
    source = public if public.exists() else files("headwise.experiments") / "data" / "texts.txt"
    lines = list(islice(cycle(source.read_text("utf-8").splitlines()), COUNT))
    whole, tenth = scratch / "whole.txt", scratch / "tenth.txt"
    whole.write_text("\n".join(lines), "utf-8")
    tenth.write_text("\n".join(lines[::10]), "utf-8")

    seconds = json.loads(run_module("surprisal", whole, "search").output)
    batch = min(seconds, key=seconds.get)
    print(
        "minicons on 64 sentences: "
        + ", ".join(f"batch {size} {each:.1f} s" for size, each in seconds.items())
    )
    processes = {f"minicons, batch {batch}": (peer := run_module("surprisal", whole, batch))}
    for texts in (whole, tenth):
        processes[f"headwise, {texts.stem}"] = run(
            [HEADWISE, "surprisal", GPT2, "--texts", texts, "--out", scratch / texts.stem]
        )
    gap = (
        (pd.read_csv(scratch / "whole" / "texts.csv").surprisal - json.loads(peer.output))
        .abs()
        .max(skipna=False)
    )
    if not gap < 0.01:
        sys.exit(f"the answers differ by {gap} bits")
    print(f"The answers agree within {gap:.1g} bits a sentence, on {source.name}.")
    for name, process in processes.items():
        print(f"{name:<24}{process.seconds:>7.1f} s{process.gigabytes:>7.2f} GB")
    ours = processes["headwise, whole"].seconds
    target("Times as fast as minicons", peer.seconds / ours, 1.8)
    target("Time for ten times the input", ours / processes["headwise, tenth"].seconds, 11, at_most=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        minicons(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
