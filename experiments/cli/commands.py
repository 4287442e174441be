"""Each command parses its options, calls one function and prints the result."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from . import options as opt

if TYPE_CHECKING:
    from ..result import Result

_MAX_PRINTED_ROWS = 40

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"headwise {version('headwise')}")
        raise typer.Exit


@app.callback()
def headwise(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Measure how a transformer's architecture shapes what happens inside it."""


def _show(result: "Result") -> None:
    print(result.finding, end="\n\n")
    print(result.overview.head(_MAX_PRINTED_ROWS).to_string(index=False))
    if (more := len(result.overview) - _MAX_PRINTED_ROWS) > 0:
        print(f"... and {more} more rows")
    print("".join(f"\nNote: {note}" for note in result.notes))
    if result.folder:
        print(f"Report: {result.folder / 'report.html'}")


@app.command()
def redundancy(
    model: opt.Model,
    texts: opt.Texts = None,
    column: opt.Column = None,
    layers: Annotated[str, Option(metavar="LIST", help="Layers to ablate: 0,5,11 or 0-3 or all.")] = "0",
    lengths: opt.Lengths = None,
    site: Annotated[str, Option(metavar="LIST", help="Of head, kv-group and channels.")] = "head,channels",
    replace: Annotated[str, Option(metavar="zero|mean|resample", help="What stands in for a unit.")] = "zero",
    bos: opt.Bos = True,
    baselines: Annotated[
        str | None, Option(metavar="LIST", help="Of untrained and shuffled. Each repeats the sweep.")
    ] = None,
    revision: opt.Revision = None,
    seed: opt.Seed = 0,
    precision: opt.Precision = "highest",
    out: opt.Out = None,
    overwrite: opt.Overwrite = False,
) -> None:
    """Measure how attention heads share their work at each length."""
    from ..analyses.redundancy import redundancy

    result = redundancy(
        model,
        texts,
        column=column,
        layers=layers,
        lengths=lengths,
        site=site,
        replace=replace,
        bos=bos,
        baselines=baselines or (),
        revision=revision,
        seed=seed,
        precision=precision,
        out=out or True,
        overwrite=overwrite,
        progress=True,
    )
    _show(result)


@app.command()
def inspect(model: opt.Model, revision: opt.Revision = None) -> None:
    """Print a model's architecture, size and memory need."""
    from ..analyses.inspection import inspect_model

    print(inspect_model(model, revision=revision))
