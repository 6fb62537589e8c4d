"""The notebooks are stored with their outputs, and still run. Their own asserts check results."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def check_outputs(notebook):
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert "error" not in {output.output_type for output in outputs}
    kinds = {kind for output in outputs for kind in output.get("data", ())}
    assert {"image/png", "text/html"} <= kinds
    printed = "".join(output.get("text", "") for output in outputs)
    assert re.search("it/s|s/it", printed), "no progress bar"
    assert not re.search(r"Warning|\.py\b", printed)


def test_all_six_are_there():
    assert [path.name[0] for path in NOTEBOOKS] == list("123456")


@each_notebook
def test_it_is_stored_with_its_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    check_outputs(notebook)
    assert path.stat().st_size < 400_000


@each_notebook
def test_it_runs(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    # With no directory of kernels, the only one is that of the running interpreter.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": "1",
        # From torch 2.14 on, its own forward-mode rules warn about their use of TorchScript.
        "PYTHONWARNINGS": "ignore:`torch.jit.script` is deprecated",
        "IPYTHONDIR": str(tmp_path),
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
    }
    client = NotebookClient(notebook, manager, timeout=300)
    client.execute(cwd=tmp_path, env=environment, cleanup_kc=True)
    check_outputs(notebook)
