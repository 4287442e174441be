"""`headwise surprisal` against minicons, as whole processes, on 840 long sentences.

The sentences are `corpus/long_sentences.txt` under HEADWISE_TEST_DATA, or else the packaged texts.
"""

import tempfile
from pathlib import Path

import pandas as pd

from .measure import GPT2, HEADWISE, describe_machine, long_sentences, run, target
from .minicons_peer import at_its_best, compare

COUNT = 840


def main(scratch: Path) -> None:
    print(describe_machine("jax", "torch", "minicons"))
    lines = long_sentences(COUNT)
    whole, tenth = scratch / "whole.txt", scratch / "tenth.txt"
    whole.write_text("\n".join(lines), "utf-8")
    tenth.write_text("\n".join(lines[::10]), "utf-8")

    peer = at_its_best(whole, sizes=(4, 8, 16, 32), sample=64)
    ours, small = (
        run([HEADWISE, "surprisal", GPT2, "--texts", texts, "--out", scratch / texts.stem])
        for texts in (whole, tenth)
    )
    compare(peer, ours, pd.read_csv(scratch / "whole" / "texts.csv").surprisal, times=1.8)
    target("Time for ten times the input", ours.seconds / small.seconds, 11, at_most=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
