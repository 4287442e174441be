import ast
import re
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ALLOWED = {"models": set(), "weights": {"models"}, "metrics": {"models"}}
ORDERS = {
    "experiments": ["cli", "papers", "studies", "training", "analyses", "runs", "report", "inputs"],
    "metrics": ["causal", "reading", "statistics", "engine"],
}


def imported(path):
    """The absolute, dotted name of everything that a file imports."""
    package = ".".join(["headwise", *path.relative_to(ROOT).parts[:-1]])
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{each.name}" for each in node.names)


@pytest.mark.parametrize("package", ALLOWED)
def test_imports_run_one_way(package):
    names = [name.split(".") for path in (ROOT / package).rglob("*.py") for name in imported(path)]
    assert {name[1] for name in names if name[0] == "headwise"} == ALLOWED[package] | {package}
    assert not {name[0] for name in names} & {"pandas", "matplotlib", "rich"}


@pytest.mark.parametrize("package", ORDERS)
def test_each_folder_imports_only_from_those_after_it(package):
    order = ORDERS[package]
    assert {path.parent.name for path in (ROOT / package).glob("*/__init__.py")} == set(order)
    backwards = [
        f"{path.relative_to(ROOT)} imports {name}"
        for place, folder in enumerate(order)
        for path in (ROOT / package / folder).rglob("*.py")
        for name in imported(path)
        if name.split(".")[:3] in (["headwise", package, earlier] for earlier in order[:place])
    ]
    assert backwards == []


@pytest.mark.parametrize("package", [*ALLOWED, "experiments"])
def test_what_is_public_is_in_the_manual(package):
    manual = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [
        name
        for name in import_module(f"headwise.{package}").__all__
        if not re.search(rf"`{name}\b", manual.replace("headwise.models.", ""))
    ] == []
