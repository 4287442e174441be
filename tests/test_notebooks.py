"""The example notebooks run in a real kernel, and are stored without outputs."""

import nbclient
import nbformat
import pytest
from manual_commands import ROOT

EXAMPLES = ROOT / "examples"


def shown(name, folder):
    """Runs a notebook, and returns what each of its code cells showed, by kind of output."""
    notebook = nbformat.read(EXAMPLES / name, 4)
    options = {"kernel_name": "python3", "timeout": 900, "resources": {"metadata": {"path": folder}}}
    nbclient.NotebookClient(notebook, **options).execute()
    return [
        {
            "stdout": "".join(each.text for each in cell.outputs if each.get("name") == "stdout"),
            **{kind: content for each in cell.outputs for kind, content in each.get("data", {}).items()},
        }
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


def test_they_are_stored_without_outputs():
    notebooks = [nbformat.read(path, 4) for path in EXAMPLES.glob("*.ipynb")]
    assert len(notebooks) == 2
    for notebook in notebooks:
        nbformat.validate(notebook)
        assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.hub
def test_looking_inside_a_model(from_hub, tmp_path):
    from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat, probe, steering, _, _, _, patched, styled = shown("look_inside.ipynb", tmp_path)
    assert chat["stdout"].startswith("The capital of France is Paris.")
    assert probe["stdout"].strip() == "[True, False]"
    assert ["waters" in line for line in steering["stdout"].splitlines()[:2]] == [False, True]
    assert all(part in patched["text/html"] for part in ("of layers 20-27", "<table", "data:image/png"))
    assert "image/png" in styled


@pytest.mark.slow
def test_testing_an_idea(tmp_path):
    _, result, differences, model = shown("test_an_idea.ipynb", tmp_path)
    assert all(part in result["text/html"] for part in ("held-out loss", "<table", "data:image/png"))
    assert "squared" in differences["text/plain"]
    assert model["text/plain"].startswith("Decoder of")
