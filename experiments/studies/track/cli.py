"""The options of `headwise track`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ...cli import options as opt
from ...cli.commands import run_command
from ...cli.help import TEST


@run_command(TEST)
def track(
    models: Annotated[
        list[str],
        Argument(
            metavar="RUN|MODEL@REV...",
            help="The folder of a training run; or checkpoints, such as EleutherAI/pythia-160m@step1000.",
        ),
    ],
    measures: Annotated[
        str,
        Option(
            metavar="LIST",
            help="What to measure beside the loss: heads, routing, cooperation, redundancy, first_token, "
            "garden_path, minimal_pairs, endings, or functions from --code.",
        ),
    ] = "heads,routing",
    texts: opt.Texts = None,
    column: opt.Column = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    lengths: opt.Lengths = None,
    ablate_layer: Annotated[
        int, Option(metavar="N", help="The layer whose heads cooperation and redundancy remove.")
    ] = 0,
    minimal_pairs: Annotated[
        Path | None,
        opt.input_file(
            "Good and bad sentences for the measure minimal_pairs.", "the model's own, or packaged ones"
        ),
    ] = None,
) -> None:
    """Follow measures through training, from one checkpoint to the next."""
