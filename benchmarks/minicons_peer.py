"""minicons as a whole process that sums each sentence's surprisal, at the batch size that suits it best."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from .measure import GPT2, Process, run_module, target, timed


def at_its_best(texts: Path, *, sizes: Sequence[int], sample: int) -> Process:
    """Tries the batch `sizes` on the first `sample` lines of `texts`, and scores all with the fastest."""
    seconds = json.loads(run_module("minicons_peer", texts, sample, *sizes).output)
    print(
        f"minicons on {sample} sentences: "
        + ", ".join(f"batch {size} {each:.1f} s" for size, each in seconds.items())
    )
    return run_module("minicons_peer", texts, "all", min(seconds, key=seconds.get))


def compare(peer: Process, ours: Process, surprisals: Iterable[float], *, times: float) -> None:
    """Checks that headwise's `surprisals` are the peer's, and prints both sides' time and memory."""
    gaps = [abs(one - other) for one, other in zip(surprisals, json.loads(peer.output), strict=True)]
    if not all(gap < 0.01 for gap in gaps):
        sys.exit(f"the answers differ by {max(gaps)} bits")
    print(f"The answers agree within {max(gaps):.1g} bits a sentence.")
    for name, process in {"minicons": peer, "headwise": ours}.items():
        print(f"{name:<12}{process.seconds:>7.1f} s{process.gigabytes:>7.2f} GB")
    target("Times as fast as minicons", peer.seconds / ours.seconds, times)


def _main(texts: str, sample: str, *sizes: str) -> None:
    """Prints each sentence's surprisal; or for a sample, each batch size's seconds."""
    from minicons.scorer import IncrementalLMScorer

    scorer, lines = IncrementalLMScorer(GPT2, "cpu"), Path(texts).read_text("utf-8").splitlines()

    def score(lines: list[str], size: str) -> list[float]:
        batches = (lines[start : start + int(size)] for start in range(0, len(lines), int(size)))
        options = {"surprisal": True, "base_two": True, "bos_token": True}
        return [
            sum(bits for _, bits in text) for each in batches for text in scorer.token_score(each, **options)
        ]

    if sample == "all":
        print(json.dumps(score(lines, sizes[0])))
    else:
        score(lines[:4], "4")
        print(
            json.dumps({size: timed(lambda size=size: score(lines[: int(sample)], size)) for size in sizes})
        )


if __name__ == "__main__":
    _main(*sys.argv[1:])
