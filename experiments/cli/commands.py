"""The Typer app, and what its commands share. Each command is declared in the `cli.py` of its folder."""

import ast
import inspect
from collections.abc import Callable
from importlib import import_module
from importlib.resources import files
from typing import Annotated, Any

import typer
from typer import Option

from ... import experiments
from . import options as opt
from .allocator import return_large_buffers
from .devices import join_hosts, keep_compilations
from .help import Command, Commands

app = typer.Typer(
    cls=Commands,
    epilog="Try “headwise heads openai-community/gpt2”. For a command's options: headwise COMMAND --help",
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
        bool,
        Option("--distributed", help="Run together with the other machines of a TPU slice or cluster job."),
    ] = False,
    coordinator: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            envvar="HEADWISE_COORDINATOR",
            help="The address of the first process, if JAX cannot find it out.",
        ),
    ] = None,
    processes: Annotated[
        int | None, Option(metavar="N", envvar="HEADWISE_PROCESSES", help="How many processes run together.")
    ] = None,
    process_id: Annotated[
        int | None,
        Option(metavar="N", envvar="HEADWISE_PROCESS_ID", help="The number of this process, from 0."),
    ] = None,
) -> None:
    """Look inside a language model, score sentences with it, or test an idea for its architecture.

    Most commands print a finding, and write CSV tables and a report to a folder under runs/.
    """
    if distributed or (coordinator, processes, process_id) != (None, None, None):
        join_hosts(coordinator, processes, process_id)


def import_commands() -> None:
    """Imports the `cli.py` beside each function that `experiments/__init__.pyi` lists, in its order."""
    for line in ast.parse((files(experiments) / "__init__.pyi").read_text("utf-8")).body:
        if isinstance(line, ast.ImportFrom) and line.names[0].name.islower():
            import_module(f".{str(line.module).rpartition('.')[0]}.cli", experiments.__name__)


def _run_options(
    code: opt.Code = None,
    seed: opt.Seed = 0,
    precision: opt.Precision = "highest",
    mesh: opt.Mesh = None,
    out: opt.Out = None,
    overwrite: opt.Overwrite = False,
) -> None:
    """Declares the options that every command with a run folder has, after its own."""


def _token_options(
    bos_token: opt.BosToken = None, literal: opt.Literal = False, tokenizer: opt.Tokenizer = None
) -> None:
    """Declares those of a command that reads texts with a given model."""


def plain_command(
    task: str, name: str | None = None, description: str | None = None
) -> Callable[[Callable[..., None]], Any]:
    """Makes a command of a function. `--help` lists it under `task`."""
    return app.command(name, cls=Command, help=description, rich_help_panel=task)


def run_command(
    task: str, *, has_short_steps: bool = False, has_failed: Callable[[Any], bool] = lambda _: False
) -> Callable[[Callable[..., None]], None]:
    """Makes a command of a declaration: its parameters are the options, and its docstring is the help.

    The command calls the function of that name in `headwise.experiments`, and prints the result.
    """

    def register(declaration: Callable[..., None]) -> None:
        def command(**options: Any) -> None:
            keep_compilations()
            if not has_short_steps:  # each of many short steps would fault the buffers in anew
                return_large_buffers()
            options |= {"out": options["out"] or True, "progress": True}
            print(result := getattr(experiments, declaration.__name__)(**options))
            if has_failed(result):
                raise typer.Exit(1)

        declared, shared = (inspect.signature(each).parameters for each in (declaration, _run_options))
        if declared.keys() & {"model", "models"}:
            shared = {**inspect.signature(_token_options).parameters, **shared}
        parameters = [*declared.values(), *(shared[name] for name in shared if name not in declared)]
        vars(command)["__signature__"] = inspect.Signature(parameters)
        plain_command(task, declaration.__name__.replace("_", "-"), declaration.__doc__)(command)

    return register
