"""The measure of retrieval: accuracy by length and depth, each head's score, and the check of those heads."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ....metrics.reading.recall import Recalled, attending_heads, recall_scores
from ....metrics.statistics.intervals import mean_draws, mean_with_interval, share_interval
from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ....models.errors import naming
from ...report.section import Section
from ...runs.stages import Measured, run_metric
from ..measure import SHARE, Arms, Label, Material, Measure, Reading
from .tasks import TASKS, Suite, Tasks

REMOVED = ("none", "retrieval", "random")
_LONGEST, _DEPTHS, _SAMPLES = 512, (0.0, 0.5, 1.0), 8  # of the measure


def accuracies(suite: Suite, right: np.ndarray) -> pd.DataFrame:
    """Returns a row for each text, with its `accuracy` over so many `trials`. A passkey is one trial."""
    is_key, answers = suite.rows.task == "passkey", [text.answer for text in suite.texts]
    return suite.rows.assign(
        accuracy=np.where(is_key, right == 1, right), trials=np.where(is_key, 1, answers)
    )


def summary(texts: pd.DataFrame, by: Sequence[str], seed: int) -> pd.DataFrame:
    """Each interval holds Wilson's over the trials; and, where a text has several, that over the texts."""
    rows = []
    for key, group in texts.groupby(list(by), sort=False):
        low, high = share_interval(round(group.accuracy @ group.trials), int(group.trials.sum()))
        if (group.trials > 1).any():
            ends = mean_with_interval(group[["accuracy"]].to_numpy(), seed)[2:]
            low, high = np.minimum(low, ends[0][0]), np.maximum(high, ends[1][0])
        rows.append((*key, group.accuracy.mean(), low, high, len(group)))
    return pd.DataFrame(rows, columns=[*by, "accuracy", "ci_low", "ci_high", "texts"])


def measure_retrieval(
    model: Measured, suite: Suite, *, bos: int | None, seed: int
) -> dict[str, pd.DataFrame]:
    """Returns the tables `retrieval`, `heads` and `texts`."""
    right, scores = Recalled(*run_metric(model, "recall", recall_scores, suite.texts, bos=bos))
    texts, heads = (
        accuracies(suite, right),
        pd.DataFrame(attending_heads(model.config), columns=["layer", "head"]),
    )
    if len(heads):
        _, heads["retrieval"], heads["ci_low"], heads["ci_high"] = mean_with_interval(scores, seed)
        for task in texts.task.unique():
            heads[f"retrieval_{task}"] = scores[texts.task == task].mean(0)
    else:
        heads["retrieval"] = np.nan
    return {"retrieval": summary(texts, ["task", "length", "depth"], seed), "heads": heads, "texts": texts}


def check_heads(
    model: Measured, suite: Suite, heads: pd.DataFrame, count: int, *, bos: int | None, seed: int
) -> pd.DataFrame:
    """Returns the table `ablation`: the accuracy without the `count` best heads, and without as many others.

    Each text has its own draw of the others, so their interval covers that chance too.
    """
    rng, order = np.random.default_rng(seed), np.argsort(-heads.retrieval.to_numpy(), kind="stable")
    zeroed = np.zeros((len(REMOVED), len(suite.texts), len(heads)), bool)
    zeroed[1][:, order[:count]] = True
    for row in zeroed[2]:
        row[rng.choice(order[count:], count, replace=False)] = True
    right, _ = run_metric(
        model, "ablating", recall_scores, suite.texts * len(REMOVED), bos=bos, zeroed=np.vstack(list(zeroed))
    )
    by_kind = {name: accuracies(suite, each) for name, each in zip(REMOVED, np.split(right, 3), strict=True)}
    texts = pd.concat([each.assign(removed=name) for name, each in by_kind.items()])
    table = summary(texts, ["task", "length", "removed"], seed).sort_values("task", kind="stable")
    table.insert(3, "heads", np.where(table.removed == "none", 0, count))
    gaps = by_kind["retrieval"].accuracy - by_kind["random"].accuracy
    for task, of_task in gaps.groupby(suite.rows.task):
        estimate = np.ravel(mean_with_interval(of_task.to_numpy()[:, None], seed)[1:])
        is_row = (table.task == task) & (table.removed == "retrieval")
        table.loc[is_row, ["against_random", "against_random_low", "against_random_high"]] = estimate
    return table.reset_index(drop=True)


def _suite(config: ModelConfig, material: Material) -> Suite:
    """Has every task that the model allows, and refuses one that allows none."""
    tasks, length = (
        Tasks(material.corpus.tokenizer, material.sequences.ravel()),
        min(config.context, _LONGEST),
    )
    with naming("the measure retrieval"):
        return tasks.draw(tasks.possible(length) or TASKS, [length], _DEPTHS, _SAMPLES, material.seed)


def _read(model: Decoder, material: Material) -> Reading:
    suite = _suite(model.config, material)
    tables = measure_retrieval(model, suite, bos=material.corpus.bos, seed=material.seed)
    by_text = {f"{task}_accuracy": rows.accuracy.to_numpy() for task, rows in tables["texts"].groupby("task")}
    return Reading(
        {name: values.mean() for name, values in by_text.items()}
        | {"best_retrieval": tables["heads"].retrieval.max()},
        {"retrieval": tables["retrieval"], "retrieval_heads": tables["heads"]},
        {name: mean_draws(values, material.seed).tolist() for name, values in by_text.items()},
    )


def _sections(arms: Arms) -> list[Section]:
    rows = arms.tables["retrieval"]
    where = f"It stands at the start, in the middle or at the end of up to {rows['length'].max():,} tokens."
    words = {
        "copy": ("Copying", f"The share of a run of random tokens that the model copies. {where}"),
        "passkey": ("Passkeys", f"The share of five-digit keys that the model recalls. {where}"),
    }
    return [arms.between(f"{task}_accuracy", *words[task]) for task in rows.task.unique()]


_LABELS = {
    "copy_accuracy": Label("copying accuracy", "share", SHARE, better=1, in_table=True, in_finding=True),
    "passkey_accuracy": Label("passkeys recalled", "share", SHARE, better=1, in_table=True),
    "best_retrieval": Label("best retrieval score of a head", "share", SHARE),
}
MEASURE = Measure("retrieval", _read, _suite, _LABELS, _sections)
