"""The options of `headwise study`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..cli import options as opt
from ..cli.commands import run_command
from ..cli.help import TEST

_OR_MORE = "or a folder of it. May be repeated."


@run_command(TEST, has_short_steps=True)
def study(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="A built-in study: kv-sharing, experts, shape or gating.")
    ] = None,
    preset: Annotated[
        str | None,
        Option(
            metavar="quick|cpu|verdict|full",
            help="A built-in study's size: quick only shows that it runs, cpu has small models, verdict has "
            "seeds enough to decide (not for gating), and full needs accelerators.",
            show_default="quick",
        ),
    ] = None,
    config: Annotated[
        Path | None,
        opt.input_file("A TOML file that describes your own study; or, with NAME, your changes to that one."),
    ] = None,
    texts: Annotated[
        list[Path] | None, opt.input_file(f"Plain text to train on, {_OR_MORE}", "a synthetic task")
    ] = None,
    held_out: Annotated[
        list[Path] | None,
        opt.input_file(f"Plain text to evaluate on, {_OR_MORE}", "the end of the training text"),
    ] = None,
    pool: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="For kv-sharing: merge this model's key-value (KV) heads, instead of training from scratch.",
        ),
    ] = None,
    uptrain: Annotated[
        int,
        Option(
            metavar="STEPS",
            help="With --pool: then train each merged model, and the unmerged one, for this many steps.",
        ),
    ] = 0,
    distil: Annotated[
        bool,
        Option(
            "--distil", help="With --uptrain: learn the unmerged model's predictions, not the text's tokens."
        ),
    ] = False,
    kv_method: opt.KvMethod = "mean",
    max_tokens: opt.MaxTokens = 8192,
    revision: opt.Revision = None,
    parallel: Annotated[
        int | None,
        Option(
            metavar="N",
            help="How many runs train at once: as processes on a CPU, or in one step on an accelerator.",
            show_default="as many as make it faster",
        ),
    ] = None,
    tensorboard: opt.TensorBoard = None,
    seed: opt.ConfigSeed = None,
) -> None:
    """Train variants of a model over several seeds, and test whether they differ.

    Each variant is an arm. Name a built-in study, or describe your own with --config.
    """
