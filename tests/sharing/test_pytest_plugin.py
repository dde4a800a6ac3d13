import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch
from support import leaf

import workbench
from workbench.testing.outputs import sanitised

NBVAL = ("--nbval", "--nbval-current-env")


@pytest.fixture
def run(tmp_path):
    def run(*flags):
        command = [sys.executable, "-m", "pytest", "-rA", *flags]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def write(path, source, printed, count=1, **metadata):
    outputs = [nbformat.v4.new_output("stream", text=printed)] if printed else []
    cell = nbformat.v4.new_code_cell(source, outputs=outputs, execution_count=count)
    nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata=metadata), path)


def test_only_notebooks_with_our_metadata_are_treated(run, tmp_path):
    elsewhere = ("print('on cpu')", "on cuda:0\n")
    write(tmp_path / "ours_elsewhere.ipynb", *elsewhere, workbench={})
    write(tmp_path / "theirs_elsewhere.ipynb", *elsewhere)
    write(tmp_path / "ours_unrun.ipynb", "1", "", None, workbench={})
    write(tmp_path / "theirs_unrun.ipynb", "1", "", None)
    write(tmp_path / "needs_cuda.ipynb", "1 / 0", "", workbench={"requires": "cuda"})
    write(tmp_path / "device.ipynb", "import os; print(os.environ['WORKBENCH_DEVICE'])", "cpu\n")
    output = run(*NBVAL, "--workbench-device", "cpu").stdout
    verdicts = [
        line.split("::")[0] for line in output.splitlines() if line.startswith(("PASSED", "FAILED"))
    ]
    assert sorted(verdicts) == [
        "FAILED ours_unrun.ipynb",
        "FAILED theirs_elsewhere.ipynb",
        "PASSED device.ipynb",
        "PASSED ours_elsewhere.ipynb",
        "PASSED theirs_unrun.ipynb",
    ]
    assert (
        "never executed" in output
        and "this notebook requires cuda, and the device is cpu" in output
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_gpu_job_cannot_pass_on_the_cpu(run, monkeypatch):
    done = run(*NBVAL, "--workbench-device", "cuda")
    assert done.returncode == 4 and "there is no cuda device here" in done.stderr
    assert workbench.device() == torch.device("cpu")
    monkeypatch.setenv("WORKBENCH_DEVICE", "gpu")
    with pytest.raises(RuntimeError, match="not the name of a device"):
        workbench.device()


def test_a_finding_is_compared_by_kind_cause_and_shapes():
    def text(kind="op-error", source="y = x @ w", shape="[2, 3]", device="", place="In[2]:1"):
        return (
            f"error[{kind}]: matmul failed{device}\n\n"
            f"> failed  {place}  {source}  float32 {shape}{device}\n"
            f"            via torch/nn/functional.py:{len(device)}  return x\n"
        )

    assert sanitised(text()) == sanitised(text(device=" on cuda:0", place="In[12]:1"))
    others = [text(), text(kind="nonfinite"), text(source="y = w @ x"), text(shape="[3, 2]")]
    assert len(set(map(sanitised, others))) == 4


def test_the_first_format_of_reproduction_notebook_still_passes(run, tmp_path):
    shutil.copy(Path(__file__).with_name("formats") / "1.ipynb", tmp_path)
    assert "3 passed" in run(*NBVAL).stdout


def test_expect_can_be_switched_to_no_finding():
    with workbench.expect("noncontiguous-view", fixed=True):
        leaf(2, 3).t().reshape(-1)
    refused = pytest.raises(AssertionError, match="expected no finding, but got noncontiguous-view")
    with refused, workbench.expect("noncontiguous-view", fixed=True):
        leaf(2, 3).t().view(-1)
    with pytest.raises(ZeroDivisionError), workbench.expect("op-error", fixed=True):
        _ = 1 / 0


TESTS = """
import sys

def test_torch_is_not_imported():
    assert "torch" not in sys.modules

def test_loud():
    import torch
    torch.ones(2, 3).t().view(-1)

def test_silent():
    import torch
    x = torch.zeros(2, requires_grad=True)
    x.sqrt().sum().backward()
    assert x.grad.isfinite().all()

def test_passes():
    import torch
    torch.zeros(2, requires_grad=True).log().sum().backward()
"""


def test_failing_tests_get_their_diagnosis_when_asked(run, tmp_path):
    (tmp_path / "test_model.py").write_text(TESTS)
    plain = run().stdout
    assert "2 failed, 2 passed" in plain and "error[" not in plain
    traced = run("--workbench", "-k", "not imported").stdout
    assert "2 failed, 1 passed" in traced and traced.count("error[") == 2
    assert "> laid out  test_model.py:9" in traced and "the backward of sqrt made inf" in traced
    assert "recorder.py" not in traced
