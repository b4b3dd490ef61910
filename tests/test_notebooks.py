"""Each notebook, on a small random model in place of the one in its first cell."""

import pytest

import mxlab
from tests.helpers import cases

nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
NOTEBOOKS = sorted(mxlab.bundled("notebooks").glob("*.ipynb"))
# These two run on the shipped capture, as they do for a reader.
ON_THE_CAPTURE = ("02", "10")
# These call little that the others don't.
LIKE_OTHERS = ("03", "04", "05", "06", "08", "09")


@pytest.mark.parametrize(
    "path",
    cases(NOTEBOOKS, [path for path in NOTEBOOKS if not path.name.startswith(LIKE_OTHERS)]),
    ids=lambda path: path.stem,
)
def test_it_runs_and_is_stored_without_outputs(path, tiny, tmp_path):
    notebook = nbformat.read(path, 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    assert code[0].source.startswith("MODEL = ") and "\nTEXT = " in code[0].source
    if not path.name.startswith(ON_THE_CAPTURE):
        code[
            0
        ].source += f"\nMODEL, RUN = {str(tiny)!r}, dict(chunks=2, context=64)\nSEARCH = dict(calibration_chunks=1)"
    code[0].source += "\nFORMATS, STEPS = ['mxfp4', 'q4_0'], 2"
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    shown = {kind for cell in code for output in cell.outputs for kind in output.get("data", ())}
    assert shown & {"image/png", "text/html", "application/vnd.jupyter.widget-view+json"}
