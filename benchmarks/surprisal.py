"""`headwise surprisal` against minicons, as whole processes, on 840 long sentences.

The sentences are `corpus/long_sentences.txt` under HEADWISE_TEST_DATA, or else the packaged texts.
"""

import os
import tempfile
from importlib.resources import files
from itertools import cycle, islice
from pathlib import Path

import pandas as pd

from .measure import GPT2, HEADWISE, describe_machine, run, target
from .minicons_peer import at_its_best, compare

COUNT = 840


def main(scratch: Path) -> None:
    print(describe_machine("jax", "torch", "minicons"))
    public = Path(os.environ.get("HEADWISE_TEST_DATA", ""), "corpus", "long_sentences.txt")
    source = public if public.exists() else files("headwise.experiments") / "data" / "texts.txt"
    lines = list(islice(cycle(source.read_text("utf-8").splitlines()), COUNT))
    if not public.exists():  # copies would be scored only once
        lines = [f"{number}. {line}" for number, line in enumerate(lines)]
    whole, tenth = scratch / "whole.txt", scratch / "tenth.txt"
    whole.write_text("\n".join(lines), "utf-8")
    tenth.write_text("\n".join(lines[::10]), "utf-8")

    peer = at_its_best(whole, sizes=(4, 8, 16, 32), sample=64)
    ours, small = (
        run([HEADWISE, "surprisal", GPT2, "--texts", texts, "--out", scratch / texts.stem])
        for texts in (whole, tenth)
    )
    print(f"The texts are those of {source.name}.")
    compare(peer, ours, pd.read_csv(scratch / "whole" / "texts.csv").surprisal, times=1.8)
    target("Time for ten times the input", ours.seconds / small.seconds, 11, at_most=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
