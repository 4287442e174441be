"""Each command parses its options, calls one function and prints the result."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ... import experiments
from . import options as opt
from .allocator import return_large_buffers
from .devices import join_hosts, keep_compilations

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
    distributed: Annotated[
        bool, Option("--distributed", help="Run with the other hosts of a TPU slice or cluster job.")
    ] = False,
    coordinator: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            envvar="HEADWISE_COORDINATOR",
            help="Where process 0 listens, if JAX cannot find that out.",
        ),
    ] = None,
    processes: Annotated[
        int | None, Option(metavar="N", envvar="HEADWISE_PROCESSES", help="How many processes there are.")
    ] = None,
    process_id: Annotated[
        int | None, Option(metavar="N", envvar="HEADWISE_PROCESS_ID", help="Which this one is, from 0.")
    ] = None,
) -> None:
    """Measure how a transformer's architecture shapes what happens inside it."""
    if distributed or (coordinator, processes, process_id) != (None, None, None):
        join_hosts(coordinator, processes, process_id)


def _analyse(function: str, /, *, out: Path | None, **options: object) -> Any:
    """A command's parameters are its function's, by name."""
    keep_compilations()
    if function not in ("train", "study"):  # each of their many short steps would fault the buffers in anew
        return_large_buffers()
    result = getattr(experiments, function)(**options, out=out or True, progress=True)
    print(result.finding, end="\n\n")
    print(result.overview.head(_MAX_PRINTED_ROWS).to_string(index=False))
    if (more := len(result.overview) - _MAX_PRINTED_ROWS) > 0:
        print(f"... and {more} more rows")
    print("".join(f"\nNote: {note}" for note in result.notes))
    if result.folder:
        print(f"Report: {result.folder / 'report.html'}")
    return result


@app.command()
def redundancy(
    model: opt.Model,
    texts: opt.Texts = None,
    column: opt.Column = None,
    layers: opt.Layers = "0",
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
    mesh: opt.Mesh = None,
    out: opt.Out = None,
    overwrite: opt.Overwrite = False,
) -> None:
    """Measure how attention heads share their work at each length."""
    _analyse("redundancy", **locals())


@app.command()
def routing(
    model: opt.Model,
    texts: opt.Texts = None,
    column: opt.Column = None,
    lengths: opt.Lengths = None,
    bos: opt.Bos = True,
    revision: opt.Revision = None,
    seed: opt.Seed = 0,
    precision: opt.Precision = "highest",
    mesh: opt.Mesh = None,
    out: opt.Out = None,
    overwrite: opt.Overwrite = False,
) -> None:
    """Measure how a mixture of experts routes tokens."""
    _analyse("routing", **locals())


@app.command()
def surprisal(
    model: opt.Model,
    texts: opt.Texts = None,
    column: opt.Column = None,
    prefix_space: opt.PrefixSpace = False,
    bos: opt.Bos = True,
    window: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The most tokens read at once; it slides over longer texts.",
            show_default="the model's context",
        ),
    ] = None,
    revision: opt.Revision = None,
    seed: opt.Seed = 0,
    precision: opt.Precision = "highest",
    mesh: opt.Mesh = None,
    out: opt.Out = None,
    overwrite: opt.Overwrite = False,
) -> None:
    """Score each word's surprisal, plain and corrected for word boundaries."""
    _analyse("surprisal", **locals())


@app.command()
def garden_path(
    model: opt.Model,
    stimuli: opt.Stimuli = None,
    prefix_space: opt.PrefixSpace = False,
    bos: opt.Bos = True,
    ablate_layers: Annotated[
        str, Option(metavar="LIST", help="Layers to ablate: 0,5,11 or all or none.")
    ] = "0",
    human: Annotated[
        Path | None, Option(metavar="FILE", readable=False, help="Human effects by item, to correlate with.")
    ] = None,
    factors: opt.Factors = None,
    contrast: opt.Contrast = None,
    region: opt.Region = None,
    revision: opt.Revision = None,
    seed: opt.Seed = 0,
    precision: opt.Precision = "highest",
    mesh: opt.Mesh = None,
    out: opt.Out = None,
    overwrite: opt.Overwrite = False,
) -> None:
    """Measure the cost of reanalysis in garden-path sentences."""
    _analyse("garden_path", **locals())


@app.command()
def curvature(
    model: opt.Model,
    texts: opt.Texts = None,
    column: opt.Column = None,
    layers: opt.Layers = "all",
    planes: Annotated[int, Option(metavar="N", help="Random planes for each text.")] = 4,
    max_length: Annotated[int, Option(metavar="N", help="Cut each text to this many tokens.")] = 256,
    bos: opt.Bos = True,
    revision: opt.Revision = None,
    seed: opt.Seed = 0,
    precision: opt.Precision = "highest",
    mesh: opt.Mesh = None,
    out: opt.Out = None,
    overwrite: opt.Overwrite = False,
) -> None:
    """Measure the curvature of each layer's representations."""
    _analyse("curvature", **locals())


@app.command()
def compare(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="Hub names, each perhaps with @revision, or folders.")
    ],
    texts: opt.Texts = None,
    column: opt.Column = None,
    stimuli: opt.Stimuli = None,
    layers: opt.Layers = "0",
    lengths: opt.Lengths = None,
    prefix_space: opt.PrefixSpace = False,
    bos: opt.Bos = True,
    factors: opt.Factors = None,
    contrast: opt.Contrast = None,
    region: opt.Region = None,
    seed: opt.Seed = 0,
    precision: opt.Precision = "highest",
    mesh: opt.Mesh = None,
    out: opt.Out = None,
    overwrite: opt.Overwrite = False,
) -> None:
    """Run the processing-mode study on several models, and judge its claims."""
    if any(_analyse("compare", **locals())["models"].error):
        raise typer.Exit(1)


@app.command()
def train(
    config: Annotated[
        Path, Argument(metavar="CONFIG.toml", readable=False, help="The model, data and schedule.")
    ],
    seed: opt.ConfigSeed = None,
    precision: opt.Precision = "highest",
    mesh: opt.Mesh = None,
    out: opt.Out = None,
    overwrite: opt.Overwrite = False,
) -> None:
    """Train a model, from scratch or from a MODEL."""
    _analyse("train", **locals())


@app.command()
def study(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="kv-sharing, experts, shape or gating.")
    ] = None,
    preset: Annotated[
        str | None, Option(metavar="quick|cpu|full", help="The study's size.", show_default="quick")
    ] = None,
    config: Annotated[
        Path | None,
        Option(metavar="FILE", readable=False, help="A study in TOML; with NAME, changes to that study."),
    ] = None,
    texts: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            readable=False,
            help="Plain text to train on, or a folder of it. May be repeated.",
            show_default="a synthetic task",
        ),
    ] = None,
    held_out: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            readable=False,
            help="Plain text to evaluate on, likewise.",
            show_default="the end of the training text",
        ),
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
    revision: opt.Revision = None,
    seed: opt.ConfigSeed = None,
    precision: opt.Precision = "highest",
    mesh: opt.Mesh = None,
    out: opt.Out = None,
    overwrite: opt.Overwrite = False,
) -> None:
    """Vary one thing, train several seeds, and compare."""
    _analyse("study", **locals())


@app.command()
def convert(
    model: opt.Model,
    destination: Annotated[Path, Argument(metavar="DEST", help="A new or empty folder.")],
    format: Annotated[
        str, Option(metavar="orbax|safetensors", help="headwise's own folder, or a Hugging Face one.")
    ] = "orbax",
    kv_heads: Annotated[
        int | None,
        Option(metavar="N", help="Average neighbouring KV heads down to N, or repeat them up to N."),
    ] = None,
    revision: opt.Revision = None,
) -> None:
    """Save a model in another format."""
    saved = experiments.convert(**locals())
    print(f"Saved {saved}")
    if not (saved / "tokenizer.json").exists():
        print("Note: it has no tokenizer that headwise reads; the analyses need a tokenizer.json there.")


@app.command()
def inspect(model: opt.Model, revision: opt.Revision = None, mesh: opt.Mesh = None) -> None:
    """Print a model's architecture, size and memory need."""
    print(experiments.inspect_model(**locals()))
