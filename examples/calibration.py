"""How often a study calls two arms different, over many studies of tiny models that are really trained.

The arms of the first studies differ only in their random draws. In the others, one arm also trains for a
quarter fewer steps. The stopping rule is on. So little training does not learn the task, so the bar for that
is lifted. It takes about half an hour of one core.
"""

import tempfile

import pandas as pd
from scipy import stats

from headwise.experiments import study

CONFIG = {
    "model": {"width": 8, "layers": 1, "heads": 2},
    # No pairs are scored, so training draws from the whole grammar.
    "data": {"task": "grammar", "length": 12, "samples": 16, "target_accuracy": 0.0, "strict_split": False},
    "training": {"steps": 40, "batch": 8, "learning_rate": 0.02, "evaluate_every": 40},
    "half_width": 0.2,
    "max_seeds": 40,
}
OTHER_ARM = {"chance": {"draws": 1}, "planted": {"draws": 1, "training": {"steps": 30}}}
STUDIES = {"chance": 200, "planted": 20}


def comparison(kind: str, number: int) -> pd.Series:
    """Runs one study, on seeds that no other of its kind has."""
    config = CONFIG | {"arms": {"baseline": {}, kind: OTHER_ARM[kind]}}
    with tempfile.TemporaryDirectory() as folder:
        result = study(config=config, seed=number * CONFIG["max_seeds"], parallel=1, out=folder)
    return result["differences"].query("primary").iloc[0]


if __name__ == "__main__":
    for kind, count in STUDIES.items():
        rows = pd.DataFrame(comparison(kind, number) for number in range(count))
        found = sum(rows.verdict == "different")
        low, high = stats.binomtest(found, count).proportion_ci()
        print(
            f"{kind}: different in {found} of {count} studies [{low:.1%}, {high:.1%}], with {rows.n.min()} "
            f"to {rows.n.max()} seeds. The mean difference is {rows.difference.mean():.3f} bits.",
            flush=True,
        )
