"""`headwise minimal-pairs` against minicons, as whole processes, on 1,000 pairs.

They are made from a pattern, as BLiMP's are: the verb agrees with the subject, or else with a nearer noun.
"""

import json
import random
import tempfile
from pathlib import Path

import pandas as pd

from .measure import GPT2, HEADWISE, describe_machine, run
from .minicons_peer import at_its_best, compare

COUNT = 1000
_NOUNS = (
    "actor artist baker banker barber captain clerk cook cousin dancer doctor driver editor farmer guard "
    "guest hunter judge lawyer manager nurse officer painter pilot poet sailor senator singer soldier "
    "student teacher tourist waiter worker writer"
)
_ADJECTIVES = (
    "angry brave calm clever famous gentle happy honest lazy loud old polite quiet rich tall tired young"
)
_PREPOSITIONS = "behind beside near with"
_VERBS = "admire blame call follow greet help hire invite like meet need question remember thank trust visit"


def make_pairs() -> list[dict[str, str]]:
    rng, pairs = random.Random(0), {}
    while len(pairs) < COUNT:
        subject, nearer, target = rng.sample(_NOUNS.split(), 3)
        verb, is_plural = rng.choice(_VERBS.split()), rng.random() < 0.5
        subject, nearer = (f"{subject}s", nearer) if is_plural else (subject, f"{nearer}s")
        # Some phrases have an adjective, so that the lengths vary as they do in BLiMP.
        first, second, third = (rng.choice(["", f"{rng.choice(_ADJECTIVES.split())} "]) for _ in range(3))
        opening = f"The {first}{subject} {rng.choice(_PREPOSITIONS.split())} the {second}{nearer}"
        good, bad = (verb, f"{verb}s") if is_plural else (f"{verb}s", verb)
        pairs[f"{opening} {good} the {third}{target}."] = f"{opening} {bad} the {third}{target}."
    return [{"sentence_good": good, "sentence_bad": bad} for good, bad in pairs.items()]


def main(scratch: Path) -> None:
    print(describe_machine("jax", "torch", "minicons"))
    pairs, table, lines = make_pairs(), scratch / "pairs.jsonl", scratch / "sentences.txt"
    table.write_text("\n".join(map(json.dumps, pairs)), "utf-8")
    lines.write_text("\n".join(sentence for pair in pairs for sentence in pair.values()), "utf-8")

    peer = at_its_best(lines, sizes=(8, 16, 32, 64, 128), sample=256)
    ours = run([HEADWISE, "minimal-pairs", GPT2, "--pairs", table, "--out", scratch / "run"])
    items = pd.read_csv(scratch / "run" / "items.csv")
    print(f"A sentence has {items.good_tokens.mean():.1f} tokens on average.")
    compare(peer, ours, items[["good_surprisal", "bad_surprisal"]].to_numpy().ravel(), times=2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
