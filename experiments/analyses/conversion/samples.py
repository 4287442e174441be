"""The held-out samples that go with a model into its new folder."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from ..corpus import SAMPLE_FILES, SCORED_FILE, TEXTS_FILE, own_samples


def copy_samples(model: object, folder: Path, unseen: Sequence[str] | None) -> None:
    """After a fit on the first of the model's held-out texts, only the `unseen` last ones stay held out."""
    for name in SAMPLE_FILES:
        if sample := own_samples(model, name):
            shutil.copyfile(sample, folder / name)
    if unseen is None:
        return
    (folder / TEXTS_FILE).write_text("".join(f"{text}\n" for text in unseen), "utf-8")
    if (file := folder / SCORED_FILE).exists():
        rows = json.loads(file.read_text("utf-8"))
        file.write_text(json.dumps({key: each[-len(unseen) :] for key, each in rows.items()}), "utf-8")


def unseen_note(count: int) -> str:
    return (
        "The fit used the first half of the model's held-out texts, so the new folder has only the other "
        f"{count:,}. To compare the two models, give both its {TEXTS_FILE} as --texts."
    )
