"""The layout of `--help`: commands grouped by task, and options by what they are about."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

LOOK = "Look inside a model"
SCORE = "Score sentences"
TEST = "Test an architecture idea"
FILES = "Handle model files"

_OWN = "Options"
_INPUT = "texts column sheet encoding pairs stimuli human held_out minimal_pairs"
_COLUMNS = "group position allow_gaps good bad good_line paradigm types factors contrast region"
_PAIR_COLUMNS = "clean corrupted answer foil answer_ids"
_OPTION_GROUPS = {
    "Input": [*_INPUT.split(), *_COLUMNS.split(), *_PAIR_COLUMNS.split()],
    "Tokens": ["bos", "bos_token", "literal", "prefix_space", "answer_space", "tokenizer"],
    "Output": ["out", "overwrite", "tensorboard"],
    "Model and devices": ["revision", "code", "precision", "mesh", "parallel", "device_memory"],
    "Several machines": ["distributed", "coordinator", "processes", "process_id"],
}


def _write_options(command: TyperCommand | TyperGroup, context: Any, formatter: Any) -> None:
    groups: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Arguments", _OWN, *_OPTION_GROUPS)}
    for parameter in command.get_params(context):
        title = next((title for title, names in _OPTION_GROUPS.items() if parameter.name in names), _OWN)
        if record := parameter.get_help_record(context):
            groups["Arguments" if parameter.param_type_name == "argument" else title].append(record)
    _write_groups(groups, formatter)


def _write_groups(groups: dict[str, list[tuple[str, str]]], formatter: Any) -> None:
    for title, rows in groups.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows)


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Names the options that take input files in the usage line, which every wrong command line gets."""
        inputs = [each for each in self.params if each.metavar == "FILE" and each.name != "code"]
        return [*super().collect_usage_pieces(ctx), *(f"[{each.opts[0]} FILE]" for each in inputs)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_options(self, ctx, formatter)


class Commands(TyperGroup):
    """Lists each command under its task, with the whole first paragraph of its help."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        tasks: dict[str, list[tuple[str, str]]] = {task: [] for task in (LOOK, SCORE, TEST, FILES)}
        for name, command in self.commands.items():
            tasks[vars(command)["rich_help_panel"]].append((name, (command.help or "").split("\n\n")[0]))
        _write_groups(tasks, formatter)
        _write_options(self, ctx, formatter)
