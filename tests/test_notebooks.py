"""The notebooks. `pytest -m notebooks` runs them."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def kinds_shown(notebook):
    outputs = ([output for output in cell.get("outputs", []) if "data" in output] for cell in notebook.cells)
    return [[sorted(output.data) for output in cell] for cell in outputs]


@pytest.mark.notebooks
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_what_is_stored(path, tmp_path):
    stored, fresh = (nbformat.read(path, 4) for _ in range(2))
    NotebookClient(fresh, resources={"metadata": {"path": str(tmp_path)}}).execute()
    assert kinds_shown(fresh) == kinds_shown(stored)
    assert any({"image/png", "text/html"} & set(kinds) for cell in kinds_shown(stored) for kinds in cell)
