import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ALLOWED = {"models": set(), "weights": {"models"}, "metrics": {"models"}}


@pytest.mark.parametrize("package", ALLOWED)
def test_imports_run_one_way(package):
    source = "\n".join(path.read_text("utf-8") for path in (ROOT / package).rglob("*.py"))
    siblings = set(re.findall(r"from (?:\.\.+|headwise\.)(models|weights|metrics|experiments)\b", source))
    assert siblings <= ALLOWED[package]
    assert not re.findall(r"(?:import|from) (?:pandas|matplotlib|rich)\b", source)


@pytest.mark.parametrize("package", [*ALLOWED, "experiments"])
def test_what_is_public_is_in_the_manual(package):
    manual = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [
        name
        for name in import_module(f"headwise.{package}").__all__
        if not re.search(rf"`{name}\b", manual.replace("headwise.models.", ""))
    ] == []
