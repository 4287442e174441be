"""A public function spells out its groups of options, and is a command."""

import inspect
import pydoc
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import pytest

from headwise import experiments
from headwise.experiments.runs.commands import LOOK, Option, command, input_file


@dataclass(frozen=True)
class Shape:
    name: Annotated[str, Option("Its name.")] = "box"
    _: KW_ONLY
    width: Annotated[int, Option("Its width.")] = 2
    input_files: tuple = ()


@command(LOOK)
def draw(plan: Annotated[str, input_file("The plan.")], shape: Shape, *, colour: str = "red"):
    return plan, shape, colour


def test_callers_give_a_groups_fields_and_the_function_gets_one_value():
    assert (
        str(inspect.signature(draw))
        == "(plan: str, name: str = 'box', *, width: int = 2, colour: str = 'red')"
    )
    assert draw("a.txt", "disc", width=3) == ("a.txt", Shape("disc", width=3, input_files=["a.txt"]), "red")


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (["model"], {"layer": 0}, "unexpected keyword argument 'layer'"),
        (["model"], {"run": None}, "unexpected keyword argument 'run'"),
        (["model", None, 0], {}, "too many positional"),
        ([], {}, "missing a required argument: 'model'"),
    ],
)
def test_a_wrong_call_is_a_type_error_that_names_the_function(arguments, keywords, message):
    with pytest.raises(TypeError, match=rf"^redundancy\(\) .*{message}"):
        experiments.redundancy(*arguments, **keywords)


@pytest.mark.parametrize(
    ("name", "positional"),
    [
        ("lens", ["model", "texts"]),
        ("patch", ["model", "pairs"]),
        ("garden_path", ["model", "stimuli"]),
        ("compare", ["models", "texts", "stimuli"]),
        ("track", ["models"]),
        ("convert", ["model", "destination"]),
    ],
)
def test_only_the_model_and_the_input_are_positional(name, positional):
    parameters = inspect.signature(getattr(experiments, name)).parameters.values()
    assert [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY] == positional


def test_help_in_python_lists_the_shared_options():
    text = pydoc.render_doc(experiments.patch)
    assert all(f"{name}: " in text for name in ("foil", "sheet", "bos_token", "mesh", "out", "steps"))
