"""Runs the Python examples of the README and the manual. The blocks of one page share their variables."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.hub
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run_and_print_what_their_comments_say(page, from_hub, tmp_path, monkeypatch, capsys):
    from_hub("openai-community/gpt2")
    monkeypatch.chdir(tmp_path)
    variables = {}
    for code in examples(page):
        exec(compile(code, page.name, "exec"), variables)
        printed = capsys.readouterr().out.splitlines()
        assert printed
        for promised in re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE):
            assert promised in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
