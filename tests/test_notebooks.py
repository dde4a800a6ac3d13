"""nbval passes a cell that was never executed, so check that each one was."""

import json
from pathlib import Path

import pytest

from workbench.rules import all_rules

FOLDER = Path(__file__).parent.parent / "notebooks"
KINDS = sorted({rule.kind for rule in all_rules()})


def code_cells(name):
    cells = json.loads((FOLDER / f"{name}.ipynb").read_text("utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


@pytest.mark.parametrize("name", ["tour", *KINDS])
def test_every_cell_was_executed_in_order(name):
    counts = [cell["execution_count"] for cell in code_cells(name)]
    assert counts == list(range(1, len(counts) + 1))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_has_a_notebook_that_shows_it(kind):
    outputs = [output.get("data", {}) for cell in code_cells(kind) for output in cell["outputs"]]
    assert any("".join(data.get("text/plain", "")).startswith(f"error[{kind}]") for data in outputs)
