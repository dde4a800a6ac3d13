"""nbval passes a cell that was never executed, so check that each one was."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from workbench.engine import all_checks

FOLDER = Path(__file__).parent.parent / "notebooks"
KINDS = sorted({rule.kind for rule in all_checks()})


def code_cells(name):
    cells = json.loads((FOLDER / f"{name}.ipynb").read_text("utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


@pytest.mark.parametrize("name", ["tour", *KINDS])
def test_every_cell_was_executed_in_order(name):
    counts = [cell["execution_count"] for cell in code_cells(name)]
    assert counts == list(range(1, len(counts) + 1))


def test_each_kind_has_a_page_that_is_generated_from_its_rules_and_its_notebook():
    docs = FOLDER.parent / "docs"
    pages = runpy.run_path(str(docs / "generate.py"))["pages"]()
    assert {path: path.read_text("utf-8") for path in docs.glob("kinds/*")} == pages, "make docs"
    index = (docs / "diagnoses.md").read_text("utf-8")
    assert [kind for kind in KINDS if f"(kinds/{kind}.md)" not in index] == []


def test_the_tours_links_lead_to_files_that_make_lab_serves(tmp_path):
    pytest.importorskip("jupyterlab")
    make = ["make", "--dry-run", "--assume-old=.venv/installed", "--no-print-directory", "lab"]
    recipe = subprocess.check_output(make, cwd=FOLDER.parent, text=True).replace("\\\n", "")
    # The server is set up as that command would, but opens no port.
    ask = """import sys
from jupyterlab.labapp import LabApp
server = LabApp.make_serverapp(jpserver_extensions={})
server.initialize(sys.argv[1:], find_extensions=False, new_httpserver=False)
print(server.contents_manager.root_dir)"""
    command = [sys.executable, "-c", ask, *shlex.split(recipe)[2:]]
    env = os.environ | {"JUPYTER_CONFIG_DIR": str(tmp_path), "JUPYTER_DATA_DIR": str(tmp_path)}
    root = subprocess.check_output(command, cwd=FOLDER.parent, env=env, text=True).strip()
    cells = json.loads((FOLDER / "tour.ipynb").read_text("utf-8"))["cells"]
    prose = "".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    targets = [(FOLDER / link).resolve() for link in re.findall(r"\]\(([^)#]+)", prose)]
    assert targets and all(path.exists() and path.is_relative_to(root) for path in targets)
