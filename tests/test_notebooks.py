"""Each notebook runs from top to bottom, with its `parameters` cell set to a small size."""

import os
import sys
from pathlib import Path

import nbformat
import pytest
from helpers import QUICK, ROOT
from nbclient import NotebookClient

SIZE = [*QUICK[1:], "model.layers=2", "trainer.max_steps=4", "trainer.val_every_n_steps=2"]
SMALL = f"RUN, SIZE, STEPS, TEMPERATURES, PROBLEMS = 'run', {SIZE}, [1, 2], [0, 0.7], 2"
SMALL += f"\nEXAMPLE, OPTIONS, DRAWINGS = '{ROOT}/examples/digits', ['trainer.max_steps=4'], 1"


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("notebooks/*.ipynb")))
def test_it_runs_and_draws(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "notebooks" / name, 4)
    for cell in notebook.cells:
        assert not cell.get("outputs"), "commit notebooks without their outputs"
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source = SMALL
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
