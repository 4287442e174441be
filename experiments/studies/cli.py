"""The options of `headwise study`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..cli import options as opt
from ..cli.commands import run_command

_OR_MORE = "or a folder of it. May be repeated."


@run_command(has_short_steps=True)
def study(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="kv-sharing, experts, shape or gating.")
    ] = None,
    preset: Annotated[
        str | None,
        Option(
            metavar="quick|cpu|verdict|full",
            help="The study's size. gating has no verdict.",
            show_default="quick",
        ),
    ] = None,
    config: Annotated[
        Path | None, opt.input_file("A study in TOML; with NAME, changes to that study.")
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
            help="For kv-sharing: pool this model's KV heads instead of training from scratch.",
        ),
    ] = None,
    uptrain: Annotated[
        int, Option(metavar="STEPS", help="Train every pooled arm, and the unpooled control, this long.")
    ] = 0,
    distil: Annotated[
        bool,
        Option("--distil", help="Uptrain towards the unmerged model's predictions, not the text's tokens."),
    ] = False,
    kv_method: opt.KvMethod = "mean",
    max_tokens: opt.MaxTokens = 8192,
    revision: opt.Revision = None,
    parallel: Annotated[
        int | None,
        Option(
            metavar="N",
            help="How many runs train at once: as processes on a CPU, or in one step on an accelerator.",
            show_default="as many as pay",
        ),
    ] = None,
    tensorboard: opt.TensorBoard = None,
    seed: opt.ConfigSeed = None,
) -> None:
    """Vary one thing, train several seeds, and compare."""
